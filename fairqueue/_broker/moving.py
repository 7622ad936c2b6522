"""Moves waiting tasks between fair queues and stock Celery's lists. Each move is atomic."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator

from fairqueue._broker.admin import count_waiting
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument
from fairqueue._broker.names import escape
from fairqueue._broker.rules import ms
from fairqueue._broker.tasks import NewTask, StoredTask

_BATCH_TASKS, _BATCH_BYTES = 64, 2**20


def _within_size(messages: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for message in messages:
        yield message
        size += len(message)
        if size > _BATCH_BYTES:
            return


def take_in(broker: Broker, list_key: str, convert: Callable[[bytes], NewTask]) -> bool:
    """Takes in one batch from a stock list. Returns whether the list had anything."""
    messages = broker.client.command("LRANGE", list_key, -_BATCH_TASKS, -1)
    words = [w for raw in _within_size(reversed(messages)) for w in (raw, convert(raw).pack())]
    if words:
        broker.run("take_in", list_key, ms(broker.now()), *words)
    return bool(words)


def _waiting_now(broker: Broker, queue: str) -> Iterator[list[tuple[str, bytes, StoredTask]]]:
    """Batches of (place, stored text, task). Each must be moved before the next is read."""
    command, key, cursor = broker.client.command, broker.keys.queue(queue), b"0"
    while True:
        cursor, records = command("HSCAN", f"{key}:tenants", cursor, "COUNT", 100)
        for tenant, record in zip(records[::2], records[1::2], strict=True):
            for lane, state in dict(json.loads(record)["lanes"]).items():
                place = f"{tenant.decode()} {lane}"
                head, left = f"{escape(queue)} {place} ".encode(), state["size"]
                lane_key = f"{key}:lane:{tenant.decode()}:{lane}"
                while left > 0 and (found := command("LRANGE", lane_key, 0, _BATCH_TASKS - 1)):
                    batch = [(place, e, StoredTask.parse(head + e)) for e in _within_size(found)]
                    left -= len(batch)
                    yield batch
        if cursor == b"0":
            break
    (left,) = broker.read(("ZCARD", f"{key}:scheduled"))[1:]
    while left > 0 and (found := command("ZRANGE", f"{key}:scheduled", 0, _BATCH_TASKS - 1)):
        batch = [
            ("scheduled", m, StoredTask.parse(m.split(b" ", 1)[1])) for m in _within_size(found)
        ]
        left -= len(batch)
        yield batch


def eject(broker: Broker, queue: str, convert: Callable[[StoredTask], tuple[str, bytes]]) -> int:
    """Moves what waits now to the lists that `convert` names. Returns how many it moved."""
    waiting, moved = count_waiting(broker, queue), 0
    # A fan-out lets its next items in as others leave, so one pass may not be enough.
    while moved < waiting:
        before = moved
        for batch in _waiting_now(broker, queue):
            words: list[Argument] = []
            for place, text, stored in batch:
                words += place, text, *convert(stored)
            moved += broker.run("eject", escape(queue), *words)
        if moved == before:
            break
    return moved
