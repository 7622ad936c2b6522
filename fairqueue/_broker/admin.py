"""Live control: overrides, pauses, purges, revokes and the dead list."""

from __future__ import annotations

import heapq
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fairqueue._broker import records
from fairqueue._broker.asking import ask_all, by_home, change_all, look_on_all
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape, escape_once, unescape
from fairqueue._broker.rules import layer_from_json, layer_to_json
from fairqueue._broker.tasks import StoredTask
from fairqueue._broker.upgrade import figures as old_figures
from fairqueue._broker.upgrade import mover
from fairqueue._policy.model import TenantPolicy


class Override(NamedTuple):
    layer: TenantPolicy
    paused: bool

    @classmethod
    def parse(cls, stored: bytes | None) -> Override:
        keys: dict[str, Any] = json.loads(stored) if stored else {}
        paused = keys.pop("paused", False)
        return cls(layer_from_json(keys), paused)


class DeadTask(NamedTuple):
    dead_id: str
    died_at: float
    # "dead" after `max_deliveries` losses of its worker, or "undecodable".
    reason: str
    stored: StoredTask


def _change(broker: Broker, tenant: str, sets: dict[str, Any], removes: Iterable[str]) -> None:
    shard = broker.of_tenant(tenant)
    shard.run("override", escape(tenant), json.dumps(sets), json.dumps(list(removes)))
    cursor = b"0"
    while (cursor := shard.run("recheck_tenant", escape(tenant), cursor)) != b"0":
        pass
    mover.apply_override(shard, tenant)


def set_override(
    broker: Broker, tenant: str, layer: TenantPolicy, unset: Iterable[str] = ()
) -> None:
    _change(broker, tenant, layer_to_json(layer), unset)


def reset_override(broker: Broker, tenant: str) -> None:
    """Removes the tenant's settings, and leaves a pause as it is."""
    _change(broker, tenant, {}, TenantPolicy.model_fields)


def read_override(broker: Broker, tenant: str) -> Override:
    return read_overrides(broker, [tenant])[0]


def read_overrides(broker: Broker, tenants: Sequence[str]) -> list[Override]:
    found: dict[str, bytes | None] = {}
    for shard, names in by_home(broker, tenants).items():
        _, stored = shard.read(("HMGET", shard.keys.overrides, *map(escape_once, names)))
        found.update(zip(names, stored, strict=True))
    return [Override.parse(found[tenant]) for tenant in tenants]


def pause_tenant(broker: Broker, tenant: str, paused: bool) -> None:
    _change(broker, tenant, {"paused": True} if paused else {}, [] if paused else ["paused"])


def pause_queue(broker: Broker, queue: str, paused: bool) -> None:
    mover.pause_queue(broker, queue, paused)
    change_all(broker, lambda shard: shard.run("pause_queue", escape(queue), int(paused)))


def queue_names(broker: Broker) -> list[str]:
    return sorted({*records.queue_names(broker), *mover.old_queue_names(broker)})


def count_waiting(broker: Broker, queue: str, tenant: str | None = None) -> int:
    """Queued and scheduled tasks."""
    if tenant:
        (record,) = records.read_tenants(broker, queue, [tenant])
    else:
        record = records.read_queue(broker, queue)
    old = old_figures.count_waiting(broker, queue, tenant)
    return int(record["queued"] + record["scheduled"] + old)


def purge(broker: Broker, queue: str, tenant: str | None = None) -> int:
    """Revokes what waits, and leaves each task to be reported. Returns how many."""
    shards = broker.of_tenant(tenant) if tenant else broker
    return sum(change_all(shards, lambda shard: _purge(shard, queue, tenant)))


def _purge(broker: Broker, queue: str, tenant: str | None) -> int:
    mover.move_queue(broker, queue)
    waiting = count_waiting(broker, queue, tenant)
    revoked, cursors = mover.cancel_batches(broker, queue, tenant), [b"0"] * 3
    # It stops at the number that waited at the start, or a busy producer could keep it going.
    while any(cursors) and revoked < waiting:
        count, *cursors = broker.run("purge", escape(queue), escape(tenant or ""), *cursors)
        revoked += count
    return revoked


def revoke(broker: Broker, task_ids: Sequence[str]) -> None:
    def revoke_on(shard: Broker) -> None:
        at, cursor = 0, b""
        while at < len(task_ids):
            done, cursor = shard.run("revoke", cursor, *map(escape_once, task_ids[at : at + 100]))
            at += done

    change_all(broker, revoke_on)


def count_dead(broker: Broker, until_ms: int | None = None) -> int:
    """All, or those that died up to that time."""
    until = "+inf" if until_ms is None else until_ms
    return sum(
        ask_all(broker, lambda it: it.read(("ZCOUNT", it.keys.dead_times, "-inf", until))[1])
    )


def _read_dead(shard: Broker, dead_id: str) -> DeadTask | None:
    record = shard.read(("HGET", shard.keys.dead, escape_once(dead_id)))[1]
    if not record:
        return None
    died_ms, reason, stored = record.split(b" ", 2)
    return DeadTask(dead_id, int(died_ms) / 1000, reason.decode(), StoredTask.parse_text(stored))


def read_dead(broker: Broker, dead_id: str) -> DeadTask | None:
    found = look_on_all(broker, lambda shard: _read_dead(shard, dead_id))
    return max(found, key=lambda task: task.died_at, default=None)


def list_dead(broker: Broker, most: int | None = None) -> Iterator[DeadTask]:
    """Newest first."""

    def newest(shard: Broker) -> list[tuple[tuple[float, bytes], Broker]]:
        _, flat = shard.read(("ZREVRANGE", shard.keys.dead_times, 0, (most or 0) - 1, "WITHSCORES"))
        return [(death, shard) for death in records.scored(flat)]

    rows = heapq.merge(*ask_all(broker, newest), key=lambda row: row[0], reverse=True)
    for (_, dead_id), shard in itertools.islice(rows, most or None):
        if task := _read_dead(shard, unescape(dead_id)):
            yield task


def dead_ids(broker: Broker, until_ms: int) -> list[str]:
    """Of those that died up to that time, the oldest first."""

    def oldest(shard: Broker) -> list[tuple[float, bytes]]:
        count, key = count_dead(shard, until_ms), shard.keys.dead_times
        pages = (
            shard.read(("ZRANGE", key, at, min(at + 1000, count) - 1, "WITHSCORES"))[1]
            for at in range(0, count, 1000)
        )
        return [death for page in pages for death in records.scored(page)]

    return [unescape(dead_id) for _, dead_id in heapq.merge(*ask_all(broker, oldest))]


def remove_dead(broker: Broker, dead_id: str, *, retry: bool) -> bool:
    return bool(look_on_all(broker, lambda it: it.run("dead", escape_once(dead_id), int(retry))))
