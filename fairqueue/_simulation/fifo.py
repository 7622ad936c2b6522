"""The baseline: each pool runs its tasks oldest first, with no limits and no tenants."""

from __future__ import annotations

import heapq

from fairqueue._simulation.plan import Fate, Pool
from fairqueue._simulation.trace import Trace


def replay_fifo(trace: Trace, pools: list[Pool]) -> list[Fate]:
    # For each queue, a heap of the times at which its pool's slots come free.
    free_at: dict[str, list[int]] = {}
    for pool in pools:
        free_at.update(dict.fromkeys(pool.queues, [0] * min(pool.slots, len(trace.tasks))))
    fates = []
    for task in trace.tasks:
        starts_us = max(task.sent_us, free_at[task.queue][0])
        if task.deadline_us is not None and starts_us > task.sent_us + task.deadline_us:
            fates.append(Fate("expired", task.sent_us + task.deadline_us))
        else:
            heapq.heapreplace(free_at[task.queue], starts_us + task.duration_us)
            fates.append(Fate("ran", starts_us))
    return fates
