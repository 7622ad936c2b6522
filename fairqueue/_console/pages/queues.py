"""The list of queues, and one queue."""

from __future__ import annotations

from typing import NamedTuple

from werkzeug.exceptions import BadRequest, NotFound

from fairqueue._broker import history
from fairqueue._broker.stats import QueueStats, Stats
from fairqueue._console.charts import RANGES, STEPS, Chart, charts
from fairqueue._console.store import ROWS, SHARED_S
from fairqueue._console.visit import View, Visit
from fairqueue._policy.explain import did_you_mean
from fairqueue.monitoring import _kept, _why
from fairqueue.monitoring._lateness import lacks_worker, worker_advice


class Trouble(NamedTuple):
    name: str
    queue: QueueStats
    # The other late tenants that the stats list, after the worst.
    others: list[str]
    why: str | None


class History(NamedTuple):
    queue: str
    range: str
    charts: list[Chart]
    ranges: tuple[str, ...] = tuple(RANGES)
    steps: int = STEPS


def is_troubled(queue: QueueStats) -> bool:
    return bool(queue.late) or lacks_worker(queue)


def worst_first(stats: Stats) -> list[str]:
    """The late, and then the busiest. Ages are left out, or the rows would keep changing places."""

    def place(name: str) -> tuple[bool, bool, float, bool]:
        it = stats.queues[name]
        return not it.late, not lacks_worker(it), -it.recent_seconds, not it.queued

    return sorted(stats.queues, key=place)


def trouble(visit: Visit, stats: Stats, name: str) -> Trouble:
    store, queue = visit.store, stats.queues[name]
    worst, why = queue.worst_tenant, None
    if not queue.workers:
        why = worker_advice(name, queue)
    elif worst and worst in queue.tenants:
        key = ("why", name, worst)
        told = store.shared(key, lambda: _why.reason(store.watch, name, queue, worst)).message
        why = told.replace(f"In queue {name!r}, {worst!r} has", f"{worst} has", 1)
    others = [tenant for tenant, it in queue.tenants.items() if it.late and tenant != worst]
    return Trouble(name, queue, others, why)


def history_of(visit: Visit, stats: Stats, name: str) -> History:
    chosen, broker, queue = visit.query.get("range", "10m"), visit.store.broker, stats.queues[name]
    if not (seconds := RANGES.get(chosen)):
        raise BadRequest(f"The range is one of {', '.join(RANGES)}, not {chosen!r}.")

    def draw() -> list[Chart]:
        if not queue.workers and queue.queued + queue.scheduled:
            history.sample(broker, name)
        samples = history.read(broker, name, seconds)
        return charts(samples, visit.now, seconds, queue.alert_age)

    kept_s = SHARED_S * max(1, seconds / 600)
    return History(name, chosen, visit.store.shared(("charts", name, chosen), draw, kept_s))


def queues(visit: Visit) -> View:
    stats = visit.store.stats()
    names = list(stats.queues)[visit.start : visit.start + ROWS]
    return View("queues.html", {"stats": stats, "names": names})


def queue(visit: Visit) -> View:
    name, stats = visit.required("name"), visit.store.stats()
    if not (figures := stats.queues.get(name)):
        hint = did_you_mean(name, stats.queues, "queues")
        raise NotFound(f"There is no fair queue {name!r}; {hint}")
    values = {
        "name": name,
        "queue": figures,
        "trouble": trouble(visit, stats, name) if is_troubled(figures) else None,
        "kept": _kept.summary(name, figures),
        "shares": visit.store.shares(name, figures),
        "history": history_of(visit, stats, name),
        "settings": visit.store.broker.policy()._queue(name).model_dump(mode="json"),
    }
    return View("queue.html", values)
