"""Live overrides of resources, and the state of their copies."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fairqueue._broker.broker import Broker
from fairqueue._broker.names import Copy
from fairqueue._broker.rules import resource_rules
from fairqueue._policy.model import ResourceOverride

# An override also keeps each key as it was given, under this prefix, to be shown.
_GIVEN = "given "
_COPIES_A_CALL, _PAGE = 40, 100


def _change(
    broker: Broker, copy: Copy, sets: dict[str, Any], unset: Iterable[str], *, clears: bool
) -> None:
    removes = [name for key in unset for name in (_rule_name(key), _GIVEN + key)]
    words = json.dumps(sets), json.dumps(removes), int(clears)
    has_more = broker.run("override_resource", copy.name, *words)
    while has_more:
        has_more = broker.run("override_resource")


def _rule_name(key: str) -> str:
    return "per_second" if key == "rate" else key


def set_override(
    broker: Broker, copy: Copy, layer: ResourceOverride, unset: Iterable[str] = ()
) -> None:
    given = layer.model_dump(mode="json", exclude_none=True)
    sets = resource_rules(layer) | {_GIVEN + key: value for key, value in given.items()}
    _change(broker, copy, sets, unset, clears=False)


def reset(broker: Broker, copy: Copy) -> None:
    """Removes the override. For the shared copy, it clears what holds back every key too."""
    _change(broker, copy, {}, ResourceOverride.model_fields, clears=True)


def overrides(broker: Broker) -> dict[Copy, dict[str, Any]]:
    """Each override's keys, as they were given."""
    found: dict[Copy, dict[str, Any]] = {}
    cursor = b"0"
    while True:
        scan = ("HSCAN", broker.keys.resource_overrides, cursor, "COUNT", _PAGE)
        _, (cursor, page) = broker.read(scan)
        for name, stored in zip(page[::2], page[1::2], strict=True):
            if b" " not in name:  # Those count a resource's resets.
                found[Copy.parse(name)] = _given_in(json.loads(stored))
        if cursor == b"0":
            return found


def _given_in(rules: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(_GIVEN): it for key, it in rules.items() if key.startswith(_GIVEN)}


class CopyState(NamedTuple):
    """As `lua/scripts/describe_copies.lua` gives it."""

    now_ms: int
    is_stored: bool
    # Under the overrides, in the form of `rules.py`.
    rules: dict[str, Any]
    state: dict[str, Any]
    limit: int | None
    in_use: int
    waiting_callers: int
    waiting_tenants: int
    held_tenants: int

    @property
    def overridden(self) -> dict[str, Any]:
        return _given_in(self.rules)


def read_copies(broker: Broker, copies: Sequence[Copy]) -> list[CopyState]:
    found = []
    for start in range(0, len(copies), _COPIES_A_CALL):
        names = (copy.name for copy in copies[start : start + _COPIES_A_CALL])
        for one in map(json.loads, broker.run("describe_copies", *names)):
            counts = (one[field] for field in CopyState._fields[5:])
            # fakeredis writes an empty table as a list.
            tables = dict(one["rules"]), dict(one["state"])
            found.append(
                CopyState(one["now"], one["is_stored"], *tables, one.get("limit"), *counts)
            )
    return found
