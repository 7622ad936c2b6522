"""Headroom and reservations."""

import random
from collections import Counter
from functools import partial

import pytest

from fairqueue import Policy
from fairqueue._broker import admin, leasing
from fairqueue._broker.leasing import Keeping, QueueList
from fairqueue._policy.model import TenantPolicy
from tests.support.virtual import Pool, Visitors, World, play, scaled

pytestmark = pytest.mark.short
LONG = 600
KEPT = {"headroom": 1, "reserved_for_plans": {"gold": 2}}


def configure(world, tenants=(), **queues):
    gold = {name: {"plan": "gold"} for name in ("gold1", "gold2")}
    world.configure(plans={"gold": {}}, tenants=gold | dict(tenants), queues=queues or {"q": KEPT})


def running(world, *pools, seconds=0.01):
    play(world, list(pools), world.t + seconds)
    return Counter(task.tenant for pool in pools for task in pool.running.values())


@pytest.mark.parametrize("sizes", [[6], [2, 2, 2], [1, 5]], ids=str)
def test_a_flood_leaves_the_kept_slots_to_those_they_are_for(world, sizes):
    configure(world)
    pools = [Pool(world, slots) for slots in sizes]
    running(world, *pools)
    world.fill(20, "flood", LONG)
    assert running(world, *pools) == {"flood": 3}
    world.fill(5, "new", LONG)
    assert running(world, *pools) == {"flood": 3, "new": 1}
    world.send("second", LONG)
    world.fill(5, "gold1", LONG)
    world.fill(5, "gold2", LONG)
    assert running(world, *pools) == {"flood": 3, "new": 1, "gold1": 1, "gold2": 1}


def test_a_reservation_is_less_what_its_tenants_run(world):
    configure(world)
    world.fill(20, "gold1", LONG)
    assert running(world, Pool(world, 6)) == {"gold1": 5}


def test_a_tenants_reservation_counts_toward_its_plans(world):
    configure(world, q={"reserved_for_plans": {"gold": 2}, "reserved_for_tenants": {"gold1": 1}})
    world.fill(20, "flood", LONG)
    assert running(world, pool := Pool(world, 6)) == {"flood": 3}
    world.fill(20, "gold2", LONG)
    assert running(world, pool) == {"flood": 3, "gold2": 2}
    world.fill(20, "gold1", LONG)
    assert running(world, pool) == {"flood": 3, "gold2": 2, "gold1": 1}


def test_every_newcomer_in_turn_starts_at_once(world):
    configure(world, q={"headroom": 1})
    for number in range(8):
        world.fill(5, f"flood{number}", LONG)
    times = [1 + number / 4 for number in range(12)]
    pool = Pool(world, 4)
    # The floods' own first tasks are newcomers' too.
    play(world, pool, 0.5)
    for _ in range(8):
        world.finish(pool.running.popitem()[1])
        play(world, pool, world.t + 0.01)
    play(world, pool, 5, [(at, partial(world.send, f"new{at % 1}", 0.1)) for at in times])
    assert [task.at for task in pool.starts if task.tenant.startswith("new")] == times


def test_headroom_is_kept_again_while_a_newcomer_uses_it(world):
    configure(world, q={"headroom": 1})
    world.fill(100, "flood", 0.5)
    events = [(1.1, partial(world.send, "first", LONG)), (3.1, partial(world.send, "second", 0.1))]
    play(world, pool := Pool(world, 4), 4, events)
    assert [task.at for task in pool.starts if task.tenant != "flood"] == [1.1, 3.1]


def test_a_stream_of_new_ids_cannot_use_headroom_to_starve_a_backlog(world):
    configure(world, {"paying": {"weight": 10}}, q={"headroom": 1})
    length = partial(random.Random(1).uniform, 0.04, 0.06)
    world.publish([world.new_task("paying", length()) for _ in range(500)], whole=True)
    pool = Pool(world, 8)
    play(world, pool, scaled(4, 1.5), after_each=Visitors(world, pool, 9, length).replace_leavers)
    assert Counter(task.tenant for task in pool.starts)["paying"] / len(pool.starts) >= 0.42


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_everyone_else_always_keeps_one_slot(world, slots):
    configure(world)
    world.fill(20, "flood", LONG)
    assert running(world, Pool(world, slots)) == {"flood": 1}


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_workers_other_queues_cannot_take_them(world, is_listed):
    configure(world)
    queues = QueueList.of(["q", *"rstuv"], strict=False) if is_listed else "q r"
    start = partial(world.start, queues=queues, keeping=Keeping(6, ["q"]))
    world.fill(20, "flood", queue="r")
    assert len(flood := start(6)) == 3
    assert world.fetched.again_in_s is None
    world.fill(3, "gold1", queue="r")
    world.fill(3, "gold2")
    assert [task.tenant for task in start(3)] == ["gold2"] * 2
    assert len(start(2, endings=[world.ending(flood[0])])) == 1


def test_two_queues_of_one_worker_keep_slots_of_their_own(world):
    configure(world, q={"reserved_for_plans": {"gold": 2}}, r={"reserved_for_tenants": {"x": 1}})
    world.fill(20, "flood", LONG)
    assert running(world, pool := Pool(world, 6, "q r")) == {"flood": 3}
    world.fill(20, "gold1", LONG)
    world.fill(20, "x", LONG, queue="r")
    assert running(world, pool) == {"flood": 3, "gold1": 2, "x": 1}


def test_a_worker_that_may_not_serve_a_queue_passes_its_wake_up_on_once(world):
    configure(world)
    world.fill(20, "flood", queue="r")
    start = partial(world.start, queues="q r", keeping=Keeping(6, ["q"]))
    world.take_wake_up("r")
    start(6)
    assert world.take_wake_up("r")
    world.redis.persist(world.key("passed-on:w"))
    start(3)
    assert not world.take_wake_up("r")


def test_kept_slots_follow_the_fleet(world):
    configure(world)
    world.fill(100, "flood", 1)
    first, second, third = (Pool(world, slots) for slots in (5, 3, 3))
    assert running(world, first) == {"flood": 2}
    assert running(world, first, second, third).total() == 8
    world.finish(*second.running.values())
    leasing.keep_slots(world.broker, second.worker, Keeping(0, ["q"]), 3)
    assert running(world, first, third, seconds=1.5).total() == 5
    assert running(world, first, seconds=5).total() == 2


def test_a_change_of_plan_or_policy_applies_to_waiting_work(world):
    configure(world, q={})
    world.fill(20, "flood", LONG)
    running(world, pool := Pool(world, 3))
    world.fill(20, "gold1", LONG)
    world.fill(20, "upgrades", LONG)
    world.start(2, worker="elsewhere")

    def change(**queue):
        configure(world, q=queue)
        leasing.recheck(world.broker, ["q"])
        world.sweep()

    change(reserved_for_plans={"gold": 4})
    pool.slots = 6
    assert running(world, pool) == {"flood": 3, "gold1": 3}
    change(reserved_for_plans={"gold": 7})
    admin.pause_tenant(world.broker, "gold1", True)
    pool.slots = 8
    assert running(world, pool).total() == 6
    admin.set_override(world.broker, "upgrades", TenantPolicy(plan="gold"))
    assert running(world, pool)["upgrades"] == 2
    change()
    assert not world.queue()["claims"]
    assert world.redis.keys("*:claim:*") + world.redis.keys("*:slot*") == []


def test_time_in_reserved_slots_leaves_no_debt_that_grows(world):
    configure(world, q={"reserved_for_plans": {"gold": 3}})
    for tenant in ("flood", "gold1"):
        world.fill(150, tenant, 1)
    play(world, pool := Pool(world, 4), 20)
    configure(world, q={})
    play(world, pool, 30)
    assert pool.seconds_by_tenant(20, 30)["gold1"] >= 15


def test_a_producer_without_the_policy_does_not_lose_a_tenant_its_claim(world):
    configure(world)
    world.fill(20, "flood", LONG)
    running(world, pool := Pool(world, 6))
    producer = World(world.url)
    producer.policy, producer.t = Policy(), world.t
    for name in ("gold1", "new"):
        producer.publish([producer.new_task(name, LONG, id=f"{name}{n}") for n in range(3)])
    producer.close()
    assert running(world, pool) == {"flood": 3, "gold1": 2, "new": 1}
