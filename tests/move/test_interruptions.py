"""A move that is killed anywhere, or whose calls are repeated, gives what no move would."""

import itertools
import random
from functools import partial

import pytest

from fairqueue._broker import admin, resources
from fairqueue._broker.names import Copy
from fairqueue._policy.model import TenantPolicy, parse_resource_override
from tests.move.moving import (
    beside,
    figures,
    killed_after,
    lines_of,
    move_all,
    on_each_write,
    wait_for_mark,
)
from tests.support.virtual import on

pytestmark = pytest.mark.real_redis
TENANTS = ["a", "b", "c d", "later", "paused"]
HOUR = 3600


def write_history(world, size):
    """One of everything, and `size` tasks of mixed kinds."""
    broker, chance = world.broker, random.Random(size)
    admin.set_override(broker, "a", TenantPolicy(weight=3, quota="5000/day"))
    admin.set_override(broker, "later", TenantPolicy(quota="50/month", on_limit="defer"))
    resources.set_override(broker, Copy("llm", "k"), parse_resource_override({"limit": 2}))
    admin.pause_queue(broker, "shut", True)

    def end(outcome, detail="", **fields):
        world.send("a", **fields)
        world.finish(*world.start(), outcome=outcome, detail=detail)

    end("failed", id="failed", cost=2.5)
    end("undecodable", id="dead")
    end("pushback", "900000", id="pushed", flow={"order": "p"})
    world.send("a", id="behind-pushed", flow={"order": "p"})
    end("lost", id="suspect")
    world.finish(*world.start(), outcome="lost")
    world.send("b", id="revoked")
    admin.revoke(broker, ["revoked", "not-yet-sent"])
    world.send("b", id="large", payload=bytes(range(256)) * 2000, billing={"refund_on": "failed"})
    world.send("b", id="countdown", eta=1200, by=HOUR)
    world.send("later", id="deferred", cost=3)
    admin.pause_tenant(broker, "paused", True)
    world.send("paused", id="held")
    for number in range(size):
        kinds = [
            {},
            {"member": chance.choice("xy")},
            {"priority": chance.choice([3, 9])},
            {"flow": {"order": chance.choice("kl")}, "priority": chance.choice([0, 9])},
            {"flow": {"unique": chance.choice("uv")}},
            {"eta": 600 + number, "flow": {"order": "k"}},
            on(llm="k"),
        ]
        world.send(chance.choice(TENANTS[:3]), id=f"n{number}", **chance.choice(kinds))
    world.reports()
    world.send("b", id="unreported", by=-1)


def outcome(world):
    """Everything runs, and the task with a ledger fails."""
    world.send("b", id="not-yet-sent")
    admin.pause_tenant(world.broker, "paused", False)
    ran = []
    for world.t in (500, 2000):
        while started := world.start():
            ran += started
            ending = "failed" if started[0].id == "large" else "succeeded"
            world.finish(*started, outcome=ending)
    reports = sorted(world.reports())
    world.assert_balanced()
    return lines_of(ran), reports, figures(world, TENANTS)


@pytest.fixture
def anew(world, sharded, cluster):
    """Writes the history on empty stores. Returns its figures."""
    world.configure(acks_late=True, resources={"llm": {"limit": 4}})
    sharded.broker.facts = world.broker.facts

    def write(size):
        world.t = 0
        world.redis.flushall()
        cluster.flush()
        write_history(world, size)
        return figures(world, TENANTS)

    return write


def test_a_kill_after_each_write_there_and_back(world, sharded, anew, monkeypatch):
    before, expected = anew(6), outcome(world)
    assert sum(map(len, expected[0].values())) == 13
    for writes in itertools.count(1):
        anew(6)
        was_killed = False
        for source, target in ((world, sharded), (sharded, world)):
            was_killed |= killed_after(monkeypatch, writes, partial(move_all, source, target))
            move_all(source, target)
            assert figures(target, TENANTS) == before, writes
        assert outcome(world) == expected, writes
        if not was_killed:
            break
    assert writes > 30


@pytest.mark.parametrize("seed", range(2))
def test_many_kills_through_two_numbers_of_shards(world, sharded, cluster, anew, monkeypatch, seed):
    before, expected, chance = anew(400 + seed), outcome(world), random.Random(seed)
    anew(400 + seed)
    wider, kills = beside(world, f"{cluster.url}?shards=5&global_keyprefix=w[1]:"), 0
    for source, target in ((world, sharded), (sharded, wider), (wider, world)):
        while killed_after(
            monkeypatch, chance.randint(1, 30 + 5 * kills), partial(move_all, source, target)
        ):
            kills += 1
        assert figures(target, TENANTS) == before
    assert kills > 3
    assert outcome(world) == expected


def test_any_call_may_be_made_twice(world, sharded, anew, monkeypatch):
    before, expected = anew(200), outcome(world)
    anew(200)
    chance = random.Random(0)
    with on_each_write(monkeypatch, lambda call: [call() for _ in range(chance.randint(1, 2))][-1]):
        move_all(world, sharded)
        assert figures(sharded, TENANTS) == before
        move_all(sharded, world)
    assert outcome(world) == expected


def test_a_killed_move_may_be_turned_back(world, sharded, anew, monkeypatch):
    def ordered(lines):
        keys = sorted((task.tenant, task.key("order"), at, task.task_id) for at, task in lines)
        return [(tenant, key, task_id) for tenant, key, _, task_id in keys if key]

    def summary():
        lines, reports, after = outcome(world)
        ran = [pair for line in lines.values() for pair in enumerate(line)]
        return sorted(task.task_id for _, task in ran), ordered(ran), reports, after

    anew(300)
    expected = summary()
    for writes in range(12, 70, 11):
        anew(300)
        killed_after(monkeypatch, writes, partial(move_all, world, sharded))
        wait_for_mark(world)
        move_all(sharded, world)
        assert summary() == expected, writes
