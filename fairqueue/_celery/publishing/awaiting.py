"""`adelay` and `aapply_async`: the task's own `delay` and `apply_async`, on another thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.backends.redis import RedisBackend
from celery.result import AsyncResult

from fairqueue._celery.publishing.threads import Threads, running_job
from fairqueue._hooks import app as app_hooks
from fairqueue._hooks import results as result_hooks
from fairqueue._hooks.hook import Method
from fairqueue._process import PerProcess

# On an app.
_THREADS = "fairqueue_threads"
# With one of these, a call may reach a broker that others cannot, or give up sooner.
_CONNECTION_OPTIONS = frozenset({"retry", "retry_policy", "producer", "publisher", "connection"})
# Around an eager run Celery sets a flag of the process, and then restores it. Two runs that overlap
# would leave it set, and every later `result.get()` would raise.
_eager_run = PerProcess(threading.Lock)


def add_awaitable_calls(app: Any) -> None:
    setattr(app, _THREADS, PerProcess(Threads))
    for method in (adelay, aapply_async):
        app_hooks.add_task_method(method, is_for=lambda one: hasattr(one, _THREADS))
    result_hooks.wrap_subscribing_at_publish(_unless_awaited)


async def adelay(task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`delay`, without blocking the event loop."""
    return await _off_the_loop(task, partial(task.delay, *args, **kwargs), is_ordinary=True)


async def aapply_async(task: Any, /, *arguments: Any, **options: Any) -> Any:
    """`apply_async`, without blocking the event loop. Cancelling it ends a wait in `block=`."""
    call = partial(task.apply_async, *arguments, **options)
    return await _off_the_loop(task, call, is_ordinary=_CONNECTION_OPTIONS.isdisjoint(options))


async def _off_the_loop(task: Any, call: Callable[[], Any], *, is_ordinary: bool) -> Any:
    app, as_the_caller, is_nested = task.app, app_hooks.thread_state(), bool(running_job())

    def send() -> Any:
        takes_turns = app.conf.task_always_eager and not is_nested
        with as_the_caller, _eager_run.get() if takes_turns else contextlib.nullcontext():
            if job := running_job():
                job.stop_if_cancelled()
            result = call()
        backend = result.backend if isinstance(result, AsyncResult) else None
        if isinstance(backend, RedisBackend) and backend is task.backend:
            result.backend = _ReadersBackend(task)
        return result

    return await getattr(app, _THREADS).get().run(send, is_ordinary=is_ordinary)


def _unless_awaited(on_task_call: Method) -> Method:
    """Nobody would read this thread's subscription, and the loop would have to end it.

    `result.get()` subscribes by itself, and then looks for a result that came before.
    """

    def wrapper(*arguments: Any, **options: Any) -> None:
        if not running_job():
            on_task_call(*arguments, **options)

    return wrapper


class _ReadersBackend:
    """The Redis backend of whichever thread uses the result, since threads cannot share one."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._awaited_on: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task.backend, name)

    def __reduce__(self) -> Any:
        return self._task.backend.__reduce__()

    def add_pending_result(self, *arguments: Any, **options: Any) -> Any:
        backend = self._awaited_on = self._task.backend
        return backend.add_pending_result(*arguments, **options)

    def remove_pending_result(self, result: Any) -> Any:
        """A result calls this when it is collected, which must cost the loop nothing."""
        backend, self._awaited_on = self._awaited_on, None
        return backend.remove_pending_result(result) if backend else result
