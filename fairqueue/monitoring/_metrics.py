"""The broker's figures as Prometheus metric families."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from fairqueue._broker.stats import LateCause, QueueStats, Stats

# Each table gives, by a metric's name, its field in the stats and its help.
_QUEUE_GAUGES = {
    "oldest_age_seconds": ("oldest_age", "How long the oldest task that is not held has been due."),
    "queued_tasks": ("queued", "Tasks that are due and have not started, held ones included."),
    "alert_age_seconds": ("alert_age", "The age from which the queue is late."),
    "worst_age_seconds": ("worst_age", "The age of the work that is latest, or nearest to late."),
    "worst_alert_age_seconds": ("worst_alert_age", "The age from which that work is late."),
    "late_tenants": ("late_tenants", "Tenants whose oldest task is past alert_age."),
    "never_late_tenants": ("never_late_tenants", "Waiting tenants whose alert_age is never."),
    "stalled_seconds": ("stalled_for", "How long work has waited with no task starting."),
    "waiting_tenants": ("waiting_tenants", "Tenants with queued tasks."),
    "held_tasks": ("held", "Queued tasks that wait on their own limit, key or pause, with no age."),
    "scheduled_tasks": ("scheduled", "Tasks that are not yet due."),
    "running_tasks": ("running", "Tasks under a lease."),
    "queued_bytes": ("queued_bytes", "The size of queued and scheduled tasks."),
    "slots": ("slots", "Slots of the live workers that serve the queue."),
    "kept_slots": ("kept_slots", "The queue's headroom and reservations together."),
    "kept_idle_slots": ("kept_idle_slots", "Free slots that only a task with a claim may take."),
    "missing_slots": ("missing_slots", "How many more live slots the queue's reservations need."),
    "workers": ("workers", "Live workers that serve the queue."),
    "paused": ("paused", "1 if the queue is paused."),
    "shed_level": ("shed_level", "The most classes of importance that any tenant has shed."),
}
_QUEUE_COUNTERS = {
    "accepted_tasks": ("totals.accepted", "Tasks that were accepted."),
    "merged_calls": ("totals.merged", "Calls that were merged into a waiting task."),
    "worker_seconds": ("totals.worker_seconds", "Time that tasks have run."),
    "expired_tasks": ("totals.expired", "Tasks dropped past their deadline or max_wait."),
    "revoked_tasks": ("totals.revoked", "Tasks that were revoked or purged."),
    "dead_tasks": ("totals.dead", "Tasks put on the dead list."),
    "redelivered_tasks": ("totals.redelivered", "Tasks put back after their worker was lost."),
    "ejected_tasks": (
        "totals.ejected",
        "Tasks given back to the broker, or to another store.",
    ),
    "evicted_tasks": ("totals.evicted", "Accepted tasks that Redis evicted."),
}
_HISTOGRAMS = {
    "wait_seconds": ("totals.wait", "Time from being due to starting."),
    "run_seconds": ("totals.run", "Time from starting to ending."),
}
_TENANT_GAUGES = {
    "tenant_oldest_age_seconds": ("oldest_age", "How long the tenant's oldest task has been due."),
    "tenant_queued_tasks": ("queued", "The tenant's queued tasks, held ones included."),
    "tenant_held_tasks": ("held", "The tenant's tasks that wait on its own limit, key or pause."),
    "tenant_running_tasks": ("running", "The tenant's running tasks."),
    "tenant_weight": ("weight", "The tenant's weight."),
    "tenant_recent_worker_seconds": ("recent_seconds", "Its run time in the last five minutes."),
    "tenant_recent_refusals": ("recent_refused", "Its refusals in the last five minutes."),
}
_RESERVATION_GAUGES = {
    "reservation_slots": ("slots", "Slots kept for newcomers, a plan or a tenant."),
    "reservation_wanted_slots": ("wanted", "Those of them that have to stay free now."),
}
# A policy may reserve slots for every customer.
_MOST_RESERVATIONS = 200
_RESOURCE_GAUGES = {
    "resource_in_use": ("in_use", "Holders of the resource, over all its keys."),
    "resource_most_in_use": ("most_in_use", "Holders of its busiest key, or of its shared copy."),
    "resource_limit": ("limit", "The most holders allowed now, for each key."),
    "resource_waiting_callers": ("waiting_callers", "Callers of fq.slot in the waiting rooms."),
    "resource_starts_per_second": ("rate", "The most starts allowed now, for each key."),
    "resource_tokens_per_second": ("tokens", "The most tokens allowed now, for each key."),
    "resource_pushed_back_seconds": ("pushed_back_for", "What is left of the shared Pushback."),
    "resource_busy_keys": ("busy_keys", "Keys that are held or waited for."),
    "resource_stopped_keys": ("stopped_keys", "Keys that are pushed back or have an open breaker."),
    "resource_held_tenants": ("held_tenants", "Tenants that the shared copy holds back alone."),
}
# These are there from 0, since increase() misses the first step of a series that is born at 1.
_OUTCOMES = ("succeeded", "failed", "timed_out", "retried", "ignored", "lapsed")
_REASONS = (
    *("rate", "quota", "tenant_full", "member_full", "queue_full", "queue_bytes"),
    *("overloaded", "broker_full", "cost", "message_size"),
)
_SPLIT_COUNTERS = {
    "served_tasks": ("totals.finished", "Tasks that ran, by how they ended.", "outcome", _OUTCOMES),
    "refusals": ("totals.refused", "Publishes that were refused.", "reason", _REASONS),
    "dry_run_refusals": ("totals.would_refuse", "What dry_run let pass.", "reason", _REASONS[:2]),
}

Labels = tuple[str, ...]


def _spelt(found: re.Match[str]) -> str:
    char = found[0]
    if char != "\\" and char.isprintable():
        return char
    code = ord(char)
    return (
        f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}" if code < 65536 else f"\\U{code:08x}"
    )


def _label(name: str) -> str:
    """Spells out what the text format would leave raw. No two names give the same label."""
    return re.sub(r"[^ -~\n]|\\(?=[xuU])", _spelt, name)


def _family(
    kind: Any, name: str, text: str, labels: Labels, rows: Iterable[tuple[Labels, Any]]
) -> Metric:
    family = kind(f"fairqueue_{name}", text, labels=labels)
    for names, value in rows:
        if kind is HistogramMetricFamily:
            family.add_metric([*map(_label, names)], [*value.buckets.items()], value.sum)
        elif value is not None:
            family.add_metric([*map(_label, names)], float(value))
    return family  # type: ignore[no-any-return]


def _table(
    kind: Any, table: Mapping[str, tuple[str, str]], labels: Labels, rows: Mapping[Any, Any]
) -> Iterator[Metric]:
    for name, (field, text) in table.items():
        read = attrgetter(field)
        yield _family(kind, name, text, labels, ((key, read(row)) for key, row in rows.items()))


def _gauge(name: str, text: str, labels: Labels, rows: Iterable[tuple[Labels, Any]]) -> Metric:
    return _family(GaugeMetricFamily, name, text, labels, rows)


def up(is_up: bool) -> Metric:
    return _gauge("up", "1 if Redis was read. At 0 there is no other metric.", (), [((), is_up)])


def _counters(queues: Mapping[tuple[str], QueueStats]) -> Iterator[Metric]:
    yield from _table(CounterMetricFamily, _QUEUE_COUNTERS, ("queue",), queues)
    for name, (field, text, label, usual) in _SPLIT_COUNTERS.items():
        counts = {key: dict.fromkeys(usual, 0) | attrgetter(field)(q) for key, q in queues.items()}
        rows = (((*key, part), n) for key, parts in counts.items() for part, n in parts.items())
        yield _family(CounterMetricFamily, name, text, ("queue", label), rows)
    yield from _table(HistogramMetricFamily, _HISTOGRAMS, ("queue",), queues)


def families(stats: Stats, stock: Mapping[str, int]) -> Iterator[Metric]:
    queues = {(name,): queue for name, queue in stats.queues.items()}
    yield from _table(GaugeMetricFamily, _QUEUE_GAUGES, ("queue",), queues)
    yield _gauge(
        "late",
        "1 for the cause of a late queue. one_tenant is a ticket, and the others are a page.",
        ("queue", "cause"),
        (((*key, c), q.late == c) for key, q in queues.items() for c in get_args(LateCause)),
    )
    yield _gauge(
        "waiting_tasks",
        "Tasks that wait for a key, a resource, their member's cap, a debounce or a pushback.",
        ("queue", "cause"),
        (((*key, cause), n) for key, q in queues.items() for cause, n in q.waiting.items()),
    )
    yield _gauge(
        "stock_tasks",
        "Tasks in Celery's broker that no worker has taken in yet.",
        ("queue",),
        (((name,), count) for name, count in stock.items()),
    )
    # A sum that lacked a shard would fall and then jump, and rate() would count all of it as new.
    yield from _counters({} if stats.shards_down else queues)
    tenants = {(*key, name): t for key, q in queues.items() for name, t in q.tenants.items()}
    yield from _table(GaugeMetricFamily, _TENANT_GAUGES, ("queue", "tenant"), tenants)
    yield _gauge(
        "tenant_alert_age_seconds",
        "The tenant's own alert_age, if it has one. Never is +Inf.",
        ("queue", "tenant"),
        ((key, math.inf if t.alert_age == "never" else t.alert_age) for key, t in tenants.items()),
    )
    reservations = {
        (name, one.kind, one.name or ""): one
        for name, queue in stats.queues.items()
        for one in [it for it in queue.reservations if it.queue == name][:_MOST_RESERVATIONS]
    }
    labels = ("queue", "kind", "name")
    yield from _table(GaugeMetricFamily, _RESERVATION_GAUGES, labels, reservations)
    resources = {(name,): resource for name, resource in stats.resources.items()}
    yield from _table(GaugeMetricFamily, _RESOURCE_GAUGES, ("resource",), resources)
    states = ("closed", "open", "half_open")
    yield _gauge(
        "resource_breaker",
        "1 for the state that the shared copy's breaker is in.",
        ("resource", "state"),
        (((*key, state), r.breaker == state) for key, r in resources.items() for state in states),
    )
    yield _gauge("dead_list_tasks", "Tasks on the dead list now.", (), [((), stats.dead)])
    yield _gauge("policies", "Different policies in use.", (), [((), len(stats.policies))])
    yield _gauge(
        "shards", "The store's shards, or 0 if it is no Cluster.", (), [((), stats.shards)]
    )
    down = [((), len(stats.shards_down))]
    yield _gauge(
        "shards_down", "Shards that did not answer. Above 0 there is no counter.", (), down
    )
