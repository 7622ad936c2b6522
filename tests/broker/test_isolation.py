"""What one tenant's work, however hostile or careless, can and cannot do to another's."""

import itertools
import random
from collections import Counter
from functools import partial

import pytest

from fairqueue._broker import admin, leasing
from fairqueue._policy.model import TenantPolicy
from tests.support.virtual import Pool, Visitors, play, scaled

pytestmark = pytest.mark.short


@pytest.mark.parametrize("slots", scaled([1, 4, 8], [2]))
@pytest.mark.parametrize(("weight", "visitors"), [(10, 6), (100, 5), (3, 12), (1, 20)])
def test_a_backlog_gets_its_share_among_ever_new_ids(world, slots, weight, visitors):
    world.configure(tenants={"paying": {"weight": weight}})
    starts = scaled(600, 200)
    length = partial(random.Random(1).uniform, 0.04, 0.06)
    world.publish([world.new_task("paying", length()) for _ in range(starts + 50)], whole=True)
    pool = Pool(world, slots)
    crowd = Visitors(world, pool, visitors, length)
    play(world, pool, starts * 0.05 / slots, after_each=crowd.replace_leavers)
    share = Counter(task.tenant for task in pool.starts)["paying"] / len(pool.starts)
    fair = weight / (weight + visitors)
    assert 0.85 * fair <= share <= 1.1 * fair + 0.02


@pytest.mark.parametrize("visitors", [0, 3])
def test_a_quiet_tenant_waits_for_about_one_free_slot(world, visitors):
    for name in ("flood", "other flood"):
        world.fill(scaled(500, 150), name, 0.1)
    pool, seconds = Pool(world, 4), scaled(20, 6)
    crowd = Visitors(world, pool, visitors, lambda: 0.1)
    times = [second + 0.03 for second in range(1, seconds)]
    events = [(at, lambda: world.send("quiet", 0.1)) for at in times]
    play(world, pool, seconds, events, crowd.replace_leavers)
    starts = [task.at for task in pool.starts if task.tenant == "quiet"]
    assert max(start - sent for start, sent in zip(starts, times, strict=True)) <= 0.1 + (
        0.2 if visitors else 0
    )


@pytest.mark.real_redis
def test_a_quiet_tenant_does_not_pay_for_the_long_tasks_of_those_who_left(world):
    world.publish([world.new_task(f"t{n % 20}", 1 + n % 7 / 50) for n in range(800)], whole=True)
    events = [(5, partial(world.send, f"long{n}", 60)) for n in range(3)]
    pool = Pool(world, 8)
    play(world, pool, 80, [*events, (70, lambda: world.send("quiet", 0.05))])
    (started_at,) = (task.at for task in pool.starts if task.tenant == "quiet")
    assert started_at - 70 < 20 / 8 * 2


@pytest.mark.parametrize(("weight", "most"), [(1, 4), (3, 6), (0.1, 1)])
@pytest.mark.parametrize("has_run_short_tasks", [False, True])
def test_long_tasks_take_no_more_than_their_share_of_the_slots(
    world, weight, most, has_run_short_tasks
):
    world.configure(tenants={"long": {"weight": weight}})
    world.fill(scaled(600, 350), "short", 0.05)
    world.fill(20 * has_run_short_tasks + 1, "long", 0.001)
    pool = Pool(world, 8)
    play(world, pool, 2, [(0.5, lambda: world.fill(20, "long", 600))])
    assert Counter(task.tenant for task in pool.running.values())["long"] == most


def test_that_share_is_of_the_whole_fleets_slots(world):
    world.fill(scaled(600, 350), "short", 0.05)
    pools = [Pool(world, 2) for _ in range(4)]
    play(world, pools, 2, [(0.5, lambda: world.fill(20, "long", 600))])
    assert world.tenant("long")["running"] == 4


def test_nor_of_what_a_third_tenant_has_left_of_them(world):
    world.fill(6, "earlier", 600)
    pool = Pool(world, 8)
    pool.pull()
    world.fill(100, "short", 0.05)
    play(world, pool, 2, [(0.5, lambda: world.fill(20, "long", 600))])
    assert world.tenant("long")["running"] == 1


def test_a_tenant_alone_takes_every_slot(world):
    world.fill(20, "long", 600)
    assert len(world.start(8)) == 8


@pytest.mark.parametrize("seconds", [0.002, 0.0001])
def test_tiny_tasks_keep_the_ratio_of_large_weights(world, seconds):
    world.configure(tenants={"a": {"weight": 10_000}, "b": {"weight": 2500}})
    starts = scaled(500, 150)
    for name in "ab":
        world.fill(starts, name, seconds)
    pool = Pool(world, 2)
    play(world, pool, seconds * starts / 2)
    served = Counter(task.tenant for task in pool.starts)
    assert served["a"] / served["b"] == pytest.approx(4, rel=0.1)


def by_override(world, weight):
    admin.set_override(world.broker, "a", TenantPolicy(weight=weight))


def by_policy(world, weight):
    world.configure(tenants={"a": {"weight": weight}})
    leasing.recheck(world.broker, ["q"])
    world.sweep(insist=False)


@pytest.mark.parametrize("change", [by_override, by_policy])
@pytest.mark.parametrize(("before", "after"), [(0.001, 1), (0.001, 3), (10_000, 1), (1, 0.25)])
def test_a_new_weight_holds_within_a_second_whatever_came_before(world, change, before, after):
    length = scaled(0.05, 0.2)
    for name in "ab":
        world.fill(round(30 / length), name, length)
    pool = Pool(world, 4)
    play(world, pool, 7, [(1, lambda: change(world, before)), (2, lambda: change(world, after))])
    used = pool.seconds_by_tenant(3, 7)
    assert used["a"] / used.total() == pytest.approx(after / (after + 1), abs=0.05)


@pytest.mark.parametrize("max_deliveries", [2, 3, 5])
def test_a_task_that_kills_its_workers_dies_alone(world, max_deliveries):
    world.configure(acks_late=True, lease=2, max_deliveries=max_deliveries)
    for name in ("a", "b", "poison", "c"):
        world.send(name, id=name)
    finished = []
    for worker in map(str, range(20)):
        started = world.start(4, worker=worker)
        if "poison" in (task.id for task in started):
            world.pass_time(4)
        else:
            world.finish(*started)
            finished += started
    assert sorted(task.id for task in finished) == ["a", "b", "c"]
    assert [task.dead_id for task in admin.list_dead(world.broker)] == ["poison"]
    world.assert_clean()


def test_the_end_of_a_suspect_wakes_a_worker_for_the_next(world):
    world.configure(acks_late=True, lease=2)
    queues = leasing.QueueList.of("qrstu", strict=False)
    world.fill(2)
    for worker in "xy":
        world.start(2, worker=worker)
        world.pass_time(4)
    (first,) = world.start(2, queues)
    world.redis.delete(world.broker.keys.subscription_wake(queues.id))
    assert world.start(2, queues, [world.ending(first)]) or (
        leasing.wait_for_work(world.broker, queues, 1) and world.start(2, queues)
    )


def test_suspects_keep_no_other_task_from_a_slot(world):
    world.configure(acks_late=True, lease=2)
    world.fill(3, "lost twice")
    for worker in "xy":
        world.start(3, worker=worker)
        world.pass_time(4)
    world.fill(5, "other")
    assert Counter(task.tenant for task in world.start(4)) == {"lost twice": 1, "other": 3}
    assert [task.tenant for task in world.start(4, worker="z")].count("lost twice") == 1


@pytest.mark.parametrize("eta", [None, 7 * 86400])
def test_a_revoked_task_stops_counting_and_drops_its_arguments(world, eta):
    world.configure(defaults={"max_queued": 50})
    for _ in range(100):
        assert world.send(id="same", eta=eta, payload=b"head" + bytes(5000), kept=4) is None
        queue = world.queue()
        assert queue["queued"] + queue["scheduled"] + queue["unreported"] == 1
        admin.revoke(world.broker, ["same"])
    assert (world.queue()["bytes"], world.redis.exists(world.key("payloads"))) == (0, 0)
    assert world.reports() == [("revoked", "same")] * 100
    world.assert_clean()


def test_a_revoke_ends_every_waiting_copy_of_an_id(world):
    places = list(itertools.product("qr", "ab", (None, 60))) * 10
    for queue, tenant, eta in places:
        world.send(tenant, id="same", queue=queue, eta=eta)
    world.send(id="other")
    admin.revoke(world.broker, ["same"])
    world.t = 60
    assert [task.id for task in world.drain("q r")] == ["other"]
    assert world.counts("q")["revoked"] + world.counts("r")["revoked"] == len(places)
    world.assert_clean("q r")


def test_revokes_deep_in_a_lane_keep_its_order_and_free_their_room(world):
    size = 700
    world.configure(defaults={"max_queued": size})
    world.publish([world.new_task(id=str(n), kept=1) for n in range(size)], whole=True)
    admin.revoke(world.broker, [str(n) for n in range(300, 400)])
    world.publish([world.new_task(id=str(n)) for n in range(size, size + 100)], whole=True)
    assert world.send().reason == "tenant_full"
    started = world.start(size)
    assert [int(task.id) for task in started] == [*range(300), *range(400, size + 100)]
    world.finish(*started)
    world.assert_clean()


def test_tasks_that_expire_on_arrival_count_until_they_are_reported(world):
    world.configure(defaults={"max_queued": 1})
    assert sum(world.send(eta=10, by=5) is None for _ in range(100)) == 1
    assert world.redis.hlen(world.key("tasks")) == 1
    assert world.send("other") is None
    world.reports()
    assert world.send() is None
