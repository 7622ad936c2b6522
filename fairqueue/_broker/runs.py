"""Reads and changes a fan-out. `life/runs.lua` has its rules.

On a Cluster a call looks for the run, unless it is given the shard that `find` returns.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from fairqueue._broker import spread_runs
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE
from fairqueue._broker.names import escape_once

_PAGE = 500


def item_of(run_id: str, index: int) -> str:
    return f"{run_id}/{index}"


def then_of(lead: Broker, run_id: str) -> str:
    """How a publish names the run whose `then` it is."""
    return f"{run_id}/{lead.number}" if lead.is_sharded else run_id


def find(broker: Broker, run_id: str) -> Broker:
    """The shard that has the run or leads it, or any shard if there is no such run."""
    shards, failure = broker.shards, None
    for shard in shards if len(shards) > 1 else ():
        try:
            state = _read_own(shard, run_id)
        except UNREACHABLE as error:
            failure = error
            continue
        if state:
            return shards[state["part"]["lead"]] if "part" in state else shard
    if failure:
        raise failure
    return shards[0]


def _read_own(shard: Broker, run_id: str) -> dict[str, Any] | None:
    now_ms, stored = shard.read(("GET", shard.keys.run(run_id)))
    if not stored:
        return None
    state: dict[str, Any] = json.loads(stored)
    return state | {"overdue": now_ms > state.get("deadline", now_ms)}


def _read_whole(lead: Broker, run_id: str) -> tuple[int, list[Broker]] | None:
    return spread_runs.read_whole(lead, run_id) if lead.is_sharded else None


def read_state(broker: Broker, run_id: str) -> dict[str, Any] | None:
    """The run's counts, with "overdue" set if it is past its deadline."""
    lead = find(broker, run_id)
    if not (whole := _read_whole(lead, run_id)):
        state = _read_own(lead, run_id)
        return None if not state or "part" in state else state
    total, shards = whole
    parts = [state for shard in shards if (state := _read_own(shard, run_id))]
    # A part is missing until it has heard that the run is accepted, or if Redis has lost it.
    is_complete = len(parts) == len(shards) or spread_runs.has_ended(lead, run_id)
    return spread_runs.add_up(total, parts, is_complete=is_complete)


def read_results(broker: Broker, run_id: str, total: int) -> Iterator[bytes]:
    """Each item's status letter and value, in input order; empty if it never started."""
    lead = find(broker, run_id)
    if _read_whole(lead, run_id):
        yield from spread_runs.read_results(lead, run_id, total)
        return
    key = lead.keys.run(run_id, "items")
    for start in range(0, total, _PAGE):
        page = lead.client.command("HMGET", key, *range(start, min(total, start + _PAGE)))
        yield from (result or b"" for result in page)


def read_callback(broker: Broker, run_id: str) -> bytes:
    lead = find(broker, run_id)
    return lead.read(("GET", lead.keys.run(run_id, "then")))[1]  # type: ignore[no-any-return]


def wait_until_done(broker: Broker, run_id: str, timeout_s: float) -> None:
    # The list gets one element when the run ends. Moving that from the list to the same list
    # blocks until it is there, and leaves it for every other caller.
    lead = find(broker, run_id)
    key = lead.keys.run(run_id, "done")
    lead.client.wait("BLMOVE", key, key, "LEFT", "RIGHT", f"{max(timeout_s, 0.01):.3f}")


def advance(broker: Broker, run_id: str, change: str = "step") -> None:
    lead = find(broker, run_id)
    whole = _read_whole(lead, run_id) if change == "cancel" else None
    others = [shard for shard in whole[1] if shard.number != lead.number] if whole else []
    has_more = [lead] if _step(lead, run_id, change) else []
    for shard in others:
        with contextlib.suppress(*UNREACHABLE):  # The lead tells it when it is back.
            has_more += [shard] if _step(shard, run_id, change) else []
    for shard in has_more:
        while _step(shard, run_id, "step"):
            pass


def _step(shard: Broker, run_id: str, change: str) -> bool:
    return bool(shard.run("step_run", escape_once(run_id), change) == b"more")


def settle(shard: Broker, item: str, result: bytes) -> None:
    """`shard` is that of the item's tenant."""
    run_id, index = item.split("/")
    shard.run("step_run", run_id, "settle", index, result)
