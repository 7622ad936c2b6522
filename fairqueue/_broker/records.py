"""Reads queues' and tenants' records, which `lua/records/` lists the fields of."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from fairqueue._broker import sums
from fairqueue._broker.asking import Survey, ask_all, by_home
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


def scored(flat: Sequence[bytes]) -> list[tuple[float, bytes]]:
    """A sorted set's reply WITHSCORES, as pairs that sort as the set does."""
    return list(zip(map(float, flat[1::2]), flat[::2], strict=True))


def read_queue(broker: Broker, queue: str) -> Record:
    parts = ask_all(broker, lambda shard: _parse(shard.run("describe", escape(queue))[0]))
    return sums.of_records(parts)


def survey_queue(survey: Survey, queue: str) -> Record:
    """The same, of the shards that answer."""
    return sums.of_records(survey.each(lambda shard: read_queue(shard, queue)))


def _add_wake_times(shard: Broker, tenants: dict[str, Record], survey: Survey) -> None:
    """A script cannot see until when a copy on another shard holds a tenant back."""
    held = defaultdict(list)
    for tenant, record in tenants.items():
        for strand in record["strands"] or ():
            if strand["lane"] == "h:resource" and "at" in strand:
                held[survey.broker.home_of(strand["at"])].append((tenant, strand))
    for home, rows in held.items():
        if home.number != shard.number:
            prefix = home.keys.resource("")
            asked = [("ZSCORE", f"{prefix}{it['at']}:sleepers", escape_once(t)) for t, it in rows]
            _, *times = survey.ask(home, methodcaller("read", *asked)) or [0]
            for (_, strand), at_ms in zip(rows, times, strict=False):
                if at_ms:
                    strand["wakes_at"] = int(float(at_ms))


def read_tenants(broker: Broker, queue: str, tenants: Sequence[str]) -> list[Record]:
    by_name: dict[str, Record] = {}
    for shard, names in by_home(broker, tenants).items():
        ids = list(map(escape_once, names))
        found: list[Record] = []
        while len(found) < len(ids):
            found += map(_parse, shard.run("describe", escape(queue), *ids[len(found) :])[1:])
        by_name |= (own := dict(zip(names, found, strict=True)))
        if broker.is_sharded:
            _add_wake_times(shard, own, Survey(broker.whole))
    return [by_name[tenant] for tenant in tenants]


def queue_names(broker: Broker) -> list[str]:
    """Every queue that has had work within a day, or is paused, on the shards that answer."""
    return sorted(set().union(*Survey(broker).each(_queue_names)))


def _queue_names(shard: Broker) -> set[str]:
    names: set[bytes] = set()
    cursor = b"0"
    while True:
        _, (cursor, page) = shard.read(("ZSCAN", shard.keys.queues, cursor, "COUNT", 500))
        names.update(page[::2])
        if cursor == b"0":
            return set(map(unescape, names))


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
    # The tenants that have shed the most, with their levels.
    shed: dict[str, int]
    reports: int


def take_snapshot(broker: Broker, queue: str, late_age_ms: int, most: int) -> QueueSnapshot:
    parts = ask_all(broker, lambda shard: _snapshot(shard, queue, late_age_ms, most))
    return sums.of_snapshots(parts, most)


def _snapshot(shard: Broker, queue: str, late_age_ms: int, most: int) -> QueueSnapshot:
    found = json.loads(shard.run("inspect", escape(queue), late_age_ms, most))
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
        shed=dict(pairs(found["shed"])),
        reports=found["reports"],
    )
