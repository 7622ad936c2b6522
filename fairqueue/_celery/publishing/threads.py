"""The threads that publish for event loops, so that no loop and no executor of theirs waits.

A few threads take an app's calls in order. One whose call has to wait for room starts another in
its place, and ends with that call. So waiters, however many, keep no other call from a thread.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from kombu.exceptions import OperationalError

from fairqueue._broker.client import UNREACHABLE
from fairqueue._errors import Refused

# More would take the interpreter from the loop, and Celery's ten connections from `.delay()`.
THREADS = 4
# Between two refused tries of one tenant's waiters, so that they leave the interpreter to the loop.
_REST_S = 0.01
# Last tries have a line of their own, with no rests. This is the longest wait in it.
_LAST_TRY_S = 1.0
# How long a thread waits for the loop to take an outcome. Threads that ran ahead through a backlog
# would keep the interpreter from the loop, and then hand it every outcome at once.
_HANDOVER_S = 0.02

_running: contextvars.ContextVar[Job | None] = contextvars.ContextVar("fairqueue_job", default=None)


def running_job() -> Job | None:
    """The awaited call that this code is part of."""
    return _running.get()


def wait_for_room(tenant: str, pause_s: float, left_s: float) -> None:
    """Pauses between two tries of a `block=` call, which gives up in `left_s`."""
    if (job := _running.get()) and job.thread is threading.current_thread():
        job.pause(tenant, pause_s, left_s)
    else:
        time.sleep(pause_s)


class Job:
    """One awaited call. The loop only cancels it; the rest belongs to the thread that runs it."""

    def __init__(self, threads: Threads, call: Callable[[], Any], *, is_ordinary: bool) -> None:
        # It has the app's own broker and retries, so it fails when others like it do.
        self.is_ordinary = is_ordinary
        self.made_at = time.monotonic()
        self.future: Future[Any] = Future()
        # Its caller has the outcome, or was cancelled.
        self.caller_left = threading.Event()
        self.thread: threading.Thread | None = None
        # Its thread takes no further calls.
        self.is_aside = False
        self._threads, self._call, self._context = threads, call, contextvars.copy_context()
        self._turn: threading.Semaphore | None = None

    def run(self) -> None:
        self.thread = threading.current_thread()
        self._context.run(_running.set, self)
        try:
            self.future.set_result(self._context.run(self._call))
        except StopIteration as error:
            # asyncio cannot deliver this one, and the caller would wait for ever.
            self.fail(RuntimeError("the call raised StopIteration"), error)
        except BaseException as error:
            self.future.set_exception(error)

    def hand_over(self) -> None:
        self.caller_left.wait(_HANDOVER_S)
        self._end_turn()

    def fail(self, error: Exception, cause: BaseException) -> None:
        error.__cause__ = cause
        self.future.set_exception(error)

    def stop_if_cancelled(self) -> None:
        if self.caller_left.is_set():
            raise asyncio.CancelledError

    def pause(self, tenant: str, pause_s: float, left_s: float) -> None:
        """A tenant's waiters try one at a time, or hundreds would starve the loop."""
        gives_up_at = time.monotonic() + left_s
        if not self.is_aside:
            self._threads.add_thread()
            self.is_aside = True
        if self._turn:
            time.sleep(_REST_S)
            self._end_turn()
        if not self.caller_left.wait(pause_s):
            left_s = min(gives_up_at - time.monotonic(), threading.TIMEOUT_MAX)
            if left_s <= 0 or not self._take_turn(tenant, left_s, is_last=False):
                self._take_turn(tenant, _LAST_TRY_S, is_last=True)
        self.stop_if_cancelled()

    def _take_turn(self, tenant: str, timeout_s: float, *, is_last: bool) -> bool:
        turn = self._threads.turn_of(tenant, is_last=is_last)
        self._turn = turn if turn.acquire(timeout=timeout_s) else None
        return self._turn is not None

    def _end_turn(self) -> None:
        if self._turn:
            self._turn.release()
            self._turn = None


class _Outage(NamedTuple):
    # When the call began that could not reach the broker.
    since: float
    error: OperationalError


class Threads:
    """Those of one app in one process. Any loop may use them."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0
        self._turns: weakref.WeakValueDictionary[tuple[str, bool], threading.Semaphore] = (
            weakref.WeakValueDictionary()
        )
        # When the broker last answered a call, and the last call that it left unanswered.
        self._answered_at = 0.0
        self._outage: _Outage | None = None

    async def run(self, call: Callable[[], Any], *, is_ordinary: bool) -> Any:
        job = Job(self, call, is_ordinary=is_ordinary)
        if running_job():
            # An eager task awaits another. Its callers may hold all of the threads.
            job.is_aside = True
            _start(lambda: self._run(job))
        else:
            self._grow(up_to=1)
            self._jobs.put(job)
        try:
            return await asyncio.wrap_future(job.future)
        finally:
            job.caller_left.set()

    def add_thread(self) -> None:
        _start(self._serve)

    def turn_of(self, tenant: str, *, is_last: bool) -> threading.Semaphore:
        with self._lock:
            return self._turns.setdefault((tenant, is_last), threading.Semaphore())

    def _grow(self, *, up_to: int) -> None:
        """Starting a thread is a wait, so the loop starts only one, and each starts another."""
        if self._started < up_to:
            with self._lock:
                if self._started < up_to:
                    self.add_thread()
                    self._started += 1

    def _serve(self) -> None:
        with contextlib.suppress(RuntimeError):  # The process may start no more.
            self._grow(up_to=THREADS)
        while self._run(self._jobs.get()):
            pass

    def _run(self, job: Job) -> bool:
        """Whether this thread goes on to another."""
        if not job.future.set_running_or_notify_cancel():
            return True
        outage, began_at = self._outage, time.monotonic()
        if outage and job.is_ordinary and max(job.made_at, self._answered_at) < outage.since:
            # It has waited through all of another's tries. Were each to make its own in turn,
            # a long line would take hours to fail.
            job.fail(OperationalError(*outage.error.args), outage.error)
            return True
        job.run()
        error = job.future.exception()
        if error is None or isinstance(error, Refused):
            self._answered_at = time.monotonic()
        elif isinstance(error, OperationalError) and job.is_ordinary and _found_no_broker(error):
            self._outage = _Outage(began_at, error)
        job.hand_over()
        return not job.is_aside


def _found_no_broker(error: BaseException) -> bool:
    """kombu raises the same class when Redis answers one call with an error."""
    cause = error.__cause__
    return cause is not None and (isinstance(cause, UNREACHABLE) or _found_no_broker(cause))


def _start(target: Callable[[], object]) -> None:
    threading.Thread(target=target, name="fairqueue-publish", daemon=True).start()
