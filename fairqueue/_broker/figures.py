"""Histograms and recent figures. A worker sums its own, and sends them with its heartbeat."""

from __future__ import annotations

import bisect
import contextlib
import json
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from fairqueue._broker.broker import Broker
from fairqueue._broker.leasing import RETURNS, Outcome
from fairqueue._broker.names import escape
from fairqueue._broker.tasks import StoredTask

BUCKETS_MS = (5, 25, 100, 250, 1000, 2500, 10000, 30000, 60000, 300000, 1800000)
_BUCKET_NAMES = (*map(str, BUCKETS_MS), "inf")
_NOT_SERVED = RETURNS | {"revoked", "undecodable"}
_TENANTS_A_CALL = 200
# If Redis is away for long, the oldest notes go.
_MOST_NOTES = 100_000


@dataclass
class _Sums:
    counts: Counter[str] = field(default_factory=Counter)
    served: Counter[str] = field(default_factory=Counter)
    busy_us: Counter[str] = field(default_factory=Counter)


class Figures:
    """Any thread may add to it or send it. The account of tasks does not depend on it."""

    def __init__(self) -> None:
        # Queue, tenant, the figure's name, and microseconds.
        self._notes: deque[tuple[str, str, str, int]] = deque(maxlen=_MOST_NOTES)

    def note_start(self, task: StoredTask, now_ms: int) -> None:
        self._notes.append((task.queue, task.tenant, "wait", max(0, now_ms - task.due_ms) * 1000))

    def note_busy(self, task: StoredTask, more_us: int) -> None:
        if more_us > 0:
            self._notes.append((task.queue, task.tenant, "busy", more_us))

    def note_end(self, task: StoredTask, outcome: Outcome, took_us: int) -> None:
        if took_us:
            self._notes.append((task.queue, task.tenant, "run", took_us))
        if outcome not in _NOT_SERVED:
            self._notes.append((task.queue, task.tenant, "served", 0))

    def send(self, broker: Broker, down: Container[int] = ()) -> None:
        """What a failed call carried is lost, since a repeat could count it twice.

        So is what belongs to a shard that is `down`.
        """
        by_place: dict[tuple[Broker, str], _Sums] = defaultdict(_Sums)
        for queue, tenant, figure, amount_us in self._take_notes():
            sums = by_place[place := (broker.of_tenant(tenant), queue)]
            if figure == "served":
                sums.served[tenant] += 1
            elif figure == "busy":
                sums.busy_us[tenant] += amount_us
            else:
                bucket = _BUCKET_NAMES[bisect.bisect_left(BUCKETS_MS, amount_us / 1000)]
                sums.counts[f"{figure}:{bucket}"] += 1
                sums.counts[f"{figure}_ms"] += amount_us
            if len(sums.served) + len(sums.busy_us) >= _TENANTS_A_CALL:
                _send(*place, by_place.pop(place), down)
        for place, sums in by_place.items():
            _send(*place, sums, down)

    def _take_notes(self) -> Iterator[tuple[str, str, str, int]]:
        with contextlib.suppress(IndexError):  # Another thread took the last one.
            for _ in range(len(self._notes)):
                yield self._notes.popleft()


def _send(broker: Broker, queue: str, sums: _Sums, down: Container[int]) -> None:
    if broker.number in down:
        return
    figures = {
        "counts": {k: round(n / 1000) if k.endswith("_ms") else n for k, n in sums.counts.items()},
        "served": {escape(tenant): count for tenant, count in sums.served.items()},
        "busy": {escape(t): round(us / 1000) for t, us in sums.busy_us.items() if us > 500},
    }
    broker.run("add_figures", escape(queue), json.dumps(figures), repeatable=False)
