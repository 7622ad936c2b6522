"""Reads and changes a fan-out. `life/runs.lua` has its rules."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape_once

_PAGE = 500


def item_of(run_id: str, index: int) -> str:
    return f"{run_id}/{index}"


def read_state(broker: Broker, run_id: str) -> dict[str, Any] | None:
    """The run's counts, with "overdue" set if it is past its deadline."""
    now_ms, stored = broker.read(("GET", broker.keys.run(run_id)))
    if not stored:
        return None
    state: dict[str, Any] = json.loads(stored)
    return state | {"overdue": now_ms > state.get("deadline", now_ms)}


def read_results(broker: Broker, run_id: str, total: int) -> Iterator[bytes]:
    """Each item's status letter and value, in input order; empty if it never started."""
    key = broker.keys.run(run_id, "items")
    for start in range(0, total, _PAGE):
        page = broker.client.command("HMGET", key, *range(start, min(total, start + _PAGE)))
        yield from (result or b"" for result in page)


def read_callback(broker: Broker, run_id: str) -> bytes:
    return broker.read(("GET", broker.keys.run(run_id, "then")))[1]  # type: ignore[no-any-return]


def wait_until_done(broker: Broker, run_id: str, timeout_s: float) -> None:
    # The list gets one element when the run ends. Moving that from the list to the same list
    # blocks until it is there, and leaves it for every other caller.
    key = broker.keys.run(run_id, "done")
    broker.client.wait("BLMOVE", key, key, "LEFT", "RIGHT", f"{max(timeout_s, 0.01):.3f}")


def advance(broker: Broker, run_id: str, change: str = "step") -> None:
    while broker.run("step_run", escape_once(run_id), change) == b"more":
        change = "step"


def settle(broker: Broker, item: str, result: bytes) -> None:
    run_id, index = item.split("/")
    broker.run("step_run", run_id, "settle", index, result)
