"""Carries batches from one store's journals to the other store, each entry exactly once."""

from __future__ import annotations

import json
from collections import Counter, defaultdict

from redis import exceptions

from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument, is_out_of_memory
from fairqueue._broker.move.stores import MoveError, Store
from fairqueue._broker.names import unescape

# A smaller difference between two clocks may be only the time that it took to read them.
_LEAST_SKEW_MS = 1000


class Carrier:
    def __init__(self, source: Store, target: Store, addressed_to: str | None = None) -> None:
        """`addressed_to` is the id of the store that the journals were meant for, if another."""
        self.source, self.target = source, target
        # By kind: "task", "report", "dead", "usage", "quota" or "meter".
        self.carried: Counter[str] = Counter()
        self._to = addressed_to or target.id
        skew_ms = target.offset_ms() - source.offset_ms()
        self._skew_ms = skew_ms if abs(skew_ms) >= _LEAST_SKEW_MS else 0

    def carry(self, shard: Broker, what: str, *words: Argument) -> int:
        """One batch. Returns how far it got, as `scripts/move_take.lua` says."""
        while (progress := self._take_and_deliver(shard, what, *words)) == b"":
            pass  # The journal held a batch of an earlier run, or one whose reply was lost.
        return int(progress)

    def empty_journals(self) -> None:
        for shard in self.source.broker.shards:
            if shard.read(("EXISTS", shard.keys.journal))[1]:
                self._take_and_deliver(shard, "nothing")

    def _take_and_deliver(self, shard: Broker, *words: Argument) -> int | bytes:
        try:
            progress, entries, wanted = shard.run("move_take", self.source.id, self._to, *words)
        except exceptions.ResponseError as error:
            if "FQ_MOVE" not in str(error):
                raise
            raise MoveError(
                f"Another `fairqueue move` has ended this move, or {self.source.name} has lost "
                "its data. Run this again to move whatever is left."
            ) from None
        if entries:
            self._deliver(shard, entries)
        for key in wanted:
            self._free_if_done_with(shard, key)
        return progress  # type: ignore[no-any-return]

    def _free_if_done_with(self, shard: Broker, key: bytes) -> None:
        """`flow/locks.lua` says how a key is named."""
        home = self.target.broker.of_tenant(unescape(key.split(b":")[1]))
        if not home.read(("HEXISTS", home.keys.locks, key))[1]:
            shard.run("move_step", "free", key)

    def _deliver(self, shard: Broker, entries: list[bytes]) -> None:
        heads = list(map(json.loads, entries[::3]))
        by_shard: dict[Broker, list[bytes]] = defaultdict(list)
        for at, head in enumerate(heads):
            home = self.target.broker.home_of(unescape(head["home"]))
            by_shard[home] += entries[3 * at : 3 * at + 3]
        for home, own in by_shard.items():
            self._put(home, self.source.shard_ids[shard.number], own)
        shard.run("move_step", "drop", heads[-1]["number"])
        self.carried.update("report" if "report" in head else head["kind"] for head in heads)

    def _put(self, home: Broker, shard_id: str, entries: list[bytes]) -> None:
        try:
            while not home.run("move_put", self.target.id, shard_id, self._skew_ms, *entries):
                pass
        except exceptions.ResponseError as error:
            if not is_out_of_memory(error):
                raise
            raise MoveError(
                f"{self.target.name} is at its maxmemory. Nothing is lost: raise that, or let "
                "its workers drain it, and run this again."
            ) from None
