"""Adds what is still in layout 1 to what is read from layout 2. It never writes."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape, escape_once, unescape
from fairqueue._broker.records import QueueSnapshot, Record, pairs
from fairqueue._broker.upgrade.mover import old_key

_QUEUE_SUMS = ("queued", "scheduled", "running", "held", "bytes", "waiting_tenants")
_TENANT_SUMS = ("queued", "scheduled", "running")


def _parse(stored: bytes | None) -> defaultdict[str, Any]:
    return defaultdict(int, json.loads(stored or "{}"))


def count_waiting(broker: Broker, queue: str, tenant: str | None) -> int:
    if broker.is_sharded:
        return 0
    key = old_key(broker, "q", escape(queue))
    command = ("HGET", f"{key}:tenants", escape(tenant)) if tenant else ("GET", key)
    state = _parse(broker.read(command)[1])
    return int(state["queued"] + state["scheduled"])


def add_to_queue(
    broker: Broker, queue: str, snapshot: QueueSnapshot, late_age_ms: int, most: int
) -> list[str]:
    """Returns some of its tenants in layout 1."""
    key = old_key(broker, "q", escape(queue))
    _, stored, counts, late, oldest, tenants, debtors, reports, (_, page) = broker.read(
        ("GET", key),
        ("HGETALL", f"{key}:counts"),
        ("ZCOUNT", f"{key}:oldest", "-inf", snapshot.now_ms - late_age_ms),
        ("ZRANGE", f"{key}:oldest", 0, most - 1, "WITHSCORES"),
        ("HLEN", f"{key}:tenants"),
        ("ZCARD", f"{key}:debtors"),
        ("LLEN", f"{key}:reports"),
        ("HSCAN", f"{key}:tenants", 0, "COUNT", most),
    )
    old, record = _parse(stored), snapshot.record
    for name in _QUEUE_SUMS:
        record[name] += old[name]
    record["started_at"] = max(record["started_at"], old["started_at"])
    if old["produced_at"] > record["produced_at"]:
        record.update(produced_at=old["produced_at"], producer_policy=old["producer_policy"])
    if old["paused"] != old["paused_in_2"]:
        record["is_paused"] = old["paused"]
    snapshot.counts.update(Counter(dict(pairs(counts))))
    for tenant, since_ms in pairs(oldest):
        snapshot.oldest[tenant] = min(since_ms, snapshot.oldest.get(tenant, since_ms))
    snapshot.late = max(snapshot.late, late)
    snapshot.tenant_count = max(snapshot.tenant_count, tenants - debtors)
    snapshot.reports += reports
    return list(map(unescape, page[::2]))


def add_to_tenants(
    broker: Broker, queue: str, names: Sequence[str], records: Sequence[Record]
) -> None:
    key = old_key(broker, "q", escape(queue), "tenants")
    _, stored = broker.read(("HMGET", key, *map(escape_once, names)))
    for record, old in zip(records, map(_parse, stored), strict=True):
        for name in _TENANT_SUMS:
            record[name] += old[name]
        record["is_paused"] |= bool(old["paused"])
        record["is_capped"] |= bool(old["capped"])
        record["held_until"] = max(record["held_until"], old["held_until"])
        record["since"] = max(record["since"], old["since"])
        record["lanes"] = dict(record["lanes"] or {}) | dict(old["lanes"] or {})


def resource(broker: Broker, name: str, now_ms: int) -> tuple[bytes, int, int]:
    """Its state, its holders and its waiting callers."""
    if broker.is_sharded:
        return b"", 0, 0
    key = old_key(broker, "r", escape(name))
    _, stored, in_use, waiting = broker.read(
        ("GET", key), ("ZCOUNT", f"{key}:holders", now_ms, "+inf"), ("ZCARD", f"{key}:waiting")
    )
    return stored, in_use, waiting


def rules_key(broker: Broker, fingerprint: str) -> str | None:
    """Where a process of layout 1 stored the policy with this fingerprint."""
    if broker.is_sharded:
        return None
    _, digest = broker.read(("GET", old_key(broker, "rules", "of", fingerprint)))
    return old_key(broker, "rules", digest.decode()) if digest else None
