"""Reads queues' and tenants' records, which `lua/records/` lists the fields of."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape, escape_once, unescape

# A field that a record lacks reads as 0, and so does every field of one that does not exist.
Record = defaultdict[str, Any]


def _parse(text: str | bytes) -> Record:
    fields = dict(json.loads(text))  # fakeredis writes an empty table as a list.
    return defaultdict(int, fields | dict(fields.pop("extra", ())))


def pairs(flat: Sequence[Any]) -> Iterator[tuple[str, int]]:
    """From name, number, name, number."""
    words = list(flat)
    for name, number in zip(words[::2], words[1::2], strict=True):
        yield unescape(name), int(float(number))


def read_queue(broker: Broker, queue: str) -> Record:
    return _parse(broker.run("describe", escape(queue))[0])


def read_tenants(broker: Broker, queue: str, tenants: Sequence[str]) -> list[Record]:
    ids = list(map(escape_once, tenants))
    found: list[Record] = []
    while len(found) < len(ids):
        found += map(_parse, broker.run("describe", escape(queue), *ids[len(found) :])[1:])
    return found


def queue_names(broker: Broker) -> list[str]:
    """Every queue that has had work within a day, or is paused."""
    names: set[bytes] = set()
    cursor = b"0"
    while True:
        _, (cursor, page) = broker.read(("ZSCAN", broker.keys.queues, cursor, "COUNT", 500))
        names.update(page[::2])
        if cursor == b"0":
            return sorted(map(unescape, names))


@dataclass
class QueueSnapshot:
    """One queue at one instant."""

    now_ms: int
    record: Record
    counts: Counter[str]
    # Of the tenants that go by the queue's age: how many are late, and since when the oldest wait.
    late: int
    oldest: dict[str, int]
    # The same for those that have an `alert_age` of their own, and when the first of them are late.
    own_late: int
    own_oldest: dict[str, int]
    late_at: dict[str, int]
    # Tasks that are due but that no worker has moved out of the schedule: how many, and the first.
    due_count: int
    due: list[tuple[str, int]]
    tenant_count: int
    shed: list[str]
    reports: int


def take_snapshot(broker: Broker, queue: str, late_age_ms: int, most: int) -> QueueSnapshot:
    found = json.loads(broker.run("inspect", escape(queue), late_age_ms, most))
    record, counts = _parse(found["record"]), Counter(dict(pairs(found["counts"])))
    counts.update(accepted=int(record["accepted"]), busy_ms=round(record["busy_us"] / 1000))
    if record["succeeded"]:
        counts["finished:succeeded"] += int(record["succeeded"])
    return QueueSnapshot(
        now_ms=int(found["now"]),
        record=record,
        counts=counts,
        late=found["late"],
        oldest=dict(pairs(found["oldest"])),
        own_late=found["own_late"],
        own_oldest=dict(pairs(found["own_oldest"])),
        late_at=dict(pairs(found["late_at"])),
        due_count=found["due_count"],
        due=list(pairs(found["due"])),
        tenant_count=found["tenant_count"],
        shed=list(map(unescape, found["shed"])),
        reports=found["reports"],
    )
