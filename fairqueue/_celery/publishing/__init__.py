"""Sends tasks: from `app.send_task`, through Celery and kombu, to the store."""
