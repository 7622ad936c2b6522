"""Stores tasks from Celery's broker, each once. `scripts/receive.lua` explains the receipts."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from redis import exceptions

from fairqueue._broker import room
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument, is_out_of_memory
from fairqueue._broker.refusals import Verdict
from fairqueue._broker.rules import ms
from fairqueue._broker.tasks import NewTask


@dataclass(eq=False)
class IncomingTask:
    task: NewTask
    # The same for each delivery of its message.
    receipt: str
    # An earlier delivery of its message may have been stored.
    may_be_repeat: bool
    passes_bound: bool = False
    is_stored: bool = False
    # A call with it went unanswered, and may still reach Redis. So its receipts must stay.
    is_in_doubt: bool = False
    delivery_receipt: str = field(default_factory=lambda: secrets.token_urlsafe(12))


def _words(shard: Broker, incoming: IncomingTask) -> list[Argument]:
    request, overflow, size = incoming.task.pack()
    bound = shard.policy()._queue(incoming.task.queue).max_queued_bytes
    # All that is behind it in the broker would wait for a gap that may never come.
    checked = 1 if bound and size > bound / 10 else size
    receipts = incoming.delivery_receipt, incoming.receipt, int(incoming.may_be_repeat)
    return [*receipts, "" if incoming.passes_bound else checked, request, overflow]


def _call(shard: Broker, tasks: Sequence[IncomingTask], *, stores: bool) -> list[Verdict | None]:
    words = [word for one in tasks for word in _words(shard, one)]
    try:
        reply = shard.run("receive", ms(shard.now()), int(stores), *words, repeatable=False)
    except exceptions.ResponseError as error:
        if not is_out_of_memory(error):
            raise
        return [Verdict("broker_full", one.task.queue, one.task.tenant) for one in tasks]
    except BaseException:
        for one in tasks:
            one.is_in_doubt = True
        raise
    return [Verdict.parse(answer) if isinstance(answer, list) else None for answer in reply]


def by_shard(broker: Broker, tasks: Iterable[IncomingTask]) -> dict[Broker, list[IncomingTask]]:
    parts: dict[Broker, list[IncomingTask]] = {}
    for one in tasks:
        parts.setdefault(broker.of_tenant(one.task.tenant), []).append(one)
    return parts


def store(shard: Broker, tasks: Sequence[IncomingTask]) -> Verdict | None:
    """Sets `is_stored` on those that there is room for. Gives the reason if some are left."""

    def attempt() -> Verdict | None:
        left = [one for one in tasks if not one.is_stored]
        verdicts = _call(shard, left, stores=True)
        for one, verdict in zip(left, verdicts, strict=True):
            one.is_stored = verdict is None
        return max(filter(None, verdicts), key=lambda verdict: bool(verdict.lacks), default=None)

    return room.with_room(shard, attempt)


def find_refusal(broker: Broker, incoming: IncomingTask) -> Verdict | None:
    """What `store` would say. It stores nothing."""
    shard = broker.of_tenant(incoming.task.tenant)
    return room.with_room(shard, lambda: _call(shard, [incoming], stores=False)[0])


def drop_receipts(shard: Broker, tasks: Iterable[IncomingTask]) -> None:
    sure = [(one.delivery_receipt, one.receipt) for one in tasks if not one.is_in_doubt]
    if sure:
        shard.run("command", "ZREM", shard.keys.receipts, *(word for two in sure for word in two))
