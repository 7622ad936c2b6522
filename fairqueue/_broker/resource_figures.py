"""The figures of a resource and of its copies, read in bounded steps. It never writes."""

from __future__ import annotations

import heapq
import itertools
import json
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fairqueue._broker import records, resources, stats
from fairqueue._broker.asking import Survey, by_home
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


def of_keys(broker: Broker, copies: Sequence[Copy]) -> dict[Copy, stats.CopyStats]:
    """The same, without those whose shards are down."""
    survey, by_name = Survey(broker), {copy.name: copy for copy in copies}
    found: dict[Copy, stats.CopyStats] = {}
    for shard, names in by_home(survey.broker, by_name).items():
        own = [by_name[name] for name in names]
        found.update(
            zip(own, survey.ask(shard, partial(of_copies, copies=own)) or (), strict=False)
        )
    return {copy: found[copy] for copy in copies if copy in found}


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


def _keys_of(name: str, shard: Broker) -> tuple[int, int, _KeysInUse]:
    """How many are busy, how many are stopped, and those in use."""
    now_ms, busy = shard.read(("ZCARD", shard.keys.resource(name, "keys")))
    _, stopped = shard.read(("ZCOUNT", shard.keys.resource(name, "stopped"), now_ms + 1, "+inf"))
    return busy, stopped, _keys_in_use(shard, name) if busy else _KeysInUse({}, 0, 0)


def _with_keys(survey: Survey, name: str, shared: CopyState) -> stats.ResourceStats:
    busy, stopped, parts = zip(*survey.each(partial(_keys_of, name)), strict=True)
    holders = [count for part in parts for count in part.holders.values()]
    of_all_copies = {
        "in_use": shared.in_use + sum(holders) + sum(part.uncounted for part in parts),
        "waiting_callers": shared.waiting_callers + sum(part.callers for part in parts),
        "most_in_use": max([shared.in_use, *holders]),
        "busy_keys": sum(busy),
        "stopped_keys": sum(stopped),
    }
    return stats.ResourceStats.model_validate(of_copy(shared).model_dump() | of_all_copies)


def of_resource(broker: Broker, name: str) -> stats.ResourceStats:
    """It leaves out the keys whose shards are down."""
    return _with_keys(Survey(broker), name, read_copy(broker, Copy(name)))


def of_resources(survey: Survey) -> dict[str, stats.ResourceStats]:
    """Those of the policy, but for any whose shared copy is on a shard that is down."""
    found = {}
    for copy in map(Copy, survey.broker.policy().resources):
        if shared := survey.ask(survey.broker.home_of(copy.name), partial(read_copy, copy=copy)):
            found[copy.resource] = _with_keys(survey, copy.resource, shared)
    return found


def busiest_keys(broker: Broker, name: str, most: int) -> list[Copy]:
    """Those with the most holders, and then some that are only waited for."""
    parts = Survey(broker).each(lambda shard: _keys_in_use(shard, name).holders.items())
    holders = dict(itertools.chain(*parts))
    busiest = map(Copy.parse, sorted(holders, key=lambda copy: (-holders[copy], copy)))
    return list(dict.fromkeys([*busiest, *busy_keys(broker, name, 0, most + 1)]))[:most]


def busy_keys(broker: Broker, name: str, start: int, most: int) -> list[Copy]:
    """A page of all those that are held or waited for, shard after shard."""
    found: list[bytes] = []

    def add_from(shard: Broker) -> bool:
        nonlocal start
        key, last = shard.keys.resource(name, "keys"), start + most - len(found) - 1
        _, count, names = shard.read(("ZCARD", key), ("ZRANGE", key, start, last))
        found.extend(names)
        start = max(0, start - count)
        return len(found) >= most

    Survey(broker).first(add_from)
    return list(map(Copy.parse, found))


def _latest(shard: Broker, key: str, most: int) -> list[tuple[float, bytes]]:
    """The members whose time is furthest ahead."""
    now_ms, found = shard.read(("ZREVRANGE", key, 0, most, "WITHSCORES"))
    return [row for row in records.scored(found) if row[0] > now_ms][:most]


def stopped_keys(broker: Broker, name: str, most: int) -> list[Copy]:
    parts = Survey(broker).each(lambda it: _latest(it, it.keys.resource(name, "stopped"), most))
    return [Copy.parse(copy) for _, copy in heapq.nlargest(most, itertools.chain(*parts))]


def held_tenants(broker: Broker, copy: Copy, most: int) -> list[str]:
    home = broker.home_of(copy.name)
    key = f"{home.keys.resource('')}{copy.name}:sleepers"
    return [unescape(tenant) for _, tenant in _latest(home, key, most)]
