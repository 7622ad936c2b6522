"""Who runs, who waits and who is refused. It never blocks, so threads and event loops share it."""

from __future__ import annotations

import random
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fairqueue._control import CoDel, Controller, Outcome, Sample
from fairqueue._errors import Overloaded
from fairqueue._policy.units import Importance

_CAUSES = ("no_slot", "standing_queue", "room_full", "timeout")
# It keeps no state, so forked processes do not all draw the same numbers.
_jitter = random.SystemRandom()


@dataclass(frozen=True, kw_only=True)
class GuardStats:
    """One process's guard at one moment. `admitted` and `refused` count from its start."""

    limit: int
    in_flight: int
    waiting: int
    overloaded: bool
    admitted: int
    refused: dict[str, int]


@dataclass(eq=False)
class Permit:
    """One request's place: in the waiting room, and then in a slot."""

    importance: Importance
    wake: Callable[[], object]
    since_s: float  # When it arrived, and then when it started.
    state: Literal["waiting", "running", "refused", "left"] = "waiting"
    in_flight: int = 0


def overloaded() -> Overloaded:
    # The spread keeps refused clients from coming back as one herd.
    return Overloaded("this web process is overloaded", retry_after=_jitter.uniform(1, 3))


class RouteLimiter:
    """Between calls, nobody waits while a slot is free."""

    def __init__(
        self,
        *,
        max_limit: int,
        controller: Controller | None,
        slow_s: float | None,
        codel: CoDel,
        waiting_room: int,
        max_wait_s: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._max_limit = max_limit
        self._controller = controller
        self._slow_s = slow_s
        self._codel = codel
        self._waiting_room = waiting_room
        self._max_wait_s = max_wait_s
        self._clock = clock
        self._lock = threading.Lock()
        # Each is an ordered set, oldest first.
        self._normal: OrderedDict[Permit, None] = OrderedDict()
        self._interactive: OrderedDict[Permit, None] = OrderedDict()
        self._unsampled: OrderedDict[Permit, None] = OrderedDict()
        self._unanswered: set[Permit] = set()
        self._in_flight = 0
        self._admitted = 0
        self._refused = dict.fromkeys(_CAUSES, 0)

    def enter(self, importance: Importance, wake: Callable[[], object]) -> Permit:
        """`wake` is called, under the lock, if the permit has to wait and then stops waiting."""
        with self._lock:
            now = self._settle()
            permit = Permit(importance, wake, now)
            if self._has_slot():
                self._start(permit, now)
            elif importance == "bulk":
                self._refuse(permit, "no_slot")
            elif importance == "normal" and self._codel.overloaded(now):
                self._refuse(permit, "standing_queue")
            elif self._waiting < self._waiting_room:
                self._line(permit)[permit] = None
            elif importance == "interactive" and self._normal:
                self._shed(next(iter(self._normal)), "room_full")
                self._interactive[permit] = None
            else:
                self._refuse(permit, "room_full")
            return permit

    def poll(self, permit: Permit) -> float | None:
        """How long a waiter may sleep before it polls again, or None if its wait is over."""
        with self._lock:
            now = self._settle()
            if permit.state != "waiting":
                return None
            # Waiters are the only timer: with every slot stuck, nothing else would shed them.
            return min(0.05, permit.since_s + self._max_wait_s - now)

    def answered(self, permit: Permit, status: int) -> None:
        """The response has begun. That ends its latency, though its body still holds the slot."""
        # Errors are often quick, and a refusal by the view says nothing about this process.
        outcome: Outcome = "success" if status < 400 else "dropped" if status == 504 else "ignored"
        with self._lock:
            self._unanswered.discard(permit)
            self._sample(permit, outcome, self._clock())
            self._settle()

    def leave(self, permit: Permit) -> None:
        """Give up whatever the permit holds. A second call does nothing."""
        with self._lock:
            if permit.state == "running":
                self._in_flight -= 1
                self._unanswered.discard(permit)
                self._unsampled.pop(permit, None)
            elif permit.state == "waiting":
                del self._line(permit)[permit]
            permit.state = "left"
            self._settle()

    def stats(self) -> GuardStats:
        with self._lock:
            return GuardStats(
                limit=self._limit,
                in_flight=self._in_flight,
                waiting=self._waiting,
                overloaded=self._codel.overloaded(self._clock()),
                admitted=self._admitted,
                refused=dict(self._refused),
            )

    @property
    def _limit(self) -> int:
        return self._controller.limit if self._controller else self._max_limit

    @property
    def _probing(self) -> bool:
        return self._controller is not None and self._controller.probing

    @property
    def _load(self) -> int:
        # A few open streams would fill a probe's small limit, and the probe could never end.
        return len(self._unanswered) if self._probing else self._in_flight

    @property
    def _waiting(self) -> int:
        return len(self._normal) + len(self._interactive)

    def _has_slot(self) -> bool:
        return self._load < self._limit and self._in_flight < self._max_limit

    def _line(self, permit: Permit) -> OrderedDict[Permit, None]:
        return self._interactive if permit.importance == "interactive" else self._normal

    def _settle(self) -> float:
        """Bring everything up to the present, and return that time."""
        now = self._clock()
        while self._slow_s and self._unsampled:
            oldest = next(iter(self._unsampled))
            if now - oldest.since_s <= self._slow_s:
                break
            self._sample(oldest, "dropped", now)
        self._observe_wait(now)
        self._shed_stale(now)
        while self._waiting and self._has_slot():
            line = self._interactive or self._normal
            permit, _ = line.popitem(last=self._codel.overloaded(now))
            self._start(permit, now)
            permit.wake()
        self._observe_wait(now)
        return now

    def _observe_wait(self, now: float) -> None:
        # The oldest waiter, not the one served: newest-first makes served waits look short.
        heads = [next(iter(line)).since_s for line in (self._normal, self._interactive) if line]
        # A queue behind a probe is the guard's own doing, and no sign of overload.
        self._codel.observe(0 if self._probing else now - min(heads, default=now), now)

    def _shed_stale(self, now: float) -> None:
        for line in (self._normal, self._interactive):
            while line:
                oldest = next(iter(line))
                if now >= oldest.since_s + self._max_wait_s:
                    self._shed(oldest, "timeout")
                elif line is self._normal and self._codel.should_shed(now - oldest.since_s, now):
                    self._shed(oldest, "standing_queue")
                else:
                    break

    def _start(self, permit: Permit, now: float) -> None:
        permit.state, permit.since_s, permit.in_flight = "running", now, self._load + 1
        self._in_flight += 1
        self._admitted += 1
        self._unanswered.add(permit)
        self._unsampled[permit] = None

    def _sample(self, permit: Permit, outcome: Outcome, now: float) -> None:
        if permit in self._unsampled:
            del self._unsampled[permit]
            if self._controller:
                latency_s = now - permit.since_s
                self._controller.observe(Sample(outcome, latency_s, permit.in_flight, now))

    def _refuse(self, permit: Permit, cause: str) -> None:
        permit.state = "refused"
        self._refused[cause] += 1

    def _shed(self, permit: Permit, cause: str) -> None:
        del self._line(permit)[permit]
        self._refuse(permit, cause)
        permit.wake()
