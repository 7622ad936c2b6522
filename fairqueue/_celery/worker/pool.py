"""Watches the worker's pool, to know when each job ends, however it ends."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

from billiard.einfo import ExceptionInfo
from celery.exceptions import TaskRevokedError, Terminated, TimeLimitExceeded, WorkerLostError
from celery.worker import state as worker_state

from fairqueue._celery import lineage
from fairqueue._celery.worker.alarm import Alarm
from fairqueue._celery.worker.held import HeldLeases
from fairqueue._celery.worker.lease import Lease, error_in, lease_id_in, lease_of
from fairqueue._celery.worker.oversight import Oversight
from fairqueue._hooks import worker as hooks
from fairqueue._hooks.hook import Method

logger = logging.getLogger("fairqueue")
# What a green pool gives as the result of a greenlet that was killed.
_KILLED = (False, None, None)


def is_shutting_down() -> bool:
    return worker_state.should_stop is not None or is_shutting_down_cold()


def is_shutting_down_cold() -> bool:
    return worker_state.should_terminate is not None


def _as_child_of(lease: Lease | None) -> contextlib.AbstractContextManager[None]:
    """Gives the task's tenant to a retry or an errback that Celery sends from outside the task."""
    parent = lease and lineage.Parent(lease.stored.task_id, None, lease.metadata)
    return lineage.noting(parent=parent)


def _fail_unstarted(name: str, task_id: str, on_failure: Method, error: BaseException) -> None:
    """Has Celery store the failure of a task that never ran, and call its errbacks."""
    logger.error("Could not start task %r[%r]: %r", name, task_id, error)
    try:
        on_failure(ExceptionInfo((type(error), error, error.__traceback__)))
    except Exception:
        logger.exception("Could not store the failure of task %r[%r]", name, task_id)


def _noting_cancel(cancel: Method) -> Method:
    def wrapper(request: Any, *arguments: Any, **options: Any) -> Any:
        if lease := lease_of(request):
            lease.is_cancelled = True
        return cancel(request, *arguments, **options)

    return wrapper


def _noting_success(was_stored: Method) -> Method:
    def wrapper(request: Any) -> Any:
        result = was_stored(request)
        if result and (lease := lease_of(request)):
            lease.end("succeeded")
        return result

    return wrapper


class _GuardedRequest(NamedTuple):
    """Stands in for a request on its way to the pool, so that an error there fails only its task.

    Celery has taken a slot for it by then, and frees that only on `TaskRevokedError`.
    """

    request: Any

    def execute_using_pool(self, pool: Any) -> Any:
        request, lease = self.request, lease_of(self.request)
        if lease:
            request.request_dict.update(lease.hidden_times)
        try:
            return request.execute_using_pool(pool)
        except TaskRevokedError:
            raise
        except Exception as error:
            if lease and lease.ending:
                # The solo pool has run the task in place, and it is what came after that failed.
                logger.exception("Could not finish task %r[%r]", request.name, request.id)
            elif lease and is_shutting_down():
                lease.end("unstarted")
            else:
                self._fail(lease, error)
        worker_state.task_ready(request)
        raise TaskRevokedError(request.id)

    def _fail(self, lease: Lease | None, error: Exception) -> None:
        if lease:
            lease.if_dropped = "failed"
        with _as_child_of(lease):
            _fail_unstarted(self.request.name, self.request.id, self.request.on_failure, error)
        if lease:
            lease.end("failed")


class _Job:
    """A job in the pool. One with no lease came from a stock list or a broadcast.

    The pool calls its callbacks: prefork and solo on the consumer's thread, and the others on the
    thread or greenlet that ran the task.
    """

    def __init__(
        self, lease: Lease | None, args: Any, options: dict[str, Any], leave: Callable[[_Job], bool]
    ) -> None:
        self.lease = lease
        self.handle: Any = None
        # `leave` takes the job off the pool's list, and says whether it was still there.
        self._args, self._leave = args, leave
        self._on_result = options.get("callback")
        self._on_error = options.get("error_callback")
        self._on_timeout = options.get("timeout_callback")
        options.update(
            callback=self._result, error_callback=self._error, timeout_callback=self._timeout
        )

    def _result(self, result: Any) -> None:
        if result == _KILLED and self.lease and self.lease.is_cancelled:
            # Celery would take this for a success, and acknowledge a task that has not finished.
            return self.end(Terminated())
        # (failed, value, seconds), or only the error if a thread died of a BaseException.
        info = (result[1] if result[0] else None) if isinstance(result, tuple) else result
        if info is not None:
            return self._failed(self._on_result, (result,), error_in(info))
        if self.lease and isinstance(result, tuple) and isinstance(result[2], float):
            self.lease.own_time_s = result[2]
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
        try:
            with _as_child_of(self.lease):
                if handler:
                    handler(*arguments)
        finally:
            self.end(error)

    def run_on_greenlet(self, target: Method, *args: Any, **kwargs: Any) -> Any:
        """The eventlet pool gives no handle on its greenlets, so their errors are caught here."""
        try:
            return target(*args, **kwargs)
        except Exception as error:
            self.on_thread_done(False, error)
            raise

    def on_thread_done(self, never_ran: bool, error: BaseException | None) -> None:
        """Ends a job whose thread or greenlet is over, if no callback has done so."""
        if never_ran:
            self.give_back()
        elif self._leave(self):
            if isinstance(error, Exception) and self._on_error:
                name, task_id = self._args[:2]
                with _as_child_of(self.lease):
                    _fail_unstarted(name, task_id, self._on_error, error)
            self.end(WorkerLostError())

    def withdraw(self) -> None:
        """Undoes the start of a job that the pool did not take."""
        if self._leave(self) and self.lease:
            self.lease.started_at = 0

    def give_back(self) -> None:
        self.withdraw()
        if self.lease:
            self.lease.end("unstarted")

    def end(self, error: BaseException | None) -> None:
        self._leave(self)
        if self.lease:
            self.lease.end_after_run(error)


class PoolWatch:
    """Knows every job in the pool. The consumer's thread adds one, and its callback removes it."""

    def __init__(
        self, consumer: Any, leases: HeldLeases, oversight: Oversight, alarm: Alarm
    ) -> None:
        self._pool, self._leases, self._oversight = consumer.pool, leases, oversight
        self._alarm = alarm
        self._jobs: set[_Job] = set()
        self._unleased: set[_Job] = set()
        self._is_guarded = False
        hooks.wrap_pool_apply(self._pool, lambda apply: functools.partial(self._apply, apply))
        hooks.wrap_handover(consumer, lambda hand: lambda request: hand(_GuardedRequest(request)))
        hooks.wrap_cancel(_noting_cancel)
        hooks.wrap_success_check(_noting_success)

    @property
    def has_children(self) -> bool:
        return bool(self._pool.uses_semaphore)

    @property
    def unleased_count(self) -> int:
        return len(self._unleased)

    def guard_reconnects(self) -> None:
        """Keeps jobs through a lost connection. Call it once the pool has started."""
        if self.has_children and self._pool.flush and not self._is_guarded:
            self._is_guarded = True
            hooks.resume_half_read_results(self._pool)
            hooks.wrap_pool_flush(self._pool, lambda flush: lambda: self._flush_unsent(flush))

    def _flush_unsent(self, flush: Method) -> None:
        by_handle = {job.handle: job for job in self._jobs if job.handle is not None}
        with hooks.jobs_kept_through_flush(self._pool, by_handle) as unsent:
            flush()
        for handle in unsent:
            by_handle[handle].give_back()

    def _remove(self, job: _Job) -> bool:
        try:
            self._jobs.remove(job)
        except KeyError:
            return False
        if not job.lease:
            self._unleased.discard(job)
            self._alarm.ring()
        return True

    def _start_lease(self, args: Any) -> Lease | None:
        try:
            lease_id = lease_id_in(str(args[2]["properties"]["delivery_tag"]))
        except (LookupError, TypeError):
            return None
        if lease_id is None:
            return None
        lease = self._leases.start(lease_id)
        if lease is None:
            if request := worker_state.requests.get(args[1]):
                worker_state.task_ready(request)
            # It went back to the broker while it waited here. Celery frees the slot on this error.
            raise TaskRevokedError(args[1])
        return lease

    def _apply(
        self, apply: Method, target: Any, args: Any = None, kwargs: Any = None, **options: Any
    ) -> Any:
        if self.has_children:
            _check_time_limits(options)
        lease = self._start_lease(args)
        job = _Job(lease, args, options, self._remove)
        self._jobs.add(job)
        if lease:
            self._oversight.watch(lease)
        else:
            self._unleased.add(job)
        if lease and self._pool.is_green:
            target = functools.partial(job.run_on_greenlet, target)
        try:
            handle = job.handle = apply(target, args, kwargs, **options)
        except Exception:
            job.withdraw()
            if self.has_children:
                hooks.forget_unsent_job(self._pool, options["callback"])
            raise
        except BaseException as error:
            job.end(error)
            raise
        if not self.has_children:
            hooks.when_thread_ends(handle, job.on_thread_done)
        elif handle is None:
            job.give_back()  # The pool is closing.
        return handle


def _check_time_limits(options: dict[str, Any]) -> None:
    """The prefork pool reads these only once the job runs, where an error ends the worker."""
    for limit in (options.get("timeout"), options.get("soft_timeout")):
        if limit and not isinstance(limit, Real):
            raise TypeError(f"a time limit is a number of seconds, not {limit!r}")
