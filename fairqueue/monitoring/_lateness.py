"""Whether anyone should be woken, and what to tell them."""

from __future__ import annotations

from typing import Literal, NamedTuple

from fairqueue._broker.stats import LateCause, QueueStats, Stats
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
    return "Only that tenant is late." if queue.late else ""


def _holders(queue: QueueStats) -> str:
    causes = []
    if queue.waiting["order"] or queue.waiting["unique"]:
        causes.append("an earlier task of their key")
    if queue.waiting["resource"]:
        causes.append("a pushback or a breaker")
    return ", or by ".join([*causes, "rate, quota or pause"])


def _finding(name: str, queue: QueueStats, stock: int) -> Finding:
    severity: Severity = (
        "ok" if not queue.late else "ticket" if queue.late == "one_tenant" else "page"
    )
    if queue.oldest_tenant:
        text = (
            f"Queue {name!r} is {'late' if queue.late else 'not late'}: a task of tenant "
            f"{queue.oldest_tenant!r} has waited {span(queue.oldest_age)} "
            f"(alert_age is {span(queue.alert_age)}). {_cause(name, queue)}"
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
            f"{text.rstrip()} Its stock Celery list has {counted(stock, 'task')} of unknown age, "
            "and no fairqueue worker is there to take them in."
        )
    ages = queue.oldest_age, queue.alert_age
    return Finding(name, severity, queue.late, queue.oldest_tenant, *ages, text.rstrip())


def findings(stats: Stats, stock: dict[str, int]) -> list[Finding]:
    """One for each queue, the worst first."""
    found = (_finding(name, queue, stock.get(name, 0)) for name, queue in stats.queues.items())
    return sorted(found, key=lambda one: (-EXIT_CODES[one.severity], -one.oldest_age))
