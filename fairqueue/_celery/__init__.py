"""fairqueue inside Celery: task options, sending, canvas, fan-out and the worker."""
