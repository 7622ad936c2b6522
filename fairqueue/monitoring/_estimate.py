"""About when a waiting task will start, if the load stays as it is.

Each thing that paces the task gives a time, and the latest counts.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fairqueue._broker.finding import Standing
from fairqueue._broker.history import Sample
from fairqueue._broker.names import escape
from fairqueue._broker.records import Record
from fairqueue._broker.resource_figures import of_copy
from fairqueue._broker.resources import CopyState
from fairqueue._broker.stats import QueueStats, TenantStats
from fairqueue._policy.model import TenantPolicy
from fairqueue._policy.units import Rate

# With fewer tasks than this, the scheduler's own running estimate is better than their mean.
_ENOUGH_TASKS = 5
# A slot that is really free takes a task sooner than this.
_PICK_UP_S = 0.5


class Surroundings(NamedTuple):
    """A task's queue and tenant, as figures and as records, and the copies that it needs."""

    queue: QueueStats
    tenant: TenantStats
    settings: TenantPolicy
    queue_record: Record
    tenant_record: Record
    copies: dict[str, CopyState]
    # The queue's last minute if its workers serve other queues too, and else None.
    shared_history: list[Sample] | None
    # `adaptive_lifo` serves the tenant's newest task first now.
    is_newest_first: bool
    # In words, a copy that it needs and whose shard is down.
    lost_copy: str | None = None


def _task_seconds(figures: QueueStats | TenantStats, record: Record) -> float:
    """0 if no task has ended yet."""
    if figures.recent_served >= _ENOUGH_TASKS and figures.recent_seconds:
        return figures.recent_seconds / figures.recent_served
    return float(record["estimate_us"]) / 1e6


def _open_slots(around: Surroundings) -> tuple[float, int]:
    """How many slots the queue can count on, and how many of them are free now."""
    queue, history, line = around.queue, around.shared_history, around.queue_record["main_line"]
    slots = max(1, queue.slots - queue.kept_idle_slots)
    free = max(0, slots - queue.running)
    if history is None or not (free and line and line["count"] and queue.oldest_age > _PICK_UP_S):
        return slots, free
    # Work that could start does not, so other queues have the slots that look free.
    had = [queue.running, *(one.running for one in history if one.oldest_age > _PICK_UP_S)]
    return min(slots, max(1, sum(had)) / len(had)), 0


def _slots_of_tenant(around: Surroundings, open_slots: float) -> float:
    """How many it gets: by weight among those that wait, or what it has lately had if more."""
    queue, tenant = around.queue, around.tenant
    line = around.queue_record["main_line"] or {"weight": 0, "running": 0}
    weight, running = line["weight"], line["running"]
    if not around.tenant_record["is_in_main_line"]:
        weight, running = weight + tenant.weight, running + tenant.running
    # Tenants that can start nothing more keep the slots that they have, and want no others.
    contested = max(min(1, open_slots), open_slots - max(0, queue.running - running))
    slots = contested * tenant.weight / max(weight, tenant.weight)
    if tenant.recent_served >= _ENOUGH_TASKS and queue.recent_seconds:
        slots = max(slots, open_slots * tenant.recent_seconds / queue.recent_seconds)
    most = around.settings.max_running
    return float(min(slots, most if isinstance(most, int) else queue.slots) or 1)


def _for_slot(task: Standing, around: Surroundings, own_s: float, any_s: float) -> float:
    (open_slots, free), position = _open_slots(around), task.position or 0
    if task.turn + position < free and not around.tenant.at_max_running:
        return 0
    first_turn_s = (task.turn + 1) * any_s / (open_slots + 1)
    if around.tenant.at_max_running:
        first_turn_s = own_s / (around.tenant.running + 1)
    return first_turn_s + position * own_s / _slots_of_tenant(around, open_slots)


def _for_copies(task: Standing, around: Surroundings, own_s: float) -> Iterator[float]:
    amounts = task.stored.flow.get("tokens", {}) if task.stored.flow else {}
    for name, copy in around.copies.items():
        figures, weight = of_copy(copy), around.tenant.weight
        tokens = amounts.get(escape(name), 0)
        gaps_s = (
            own_s / figures.limit if figures.limit else 0,
            1 / figures.rate if figures.rate else 0,
            tokens / figures.tokens if figures.tokens else 0,
        )
        turns = task.in_strand + (0.5 if task.waits_at else 0)
        debt_s = figures.token_debt / figures.tokens if figures.tokens else 0
        stop_s = max(figures.pushed_back_for, debt_s)
        yield stop_s + turns * max(gaps_s) * max(1, copy.state.get("weight", 0) / weight)


def _for_own_limits(task: Standing, around: Surroundings, own_s: float) -> Iterator[float]:
    settings, position = around.settings, task.position or 0
    if task.lane[2:] in ("order", "unique"):
        yield (task.in_strand + (1 if task.lane.startswith("h:") else 0.5)) * own_s
    if task.stored.member and isinstance(most := settings.member_max_running, int):
        yield (task.in_member + (0.5 if task.lane == "h:member" else 0)) * own_s / most
    if around.tenant.held_by == "rate":
        rate = settings.rate
        each_s = task.stored.cost * rate.period_s / rate.count if isinstance(rate, Rate) else 0
        yield around.tenant.held_for + position * each_s


def starts_in(task: Standing, around: Surroundings) -> float | None:
    """None if that is up to a person or a breaker, or if no task has shown how long one takes."""
    queue, tenant = around.queue, around.tenant
    is_broken = around.lost_copy or any(
        one.account or of_copy(one).breaker != "closed" for one in around.copies.values()
    )
    if queue.paused or tenant.held_by == "pause" or not queue.workers or is_broken:
        return None
    if around.is_newest_first and task.state != "scheduled":
        return None
    due_in_s = max(0, task.due_ms - task.now_ms) / 1000
    if task.state == "scheduled":
        if not tenant.queued:
            return due_in_s
        task = task._replace(position=tenant.queued)
    any_s = _task_seconds(queue, around.queue_record)
    own_s = _task_seconds(tenant, around.tenant_record) or any_s
    if not own_s:
        return None
    return max(
        due_in_s,
        _for_slot(task, around, own_s, any_s or own_s),
        *_for_copies(task, around, own_s),
        *_for_own_limits(task, around, own_s),
    )
