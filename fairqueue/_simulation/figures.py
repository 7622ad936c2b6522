"""The figures of a replay, for each tenant and for groups of them. Times are seconds."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from pydantic import BaseModel

from fairqueue._simulation.plan import Fate
from fairqueue._simulation.trace import Task, Trace


class Waits(BaseModel):
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class Figures(BaseModel):
    tasks: int
    ran: int
    refused: int
    refused_by: dict[str, int]
    expired: int
    # The waits of the tasks that ran, or None if none did.
    wait: Waits | None
    worker_seconds: float
    share: float
    # The share of worker time while two or more tenants had tasks waiting; None if they never did.
    contended_share: float | None


class Run(BaseModel):
    name: str
    slots: int
    makespan: float
    utilization: float
    groups: dict[str, Figures]
    tenants: dict[str, Figures]


class Simulation(BaseModel):
    tasks: int
    span: float
    # The fewest tenants that bring half of the work. The others are light.
    heavy_tenants: list[str]
    # FIFO, and then each policy.
    runs: list[Run]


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


def measure(name: str, trace: Trace, fates: list[Fate], slots: int) -> Run:
    pairs = list(zip(trace.tasks, fates, strict=True))
    contended_us = _contended_us(pairs)
    all_ran = [(task, fate) for task, fate in pairs if fate.outcome == "ran"]
    all_busy_us, all_contended_us = sum(t.duration_us for t, _ in all_ran), sum(contended_us)
    places: dict[str, list[int]] = defaultdict(list)
    for index, task in enumerate(trace.tasks):
        places[task.tenant].append(index)

    def figures(tenants: Iterable[str]) -> Figures:
        indexes = [index for tenant in tenants for index in places[tenant]]
        outcomes = Counter(fates[index].outcome for index in indexes)
        ran = [pairs[index] for index in indexes if fates[index].outcome == "ran"]
        refused = {why: n for why, n in sorted(outcomes.items()) if why not in ("ran", "expired")}
        busy_us = sum(task.duration_us for task, _ in ran)
        own_us = sum(contended_us[index] for index in indexes)
        return Figures(
            tasks=len(indexes),
            ran=len(ran),
            refused=sum(refused.values()),
            refused_by=refused,
            expired=outcomes["expired"],
            wait=_waits(fate.at_us - task.sent_us for task, fate in ran),
            worker_seconds=busy_us / 1e6,
            share=round(busy_us / (all_busy_us or 1), 6),
            contended_share=round(own_us / all_contended_us, 6) if all_contended_us else None,
        )

    tenants, heavy = [tenant for tenant, _ in _by_work(trace)], len(heavy_tenants(trace))
    groups = {"all": tenants, "heavy": tenants[:heavy], "light": tenants[heavy:]}
    makespan_us = max((fate.at_us + task.duration_us for task, fate in all_ran), default=0)
    return Run(
        name=name,
        slots=slots,
        makespan=makespan_us / 1e6,
        utilization=round(all_busy_us / (makespan_us * slots or 1), 6),
        groups={group: figures(members) for group, members in groups.items()},
        tenants={tenant: figures([tenant]) for tenant in tenants},
    )
