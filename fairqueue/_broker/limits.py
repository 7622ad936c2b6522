"""The scripts behind limiters, `fq.slot`, adaptive limits and retry budgets."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from fairqueue._broker import senders
from fairqueue._broker.broker import Broker
from fairqueue._broker.leasing import Outcome
from fairqueue._broker.names import escape, escape_once
from fairqueue._broker.rules import ms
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


def spend(broker: Broker, meter: Meter, key: str, cost: float, patience_s: float | None) -> Reading:
    """Spends the cost if it can pass within `patience_s`, or whenever it can if that is None."""
    sender = senders.take()
    spent, wait_ms, remaining = broker.run(
        "limit",
        sender.name,
        sender.seq,
        f"{escape(meter.name)}:{escape_once(key)}",
        meter.algorithm,
        meter.rate.count,
        meter.rate.period_s * 1000,
        meter.burst,
        cost,
        -1 if patience_s is None else patience_s * 1000,
    )
    senders.give_back(sender)
    return Reading(spent == b"1", float(wait_ms) / 1000, float(remaining))


def enter(broker: Broker, resource: str, caller: str) -> tuple[str, int]:
    """("in", holders), ("wait", milliseconds until it should ask again) or ("full", 0)."""
    state, number = broker.run("slot", escape(resource), "enter", caller)
    return state.decode(), number


def renew_callers(broker: Broker, resource: str, callers: Iterable[str]) -> None:
    broker.run("slot", escape(resource), "renew", *callers)


def leave(
    broker: Broker,
    resource: str,
    caller: str,
    outcome: Outcome,
    *,
    took_s: float = 0,
    in_flight: int = 0,
    pause_s: float = 0,
) -> None:
    took_us = round(took_s * 1e6)
    broker.run("slot", escape(resource), "leave", caller, outcome, took_us, in_flight, ms(pause_s))


def next_grant(broker: Broker, process: str, timeout_s: float) -> str | None:
    """Blocks until one of this process's callers is given a slot."""
    reply = broker.client.wait("BLPOP", broker.keys.inbox(process), f"{timeout_s:.3f}")
    return reply[1].decode() if reply else None


class Samples(NamedTuple):
    version: int
    controller: dict[str, Any]
    # Each is (outcome, latency in seconds, calls in flight, time in seconds).
    rows: list[tuple[Any, float, int, float]]


def read_samples(broker: Broker, resource: str) -> Samples:
    version, state, rows = broker.run("govern", escape(resource))
    words = (row.decode().split() for row in rows)
    return Samples(
        version,
        json.loads(state or "{}"),
        [(kind, int(us) / 1e6, int(calls), int(at) / 1000) for kind, us, calls, at in words],
    )


def write_limit(
    broker: Broker, resource: str, used: Samples, controller: dict[str, Any], limit: int
) -> None:
    state = json.dumps(controller)
    broker.run("govern", escape(resource), used.version, len(used.rows), state, limit)


def count_success(broker: Broker, task_name: str) -> None:
    broker.run("retry_budget", escape(task_name), "", "", repeatable=False)


def spend_retry(broker: Broker, task_name: str, ratio: float) -> bool:
    name = escape(task_name)
    return bool(broker.run("retry_budget", name, ratio, RETRY_FLOOR, repeatable=False))
