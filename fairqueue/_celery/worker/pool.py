"""Watches the worker's pool, to know when each job ends, however it ends."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError
from celery.worker import state as worker_state

from fairqueue._celery import lineage
from fairqueue._celery.worker.lease import Lease, error_in
from fairqueue._hooks import worker as hooks
from fairqueue._hooks.hook import Method

_LEASE_TAG = "fq:"


def delivery_tag(lease: Lease) -> str:
    return _LEASE_TAG + lease.id


class _Job:
    """A job in the pool. One with no lease came from a stock list or a broadcast."""

    def __init__(self, watch: PoolWatch, lease: Lease | None, options: dict[str, Any]) -> None:
        self.watch, self.lease = watch, lease
        self.handle: Any = None
        self._on_result = options.get("callback")
        self._on_error = options.get("error_callback")
        self._on_timeout = options.get("timeout_callback")
        options.update(
            callback=self._result, error_callback=self._error, timeout_callback=self._timeout
        )

    def _result(self, result: Any) -> None:
        # (failed, value, seconds), or only the error if a thread died of a BaseException.
        info = (result[1] if result[0] else None) if isinstance(result, tuple) else result
        if info is not None:
            return self._failed(self._on_result, (result,), error_in(info))
        try:
            if self._on_result:
                self._on_result(result)
        finally:
            self.end(None)
        return None

    def _error(self, info: Any) -> None:
        self._failed(self._on_error, (info,), error_in(info))

    def _timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._failed(self._on_timeout, (soft, timeout), TimeLimitExceeded(timeout))
        elif self._on_timeout:
            self._on_timeout(soft, timeout)

    def _failed(
        self, handler: Any, arguments: tuple[Any, ...], error: BaseException | None
    ) -> None:
        lease = self.lease
        try:
            # Celery may send a retry or an errback from here, outside the task's own process.
            with lineage.noting(
                parent=lease and lineage.Parent(lease.stored.task_id, None, lease.metadata)
            ):
                if handler:
                    handler(*arguments)
        finally:
            self.end(error)

    def on_thread_done(self, handle: Any) -> None:
        """A thread or greenlet can end, or be cancelled, with no callback."""
        if getattr(handle, "cancelled", bool)():
            self.drop()
        elif self in self.watch.jobs:
            self.end(WorkerLostError())

    def drop(self) -> None:
        self.watch.jobs.discard(self)
        self.watch.others.discard(self)
        if self.lease:
            self.lease.started_at = 0
            self.lease.end("unstarted")

    def end(self, error: BaseException | None) -> None:
        self.watch.jobs.discard(self)
        if self.lease:
            self.lease.end_after_run(error)
        else:
            self.watch.others.discard(self)
            self.watch.on_free()


class PoolWatch:
    def __init__(
        self,
        pool: Any,
        find: Callable[[str], Lease | None],
        on_start: Callable[[Lease], None],
        on_free: Callable[[], None],
    ) -> None:
        self.jobs: set[_Job] = set()
        self.others: set[_Job] = set()
        self.on_free = on_free
        self._pool, self._find, self._on_start = pool, find, on_start
        self._guards_flush = False
        hooks.wrap_pool_apply(pool, lambda apply: functools.partial(self._apply_async, apply))

    @property
    def has_children(self) -> bool:
        return bool(self._pool.uses_semaphore)

    def guard_flush(self) -> None:
        """Call once the pool has started, which is when it gets its `flush`."""
        if self.has_children and self._pool.flush and not self._guards_flush:
            self._guards_flush = True
            hooks.wrap_pool_flush(self._pool, lambda flush: lambda: self._flush_unsent(flush))

    def _flush_unsent(self, flush: Method) -> None:
        by_handle = {job.handle: job for job in self.jobs if job.handle is not None}
        with hooks.jobs_kept_through_flush(self._pool, by_handle) as unsent:
            flush()
        for handle in unsent:
            by_handle[handle].drop()

    def _lease_for(self, args: Any) -> Lease | None:
        try:
            tag = str(args[2]["properties"]["delivery_tag"])
        except (LookupError, TypeError):
            return None
        if not tag.startswith(_LEASE_TAG):
            return None
        lease = self._find(tag.removeprefix(_LEASE_TAG))
        if lease is None:
            if request := worker_state.requests.get(args[1]):
                worker_state.task_ready(request)
            # It went back to the broker while it waited here. Celery frees the slot on this error.
            raise TaskRevokedError(args[1])
        return lease

    def _apply_async(
        self, apply: Method, target: Any, args: Any = None, kwargs: Any = None, **options: Any
    ) -> Any:
        lease = self._lease_for(args)
        job = _Job(self, lease, options)
        self.jobs.add(job)
        if lease:
            lease.started_at = time.monotonic()
            self._on_start(lease)
        else:
            self.others.add(job)
        try:
            handle = job.handle = apply(target, args, kwargs, **options)
        except BaseException as error:
            job.end(error)
            raise
        if handle is None and self.has_children:
            job.drop()  # The pool is closing.
        elif hasattr(handle, "f"):
            handle.f.add_done_callback(job.on_thread_done)
        elif hasattr(handle, "rawlink"):
            handle.link(job.on_thread_done)
        return handle
