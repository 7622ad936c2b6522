"""The two ends of a move, and what each remembers of one. `journal.lua` lists the fields."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from typing import NamedTuple

from fairqueue._broker.asking import Survey
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument
from fairqueue._broker.names import unescape

_PAGE = 500


class MoveError(Exception):
    """The move cannot go ahead. The message says what to do."""


class Store:
    """A store as it was when it was opened. `name` is its address, with no password."""

    def __init__(self, broker: Broker, name: str) -> None:
        self.broker, self.name = broker, name
        states = [shard.run("move_step", "open", secrets.token_hex(8)) for shard in broker.shards]
        self.shard_ids: list[str] = [state[0].decode() for state in states]
        self.id = self.shard_ids[0]
        # The store that an unfinished move from this one goes to, or empty.
        self.to, self.to_name = (word.decode() for word in max(state[1:3] for state in states))
        self.is_reversed = any(state[3] for state in states)
        self.is_running = any(state[4] for state in states)

    def on_each_shard(self, step: str, *words: Argument) -> list[int | None]:
        return [shard.run("move_step", step, *words) for shard in self.broker.shards]

    def end_move(self) -> None:
        """Frees the keys that the move held here, and lets tasks start."""
        for shard in self.broker.shards:
            while shard.run("move_step", "end"):
                pass

    def check(self) -> None:
        """Raises unless every shard answers, and is the one that was opened."""
        if Store(self.broker, self.name).shard_ids != self.shard_ids:
            raise MoveError(f"{self.name} has lost its data since this move began.")

    def has_worker(self) -> bool:
        def count(shard: Broker) -> int:
            return int(shard.read(("ZCOUNT", shard.keys.workers, shard.read()[0], "+inf"))[1])

        return any(map(count, self.broker.shards))

    def offset_ms(self) -> int:
        """Its clock less this process's."""
        return int(self.broker.shards[0].read()[0] - self.broker.now() * 1000)


def pages(shard: Broker, key: str, pattern: str = "*") -> Iterator[dict[bytes, bytes]]:
    """Of a hash."""
    cursor = None
    while cursor != b"0":
        _, (cursor, page) = shard.read(
            ("HSCAN", key, cursor or 0, "MATCH", pattern, "COUNT", _PAGE)
        )
        yield dict(zip(page[::2], page[1::2], strict=True))


class Held(NamedTuple):
    """What one shard of a queue holds."""

    queue: str
    queued: int
    scheduled: int
    staged: int
    running: int
    reports: int
    produced_at_ms: int


def survey(shard: Broker) -> list[Held]:
    found: dict[bytes, Held] = {}
    cursor = None
    while cursor != b"0":
        cursor, *rows = shard.run("move_survey", cursor or 0)
        found |= {name: Held(unescape(name), *counts) for name, *counts in rows}
    return list(found.values())


class Unfinished(NamedTuple):
    """A move from a store, as `fairqueue status` tells of it."""

    to_name: str
    is_running: bool
    # Tasks and figures that have left the store, and may not have arrived.
    in_journal: int
    held_keys: int


def unfinished(broker: Broker) -> Unfinished | None:
    """As far as the shards that answer know."""

    def read(shard: Broker) -> tuple[str, bool, int, int]:
        keys = shard.keys
        now_ms, to_name, until_ms, parts, held = shard.read(
            ("HGET", keys.move, "to_name"),
            ("HGET", keys.move, "running_until"),
            ("LLEN", keys.journal),
            ("SCARD", keys.moved_keys),
        )
        return to_name.decode(), int(until_ms or 0) > now_ms, parts // 3, held

    if not (found := [row for row in Survey(broker).each(read) if row[0]]):
        return None
    names, running, entries, held_keys = zip(*found, strict=True)
    return Unfinished(names[0], any(running), sum(entries), sum(held_keys))
