"""Moves waiting tasks between fair queues and stock Celery's lists. Each move is atomic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from fairqueue._broker.admin import count_waiting
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument
from fairqueue._broker.names import escape
from fairqueue._broker.rules import ms
from fairqueue._broker.tasks import NewTask, StoredTask, parse_all
from fairqueue._broker.upgrade import mover

_BATCH_TASKS, _BATCH_BYTES = 64, 2**19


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
    words: list[Argument] = []
    for raw in _within_size(reversed(messages)):
        words += raw, *convert(raw).pack()[:2]
    if words:
        broker.run("take_in", list_key, ms(broker.now()), *words)
    return bool(words)


def eject(broker: Broker, queue: str, convert: Callable[[StoredTask], tuple[str, bytes]]) -> int:
    """Moves what waits now to the lists that `convert` names. Returns how many it moved."""
    waiting, moved = count_waiting(broker, queue), 0
    # A fan-out lets its next items in as others leave, so one pass may not be enough.
    while moved < waiting:
        before, cursor, has_upgraded = moved, b"0", mover.move_queue(broker, queue)
        while cursor and moved < waiting:
            cursor, *found = broker.run("peek_waiting", escape(queue), cursor)
            words: list[Argument] = []
            for ref, stored in zip(found[::3], parse_all(found), strict=True):
                words += ref, stored.seq, *convert(stored)
            moved += broker.run("eject", *words) if words else 0
        if moved == before and not has_upgraded:
            break
    return moved
