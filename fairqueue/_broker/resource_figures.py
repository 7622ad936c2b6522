"""The figures of a resource and of its copies, read in bounded steps. It never writes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from fairqueue._broker import resources, stats
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import Copy, unescape
from fairqueue._broker.resources import CopyState
from fairqueue._broker.upgrade import figures as old_figures

# Keys with holders are about as many as the fleet's slots. Past this many, each counts as one.
_MOST_COUNTED, _KEYS_A_CALL = 2000, 100
# In `lua/resources/saving.lua`, the scores of the keys that have holders or callers.
_IN_USE = "-inf", "(10000000000000"


def _breaker(copy: CopyState) -> stats.BreakerState:
    if not (copy.rules.get("breaker") and "ramp" in copy.state):
        return "closed"
    return "open" if copy.now_ms < copy.state["reopens"] else "half_open"


def of_copy(copy: CopyState) -> stats.CopyStats:
    rate, tokens, state = copy.rules.get("per_second"), copy.rules.get("tokens"), copy.state
    share = state.get("token_share", 1)
    tokens_a_second = tokens[0] / tokens[1] * 1000 * share if tokens else 0
    repaid = max(0, copy.now_ms - state.get("balance_at", 0)) / 1000 * tokens_a_second
    return stats.CopyStats(
        limit=copy.limit,
        in_use=copy.in_use,
        waiting_callers=copy.waiting_callers,
        rate=min(rate, state.get("per_second", rate)) if rate else None,
        tokens=tokens_a_second or None,
        token_debt=max(0, -state.get("balance", 0) - repaid) if tokens else 0,
        pushed_back_for=copy.seconds_until(state.get("pushed_until", 0)),
        breaker=_breaker(copy),
        held_tenants=copy.held_tenants,
    )


def of_copies(broker: Broker, copies: Sequence[Copy]) -> list[stats.CopyStats]:
    return list(map(of_copy, resources.read_copies(broker, copies)))


def _with_layout_1(broker: Broker, name: str, copy: CopyState) -> CopyState:
    stored, in_use, waiting = old_figures.resource(broker, name, copy.now_ms)
    if stored and not copy.is_stored:
        state, rules = json.loads(stored), copy.rules
        copy = copy._replace(state=state)
        if rules.get("adaptive") and "limit" in state:
            limit = max(rules["min_limit"], min(rules["max_limit"], state["limit"]))
            copy = copy._replace(limit=limit)
    return copy._replace(
        in_use=copy.in_use + in_use, waiting_callers=copy.waiting_callers + waiting
    )


def read_copy(broker: Broker, copy: Copy, tenant: str | None = None) -> CopyState:
    (found,) = resources.read_copies(broker, [copy], tenant)
    return found if copy.key else _with_layout_1(broker, copy.resource, found)


class _KeysInUse(NamedTuple):
    # By the name of each copy that was counted.
    holders: dict[bytes, int]
    callers: int
    uncounted: int


def _keys_in_use(broker: Broker, name: str) -> _KeysInUse:
    index, prefix = broker.keys.resource(name, "keys"), broker.keys.resource("")
    now_ms, count, names = broker.read(
        ("ZCOUNT", index, *_IN_USE), ("ZRANGEBYSCORE", index, *_IN_USE, "LIMIT", 0, _MOST_COUNTED)
    )
    holders: dict[bytes, int] = {}
    callers = 0
    for start in range(0, len(names), _KEYS_A_CALL):
        some = names[start : start + _KEYS_A_CALL]
        keys = [prefix + copy.decode() for copy in some]
        _, *counts = broker.read(
            *(("ZCOUNT", f"{key}:holders", now_ms, "+inf") for key in keys),
            *(("ZCARD", f"{key}:waiting") for key in keys),
        )
        holders.update(zip(some, counts, strict=False))
        callers += sum(counts[len(some) :])
    return _KeysInUse(holders, callers, count - len(names))


def of_resource(broker: Broker, name: str) -> stats.ResourceStats:
    shared, keys = read_copy(broker, Copy(name)), _keys_in_use(broker, name)
    _, busy, stopped = broker.read(
        ("ZCARD", broker.keys.resource(name, "keys")),
        ("ZCOUNT", broker.keys.resource(name, "stopped"), shared.now_ms + 1, "+inf"),
    )
    of_all_copies = {
        "in_use": shared.in_use + sum(keys.holders.values()) + keys.uncounted,
        "waiting_callers": shared.waiting_callers + keys.callers,
        "most_in_use": max([shared.in_use, *keys.holders.values()]),
        "busy_keys": busy,
        "stopped_keys": stopped,
    }
    return stats.ResourceStats.model_validate(of_copy(shared).model_dump() | of_all_copies)


def busiest_keys(broker: Broker, name: str, most: int) -> list[Copy]:
    """Those with the most holders, and then some that are only waited for."""
    holders = _keys_in_use(broker, name).holders
    _, first = broker.read(("ZRANGE", broker.keys.resource(name, "keys"), 0, most))
    names = dict.fromkeys([*sorted(holders, key=lambda copy: -holders[copy]), *first])
    return list(map(Copy.parse, list(names)[:most]))


def busy_keys(broker: Broker, name: str, start: int, most: int) -> list[Copy]:
    """A page of all those that are held or waited for."""
    _, names = broker.read(("ZRANGE", broker.keys.resource(name, "keys"), start, start + most - 1))
    return list(map(Copy.parse, names))


def _latest(broker: Broker, key: str, most: int) -> list[bytes]:
    """The members whose time is furthest ahead."""
    now_ms, found = broker.read(("ZREVRANGE", key, 0, most, "WITHSCORES"))
    times = zip(found[::2], map(float, found[1::2]), strict=True)
    return [member for member, until_ms in times if until_ms > now_ms][:most]


def stopped_keys(broker: Broker, name: str, most: int) -> list[Copy]:
    return list(map(Copy.parse, _latest(broker, broker.keys.resource(name, "stopped"), most)))


def held_tenants(broker: Broker, copy: Copy, most: int) -> list[str]:
    key = f"{broker.keys.resource('')}{copy.name}:sleepers"
    return list(map(unescape, _latest(broker, key, most)))
