"""Celery signals for tasks that will not run.

Each is sent with the task's name as `sender`, and with `task_id`, `tenant`, `member` and `queue`.
"""

from celery.utils.dispatch import Signal

__all__ = ["task_dead", "task_expired", "task_refused"]

_OF_ANY_TASK = {"task_id", "tenant", "member", "queue"}

# In the producer, just before the call raises `exception`. A group sends one in all.
task_refused = Signal(name="task_refused", providing_args={*_OF_ANY_TASK, "exception"})
# These two are sent by the process that has told the result backend, which is usually a worker.
task_expired = Signal(name="task_expired", providing_args={*_OF_ANY_TASK, "request"})
task_dead = Signal(name="task_dead", providing_args={*_OF_ANY_TASK, "request", "exception"})
