"""Copies live settings: tenants' overrides and pauses, queues' pauses and resources' overrides.

Both stores may be changed during a move. So the target keeps what was last copied to it, and a
key is copied only if the source has changed it since and the target has not. A move back reads
that record too.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fairqueue._broker import admin, records, resources
from fairqueue._broker.broker import Broker
from fairqueue._broker.move.jobs import Job
from fairqueue._broker.move.stores import Store, pages
from fairqueue._broker.names import Copy, escape_once, unescape
from fairqueue._broker.rules import layer_from_json
from fairqueue._policy.model import parse_resource_override

Values = dict[str, Any]


class _Kind(NamedTuple):
    """Names are escaped."""

    noun: str
    read_all: Callable[[Broker], Iterator[dict[str, Values]]]
    read: Callable[[Broker, str], Values]
    # A value of None removes its key.
    write: Callable[[Broker, str, Values], None]


def _read_tenants(broker: Broker) -> Iterator[dict[str, Values]]:
    for shard in broker.shards:
        for page in pages(shard, shard.keys.overrides):
            yield {name.decode(): json.loads(stored) for name, stored in page.items()}


def _read_tenant(broker: Broker, name: str) -> Values:
    shard = broker.of_tenant(unescape(name))
    return dict(json.loads(shard.read(("HGET", shard.keys.overrides, name))[1] or "{}"))


def _split(changes: Values) -> tuple[Values, list[str]]:
    unset = [key for key, value in changes.items() if value is None]
    return {key: value for key, value in changes.items() if value is not None}, unset


def _write_tenant(broker: Broker, name: str, changes: Values) -> None:
    if "paused" in changes:
        admin.pause_tenant(broker, unescape(name), bool(changes["paused"]))
    sets, unset = _split({key: value for key, value in changes.items() if key != "paused"})
    if sets or unset:
        admin.set_override(broker, unescape(name), layer_from_json(sets), unset)


def _read_queue(broker: Broker, name: str) -> Values:
    is_paused = records.read_queue(broker.shards[0], unescape(name))["is_paused"]
    return {"paused": True} if is_paused else {}


def _read_queues(broker: Broker) -> Iterator[dict[str, Values]]:
    for name in map(escape_once, records.queue_names(broker.shards[0])):
        yield {name: _read_queue(broker, name)}


def _write_queue(broker: Broker, name: str, changes: Values) -> None:
    admin.pause_queue(broker, unescape(name), bool(changes["paused"]))


def _read_resources(broker: Broker) -> Iterator[dict[str, Values]]:
    yield {copy.name: given for copy, given in resources.overrides(broker).items()}


def _read_resource(broker: Broker, name: str) -> Values:
    return resources.read_override(broker, Copy.parse(name))


def _write_resource(broker: Broker, name: str, changes: Values) -> None:
    sets, unset = _split(changes)
    resources.set_override(broker, Copy.parse(name), parse_resource_override(sets), unset)


_TENANTS = _Kind("tenant", _read_tenants, _read_tenant, _write_tenant)
_QUEUES = _Kind("queue", _read_queues, _read_queue, _write_queue)
_RESOURCES = _Kind("resource", _read_resources, _read_resource, _write_resource)


class Settings:
    def __init__(self, source: Store, target: Store) -> None:
        self.copied = 0
        # Each key that both stores had changed, such as "weight of tenant 'acme'".
        self.conflicts: list[str] = []
        self._source, self._target = source.broker, target.broker
        self._record_key = self._target.shards[0].keys.copied(source.id)
        # By kind and name: how often it has been copied, either way, and its values then.
        self._last: dict[str, dict[str, tuple[int, Values]]] = {}
        for keeper, other in ((source, target), (target, source)):
            self._read_record(keeper.broker.shards[0], other.id)
        self._tenant_changes: list[bytes] | None = None

    def plans(self) -> Job:
        """The last settings of plans that the policy no longer has, for overrides that name one."""
        found: dict[bytes, bytes] = {}
        for shard in self._source.shards:
            for page in pages(shard, shard.keys.meta, "plan:*"):
                found |= page
        for shard in self._target.shards:
            for field, stored in found.items():
                shard.client.command("HSETNX", shard.keys.meta, field, stored)
            yield

    def tenants(self) -> Job:
        changes = [s.read(("HGET", s.keys.meta, "overrides"))[1] for s in self._source.shards]
        if changes != self._tenant_changes:
            yield from self._copy(_TENANTS)
            self._tenant_changes = changes

    def queues(self) -> Job:
        return self._copy(_QUEUES)

    def resources(self) -> Job:
        return self._copy(_RESOURCES)

    def _read_record(self, shard: Broker, other_id: str) -> None:
        for page in pages(shard, shard.keys.copied(other_id)):
            for field, stored in page.items():
                (noun, name), (count, values) = field.decode().split(" "), json.loads(stored)
                last = self._last.setdefault(noun, {})
                if count > last.get(name, (0,))[0]:
                    last[name] = count, values

    def _copy(self, kind: _Kind) -> Job:
        last = self._last.setdefault(kind.noun, {})
        gone = set(last)
        for page in kind.read_all(self._source):
            gone.difference_update(page)
            for name, values in page.items():
                yield from self._copy_one(kind, name, values)
            yield
        for name in sorted(gone):
            yield from self._copy_one(kind, name, {})

    def _copy_one(self, kind: _Kind, name: str, values: Values) -> Job:
        count, before = self._last[kind.noun].get(name, (0, {}))
        if values == before:
            return
        there, changes = kind.read(self._target, name), {}
        for key in sorted({*values, *before}):
            if values.get(key) == before.get(key):
                continue
            if there.get(key) in (before.get(key), values.get(key)):
                changes[key] = values.get(key)
            else:
                self.conflicts.append(f"{key} of {kind.noun} {unescape(name)!r}")
        if changes:
            kind.write(self._target, name, changes)
            self.copied += 1
        record = json.dumps([count + 1, values])
        self._target.shards[0].client.command(
            "HSET", self._record_key, f"{kind.noun} {name}", record
        )
        self._last[kind.noun][name] = count + 1, values
        yield
