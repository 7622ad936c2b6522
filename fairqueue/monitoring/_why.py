"""What a tenant's work waits for, in plain sentences."""

from __future__ import annotations

from typing import Any, NamedTuple

from fairqueue._broker.asking import shards_down
from fairqueue._broker.client import UNREACHABLE
from fairqueue._broker.names import Copy
from fairqueue._broker.resources import CopyState
from fairqueue._broker.stats import RECENT_MINUTES, QueueStats, TenantStats, Wait
from fairqueue._policy.model import TenantPolicy
from fairqueue._policy.units import Quota, Rate
from fairqueue.monitoring import _kept, _obstacles, _shards
from fairqueue.monitoring._lateness import worker_advice
from fairqueue.monitoring._watch import Watch
from fairqueue.monitoring._words import counted, span

_SCHEDULED = ("debounce", "pushback")
_SLOTS = ("slot", "own_backlog", "kept_slots", "stalled", "max_running")


class Reason(NamedTuple):
    """What a tenant's work in one queue waits for."""

    queue: str
    waits_for: str
    message: str
    # The tenant's `waits` and `members`, as the stats have them.
    waits: list[dict[str, Any]]
    members: list[dict[str, Any]]


class _Part(NamedTuple):
    """Some of a tenant's tasks, and what they wait for."""

    waits_for: str
    words: str
    tasks: int
    is_held: bool = False
    # It sums up the keys that no other part names.
    is_rest: bool = False


def _own_limit(tenant: TenantStats, settings: TenantPolicy) -> str:
    limits = {"rate": settings.rate, "quota": settings.quota}
    named = [f"{key} of {it}" for key, it in limits.items() if isinstance(it, Rate | Quota)]
    return f"its own {' or '.join(named) or 'rate'}; the next can start in {span(tenant.held_for)}."


def _resource_wait(
    tenant: TenantStats, copies: dict[Copy, CopyState], has_free_slot: bool
) -> str | None:
    """For tasks that no fetch has found their resource closed for yet, or that are in layout 1."""
    closed = [
        _obstacles.closed_copy(name, copy, is_paced=has_free_slot)
        for name, copy in copies.items()
        if not name.key
    ]
    closed += map(_obstacles.rate_limit, tenant.resources if has_free_slot else ())
    return next(filter(None, closed), None)


def for_slot(name: str, queue: QueueStats, tenant: TenantStats, tasks: int) -> tuple[str, str]:
    running = f"{queue.running:,} running on {counted(queue.slots, 'slot')}"
    kept = f" {_kept.idle_slots(name, queue)}." if tenant.kept_back else ""
    if queue.late == "stalled":
        stall = f"no task has started for {span(queue.stalled_for)} ({running})"
        return "stalled", f"a slot: {stall}.{kept}"
    others = queue.waiting_tenants - 1
    rivals = f"{counted(others, 'other tenant')} waiting" if others > 0 else "nobody else waiting"
    busy = f"{min(queue.running, queue.slots):,} of {counted(queue.slots, 'slot')}"
    busy += " is busy" if queue.slots == 1 else " are busy"
    own = f"the tenant has {tenant.running:,}, at weight {tenant.weight:g}"
    share = f"{busy}, and {own}, with {rivals}."
    if kept:
        return "kept_slots", f"a slot that is not kept: {share}{kept}"
    if tasks > queue.slots:
        return "own_backlog", f"slots, behind its own backlog: {share}"
    return "slot", f"a free slot: {share}"


def stop_of_all(
    name: str, queue: QueueStats, tenant: TenantStats, settings: TenantPolicy
) -> tuple[str, str] | None:
    """What lets none of the tenant's queued tasks start."""
    if queue.paused:
        return "queue_pause", "the queue to be resumed (`fairqueue resume --queue`)."
    if tenant.held_by == "pause" and queue.paused_shards:
        return (
            "queue_pause",
            f"the queue or the tenant to be resumed. {_shards.half_paused(name, queue)}",
        )
    if tenant.held_by == "pause":
        return "tenant_pause", "the tenant to be resumed (`fairqueue resume --tenant`)."
    if tenant.held_by:
        return "rate", _own_limit(tenant, settings)
    if not queue.workers:
        return "worker", f"a worker. {worker_advice(name, queue)}"
    if tenant.at_max_running:
        return "max_running", f"its own tasks to end: it is at its max_running of {tenant.running}."
    return None


def _queued_parts(
    watch: Watch, name: str, queue: QueueStats, tenant_id: str, settings: TenantPolicy
) -> list[_Part]:
    """What matters most comes first: work that ages, a resource, and then the most tasks."""
    tenant = queue.tenants[tenant_id]
    down: list[int] = []
    try:
        copies = watch.copies(tenant_id, tenant, name)
    except UNREACHABLE:
        if not (down := shards_down(watch.broker)):
            raise
        copies = {}

    def words_for(wait: Wait) -> str:
        if wait.cause == "member":
            return _obstacles.of_member(wait, tenant_id, settings.member_max_running)
        lost = wait.resource and _shards.lost_copy(
            watch.broker, Copy(wait.resource, wait.key), down
        )
        return lost or _obstacles.of_wait(wait, copies)

    parts = [
        _Part(
            wait.cause,
            words_for(wait),
            wait.tasks,
            wait.held,
            is_rest=not (wait.resource or wait.ahead or wait.member),
        )
        for wait in tenant.waits
        if wait.cause not in _SCHEDULED
    ]
    if (free := tenant.queued - sum(part.tasks for part in parts)) > 0:
        has_free_slot = queue.running < queue.slots and not tenant.kept_back
        if not parts and (words := _resource_wait(tenant, copies, has_free_slot)):
            parts.append(_Part("resource", words, free))
        else:
            parts.append(_Part(*for_slot(name, queue, tenant, free), free))
    return sorted(parts, key=lambda it: (it.is_held, it.waits_for != "resource", -it.tasks))


def _told(parts: list[_Part], age_s: float) -> str:
    age = f" (the oldest for {span(age_s)})" if age_s else ""
    tasks = counted(sum(part.tasks for part in parts), "task")
    if len(parts) == 1:
        return f"{tasks}{age} waiting for {parts[0].words}"
    parts = sorted(parts, key=lambda it: it.is_rest)
    lines = (f"\n  {p.tasks:,}{' held,' if p.is_held else ''} for {p.words}" for p in parts)
    return f"{tasks}{age} waiting:{''.join(lines)}"


def _turns(tenant: TenantStats) -> str | None:
    """Which members wait behind their colleagues, or behind the tasks that have no member."""
    ready = [member for member in tenant.members if not member.at_max_running]
    if not ready or (tenant.member_count < 2 and ready[0].queued == tenant.queued):
        return None
    listed = ", ".join(
        f"{member.name!r} ({member.queued:,} queued for {span(member.oldest_age)}, "
        f"{member.running:,} running)"
        for member in ready
    )
    return (
        f"Its time is split equally among its members ({tenant.member_count:,} with work), and "
        f"tasks with no member count as one. Waiting longest for a turn: {listed}."
    )


def _own_age(queue: QueueStats, tenant: TenantStats) -> str | None:
    if not (tenant.alert_age and tenant.oldest_age):
        return None
    if tenant.late:
        return f"That is late: its own alert_age is {span(float(tenant.alert_age))}."
    if not queue.workers:
        return None  # The queue's age holds then too.
    age = '"never"' if tenant.alert_age == "never" else span(tenant.alert_age)
    return f"That is not late: its own alert_age is {age}."


def reason(watch: Watch, name: str, queue: QueueStats, tenant_id: str) -> Reason:
    tenant, subject = queue.tenants[tenant_id], f"In queue {name!r}, {tenant_id!r} has"
    parts = []
    if tenant.queued:
        settings = watch.settings(tenant_id)
        if stop := stop_of_all(name, queue, tenant, settings):
            parts = [_Part(*stop, tenant.queued)]
        else:
            parts = _queued_parts(watch, name, queue, tenant_id, settings)
    parts += [
        _Part(wait.cause, _obstacles.of_wait(wait, {}), wait.tasks)
        for wait in tenant.waits
        if wait.cause in _SCHEDULED
    ]
    if parts:
        kind, text = parts[0].waits_for, f"{subject} {_told(parts, tenant.oldest_age)}"
    elif tenant.scheduled:
        kind, text = "schedule", f"{subject} {counted(tenant.scheduled, 'task')} not yet due."
    else:
        kind, text = "nothing", f"{subject} nothing waiting, and {tenant.running:,} running."
    notes = [own_age] if (own_age := _own_age(queue, tenant)) else []
    if any(part.waits_for in _SLOTS for part in parts) and (turns := _turns(tenant)):
        notes.append(turns)
    if tenant.recent_refused:
        refused = counted(tenant.recent_refused, "refusal")
        notes.append(f"It had {refused} in the last {RECENT_MINUTES} minutes.")
    if tenant.shed_level:
        notes.append(f"Its new work is being shed, at level {tenant.shed_level}.")
    text = ("\n" if len(parts) > 1 or tenant.members else " ").join([text, *notes])
    waits = [wait.model_dump() for wait in tenant.waits]
    return Reason(name, kind, text, waits, [member.model_dump() for member in tenant.members])


def reasons(watch: Watch, tenant: str) -> list[Reason]:
    """One for each queue in which the tenant has work, or lately had some."""
    stats = watch.stats(most=1, named=[tenant])
    _shards.require_tenant(watch.broker, stats, tenant)
    queues = stats.queues
    return [reason(watch, name, q, tenant) for name, q in queues.items() if tenant in q.tenants]
