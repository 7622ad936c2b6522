"""Hooks in `celery worker` and its pool."""

from __future__ import annotations

import contextlib
import inspect
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from celery.worker.control import Panel
from celery.worker.request import Request

from fairqueue._hooks.hook import Hook, Method, Wrap, replace_method

_POOL, _PREFORK = "celery.concurrency.base:BasePool", "celery.concurrency.asynpool:AsynPool"
_JOB, _CONSUMER = "billiard.pool:ApplyResult", "celery.worker.consumer.consumer:Consumer"
_THREAD_JOB, _REQUEST = "celery.concurrency.thread:ApplyResult", "celery.worker.request:Request"
_RESULTS = "celery.concurrency.asynpool:ResultHandler"
_KOMBU_CONSUMER = "kombu.messaging:Consumer"
_RESUMED = "Finishes reading a child's result after a lost connection."
_KEPT = "Keeps the jobs that a child is running through a `flush`."
HOOKS = [
    Hook("celery.worker.control:Panel", "data", "Stores revokes from clients such as Flower."),
    Hook("celery.app.task:Task", "retry", "Holds a task with a `retry_budget` to it."),
    Hook(_CONSUMER, "on_task_request", "An error on the way to the pool would cost a slot."),
    Hook(_CONSUMER, "task_buckets", "With `fleet_rate_limits`, the broker holds the rate instead."),
    Hook(_KOMBU_CONSUMER, "consume", "With a store, Celery must not consume a fair queue."),
    Hook(_KOMBU_CONSUMER, "cancel_by_queue", "No signal says that a worker has left a queue."),
    Hook(_REQUEST, "cancel", "No signal says that a task was cancelled."),
    Hook(_REQUEST, "_success_was_stored", "Nor that a child died after its success.", since=(5, 7)),
    Hook(_THREAD_JOB, "f", "A thread can end without calling any of the job's callbacks."),
    Hook(_JOB, "_callback", "Finds a job that could not be sent, which the pool would keep."),
    Hook(_POOL, "apply_async", "No signal says that a job has left the pool, however it ended."),
    Hook(_POOL, "flush", "Celery forgets running jobs when it loses its connection."),
    Hook("celery.concurrency.prefork:TaskPool", "_pool", "The pool inside, for its size and jobs."),
    Hook(_JOB, "_accepted", _KEPT),
    Hook(_JOB, "_job", _KEPT),
    Hook(_JOB, "_write_to", _KEPT),
    Hook(_PREFORK, "_cache", _KEPT),
    Hook("billiard.process:BaseProcess", "_is_alive", _KEPT),
    Hook(_PREFORK, "_busy_workers", _KEPT),
    Hook(_PREFORK, "_result_handler", _RESUMED),
    Hook(_RESULTS, "_recv_message", _RESUMED),
    Hook(_RESULTS, "_flush_outqueue", _RESUMED),
    Hook(_RESULTS, "fileno_to_outq", _RESUMED),
]


def wrap_revoke_commands(wrap: Wrap) -> None:
    """`wrap` is given each control command of (state, task ids) that revokes. It acts once."""
    for name in ("revoke", "terminate"):
        if not hasattr(Panel.data[name], "wrapped_by_fairqueue"):
            Panel.data[name] = wrap(Panel.data[name])
            Panel.data[name].wrapped_by_fairqueue = True


def wrap_retry(task: Any, wrap: Wrap) -> None:
    task.retry = wrap(task.retry)


def wrap_handover(consumer: Any, wrap: Wrap) -> None:
    """`wrap` is given the function of (request) that calls `request.execute_using_pool`."""
    consumer.on_task_request = wrap(consumer.on_task_request)


def wrap_consuming(
    task_consumer: Any, *, consume: Method, cancel_by_queue: Method
) -> tuple[Method, Method]:
    """Replaces these two methods of one kombu consumer, and returns its own."""
    own = task_consumer.consume, task_consumer.cancel_by_queue
    task_consumer.consume, task_consumer.cancel_by_queue = consume, cancel_by_queue
    return own


def wrap_cancel(wrap: Wrap) -> None:
    """`wrap` is given a method of (request, pool)."""
    replace_method(Request, "cancel", wrap)


def wrap_success_check(wrap: Wrap) -> None:
    """`wrap` is given a method of (request): whether its lost child had stored a success."""
    if hasattr(Request, "_success_was_stored"):
        replace_method(Request, "_success_was_stored", wrap)


def drop_local_rate_limit(consumer: Any, task_name: str) -> None:
    consumer.task_buckets[task_name] = None


def when_thread_ends(handle: Any, call: Callable[[bool, BaseException | None], None]) -> None:
    """Calls back with whether the job was cancelled before it ran, and what its thread raised.

    `handle` is what the pool's `apply_async` returned. Only the thread and gevent pools give one.
    """
    if future := getattr(handle, "f", None):
        future.add_done_callback(
            lambda done: call(True, None) if done.cancelled() else call(False, done.exception())
        )
    elif hasattr(handle, "rawlink"):
        handle.link(lambda greenlet: call(False, greenlet.exception))


def forget_unsent_job(pool: Any, callback: Method) -> None:
    """billiard records a job before it pickles it, and keeps the record if that raises."""
    jobs = pool._pool._cache
    for job in list(jobs.values()):
        if job._callback == callback:
            del jobs[job._job]


def wrap_pool_apply(pool: Any, wrap: Wrap) -> None:
    pool.apply_async = wrap(pool.apply_async)


def wrap_pool_flush(pool: Any, wrap: Wrap) -> None:
    pool.flush = wrap(pool.flush)


def resume_half_read_results(pool: Any) -> None:
    """Call before the prefork pool joins the event loop.

    A large result takes several reads. If the connection is lost between two, Celery drops what it
    has read and takes the rest for a new message, so that the job never ends.
    """
    handler = pool._pool._result_handler
    start_reading, read_whole = handler._recv_message, handler._flush_outqueue
    # By child, since a dead child's file descriptor goes to the next one.
    readers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def unfinished(fd: int) -> Any:
        child = handler.fileno_to_outq.get(fd)
        reader = child and readers.get(child)
        is_paused = reader and inspect.getgeneratorstate(reader) == inspect.GEN_SUSPENDED
        return reader if is_paused else None

    def read(add_reader: Method, fd: int, callback: Method) -> Any:
        reader = unfinished(fd) or start_reading(add_reader, fd, callback)
        readers[handler.fileno_to_outq[fd]] = reader
        return reader

    def read_at_shutdown(fd: int, *arguments: Any) -> Any:
        """Celery calls this again and again, until every job has ended."""
        if (reader := unfinished(fd)) is None:
            return read_whole(fd, *arguments)
        time.sleep(0.01)
        with contextlib.suppress(OSError, EOFError):
            return next(reader, None)

    handler._recv_message, handler._flush_outqueue = read, read_at_shutdown


def pool_size(pool: Any) -> int:
    """Before Celery 5.7, a green pool's `num_processes` is how many greenlets are running."""
    return int(pool._pool.size if pool.is_green else pool.num_processes)


@contextlib.contextmanager
def jobs_kept_through_flush(pool: Any, jobs: Iterable[Any]) -> Iterator[list[Any]]:
    """Keeps the jobs that a child has been sent, and gives a list of the others.

    Celery flushes the pool when it loses its connection or stops. That forgets jobs which a child
    is running or is about to, and then nothing would ever say that they ended.
    """
    inner, jobs = pool._pool, list(jobs)
    sent = [job for job in jobs if job._accepted or job._write_to is not None]
    unsent = [job for job in jobs if job not in sent]
    yield unsent
    for job in unsent:
        inner._cache.pop(job._job, None)
    for job in sent:
        if not job.ready():
            inner._cache[job._job] = job
            if job._write_to is not None and job._write_to._is_alive():
                inner._busy_workers.add(job._write_to.inqW_fd)
