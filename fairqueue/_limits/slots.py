"""`fq.slot`: holds a slot of a resource, from any code."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import TypeVar

from redis import RedisError

from fairqueue._broker import limits, resources
from fairqueue._broker.broker import Broker
from fairqueue._broker.leasing import Outcome
from fairqueue._broker.names import Copy
from fairqueue._broker.refusals import too_many_tokens, with_jitter
from fairqueue._errors import CostTooHigh, Overloaded
from fairqueue._limits.governor import GOVERN_EVERY_S, govern
from fairqueue._limits.outcomes import detail_of, outcome_of
from fairqueue._policy import units
from fairqueue._process import PerProcess

logger = logging.getLogger("fairqueue")
T = TypeVar("T")
# By the obstacles of `lua/resources/offers.lua`.
_LACKED = {
    "tokens": "had no tokens to spare",
    "rate": "had no start to spare in its rate",
    "stop": "did not reopen after a pushback or an open breaker",
}


def _to_its_end(call: Callable[[], T]) -> asyncio.Future[T]:
    """Starts the call on a thread at once. No cancellation, however often repeated, stops it."""
    return asyncio.shield(asyncio.get_running_loop().run_in_executor(None, call))


class SlotKeeper:
    """Keeps track of an app's `fq.slot` callers. A forked child starts with none."""

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        # By shard, since one thread can wait on only one, and a silent shard must hold up no other.
        self._here: PerProcess[dict[int, _Callers]] = PerProcess(dict)

    def register(self, slot: Slot) -> str:
        """A name for the caller that no other in the fleet has."""
        return self._callers_at(slot._copy).add(slot)

    def forget(self, copy: Copy, caller: str) -> bool:
        """Whether the caller was this process's own."""
        return self._callers_at(copy).remove(caller)

    def _callers_at(self, copy: Copy) -> _Callers:
        here, shard = self._here.get(), self.broker.home_of(copy.name).number
        return here.get(shard) or here.setdefault(shard, _Callers(self.broker, shard))


class _Callers:
    """One process's callers on one shard.

    Its thread renews their slots, and wakes those that get one.
    """

    def __init__(self, broker: Broker, shard: int) -> None:
        self.broker, self._shard = broker, shard
        # What was asked for since the thread last looked. A brief caller may be gone by then.
        self._asked: set[Copy] = set()
        self._process = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._callers: dict[str, Slot] = {}
        self._lock = threading.Lock()
        self._is_running = False

    def add(self, slot: Slot) -> str:
        with self._lock:
            caller = limits.caller_name(self._process, next(self._numbers), slot._tokens)
            self._callers[caller] = slot
            self._asked.add(slot._copy)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="fairqueue-slots", daemon=True).start()
        return caller

    def remove(self, caller: str) -> bool:
        return self._callers.pop(caller, None) is not None

    def _run(self) -> None:
        renewed_at = governed_at = time.monotonic()
        recent: set[Copy] = set()
        while True:
            with self._lock:
                callers, asked, self._asked = dict(self._callers), self._asked, set()
                self._is_running = bool(callers or recent or asked)
            if not (callers or recent or asked):
                return
            policy = self.broker.policy()
            in_use: dict[Copy, list[str]] = {slot._copy: [] for slot in callers.values()}
            for caller, one in callers.items():
                in_use[one._copy] += [caller] if one._held_at else []
            adapting = {name for name, r in policy.resources.items() if r.adaptive}
            adaptive = {copy for copy in in_use if copy.resource in adapting}
            renew_every_s = min(1.0, policy.lease / 5)
            try:
                if time.monotonic() - renewed_at >= renew_every_s / 2:
                    renewed_at = time.monotonic()
                    for copy, held in in_use.items():
                        limits.renew_callers(self.broker, copy, held)
                recent |= adaptive | {copy for copy in asked if copy.resource in adapting}
                if time.monotonic() - governed_at >= GOVERN_EVERY_S:
                    governed_at, due, recent = time.monotonic(), recent, adaptive
                    for copy in due:
                        govern(self.broker, copy)
                wait_s = GOVERN_EVERY_S / 2 if recent else renew_every_s / 2
                granted = limits.next_grant(self.broker.shards[self._shard], self._process, wait_s)
                if slot := self._callers.get(granted or ""):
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

    def __init__(
        self, keeper: SlotKeeper | None, copy: Copy, tokens: float, timeout_s: float | None
    ) -> None:
        # With no keeper (eager mode) every caller enters at once.
        self._keeper, self._copy, self._timeout_s = keeper, copy, timeout_s
        self._tokens, self._is_settled = tokens, False
        self._caller = ""
        self._held_at = self._asked_at = 0.0
        self._in_flight = 0
        # A cancelled caller's last question may still win a slot, so it leaves only after that.
        self._talking = threading.Lock()
        self._on_grant: Callable[[], object] = lambda: None

    def settle(self, tokens: float) -> None:
        """Replaces the estimate of tokens with the true amount, once, inside the `with`."""
        more = units.parse_tokens(tokens) - self._tokens
        if not self._keeper:
            return
        if not self._held_at:
            raise RuntimeError("settle is for inside the slot's `with`")
        if self._is_settled:
            logger.warning("A slot of %r is settled already; the first stands", self._copy.resource)
            return
        self._is_settled = True
        try:
            limits.settle_caller(self._keeper.broker, self._copy, self._caller, more)
        except (RedisError, OSError) as error:
            logger.warning("A slot of %r keeps its estimate: %s", self._copy.resource, error)

    def __enter__(self) -> Slot:
        granted = threading.Event()
        self._begin(granted.set)
        try:
            while (wait_s := self._ask()) is not None:
                granted.wait(wait_s)
                granted.clear()
        except BaseException:
            self._leave("unstarted")
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._leave(outcome_of(error), error)

    async def __aenter__(self) -> Slot:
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
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await _to_its_end(lambda: self.__exit__(kind, error, trace))

    def _begin(self, on_grant: Callable[[], object]) -> None:
        if self._caller:
            raise RuntimeError("this slot is in use; call fq.slot(...) for each `with`")
        self._on_grant, self._asked_at, self._is_settled = on_grant, time.monotonic(), False
        if self._keeper:
            self._caller = self._keeper.register(self)

    def _ask(self) -> float | None:
        """None once the slot is held, or else how long to wait before asking again."""
        with self._talking:
            if not (self._keeper and self._caller):
                return None
            state, number = limits.enter(self._keeper.broker, self._copy, self._caller)
            if state == "in":
                self._held_at, self._in_flight = time.monotonic(), number
                return None
        if state == "never":
            text = too_many_tokens(self._copy.resource, self._tokens, number)
            raise CostTooHigh(text, limit=number)
        if state == "full":
            raise self._refusal("waiting_room", "has a full waiting room")
        if self._timeout_s is None:
            return number / 1000
        left_s = self._asked_at + self._timeout_s - time.monotonic()
        if left_s <= 0:
            raise self._refusal(
                "slot_timeout", f"{self._lacked(self._keeper)} within {self._timeout_s:g}s"
            )
        return min(left_s, number / 1000)

    def _lacked(self, keeper: SlotKeeper) -> str:
        try:
            (copy,) = resources.read_copies(keeper.broker, [self._copy])
        except (RedisError, OSError):
            return "gave no turn"
        return _LACKED.get(copy.obstacle or "", "had no free slot")

    def _refusal(self, reason: str, what: str) -> Overloaded:
        key = f"key {self._copy.key!r} of " if self._copy.key else ""
        message = f"{key}resource {self._copy.resource!r} {what}"
        return Overloaded(message, reason=reason, retry_after=with_jitter(1))

    def _leave(self, outcome: Outcome, error: BaseException | None = None) -> None:
        if not self._keeper:
            return
        with self._talking:
            took_s = time.monotonic() - self._held_at if self._held_at else 0
            caller, self._caller, self._held_at = self._caller, "", 0
        if not self._keeper.forget(self._copy, caller):
            return  # The process forked inside the `with`, and the slot is still the parent's.
        try:
            limits.leave(
                self._keeper.broker,
                self._copy,
                caller,
                outcome,
                took_s=took_s,
                in_flight=self._in_flight,
                detail=detail_of(error, [self._copy.resource], self._keeper.broker.policy()),
            )
        except (RedisError, OSError) as outage:
            name = self._copy.resource
            logger.warning("A slot of %r is freed when its lease ends: %s", name, outage)
