"""One task, by its id: where it stands, cancelling it, and bumping it."""

from __future__ import annotations

import json
from typing import NamedTuple

from fairqueue._broker import admin
from fairqueue._broker.broker import Broker
from fairqueue._broker.listing import State
from fairqueue._broker.names import Copy, escape_once
from fairqueue._broker.tasks import StoredTask


class Standing(NamedTuple):
    """`scripts/find.lua` explains the last six, which only a queued task has."""

    now_ms: int
    state: State
    stored: StoredTask
    due_ms: int
    position: int | None = None
    lane: str = ""
    in_strand: int = 0
    in_member: int = 0
    waits_at: Copy | None = None
    turn: int = 0


def find(broker: Broker, task_id: str, *, with_payload: bool = False) -> Standing | None:
    now_ms, *found = broker.run("find", escape_once(task_id), int(with_payload))
    if not found:
        dead = admin.read_dead(broker, task_id)
        stored = dead and dead.stored._replace(task_id=task_id)
        return dead and stored and Standing(now_ms, "dead", stored, round(dead.died_at * 1000))
    state, ref, record, due_ms, overflow, text = found
    facts = dict(json.loads(text))  # fakeredis writes an empty table as a list.
    waits_at = Copy.parse(facts.pop("at")) if "at" in facts else None
    stored = StoredTask.parse(ref, record, overflow)
    return Standing(now_ms, state.decode(), stored, due_ms, waits_at=waits_at, **facts)


def read_stored(broker: Broker, task_id: str) -> StoredTask | None:
    """With all of its payload."""
    standing = find(broker, task_id, with_payload=True)
    return standing.stored if standing else None


def cancel(broker: Broker, task_id: str) -> StoredTask | None:
    """Revokes each waiting task with the id, and returns one without its payload's overflow."""
    cancelled, has_more = None, True
    # After a lost reply, a second call would say that the first had done nothing.
    while has_more and (reply := broker.run("cancel", escape_once(task_id), repeatable=False)):
        ref, record, has_more = reply
        cancelled = StoredTask.parse(ref, record, b"")
    return cancelled


def bump(broker: Broker, task_id: str) -> bool:
    return bool(broker.run("bump", escape_once(task_id), repeatable=False))
