"""Calls at the home shard of a resource's copy (`scripts/visit.lua`), and its letters."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fairqueue._broker.broker import Broker
from fairqueue._broker.names import unescape


class Step(NamedTuple):
    name: str
    # Escaped, as it stands in Redis.
    copy: str
    fields: dict[str, Any]


class Visited(NamedTuple):
    letters: list[bytes]
    # What the last step gave.
    result: list[Any]


def resource_of(copy: str) -> str:
    return copy.partition("=")[0]


def visit(home: Broker, steps: Iterable[Step], *, carries: bool = True) -> Visited:
    """Any step but "take" may be repeated."""
    steps = list(steps)
    words = (word for name, copy, fields in steps for word in (name, copy, json.dumps(fields)))
    return Visited(*home.run("visit", int(carries), *words, repeatable=steps[0].name != "take"))


def settle(broker: Broker, hold: Mapping[str, Any], tokens: Mapping[str, float]) -> None:
    """`tokens` is by resource."""
    for copy in hold["copies"]:
        if (amount := tokens.get(unescape(resource_of(copy)))) is not None:
            step = Step("settle", copy, {"holder": hold["holder"], "tokens": amount})
            visit(broker.home_of(copy), [step], carries=False)


def carry_turn(home: Broker, copy: str, strand: str, news: str) -> None:
    tenant = unescape(strand.split(":")[1])
    if not home.of_tenant(tenant).run("hear_turn", copy, strand, news):
        visit(home, [Step("decline", copy, {"strand": strand})], carries=False)


def carry_wait(shard: Broker, copy: str, strand: str, *words: str) -> None:
    queue, tenant, _ = strand.split(":", 2)
    numbers = dict(zip(("weight", "place", "tokens", "misses"), map(float, words), strict=False))
    request = {"strand": strand, "queue": queue, "tenant": tenant, **numbers}
    visit(shard.home_of(copy), [Step("remind", copy, request)], carries=False)
