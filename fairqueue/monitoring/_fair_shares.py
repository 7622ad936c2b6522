"""Who got what part of a queue's worker time lately, what each is due, and why those differ."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from fairqueue._broker import records
from fairqueue._broker.asking import Survey, by_home
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape_once
from fairqueue._broker.stats import QueueStats, TenantStats
from fairqueue.monitoring._words import counted, span

# No tenant has this id, so it stands for all those that are not listed.
_OTHERS = ""
# A share that is this near to what is due, as a part of that, counts as equal.
_NEAR = 0.15
# Tasks that have waited this long are a backlog, however little time they need.
_STANDING_S = 5
# In place of no time at all, of which nothing could be a part.
_INSTANT_S = 1e-6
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


def max_min(
    demands: Mapping[str, float], weights: Mapping[str, float], whole: float
) -> dict[str, float]:
    """Divides by weight. What anyone does not want is divided among the rest in the same way."""
    left, weight_left, parts = whole, sum(weights[name] for name in demands), {}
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
        left = f" for another {span(tenant.held_for)}" if tenant.held_for >= 1 else ""
        return f"Held by its own rate or quota{left}"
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


def urgency(tenant: TenantStats) -> tuple[bool, bool]:
    """Sorts the late first, and then those whose work stands, which may have had no time at all."""
    return not tenant.late, not (tenant.held or tenant.oldest_age >= _STANDING_S)


def _backlog_s(queue: QueueStats, tenant: TenantStats) -> float:
    """The worker time that its queued tasks could use now, going by recent ones."""
    if not tenant.queued or obstacle(queue, tenant):
        return 0
    known = next((it for it in (tenant, queue) if it.recent_served and it.recent_seconds), None)
    return tenant.queued * known.recent_seconds / known.recent_served if known else math.inf


def _why(queue: QueueStats, tenant: TenantStats, got: float, due: float, demand: float) -> str:
    if words := obstacle(queue, tenant):
        return words
    if tenant.queued and queue.late == "stalled":
        return "No task is starting in this queue"
    is_above, is_below = got > due * (1 + _NEAR), got < due * (1 - _NEAR)
    is_standing = tenant.queued > 1 and tenant.oldest_age >= _STANDING_S
    if is_standing or (tenant.queued and demand > due * (1 + _NEAR)):
        if is_above:
            return "Wants more, and had slots that were spare"
        return (
            "Wants more, and has had less so far" if is_below else "Wants more, and gets its share"
        )
    if is_above:
        return "Had slots that were spare"
    if tenant.queued and (is_below or not got or tenant.late):
        return "Waits for its turn"
    if tenant.recent_refused:
        return f"Keeps up, but had {counted(tenant.recent_refused, 'call')} refused lately"
    return "Gets all that it asks for" if got or tenant.running else "Has nothing queued"


def _seconds(survey: Survey, name: str, tenants: list[str]) -> dict[str, float]:
    """Of worker time, in this minute and the one before."""
    homes, found = by_home(survey.broker, tenants), dict.fromkeys([*tenants, _OTHERS], 0.0)
    minute = survey.any(lambda shard: shard.read()[0]) // 60_000

    def add_from(shard: Broker) -> None:
        names = homes.get(shard, [])
        keys = (shard.keys.queue(name, "busy", str(at)) for at in (minute - 1, minute))
        _, *scores = shard.read(*(("ZMSCORE", key, "*", *map(escape_once, names)) for key in keys))
        whole, *own = (
            sum(float(it or 0) for it in two) / 1000 for two in zip(*scores, strict=True)
        )
        found.update(zip(names, own, strict=True))
        found[_OTHERS] += max(0, whole - sum(own))

    survey.each(add_from)
    return found


def _unlisted_weight(survey: Survey, name: str, queue: QueueStats) -> float:
    """Of the tenants that wait for slots, and that the stats do not list."""
    waiting = [tenant for tenant in queue.tenants.values() if tenant.queued]
    if len(waiting) >= queue.waiting_tenants:
        return 0
    line = records.survey_queue(survey, name)["main_line"] or {"weight": 0}
    return float(line["weight"] - sum(it.weight for it in waiting if not obstacle(queue, it)))


def fair_shares(broker: Broker, name: str, queue: QueueStats) -> list[Share]:
    """For each listed tenant: by `urgency`, and then those that got or are due the most.

    A tenant asks for the time that it got, and what its backlog could use. So one that sends in
    small bursts is not said to be due a whole share whenever a burst is waiting.
    """
    survey = Survey(broker)
    tenants, seconds = queue.tenants, _seconds(survey, name, list(queue.tenants))
    whole_s = sum(seconds.values()) or _INSTANT_S
    got = {tenant: own_s / whole_s for tenant, own_s in seconds.items()}
    demands = {one: got[one] + _backlog_s(queue, it) / whole_s for one, it in tenants.items()}
    weights = {tenant: figures.weight for tenant, figures in tenants.items()}
    if (weight := _unlisted_weight(survey, name, queue)) > 0:
        demands[_OTHERS], weights[_OTHERS] = math.inf, weight
    # If none of the others waits, they are due all that they got.
    due = max_min(demands, weights, 1 if weight > 0 else 1 - got[_OTHERS])
    shares = (
        Share(one, it, got[one], due[one], _why(queue, it, got[one], due[one], demands[one]))
        for one, it in tenants.items()
    )

    def place(it: Share) -> tuple[bool, bool, float, int, str]:
        return *urgency(it.figures), -max(it.got, it.due), -it.figures.queued, it.tenant

    return sorted(shares, key=place)
