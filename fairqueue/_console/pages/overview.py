"""The first screen: whether anything is late, for whom, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fairqueue._broker.stats import QueueStats, Stats
from fairqueue._console import words
from fairqueue._console.pages import queues
from fairqueue._console.visit import View, Visit, url
from fairqueue.monitoring._kept import misfits
from fairqueue.monitoring._lateness import lacks_worker
from fairqueue.monitoring._shards import half_paused
from fairqueue.monitoring._words import counted, listed

_QUEUES, _NOTES, _TROUBLES, _SHARED_QUEUES, _TENANTS = 8, 8, 3, 2, 6


class Note(NamedTuple):
    message: str
    link: str
    to: str


def _for_whom(late: dict[str, QueueStats]) -> str:
    if all(queue.late_tenants <= 1 for queue in late.values()):
        names = list(dict.fromkeys(str(queue.worst_tenant) for queue in late.values()))
        return f"for {' and '.join(names)}" if len(names) <= 2 else f"for {len(names):,} tenants"
    (name, first), *others = late.items()
    if others:
        return f"in {len(late):,} queues"
    return f"for {first.late_tenants:,} tenants in queue {name}"


def _headline(stats: Stats) -> tuple[str, str]:
    """A tone, and the answer in a few words."""
    if late := {name: queue for name, queue in stats.queues.items() if queue.late}:
        tone = min(map(words.tone, late.values()))
        return tone, f"Work is late {_for_whom(late)}"
    if stats.shards_down:
        return "bad", "Part of the store is down"
    if any(map(lacks_worker, stats.queues.values())):
        return "warn", "Nothing is late yet, but work has no worker"
    return "good", "Nothing is late"


def _nearest_to_late(stats: Stats) -> str | None:
    waiting = {name: it for name, it in stats.queues.items() if it.worst_tenant}
    parts = {name: queue.worst_age / queue.worst_alert_age for name, queue in waiting.items()}
    return max(parts, key=parts.__getitem__, default=None)


def _paused_tenants(stats: Stats) -> Iterator[Note]:
    held: Counter[str] = Counter()
    for queue in stats.queues.values():
        for name, tenant in queue.tenants.items():
            if tenant.held_by == "pause" and tenant.held and not queue.paused:
                held[name] += tenant.held
    if held:
        names = listed(repr(name) for name, _ in held.most_common())
        subject = f"Tenant {names} is" if len(held) == 1 else f"Tenants {names} are"
        message = f"{subject} paused, with {counted(held.total(), 'task')} waiting."
        yield Note(message, "See paused tenants", url("tenants", list="overridden"))


def _notes(visit: Visit, stats: Stats) -> Iterator[Note]:
    """What is not lateness, but may need someone."""
    store = visit.store
    if stats.dead:
        yield Note(
            f"The dead list has {counted(stats.dead, 'task')}.", "See dead tasks", url("dead")
        )
    yield from _paused_tenants(stats)
    unserved = tuple(name for name, queue in stats.queues.items() if not queue.workers)
    stock = store.shared(("stock", unserved), lambda: store.watch.stock_tasks(unserved))
    for name, queue in stats.queues.items():
        to = "See the queue", url("queue", name=name)
        if queue.paused:
            yield Note(f"Queue {name!r} is paused, and holds {counted(queue.held, 'task')}.", *to)
        if queue.paused_shards:
            yield Note(half_paused(name, queue), *to)
        if queue.shed_level:
            yield Note(f"Queue {name!r} is shedding new work, at level {queue.shed_level}.", *to)
        if stock.get(name):
            tasks = counted(stock[name], "task")
            yield Note(f"No worker takes in the {tasks} on the stock list of queue {name!r}.", *to)
    for name, resource in stats.resources.items():
        to = "See the resource", url("resource", name=name)
        if resource.breaker != "closed" or resource.pushed_back_for:
            state = "has pushed back" if resource.pushed_back_for else "has tripped its breaker"
            yield Note(f"Resource {name!r} {state}.", *to)
        if resource.stopped_keys:
            keys = counted(resource.stopped_keys, "key")
            yield Note(f"A pushback or a breaker has stopped {keys} of resource {name!r}.", *to)
    for message in misfits(stats):
        yield Note(message, "See workers", url("workers"))
    if len(stats.policies) > 1:
        yield Note("Processes disagree on the policy.", "See the policy", url("policy"))


def overview(visit: Visit) -> View:
    stats = visit.store.stats()
    ranked = queues.worst_first(stats)
    troubled = [name for name in ranked if queues.is_troubled(stats.queues[name])]
    active = [name for name in ranked if stats.queues[name].tenants]
    tone, headline = _headline(stats)
    notes = list(_notes(visit, stats))
    values = {
        "stats": stats,
        "tone": tone,
        "headline": headline,
        "nearest": _nearest_to_late(stats),
        "troubles": [queues.trouble(visit, stats, name) for name in troubled[:_TROUBLES]],
        "more_troubles": len(troubled[_TROUBLES:]),
        "notes": notes[:_NOTES],
        "more_notes": len(notes[_NOTES:]),
        "names": ranked[:_QUEUES],
        "shares": {
            name: visit.store.shares(name, stats.queues[name])[:_TENANTS]
            for name in active[:_SHARED_QUEUES]
        },
        "history": queues.history_of(visit, stats, ranked[0]) if ranked else None,
    }
    return View("overview.html", values)
