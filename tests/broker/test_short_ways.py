"""What the scripts do only to be quick changes nothing that they store."""

import random
import re

import pytest

from fairqueue._broker import admin, scripts
from tests.stored.dump import commands_for
from tests.support.virtual import World

pytestmark = [pytest.mark.real_redis, pytest.mark.short]
# For each module, a line of it and what switches its short way off.
SWITCHES = {
    "life.appending": ("  if not id or", "  if true or"),
    "fairness.index": ("  if place_if_steady(t) then", "  if false then"),
    "records.memory": ("    if record.stored == stored then", "    if false then"),
}


def play_seeded(world, seed):
    """Returns what each call gave, and what Redis then holds."""
    draw, running, seen = random.Random(seed), [], []
    world.configure(
        defaults={"max_queued": 25, "member_max_queued": 12},
        tenants={
            "b": {"rate": "3/s", "quota": "60/day", "weight": 3},
            "c": {"rate": "2/s", "on_limit": "defer", "max_running": 1},
        },
        queues={"q": {"max_queued": 50, "max_queued_bytes": 30_000}},
    )
    for _ in range(600):
        world.t += draw.choice([0, 0.125])
        if (roll := draw.random()) < 0.65:
            verdict = world.send(
                draw.choice("aabbc"),
                id=draw.choice([None] * 9 + ["same"]),
                by=draw.choice([None] * 4 + [world.t - 1, world.t + 3]),
                priority=draw.choice([0, 0, 0, 3]),
                payload=bytes(draw.choice([10, 10, 2000])),
                member=draw.choice([None, "x", "x", "y"]),
                cost=draw.choice([0, 1, 1]),
            )
            seen.append(verdict and verdict.reason)
        elif roll < 0.95:
            running = world.fetch(draw.randint(0, 3), "q", map(world.ending, running))
            seen.append([task.id for task in running])
        else:
            admin.revoke(world.broker, [f"t{draw.randrange(400)}"])
            admin.pause_tenant(world.broker, "a", draw.random() < 0.2)
            seen.append(world.reports())
    # Senders have random names, and a holder's lanes are packed in no order.
    unordered = re.compile(rb".*(:senders|:q:q|:members:\w+)")
    keys = (key for key in sorted(world.redis.keys()) if not unordered.fullmatch(key))
    records = world.queue(), world.tenants("abc")
    return seen, records, [commands_for(world.redis, key) for key in keys]


@pytest.mark.parametrize("seed", range(3))
def test_the_long_ways_store_the_same(server, monkeypatch, seed):
    world = World(server.url)
    with_short_ways = play_seeded(world, seed)
    modules = dict(scripts._modules())
    for name, (line, switched_off) in SWITCHES.items():
        assert modules[name].count(line) == 1
        modules[name] = modules[name].replace(line, switched_off)
    monkeypatch.setattr(scripts, "_modules", lambda: modules)
    library = scripts.library.__wrapped__()
    monkeypatch.setattr("fairqueue._broker.calling.library", lambda: library)
    monkeypatch.setattr("fairqueue._broker.calling.script", scripts.script.__wrapped__)
    world.redis.flushall()
    assert play_seeded(World(server.url), seed) == with_short_ways
