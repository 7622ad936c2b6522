"""Live overrides of resources, and the state of their copies."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fairqueue._broker.asking import Survey, by_home, change_all
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import Copy, escape, escape_once
from fairqueue._broker.rules import resource_rules, resource_to_json
from fairqueue._policy.model import ResourceOverride

# An override also keeps each key as it was given, under this prefix, to be shown.
_GIVEN = "given "
_COPIES_A_CALL, _PAGE, _MOST_PAGES = 20, 200, 100


def _change(
    broker: Broker, copy: Copy, sets: dict[str, Any], unset: Iterable[str], *, clears: bool
) -> None:
    removes = [name for key in unset for name in (_rule_name(key), _GIVEN + key)]
    words = json.dumps(sets), json.dumps(removes), int(clears)

    def change_on(shard: Broker) -> None:
        has_more = shard.run("override_resource", copy.name, *words)
        while has_more:
            has_more = shard.run("override_resource")

    change_all(broker, change_on)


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


def _given_in(stored: dict[str, Any]) -> dict[str, Any]:
    given = (item for item in sorted(stored.items()) if item[0].startswith(_GIVEN))
    return {key.removeprefix(_GIVEN): it for key, it in given}


def read_override(broker: Broker, copy: Copy) -> dict[str, Any]:
    """The keys of the copy's own override, as they were given."""
    survey = Survey(broker)

    def read(shard: Broker) -> list[Any]:
        return shard.read(("HGET", shard.keys.resource_overrides, copy.name))

    # Every shard has it, but the copy goes by the one at its home.
    _, stored = survey.ask(survey.broker.home_of(copy.name), read) or survey.any(read)
    return _given_in(json.loads(stored or "{}"))


class Overrides(NamedTuple):
    found: dict[Copy, dict[str, Any]]
    is_all: bool


def _pages(broker: Broker, pattern: str) -> Iterator[Overrides]:
    cursor = None
    while cursor != b"0":
        key = broker.keys.resource_overrides
        _, (cursor, page) = broker.read(
            ("HSCAN", key, cursor or 0, "MATCH", pattern, "COUNT", _PAGE)
        )
        # A field with a space counts a resource's resets.
        rows = (row for row in zip(page[::2], page[1::2], strict=True) if b" " not in row[0])
        found = {Copy.parse(name): _given_in(json.loads(stored)) for name, stored in rows}
        yield Overrides(found, is_all=cursor == b"0")


def overrides(broker: Broker) -> dict[Copy, dict[str, Any]]:
    """Every override's keys, as they were given."""
    pages = Survey(broker).any(lambda shard: list(_pages(shard, "*")))
    return {copy: given for page in pages for copy, given in page.found.items()}


def some_overrides(
    broker: Broker, most: int, of_resource: str | None = None, *, most_pages: int = _MOST_PAGES
) -> Overrides:
    """Of anything, or of one resource's keys. Any number of keys may have one, so it stops soon."""
    pattern = f"{escape(of_resource)}=*" if of_resource else "*"
    return Survey(broker).any(lambda shard: _first_of(_pages(shard, pattern), most, most_pages))


def _first_of(pages: Iterator[Overrides], most: int, most_pages: int) -> Overrides:
    found: dict[Copy, dict[str, Any]] = {}
    for page in itertools.islice(pages, most_pages):
        found |= page.found
        if len(found) > most:
            return Overrides(dict(itertools.islice(found.items(), most)), is_all=False)
    return Overrides(found, page.is_all)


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
    obstacle: str | None
    account: dict[str, Any] | None
    # Not from the script: the copy's own override, for a reader that has looked it up.
    override: dict[str, Any] | None = None

    def seconds_until(self, at_ms: float) -> float:
        return max(0, at_ms - self.now_ms) / 1000


def _describe(broker: Broker, copies: Sequence[Copy], tenant: str) -> Iterator[CopyState]:
    known = broker.policy().resources
    names = {copy.resource for copy in copies}.intersection(known)
    fields = {f"r:{escape(name)}": resource_to_json(known[name]) for name in names}
    words = json.dumps(fields), escape_once(tenant), *(copy.name for copy in copies)
    for one in map(json.loads, broker.run("describe_copies", *words)):
        # fakeredis writes an empty table as a list.
        tables = dict(one["rules"]), dict(one["state"])
        yield CopyState(one["now"], one["is_stored"], *tables, *map(one.get, CopyState._fields[4:]))


def read_copies(
    broker: Broker, copies: Sequence[Copy], tenant: str | None = None
) -> list[CopyState]:
    """With a tenant, each has its `account` if it holds that tenant back alone."""
    by_name = {copy.name: copy for copy in copies}
    found: dict[str, CopyState] = {}
    for shard, names in by_home(broker, by_name).items():
        for at in range(0, len(names), _COPIES_A_CALL):
            page = names[at : at + _COPIES_A_CALL]
            states = _describe(shard, [by_name[name] for name in page], tenant or "")
            found.update(zip(page, states, strict=True))
    return [found[copy.name] for copy in copies]
