"""The part that runs inside `celery worker`."""
