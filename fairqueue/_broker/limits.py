"""The scripts behind limiters, `fq.slot`, adaptive limits and retry budgets."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from fairqueue._broker import senders
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument
from fairqueue._broker.leasing import Outcome
from fairqueue._broker.names import Copy, escape, escape_once
from fairqueue._policy.units import Rate

# A quiet system may retry this many times a minute, whatever its successes.
RETRY_FLOOR = 3


class Meter(NamedTuple):
    name: str
    algorithm: str
    rate: Rate
    burst: float


class Reading(NamedTuple):
    spent: bool
    wait_s: float
    remaining: float


def _stored_name(meter: Meter, key: str) -> str:
    return f"{escape(meter.name)}:{escape_once(key)}"


def home_of_key(broker: Broker, meter: Meter, key: str) -> Broker:
    return broker.home_of(_stored_name(meter, key)) if broker.is_sharded else broker


def spend(broker: Broker, meter: Meter, key: str, cost: float, patience_s: float | None) -> Reading:
    """Spends the cost if it can pass within `patience_s`, or whenever it can if that is None."""
    sender = senders.take()
    spent, wait_ms, remaining = home_of_key(broker, meter, key).run(
        "limit",
        sender.name,
        sender.seq,
        _stored_name(meter, key),
        meter.algorithm,
        meter.rate.count,
        meter.rate.period_s * 1000,
        meter.burst,
        cost,
        -1 if patience_s is None else patience_s * 1000,
    )
    senders.give_back(sender)
    return Reading(spent == b"1", float(wait_ms) / 1000, float(remaining))


def caller_name(process: str, number: int, tokens: float) -> str:
    return f"{process}.{number}*{tokens:.14g}"


def _at_copy(broker: Broker, script: str, copy: Copy, *words: Argument, **options: bool) -> Any:
    return broker.home_of(name := copy.name).run(script, name, *words, **options)


def enter(broker: Broker, copy: Copy, caller: str) -> tuple[str, int]:
    """One of the answers that `lua/scripts/slot.lua` lists."""
    state, number = _at_copy(broker, "slot", copy, "enter", caller)
    return state.decode(), number


def renew_callers(broker: Broker, copy: Copy, callers: Iterable[str]) -> None:
    _at_copy(broker, "slot", copy, "renew", *callers)


def settle_caller(broker: Broker, copy: Copy, caller: str, more_tokens: float) -> None:
    _at_copy(broker, "slot", copy, "settle", caller, more_tokens, repeatable=False)


def leave(
    broker: Broker,
    copy: Copy,
    caller: str,
    outcome: Outcome,
    *,
    took_s: float = 0,
    in_flight: int = 0,
    detail: str = "",
) -> None:
    _at_copy(broker, "slot", copy, "leave", caller, outcome, round(took_s * 1e6), in_flight, detail)


def next_grant(shard: Broker, process: str, timeout_s: float) -> str | None:
    """Blocks until one of this process's callers is given a slot of a copy on this shard."""
    reply = shard.client.wait("BLPOP", shard.keys.inbox(process), f"{timeout_s:.3f}")
    return reply[1].decode() if reply else None


class Samples(NamedTuple):
    version: int
    controller: dict[str, Any]
    # Each is (outcome, latency in seconds, calls in flight, time in seconds).
    rows: list[tuple[Any, float, int, float]]


def read_samples(broker: Broker, copy: Copy) -> Samples:
    version, state, rows = _at_copy(broker, "govern", copy)
    words = (row.decode().split() for row in rows)
    return Samples(
        version,
        json.loads(state or "{}"),
        [(kind, int(us) / 1e6, int(calls), int(at) / 1000) for kind, us, calls, at in words],
    )


def write_limit(
    broker: Broker, copy: Copy, used: Samples, controller: dict[str, Any], limit: int
) -> None:
    state = json.dumps(controller)
    _at_copy(broker, "govern", copy, used.version, len(used.rows), state, limit)


def count_success(broker: Broker, task_name: str) -> None:
    broker.home_of(task_name).run("retry_budget", escape(task_name), "", "", repeatable=False)


def spend_retry(broker: Broker, task_name: str, ratio: float) -> bool:
    name, home = escape(task_name), broker.home_of(task_name)
    return bool(home.run("retry_budget", name, ratio, RETRY_FLOOR, repeatable=False))
