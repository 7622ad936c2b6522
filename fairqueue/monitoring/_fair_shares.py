"""Who got what part of a queue's worker time lately, what each is due, and why those differ."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from fairqueue._broker import records
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape_once
from fairqueue._broker.stats import QueueStats, TenantStats
from fairqueue.monitoring._words import span

# No tenant has this id, so it stands for all those that are not listed.
_OTHERS = ""
# A share that is this near to what is due, as a part of that, counts as equal.
_NEAR = 0.15
_WAITS = {
    "order": "Waits for earlier tasks of its own keys",
    "unique": "Waits for earlier copies of its own tasks",
    "member": "Its members are at member_max_running",
}


class Share(NamedTuple):
    tenant: str
    figures: TenantStats
    # Fractions of the worker time that the queue got in this minute and the one before.
    got: float
    due: float
    why: str


def max_min(demands: Mapping[str, float], weights: Mapping[str, float]) -> dict[str, float]:
    """Divides 1 by weight. What anyone does not want is divided among the rest in the same way."""
    left, weight_left, parts = 1.0, sum(weights[name] for name in demands), {}
    for name in sorted(demands, key=lambda name: demands[name] / weights[name]):
        parts[name] = min(demands[name], left * weights[name] / max(weight_left, weights[name]))
        left, weight_left = left - parts[name], weight_left - weights[name]
    return parts


def obstacle(queue: QueueStats, tenant: TenantStats) -> str | None:
    """In a few words, what keeps its queued tasks from starting, unless that is only its turn."""
    if not tenant.queued:
        return None
    if tenant.held_by == "pause":
        return "The queue is paused" if queue.paused else "Paused"
    if tenant.held_by:
        return f"Held by its own rate or quota for {span(tenant.held_for)}"
    if not queue.workers:
        return "No worker serves the queue"
    if tenant.at_max_running:
        return f"At its max_running of {tenant.running:,}"
    waits = [wait for wait in tenant.waits if wait.cause == "resource" or wait.cause in _WAITS]
    if sum(wait.tasks for wait in waits) < tenant.queued:
        return "The free slots are kept for others" if tenant.kept_back else None
    wait = max(waits, key=lambda wait: wait.tasks)
    if wait.cause != "resource":
        return _WAITS[wait.cause]
    key = f", key {wait.key}" if wait.key else ""
    return f"Waits for resource {wait.resource}{key}" if wait.resource else "Waits for resources"


def _wants_more(queue: QueueStats, tenant: TenantStats) -> bool:
    """A lone task that has only just come is no backlog."""
    is_backlog = tenant.queued > 1 or tenant.oldest_age >= 1
    return is_backlog and not obstacle(queue, tenant)


def _why(queue: QueueStats, tenant: TenantStats, got: float, due: float) -> str:
    if words := obstacle(queue, tenant):
        return words
    is_above, is_below = got > due * (1 + _NEAR), got < due * (1 - _NEAR)
    if not _wants_more(queue, tenant):
        if is_above:
            return "Used slots that nobody else wanted"
        return "Gets all that it asks for" if got or tenant.running else "Has no backlog"
    if queue.late == "stalled":
        return "No task is starting in this queue"
    if is_above:
        return "Has a backlog, and had more while others wanted less"
    if is_below:
        return "Has a backlog, and had less than it is due now"
    return "Has a backlog, and gets its share"


def _got(broker: Broker, name: str, tenants: list[str]) -> Counter[str]:
    minute, ids = broker.read()[0] // 60_000, ["*", *map(escape_once, tenants)]
    keys = (broker.keys.queue(name, "busy", str(at)) for at in (minute - 1, minute))
    _, *scores = broker.read(*(("ZMSCORE", key, *ids) for key in keys))
    whole, *own = (sum(float(it or 0) for it in pair) for pair in zip(*scores, strict=True))
    parts = zip([*tenants, _OTHERS], [*own, max(0, whole - sum(own))], strict=True)
    return Counter({tenant: min(1, part / whole) for tenant, part in parts if whole})


def fair_shares(broker: Broker, name: str, queue: QueueStats) -> list[Share]:
    """For each listed tenant: the late first, and then those that got or are due the most."""
    tenants, got = queue.tenants, _got(broker, name, list(queue.tenants))
    wanting = {tenant for tenant, figures in tenants.items() if _wants_more(queue, figures)}
    demands = {tenant: math.inf if tenant in wanting else got[tenant] for tenant in tenants}
    weights = {tenant: figures.weight for tenant, figures in tenants.items()}
    # Unless some of them wait, the others asked for little, and are due all that they got.
    demands[_OTHERS], weights[_OTHERS] = got[_OTHERS], max(1, sum(weights.values())) * 1000
    if sum(bool(figures.queued) for figures in tenants.values()) < queue.waiting_tenants:
        line = records.read_queue(broker, name)["main_line"] or {"weight": 0}
        if (weight := line["weight"] - sum(weights[tenant] for tenant in wanting)) > 0:
            demands[_OTHERS], weights[_OTHERS] = math.inf, weight
    due = max_min(demands, weights)
    shares = (
        Share(tenant, it, got[tenant], due[tenant], _why(queue, it, got[tenant], due[tenant]))
        for tenant, it in tenants.items()
    )
    return sorted(shares, key=lambda it: (not it.figures.late, -max(it.got, it.due), it.tenant))
