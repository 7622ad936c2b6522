"""The leases that a worker holds, and the calls that start and end them in the broker."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from redis import RedisError

from fairqueue._broker import leasing
from fairqueue._broker.figures import Figures
from fairqueue._broker.leasing import CALL_LEASES, Ending, Fetched, Keeping, QueueList
from fairqueue._broker.worker_calls import WorkerCalls
from fairqueue._celery.worker.alarm import Alarm
from fairqueue._celery.worker.lease import Lease

# A task that runs for less than this costs the worker less than fetching it does.
_BRIEF_S = 0.001


class Stock(NamedTuple):
    """At one moment: of the leases numbered below `number`, the worker held those in `ids`."""

    number: int
    ids: frozenset[str]


class HeldLeases:
    """Every lease that the broker may still count as this worker's.

    A lease stays here until the broker has heard of its end, or has said that it lapsed.

    Only the consumer's thread adds leases. A pool's thread may end one, and the heartbeat's
    thread may send endings and forget leases. There is no lock, because Celery ends leases from
    its signal handlers too: each change is one atomic operation, and loops run over copies.
    """

    def __init__(
        self, calls: WorkerCalls, alarm: Alarm, on_reports: Callable[[list[str]], None]
    ) -> None:
        self.figures = Figures()
        self.worker_id = calls.worker_id
        # When Celery last cancelled a task here.
        self.interrupted_at = -math.inf
        self._calls, self._alarm, self._on_reports = calls, alarm, on_reports
        self._by_id: dict[str, Lease] = {}
        # Those that take a slot, and those that Celery holds back for a rate limit of its own.
        self._busy: set[Lease] = set()
        self._parked: set[Lease] = set()
        # The names of the tasks whose last run here was brief.
        self._brief_names: set[str] = set()
        # Endings that the broker has not heard of. The thread that pops one must send it.
        self._endings: deque[Ending] = deque()
        # The number in the next lease's id, and the same as of the last fetch that has returned.
        # The consumer's thread writes them.
        self._next_number = self._settled_number = 0

    def __len__(self) -> int:
        return len(self._by_id)

    def snapshot(self) -> list[Lease]:
        return list(self._by_id.copy().values())

    @property
    def busy_count(self) -> int:
        return len(self._busy)

    def has_brief_task(self, since: float) -> bool:
        """Whether one started after this time, and the last run of its name was brief."""
        return bool(self._brief_names) and any(
            lease.started_at > since and lease.stored.name in self._brief_names
            for lease in self._busy.copy()
        )

    @property
    def parked_count(self) -> int:
        return len(self._parked)

    @property
    def has_endings(self) -> bool:
        return bool(self._endings)

    def fetch(
        self,
        free: int,
        queues: QueueList | list[str],
        *,
        strict: bool,
        keeping: Keeping | None = None,
    ) -> tuple[Fetched, list[Lease]]:
        """Sends the waiting endings, and takes up to `free` new leases, in one call."""
        endings, number = self._pop_endings(), self._next_number
        ids = [leasing.lease_id(self.worker_id, number + offset) for offset in range(free)]
        if free:
            self._next_number += free
        try:
            fetched = self._calls.fetch(
                number, free, queues, endings, strict=strict, keeping=keeping
            )
        except BaseException:
            # If only the reply was lost, the broker has granted the new leases. Give them back.
            self._endings.extend(endings + [Ending(lease_id, "unstarted") for lease_id in ids])
            raise
        for ending in endings:
            self._by_id.pop(ending.lease_id, None)
        if fetched.reporting:
            self._on_reports(fetched.reporting)
        pairs, policy = zip(ids, fetched.tasks, strict=False), self._calls.broker.policy()
        leases = [Lease(*pair, policy, self._on_end) for pair in pairs]
        for lease in leases:
            self._by_id[lease.id] = lease
            self._busy.add(lease)
            self.figures.note_start(lease.stored, fetched.now_ms)
        if free:
            self._settled_number = self._next_number
        return fetched, leases

    def take_stock(self) -> Stock:
        number = self._settled_number  # It must be read first.
        return Stock(number, frozenset(self._by_id.copy()))

    def give_back_unknown(self, in_broker: Iterable[str], before: Stock) -> None:
        """Ends leases that a fetch granted after this worker had given up on it."""
        for lease_id in in_broker:
            if lease_id not in before.ids and int(leasing.number_of(lease_id)) < before.number:
                self._endings.append(Ending(lease_id, "unstarted"))
                self._alarm.ring()

    def count_run(self, lease: Lease, running_us: int) -> None:
        more_us, lease.counted_us = running_us - lease.counted_us, max(running_us, lease.counted_us)
        self.figures.note_busy(lease.stored, more_us)

    def send_endings(self, older_than_s: float = 0) -> None:
        """For when the consumer's thread is blocked or stopped, and so makes no fetch."""
        while waiting := self._endings.copy():
            oldest = self._by_id.get(waiting[0].lease_id)
            if oldest and time.monotonic() - oldest.ended_at < older_than_s:
                return
            self.fetch(0, [], strict=False)

    def forget(self, lease: Lease) -> bool:
        """Drops a lease that has lapsed in the broker. Returns whether it was still here."""
        return self._by_id.pop(lease.id, None) is not None

    def give_back_unstarted(self) -> None:
        for lease in self.snapshot():
            if not lease.started_at:
                lease.end("unstarted")

    def park(self, lease: Lease) -> None:
        """Frees the slot of a task that Celery holds back. If the worker dies, it is run again."""
        self._busy.discard(lease)
        self._parked.add(lease)
        self._set_repeatable(lease, True)
        self._alarm.ring()

    def start(self, lease_id: str) -> Lease | None:
        """Marks a lease as started, and returns it, unless it has gone back to the broker."""
        lease = self._by_id.get(lease_id)
        if lease and lease in self._parked:
            self._set_repeatable(lease, lease.acks_late)
        if lease is None or lease.ending:
            return None
        lease.started_at = time.monotonic()
        self._parked.discard(lease)
        self._busy.add(lease)
        return lease

    def _set_repeatable(self, lease: Lease, repeatable: bool) -> None:
        with contextlib.suppress(RedisError, OSError):
            if self._calls.set_repeatable(lease.id, repeatable):
                return
        lease.end("unstarted")

    def _pop_endings(self) -> list[Ending]:
        endings: list[Ending] = []
        try:
            while len(endings) < CALL_LEASES and self._endings:
                endings.append(self._endings.popleft())
        except IndexError:
            pass  # Another thread took the last one.
        return endings

    def _on_end(self, lease: Lease) -> None:
        assert lease.ending
        if lease.ending.outcome == "interrupted":
            self.interrupted_at = lease.ended_at
        if lease.own_time_s < _BRIEF_S:
            self._brief_names.add(lease.stored.name)
        else:
            self._brief_names.discard(lease.stored.name)
        self.count_run(lease, lease.ending.took_us)
        self.figures.note_end(lease.stored, lease.ending.outcome, lease.ending.took_us)
        self._endings.append(lease.ending)
        self._busy.discard(lease)
        self._parked.discard(lease)
        self._alarm.ring()
