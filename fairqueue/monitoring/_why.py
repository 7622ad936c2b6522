"""What a tenant's work waits for, in a sentence."""

from __future__ import annotations

from typing import NamedTuple

from fairqueue._broker.stats import RECENT_MINUTES, QueueStats, ResourceStats, Stats, TenantStats
from fairqueue._policy.model import TenantPolicy
from fairqueue._policy.units import Quota, Rate
from fairqueue.monitoring._lateness import worker_advice
from fairqueue.monitoring._words import counted, span


class Reason(NamedTuple):
    queue: str
    waits_for: str
    message: str


def _own_limit(tenant: TenantStats, settings: TenantPolicy) -> str:
    limits = {"rate": settings.rate, "quota": settings.quota}
    named = [f"{key} of {it}" for key, it in limits.items() if isinstance(it, Rate | Quota)]
    return f"its own {' or '.join(named) or 'rate'}; the next can start in {span(tenant.held_for)}."


def _closed(resource: ResourceStats) -> str | None:
    if resource.breaker != "closed":
        return f"whose breaker is {resource.breaker.replace('_', ' ')}"
    if resource.pushed_back_for:
        return f"which has pushed back for another {span(resource.pushed_back_for)}"
    if resource.limit and resource.in_use >= resource.limit:
        return f"which is full ({resource.in_use} of {resource.limit} in use)"
    return None


def _resource_wait(stats: Stats, tenant: TenantStats, has_free_slot: bool) -> str | None:
    for name in tenant.resources:
        if resource := stats.resources.get(name):
            if state := _closed(resource):
                return f"resource {name!r}, {state}."
            if resource.rate and has_free_slot:
                return f"resource {name!r}, which allows {resource.rate:.3g} starts a second."
        elif name.startswith("~") and has_free_slot:
            return f"the fleet-wide rate_limit of task {name[1:]!r}."
    return None


def _for_slot(queue: QueueStats, tenant: TenantStats) -> tuple[str, str]:
    running = f"{queue.running:,} running on {counted(queue.slots, 'slot')}"
    if queue.late == "stalled":
        return "stalled", f"a slot: no task has started for {span(queue.stalled_for)} ({running})."
    others = queue.waiting_tenants - 1
    rivals = f"{counted(others, 'other tenant')} waiting" if others > 0 else "nobody else waiting"
    using = f"{tenant.running:,} of {queue.slots:,}"
    share = f"it is using {using}, at weight {tenant.weight:g}, with {rivals}."
    if tenant.queued > queue.slots:
        return "own_backlog", f"slots, behind its own backlog: {share}"
    return "slot", f"a free slot: {share}"


def _obstacle(
    stats: Stats, name: str, tenant: TenantStats, settings: TenantPolicy
) -> tuple[str, str]:
    queue = stats.queues[name]
    if queue.paused:
        return "queue_pause", "the queue to be resumed (`fairqueue resume --queue`)."
    if tenant.held_by == "pause":
        return "tenant_pause", "the tenant to be resumed (`fairqueue resume --tenant`)."
    if tenant.held_by:
        return "rate", _own_limit(tenant, settings)
    if not queue.workers:
        return "worker", f"a worker. {worker_advice(name, queue)}"
    if tenant.at_max_running:
        return "max_running", f"its own tasks to end: it is at its max_running of {tenant.running}."
    if obstacle := _resource_wait(stats, tenant, queue.running < queue.slots):
        return "resource", obstacle
    return _for_slot(queue, tenant)


def _reason(stats: Stats, name: str, tenant_id: str, settings: TenantPolicy) -> Reason:
    tenant, subject = stats.queues[name].tenants[tenant_id], f"In queue {name!r}, {tenant_id!r} has"
    if tenant.queued:
        kind, obstacle = _obstacle(stats, name, tenant, settings)
        age = f" (the oldest for {span(tenant.oldest_age)})" if tenant.oldest_age else ""
        text = f"{subject} {counted(tenant.queued, 'task')}{age} waiting for {obstacle}"
    elif tenant.scheduled:
        kind, text = "schedule", f"{subject} {counted(tenant.scheduled, 'task')} not yet due."
    else:
        kind, text = "nothing", f"{subject} nothing waiting, and {tenant.running:,} running."
    if tenant.recent_refused:
        refused = counted(tenant.recent_refused, "refusal")
        text += f" It had {refused} in the last {RECENT_MINUTES} minutes."
    if tenant.shed_level:
        text += f" Its new work is being shed, at level {tenant.shed_level}."
    return Reason(name, kind, text)


def reasons(stats: Stats, tenant: str, settings: TenantPolicy) -> list[Reason]:
    """One for each queue in which the tenant has work, or lately had some."""
    queues = (name for name, queue in stats.queues.items() if tenant in queue.tenants)
    return [_reason(stats, name, tenant, settings) for name in queues]
