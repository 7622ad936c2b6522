"""Each tenant's share of worker time, and the share that its weight would give it."""

from __future__ import annotations

from collections import Counter, deque

from fairqueue._broker.stats import QueueStats

# Fractions of one queue's worker time, by tenant.
Shares = dict[str, float]


def recent_shares(queue: QueueStats) -> Shares:
    total = queue.recent_seconds
    return {name: min(1, t.recent_seconds / total) for name, t in queue.tenants.items() if total}


def weighted_shares(queue: QueueStats) -> Shares:
    """Among tenants that want slots now. Empty if some of those are not listed."""
    listed = sum(1 for tenant in queue.tenants.values() if tenant.queued)
    if listed < queue.waiting_tenants:
        return {}
    weights = {
        name: t.weight for name, t in queue.tenants.items() if t.queued > t.held or t.running
    }
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


class LiveShares:
    """Shares between the last few readings of a queue, so that a new weight shows at once."""

    def __init__(self, readings: int) -> None:
        self._last: QueueStats | None = None
        self._gains: deque[tuple[float, dict[str, float]]] = deque(maxlen=readings)

    def update(self, queue: QueueStats) -> Shares:
        last, self._last = self._last, queue
        if last:
            gains = {
                name: tenant.recent_seconds - last.tenants[name].recent_seconds
                for name, tenant in queue.tenants.items()
                if name in last.tenants
            }
            whole = queue.recent_seconds - last.recent_seconds
            # The recent figures drop when their oldest minute expires. Such a reading is skipped.
            if min([whole, *gains.values()]) >= 0:
                self._gains.append((whole, gains))
        if not self._gains:
            return recent_shares(queue)
        total, sums = sum(whole for whole, _ in self._gains), Counter[str]()
        for _, gains in self._gains:
            sums.update(gains)
        return {name: min(1, gain / total) for name, gain in sums.items() if total}
