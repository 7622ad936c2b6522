"""On a Cluster, the threads that block on each shard's wake-up tokens."""

from __future__ import annotations

import contextlib
from functools import partial

from fairqueue._broker import leasing
from fairqueue._broker.across.worker import ShardedCalls
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE
from fairqueue._broker.leasing import QueueList
from fairqueue._celery.worker.alarm import Alarm
from fairqueue._celery.worker.loops import Loop

# How long a token waits for one of this worker's slots, before it goes on to another worker.
_KEPT_S = 0.01
_BLOCK_S = {"wake": 5, "news": 1}
_TEND_EVERY_S = 0.1


class ShardWaiter:
    """As `Waiter`, with a thread for each shard, since one command cannot block on two.

    A worker with a backlog listens too, for "news" tokens. It has no other way to hear at once of
    a quiet tenant on a shard that it is not fetching from.
    """

    def __init__(self, calls: ShardedCalls, alarm: Alarm) -> None:
        self._calls, self._alarm = calls, alarm
        # Its connections block for seconds at a time, so they have a longer timeout.
        self._shards = calls.broker.with_timeout(10).shards
        self._queues: list[str] = []
        self._loops: list[Loop] = []
        # The shards whose threads are blocked for news. Any thread may change it.
        self._on_news: set[int] = set()

    def follow(self, queues: QueueList | list[str]) -> None:
        names = list(queues.names if isinstance(queues, QueueList) else queues)
        if names != self._queues:
            self.stop()
            self._queues = names
            if names:
                self._loops = [Loop("wait", partial(self._wait, it, names)) for it in self._shards]
                self._loops.append(Loop("tend", partial(self._tend, names)))
            for loop in self._loops:
                loop.start()

    def stop(self) -> None:
        loops, self._loops, self._queues = self._loops, [], []
        for loop in loops:
            loop.stop()

    def _tend(self, queues: list[str]) -> float:
        calls = self._calls
        calls.hand_over_timers(queues)
        # Once the backlog is gone, a thread that waits for news would miss a "wake" token.
        for number in list(self._on_news):
            if calls.is_starved and calls.shards.is_up(number):
                self._on_news.discard(number)
                with calls.shards.trying(number) as shard:
                    leasing.interrupt(shard, calls.worker_id)
        return _TEND_EVERY_S

    def _wait(self, shard: Broker, queues: list[str]) -> float:
        calls, rounds = self._calls, self._calls.rounds
        if not calls.shards.is_up(shard.number):
            return 0.1
        if not (calls.is_starved or calls.fetcher.has_work(queues)):
            self._wait_for_fetch(rounds, 1)
            return 0
        kind = "wake" if calls.is_starved else "news"
        with calls.shards.trying(shard.number):
            keys = {shard.keys.queue(queue, kind).encode(): queue for queue in queues}
            if (token := self._block(shard, list(keys), kind)) in keys:
                self._use(shard, keys[token], token, is_news=kind == "news")
        return 0

    def _block(self, shard: Broker, keys: list[bytes], kind: str) -> bytes:
        """The key whose token it has taken. Empty if the time ran out."""
        if kind == "news":
            keys = [*keys, shard.keys.interrupt(self._calls.worker_id).encode()]
            self._on_news.add(shard.number)
        try:
            reply = shard.client.wait("BZPOPMIN", *keys, _BLOCK_S[kind])
        finally:
            self._on_news.discard(shard.number)
        return reply[0] if reply else b""

    def _use(self, shard: Broker, queue: str, token: bytes, *, is_news: bool) -> None:
        """Has the shard asked for the next free slot, or else passes the token on."""
        calls, turns = self._calls, self._calls.fetcher.turns(queue)
        turns.wake(shard.number)
        if calls.is_starved:
            self._alarm.ring()
        with calls.fetched:
            if calls.is_starved or is_news:
                calls.fetched.wait_for(lambda: shard.number not in turns.woken, _KEPT_S)
            rounds = calls.rounds
        if shard.number not in turns.woken:
            return
        if is_news:
            calls.fetcher.survey(shard.number, [queue], None)
        if not is_news or turns.is_next(shard.number):
            with contextlib.suppress(*UNREACHABLE):
                leasing.pass_on(shard, token)
            self._wait_for_fetch(rounds, 1)  # Or it would take its own token back.

    def _wait_for_fetch(self, rounds: int, seconds: float) -> None:
        with self._calls.fetched:
            self._calls.fetched.wait_for(lambda: self._calls.rounds != rounds, seconds)
