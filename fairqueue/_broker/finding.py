"""One task, by its id: where it stands, cancelling it, and bumping it."""

from __future__ import annotations

import json
from typing import NamedTuple

from fairqueue._broker import admin, records
from fairqueue._broker.asking import Survey, look_on_all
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
    """Of several with the id, one that waits comes first, and a dead one last."""
    found = look_on_all(broker, lambda shard: _find(shard, task_id, with_payload))
    return min(found, key=lambda it: (it.state == "dead", it.state == "running"), default=None)


def _find(shard: Broker, task_id: str, with_payload: bool) -> Standing | None:
    now_ms, *found = shard.run("find", escape_once(task_id), int(with_payload))
    if not found:
        dead = admin.read_dead(shard, task_id)
        stored = dead and dead.stored._replace(task_id=task_id)
        return dead and stored and Standing(now_ms, "dead", stored, round(dead.died_at * 1000))
    state, ref, record, due_ms, overflow, text = found
    facts = dict(json.loads(text))  # fakeredis writes an empty table as a list.
    waits_at = Copy.parse(facts.pop("at")) if "at" in facts else None
    stored = StoredTask.parse(ref, record, overflow)
    return Standing(now_ms, state.decode(), stored, due_ms, waits_at=waits_at, **facts)


def turn_in_queue(broker: Broker, task: Standing) -> int:
    """`turn` counts the tenants on the task's own shard. This adds those on the others."""
    if not broker.is_sharded:
        return task.turn
    queue, tenant, survey = task.stored.queue, task.stored.tenant, Survey(broker)
    own = survey.broker.of_tenant(tenant)
    if not (
        rank := own.read(("ZSCORE", own.keys.queue(queue, "ready", ""), escape_once(tenant)))[1]
    ):
        return task.turn
    # With its `base`, one shard's virtual time compares with another's.
    whole_rank = float(rank) + records.read_queue(own, queue)["base"]

    def before(shard: Broker) -> int:
        if shard is own:
            return task.turn
        below = f"({whole_rank - records.read_queue(shard, queue)['base']:.0f}"
        return int(shard.read(("ZCOUNT", shard.keys.queue(queue, "ready", ""), "-inf", below))[1])

    return sum(survey.each(before))


def read_stored(broker: Broker, task_id: str) -> StoredTask | None:
    """With all of its payload."""
    standing = find(broker, task_id, with_payload=True)
    return standing.stored if standing else None


def cancel(broker: Broker, task_id: str) -> StoredTask | None:
    """Revokes each waiting task with the id, and returns one without its payload's overflow."""
    return next(iter(look_on_all(broker, lambda shard: _cancel(shard, task_id))), None)


def _cancel(shard: Broker, task_id: str) -> StoredTask | None:
    cancelled, has_more = None, True
    # After a lost reply, a second call would say that the first had done nothing.
    while has_more and (reply := shard.run("cancel", escape_once(task_id), repeatable=False)):
        ref, record, has_more = reply
        cancelled = StoredTask.parse(ref, record, b"")
    return cancelled


def bump(broker: Broker, task_id: str) -> bool:
    return bool(
        look_on_all(broker, lambda it: it.run("bump", escape_once(task_id), repeatable=False))
    )
