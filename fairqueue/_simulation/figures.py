"""The figures of a replay, for each tenant and for groups of them."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from fairqueue._policy.fields import NEVER
from fairqueue._policy.model import Policy
from fairqueue._simulation.plan import Fate, Pool
from fairqueue._simulation.results import Figures, Idle, Run, Waits
from fairqueue._simulation.trace import Task, Trace


def _by_work(trace: Trace) -> list[tuple[str, int]]:
    work_us: Counter[str] = Counter()
    for task in trace.tasks:
        work_us[task.tenant] += task.duration_us
    return sorted(work_us.items(), key=lambda pair: (-pair[1], pair[0]))


def heavy_tenants(trace: Trace) -> list[str]:
    tenants, work_us = zip(*_by_work(trace), strict=True)
    so_far = list(itertools.accumulate(work_us))
    return list(tenants[: bisect.bisect_left(so_far, so_far[-1] / 2) + 1])


def _contended_us(pairs: list[tuple[Task, Fate]]) -> list[int]:
    """For each task, how much of its run fell while two or more tenants had tasks waiting."""
    waits = [(task, fate) for task, fate in pairs if fate.at_us > task.sent_us]
    changes = [(task.sent_us, 1, task.tenant) for task, _ in waits]
    changes += [(fate.at_us, -1, task.tenant) for task, fate in waits]
    waiting: Counter[str] = Counter()
    # At each change: its time, the contended time before it, and whether tenants contend after it.
    marks = [(0, 0, False)]
    for at_us, change, tenant in sorted(changes):
        waiting[tenant] += change
        if not waiting[tenant]:
            del waiting[tenant]
        since_us, total_us, was_contended = marks[-1]
        if was_contended != (len(waiting) > 1):
            marks.append((at_us, total_us + (at_us - since_us) * was_contended, not was_contended))

    def until(at_us: int) -> int:
        since_us, total_us, is_contended = marks[bisect.bisect_left(marks, (at_us + 1,)) - 1]
        return total_us + (at_us - since_us) * is_contended

    return [
        until(fate.at_us + task.duration_us) - until(fate.at_us) if fate.outcome == "ran" else 0
        for task, fate in pairs
    ]


def _waits(waits_us: Iterable[int]) -> Waits | None:
    ordered = sorted(waits_us)
    if not ordered:
        return None
    percents = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
    ranks = {name: math.ceil(len(ordered) * p / 100) - 1 for name, p in percents.items()}
    mean = round(sum(ordered) / len(ordered)) / 1e6
    return Waits(mean=mean, **{name: ordered[rank] / 1e6 for name, rank in ranks.items()})


def _idle_us(pairs: list[tuple[Task, Fate]], pool: Pool) -> int:
    # Each is a time, and what it adds to the tasks that wait and to those that run.
    changes: list[tuple[int, int, int]] = []
    for task, fate in pairs:
        if task.queue in pool.queues:
            changes += (task.sent_us, 1, 0), (fate.at_us, -1, 0)
            if fate.outcome == "ran":
                changes += (fate.at_us, 0, 1), (fate.at_us + task.duration_us, 0, -1)
    idle_us = since_us = waiting = running = 0
    for at_us, more_waiting, more_running in sorted(changes):
        idle_us += (at_us - since_us) * min(waiting, pool.slots - running)
        since_us, waiting, running = at_us, waiting + more_waiting, running + more_running
    return idle_us


def _past_alert_age(pairs: list[tuple[Task, Fate]], policy: Policy) -> list[bool]:
    @functools.cache
    def alert_age_s(queue: str, tenant: str) -> float:
        # A stock list knows no tenants.
        own = policy._tenant(tenant).alert_age if policy._queue(queue).enabled else None
        return math.inf if own == NEVER else float(own or policy._queue(queue)._late_after_s)

    return [(f.at_us - t.sent_us) / 1e6 > alert_age_s(t.queue, t.tenant) for t, f in pairs]


class Tally:
    """The fates of one replay, from which it gives the figures of any of the tasks."""

    def __init__(self, trace: Trace, fates: list[Fate], policy: Policy, pools: list[Pool]) -> None:
        self._trace, self._pools = trace, pools
        self._pairs = list(zip(trace.tasks, fates, strict=True))
        self._contended_us = _contended_us(self._pairs)
        self._is_past_alert_age = _past_alert_age(self._pairs, policy)
        ran = [(task, fate) for task, fate in self._pairs if fate.outcome == "ran"]
        self._all_busy_us = sum(task.duration_us for task, _ in ran)
        self._all_contended_us = sum(self._contended_us)
        self._makespan_us = max((fate.at_us + task.duration_us for task, fate in ran), default=0)
        self._places: dict[str, list[int]] = defaultdict(list)
        for index, task in enumerate(trace.tasks):
            self._places[task.tenant].append(index)

    def mean_wait_us(self, indexes: list[int]) -> float | None:
        pairs = (self._pairs[index] for index in indexes)
        waits_us = [fate.at_us - task.sent_us for task, fate in pairs if fate.outcome == "ran"]
        return sum(waits_us) / len(waits_us) if waits_us else None

    def of_tasks(self, indexes: list[int]) -> Figures:
        pairs = [self._pairs[index] for index in indexes]
        outcomes = Counter(fate.outcome for _, fate in pairs)
        ran = [(task, fate) for task, fate in pairs if fate.outcome == "ran"]
        refused = {why: n for why, n in sorted(outcomes.items()) if why not in ("ran", "expired")}
        busy_us = sum(task.duration_us for task, _ in ran)
        own_us, all_us = sum(self._contended_us[i] for i in indexes), self._all_contended_us
        return Figures(
            tasks=len(indexes),
            ran=len(ran),
            refused=sum(refused.values()),
            refused_by=refused,
            expired=outcomes["expired"],
            past_alert_age=sum(self._is_past_alert_age[index] for index in indexes),
            wait=_waits(fate.at_us - task.sent_us for task, fate in ran),
            worker_seconds=busy_us / 1e6,
            share=round(busy_us / (self._all_busy_us or 1), 6),
            contended_share=round(own_us / all_us, 6) if all_us else None,
        )

    def of_tenants(self, tenants: Iterable[str]) -> Figures:
        return self.of_tasks([index for tenant in tenants for index in self._places[tenant]])

    def run(self, name: str) -> Run:
        tenants = [tenant for tenant, _ in _by_work(self._trace)]
        heavy = len(heavy_tenants(self._trace))
        groups = {"all": tenants, "heavy": tenants[:heavy], "light": tenants[heavy:]}
        slots = sum(pool.slots for pool in self._pools)
        slot_us = self._makespan_us * slots or 1
        idle_us = sum(_idle_us(self._pairs, pool) for pool in self._pools)
        return Run(
            name=name,
            slots=slots,
            makespan=self._makespan_us / 1e6,
            utilization=round(self._all_busy_us / slot_us, 6),
            idle=Idle(
                slot_seconds=idle_us / 1e6, share=round(idle_us / self._span_us() / slots, 6)
            ),
            groups={group: self.of_tenants(names) for group, names in groups.items()},
            tenants={tenant: self.of_tenants([tenant]) for tenant in tenants},
        )

    def _span_us(self) -> int:
        """A task may still wait, and then expire, after the last run has ended."""
        return max(1, self._makespan_us, *(fate.at_us for _, fate in self._pairs))
