"""Whether anyone should be woken, and what to tell them."""

from __future__ import annotations

from typing import Literal, NamedTuple

from fairqueue._broker.stats import LateCause, QueueStats, Stats, TenantStats
from fairqueue.monitoring import _kept
from fairqueue.monitoring._words import counted, span

Severity = Literal["ok", "ticket", "page"]
EXIT_CODES: dict[Severity, int] = {"ok": 0, "ticket": 1, "page": 2}


class Finding(NamedTuple):
    queue: str
    severity: Severity
    cause: LateCause | None
    tenant: str | None
    oldest_age: float
    alert_age: float
    message: str


def lacks_worker(queue: QueueStats) -> bool:
    return not queue.workers and (queue.oldest_age > 0 or queue.queued > queue.held)


def worker_advice(name: str, queue: QueueStats) -> str:
    start = "`fairqueue fleet`" if queue.patient else f"`celery worker` for {name!r}"
    return (
        f"No fairqueue worker serves it: start {start}. If one is running, its app lacks "
        "`FairQueue(app)`, and cannot see these tasks."
    )


def _cause(name: str, queue: QueueStats) -> str:
    if lacks_worker(queue):
        return worker_advice(name, queue)
    if queue.late == "stalled":
        return (
            f"It is not moving: no task has started for {span(queue.stalled_for)}, with "
            f"{queue.running:,} running on {counted(queue.slots, 'slot')}."
        )
    if queue.late == "many_tenants":
        return f"{queue.late_tenants:,} tenants are late."
    if queue.late == "own_alert_age":
        return "Only that tenant is late, but an alert_age of its own makes that a page."
    return "Only that tenant is late." if queue.late else ""


def _wants_a_kept_slot(tenant: TenantStats) -> bool:
    """Tasks that wait for a key or a resource could not use one."""
    waiting = (wait.tasks for wait in tenant.waits if wait.cause not in ("debounce", "pushback"))
    return tenant.kept_back and tenant.queued > sum(waiting)


def _obstacles(name: str, queue: QueueStats) -> str:
    """What keeps late work from slots that may be free."""
    if not (queue.late and queue.workers):
        return ""
    text, worst = "", queue.tenants.get(queue.worst_tenant or "")
    if worst and worst.at_max_running:
        text = f" {queue.worst_tenant!r} is at its own max_running, with {worst.running:,} running."
    late = [tenant for tenant in queue.tenants.values() if tenant.late]
    # Late tenants that are not listed may be waiting for them.
    is_to_blame = len(late) < queue.late_tenants or any(map(_wants_a_kept_slot, late))
    if queue.kept_idle_slots and is_to_blame:
        text += f" {_kept.idle_slots(name, queue)}."
    return text


def _bound(queue: QueueStats) -> str:
    """The age that the worst tenant is judged by, and whose that is."""
    tenant, age = queue.tenants.get(queue.worst_tenant or ""), span(queue.worst_alert_age)
    own = tenant.alert_age if tenant else None
    if own == queue.worst_alert_age or queue.late == "own_alert_age":
        return f"its own alert_age is {age}"
    if not queue.workers and (own or queue.worst_alert_age != queue.alert_age):
        return f"with no worker, any work is late from {age}"
    return f"alert_age is {age}"


def _holders(queue: QueueStats) -> str:
    causes = []
    if queue.waiting["order"] or queue.waiting["unique"]:
        causes.append("an earlier task of their key")
    if queue.waiting["resource"]:
        causes.append("a pushback or a breaker")
    if queue.waiting["member"]:
        causes.append("member_max_running")
    return ", or by ".join([*causes, "rate, quota or pause"])


def _finding(name: str, queue: QueueStats, stock: int) -> Finding:
    severity: Severity = (
        "ok" if not queue.late else "ticket" if queue.late == "one_tenant" else "page"
    )
    if queue.worst_tenant:
        text = (
            f"Queue {name!r} is {'late' if queue.late else 'not late'}: a task of tenant "
            f"{queue.worst_tenant!r} has waited {span(queue.worst_age)} "
            f"({_bound(queue)}). {_cause(name, queue)}{_obstacles(name, queue)}"
        )
    elif queue.oldest_tenant:
        text = (
            f"Queue {name!r} is not late: a task of tenant {queue.oldest_tenant!r} has waited "
            f'{span(queue.oldest_age)}, but its alert_age is "never".'
        )
    elif queue.queued > queue.held:
        text = f"Queue {name!r} has work that has just arrived. {_cause(name, queue)}"
    elif queue.paused:
        text = f"Queue {name!r} is paused, and holds {counted(queue.held, 'task')}."
    elif queue.held:
        text = f"Queue {name!r} holds {counted(queue.held, 'task')} by {_holders(queue)}."
    else:
        text = f"Queue {name!r} has no task waiting."
    if stock and not queue.workers:
        text = (
            f"{text.rstrip()} Celery's broker has {counted(stock, 'task')} of unknown age for it, "
            "and no fairqueue worker is there to take them in."
        )
    ages = queue.worst_age, queue.worst_alert_age
    return Finding(name, severity, queue.late, queue.worst_tenant, *ages, text.rstrip())


def findings(stats: Stats, stock: dict[str, int]) -> list[Finding]:
    """One for each queue, the worst first."""
    found = (_finding(name, queue, stock.get(name, 0)) for name, queue in stats.queues.items())
    return sorted(found, key=lambda one: (-EXIT_CODES[one.severity], -one.oldest_age))
