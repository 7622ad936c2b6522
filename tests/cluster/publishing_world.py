"""The virtual world on a Cluster, with ways to make its shards and its producers fail."""

import contextlib
from collections import Counter

import pytest
from redis import exceptions

from fairqueue._broker import mail, records
from fairqueue._broker.broker import Broker
from tests.support.virtual import World


class Died(BaseException):
    """The producer's process is gone, so it tidies nothing."""


class ShardedWorld(World):
    def __init__(self, url):
        super().__init__(url)
        # The scripts that were run, as (shard, name), and the shards that cannot be reached.
        self.calls, self.down = [], set()
        # Called with each such pair, before the script and after it.
        self.before = self.after = lambda shard, name: None

    @contextlib.contextmanager
    def on(self, number):
        """The world of one shard."""
        whole = self.broker
        self.broker = whole.shards[number]
        try:
            yield self
        finally:
            self.broker = whole

    def each(self, action):
        results = []
        for shard in self.broker.shards:
            if shard.number not in self.down:
                with self.on(shard.number) as view:
                    results.append(action(view))
        return results

    def total(self, *figures, queue="q"):
        found = (records.read_queue(shard, queue) for shard in self.broker.shards)
        return sum(record[figure] for record in found for figure in figures)

    def all_counts(self):
        return sum(self.each(World.counts), Counter())

    def carry(self):
        for shard in self.broker.shards:
            if shard.number not in self.down:
                self.carry_from(shard.number)

    def carry_from(self, number):
        shard = self.broker.shards[number]
        mail.carry(shard, shard.run("carry_mail", 1, ""))

    def settle_down(self, seconds=0):
        """Time passes while workers sweep and carry letters."""
        until = self.t + seconds
        while True:
            for _ in range(3):
                self.each(lambda view: view.sweep(insist=False))
                self.carry()
            if self.t >= until:
                return
            self.t = min(until, self.t + 31)


@pytest.fixture
def shards():
    return 4


@pytest.fixture
def sharded(cluster, shards, monkeypatch):
    world, run = ShardedWorld(f"{cluster.url}?shards={shards}"), Broker.run

    def watched(shard, name, *arguments, **options):
        if shard.number in world.down:
            raise exceptions.ConnectionError(f"shard {shard.number} is down")
        world.before(shard.number, name)
        reply = run(shard, name, *arguments, **options)
        world.calls.append((shard.number, name))
        world.after(shard.number, name)
        return reply

    monkeypatch.setattr(Broker, "run", watched)
    yield world
    world.close()
