"""`fairqueue demo`: a comparison with stock Celery, and in `live`, a service for the console."""
