"""`fq.slot`: holds a slot of a resource, from any code."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import TypeVar

from celery.exceptions import SoftTimeLimitExceeded
from redis import RedisError

from fairqueue._broker import limits
from fairqueue._broker.broker import Broker
from fairqueue._broker.leasing import Outcome
from fairqueue._broker.refusals import with_jitter
from fairqueue._errors import Overloaded, Pushback
from fairqueue._limits.governor import GOVERN_EVERY_S, govern
from fairqueue._process import PerProcess

logger = logging.getLogger("fairqueue")
T = TypeVar("T")
DEFAULT_PAUSE_S = 1.0
_TIMEOUTS = (
    TimeoutError,
    asyncio.TimeoutError,
    concurrent.futures.TimeoutError,
    SoftTimeLimitExceeded,
)


def outcome_of(error: BaseException | None) -> Outcome:
    if error is None:
        return "succeeded"
    if isinstance(error, Pushback):
        return "pushback"
    # HTTP clients have timeout classes of their own, which share nothing but the word.
    if isinstance(error, _TIMEOUTS) or any("Timeout" in c.__name__ for c in type(error).__mro__):
        return "timed_out"
    return "failed" if isinstance(error, Exception) else "ignored"


def pause_of(error: BaseException | None) -> float:
    asked = error.retry_after if isinstance(error, Pushback) else 0
    return DEFAULT_PAUSE_S if asked is None else asked


def _to_its_end(call: Callable[[], T]) -> asyncio.Future[T]:
    """Starts the call on a thread at once. No cancellation, however often repeated, stops it."""
    return asyncio.shield(asyncio.get_running_loop().run_in_executor(None, call))


class SlotKeeper:
    """Keeps track of an app's `fq.slot` callers. A forked child starts with none."""

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self._here = PerProcess(lambda: _Callers(broker))

    def register(self, slot: Slot) -> str:
        """A name for the caller that no other in the fleet has."""
        return self._here.get().add(slot)

    def forget(self, caller: str) -> bool:
        """Whether the caller was this process's own."""
        return self._here.get().remove(caller)


class _Callers:
    """One process's callers, and a thread that renews their slots and wakes those that get one."""

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self._process = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._callers: dict[str, Slot] = {}
        self._lock = threading.Lock()
        self._is_running = False

    def add(self, slot: Slot) -> str:
        with self._lock:
            caller = f"{self._process}.{next(self._numbers)}"
            self._callers[caller] = slot
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="fairqueue-slots", daemon=True).start()
        return caller

    def remove(self, caller: str) -> bool:
        return self._callers.pop(caller, None) is not None

    def _run(self) -> None:
        renewed_at = governed_at = time.monotonic()
        recent: set[str] = set()
        while True:
            with self._lock:
                callers = dict(self._callers)
                self._is_running = bool(callers or recent)
            if not (callers or recent):
                return
            policy = self.broker.policy()
            in_use = {slot._resource for slot in callers.values()}
            adaptive = {name for name, r in policy.resources.items() if r.adaptive}
            renew_every_s = min(1.0, policy.lease / 5)
            try:
                if time.monotonic() - renewed_at >= renew_every_s / 2:
                    renewed_at = time.monotonic()
                    for name in in_use:
                        held = [c for c, s in callers.items() if s._resource == name and s._held_at]
                        limits.renew_callers(self.broker, name, held)
                recent |= in_use & adaptive
                if time.monotonic() - governed_at >= GOVERN_EVERY_S:
                    governed_at, due, recent = time.monotonic(), recent, in_use & adaptive
                    for name in due:
                        govern(self.broker, name)
                wait_s = GOVERN_EVERY_S / 2 if recent else renew_every_s / 2
                if slot := self._callers.get(
                    limits.next_grant(self.broker, self._process, wait_s) or ""
                ):
                    slot._on_grant()
            except (RedisError, OSError) as error:
                logger.debug("Could not renew resource slots: %s", error)
                recent = set()
                time.sleep(0.1)
            except Exception:
                logger.exception("The thread that renews resource slots failed, and goes on")
                recent = set()
                time.sleep(1)


class Slot:
    """A context manager, plain or async, for one use."""

    def __init__(self, keeper: SlotKeeper | None, resource: str, timeout_s: float | None) -> None:
        # With no keeper (eager mode) every caller enters at once.
        self._keeper, self._resource, self._timeout_s = keeper, resource, timeout_s
        self._caller = ""
        self._held_at = self._asked_at = 0.0
        self._in_flight = 0
        # A cancelled caller's last question may still win a slot, so it leaves only after that.
        self._talking = threading.Lock()
        self._on_grant: Callable[[], object] = lambda: None

    def __enter__(self) -> None:
        granted = threading.Event()
        self._begin(granted.set)
        try:
            while (wait_s := self._ask()) is not None:
                granted.wait(wait_s)
                granted.clear()
        except BaseException:
            self._leave("unstarted")
            raise

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._leave(outcome_of(error), pause_of(error))

    async def __aenter__(self) -> None:
        granted, loop = asyncio.Event(), asyncio.get_running_loop()

        def on_grant() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(granted.set)

        self._begin(on_grant)
        try:
            while (wait_s := await _to_its_end(self._ask)) is not None:
                timer = loop.call_later(wait_s, granted.set)
                await granted.wait()
                timer.cancel()
                granted.clear()
        except BaseException:
            await _to_its_end(lambda: self._leave("unstarted"))
            raise

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await _to_its_end(lambda: self.__exit__(kind, error, trace))

    def _begin(self, on_grant: Callable[[], object]) -> None:
        if self._caller:
            raise RuntimeError("this slot is in use; call fq.slot(...) for each `with`")
        self._on_grant, self._asked_at = on_grant, time.monotonic()
        if self._keeper:
            self._caller = self._keeper.register(self)

    def _ask(self) -> float | None:
        """None once the slot is held, or else how long to wait before asking again."""
        with self._talking:
            if not (self._keeper and self._caller):
                return None
            state, number = limits.enter(self._keeper.broker, self._resource, self._caller)
            if state == "in":
                self._held_at, self._in_flight = time.monotonic(), number
                return None
        if state == "full":
            raise self._refusal("waiting_room", "has a full waiting room")
        if self._timeout_s is None:
            return number / 1000
        left_s = self._asked_at + self._timeout_s - time.monotonic()
        if left_s <= 0:
            raise self._refusal("slot_timeout", f"had no free slot within {self._timeout_s:g}s")
        return min(left_s, number / 1000)

    def _refusal(self, reason: str, what: str) -> Overloaded:
        message = f"resource {self._resource!r} {what}"
        return Overloaded(message, reason=reason, retry_after=with_jitter(1))

    def _leave(self, outcome: Outcome, pause_s: float = 0) -> None:
        if not self._keeper:
            return
        with self._talking:
            took_s = time.monotonic() - self._held_at if self._held_at else 0
            caller, self._caller, self._held_at = self._caller, "", 0
        if not self._keeper.forget(caller):
            return  # The process forked inside the `with`, and the slot is still the parent's.
        try:
            limits.leave(
                self._keeper.broker,
                self._resource,
                caller,
                outcome,
                took_s=took_s,
                in_flight=self._in_flight,
                pause_s=pause_s,
            )
        except (RedisError, OSError) as error:
            logger.warning("A slot of %r is freed when its lease ends: %s", self._resource, error)
