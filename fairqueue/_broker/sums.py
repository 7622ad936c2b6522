"""Adds up what the shards of a Cluster have of one queue. One shard's is given back as it is."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fairqueue._broker.records import QueueSnapshot, Record

_COUNTS = (
    "queued", "scheduled", "staged", "unreported", "running", "bytes", "gaps", "held",
    "waiting_tenants", "at_share", "bystanders", "bystander_weight", "accepted", "succeeded",
    "busy_us",
)  # fmt: skip
# As many as `lua/scripts/inspect.lua` names.
_MOST_DUE = 100


def _tables(tables: Iterable[Any]) -> dict[str, Any]:
    """Tables of numbers, or of such tables. One that is absent is 0."""
    parts = defaultdict(list)
    for name, value in itertools.chain(*(table.items() for table in tables if table)):
        parts[name].append(value)
    return {
        name: _tables(values) if isinstance(values[0], dict) else sum(values)
        for name, values in parts.items()
    }


def of_records(records: Sequence[Record]) -> Record:
    """It leaves out what only one shard can have, such as a clock."""
    if len(records) == 1:
        return records[0]
    whole: Record = defaultdict(int, {name: sum(it[name] for it in records) for name in _COUNTS})
    for name in ("main_line", "lines", "claims"):
        whole[name] = _tables(record[name] for record in records) or 0
    started = max(records, key=lambda record: record["started_at"])
    produced = max(records, key=lambda record: record["produced_at"])
    timed = max(records, key=lambda record: (bool(record["estimate_us"]), record["started_at"]))
    whole.update(
        started_at=started["started_at"],
        estimate_us=timed["estimate_us"],
        produced_at=produced["produced_at"],
        producer_policy=produced["producer_policy"],
        is_busy=any(record["is_busy"] for record in records),
        is_paused=all(record["is_paused"] for record in records),
    )
    return whole


def _first(
    rankings: Iterable[dict[str, int]], most: int, *, reverse: bool = False
) -> dict[str, int]:
    rows = ((score, name) for ranking in rankings for name, score in ranking.items())
    return {name: score for score, name in sorted(rows, reverse=reverse)[:most]}


def _as_held(paused: QueueSnapshot) -> QueueSnapshot:
    """For a shard that has missed a resume, or that alone got a pause. Held work has no age."""
    record = paused.record.copy()
    record["held"] = record["queued"]
    return dataclasses.replace(
        paused, record=record, late=0, oldest={}, own_late=0, own_oldest={}, late_at={}
    )


def of_snapshots(parts: Sequence[QueueSnapshot], most: int) -> QueueSnapshot:
    if len(parts) == 1:
        return parts[0]
    if not all(part.record["is_paused"] for part in parts):
        parts = [_as_held(part) if part.record["is_paused"] else part for part in parts]
    counts: Counter[str] = Counter()
    for part in parts:
        counts.update(part.counts)
    due = sorted((row for part in parts for row in part.due), key=lambda row: row[1])
    return dataclasses.replace(
        parts[0],
        now_ms=max(part.now_ms for part in parts),
        record=of_records([part.record for part in parts]),
        counts=counts,
        late=sum(part.late for part in parts),
        oldest=_first((part.oldest for part in parts), most),
        own_late=sum(part.own_late for part in parts),
        own_oldest=_first((part.own_oldest for part in parts), most),
        late_at=_first((part.late_at for part in parts), most),
        due_count=sum(part.due_count for part in parts),
        due=due[:_MOST_DUE],
        tenant_count=sum(part.tenant_count for part in parts),
        shed=_first((part.shed for part in parts), most, reverse=True),
        reports=sum(part.reports for part in parts),
    )
