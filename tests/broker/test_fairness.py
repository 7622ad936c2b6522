"""The known traps of fair queuing that is billed afterwards."""

from collections import Counter

import pytest

from tests.support.virtual import Pool, play, scaled

pytestmark = pytest.mark.short


def starts_before(pool, tenant, since):
    later = [task.tenant for task in pool.starts if task.at >= since]
    return later.index(tenant)


@pytest.mark.parametrize("arrives_at", [0.5, 9.99, 10.1])
def test_a_long_task_inside_a_flood_does_not_delay_a_quiet_tenant(world, arrives_at):
    world.fill(1, "flood", 10)
    world.fill(scaled(800, 120), "flood", scaled(0.05, 0.4))
    pool = Pool(world, 4)
    play(world, pool, arrives_at + 0.5, [(arrives_at, lambda: world.send("quiet", 0.05))])
    assert starts_before(pool, "quiet", arrives_at) == 0


def test_long_and_short_tasks_get_the_same_time(world):
    world.fill(100, "long", scaled(0.4, 1))
    world.fill(scaled(1200, 200), "short", scaled(0.02, 0.2))
    pool = Pool(world, 4)
    play(world, pool, 10)
    assert pool.seconds_by_tenant(0, 10)["long"] / 40 == pytest.approx(0.5, abs=0.03)


def test_long_tasks_do_not_take_every_slot_before_their_first_bill(world):
    world.fill(10, "long", 60)
    world.fill(10, "short", 0.01)
    assert Counter(task.tenant for task in world.start(4)) == {"long": 2, "short": 2}


def test_idleness_earns_no_credit(world):
    world.fill(1, "idle", 0.5)
    world.fill(100, "busy", 0.5)
    pool = Pool(world, 1)
    play(world, pool, 30, [(20, lambda: world.fill(50, "idle", 0.5))])
    assert pool.seconds_by_tenant(20, 30)["idle"] == pytest.approx(5, abs=0.5)


def test_debt_outlasts_an_empty_lane_until_the_clock_passes_it(world):
    world.fill(1, "hog", 5)
    world.fill(40, "other", 0.5)
    pool = Pool(world, 1)
    play(world, pool, 12, [(5.2, lambda: world.send("hog", 5))])
    assert [task.at for task in pool.starts if task.tenant == "hog"] == [
        0,
        pytest.approx(10, abs=0.5),
    ]


@pytest.mark.parametrize("others", [{}, {"max_running": 1}])
def test_time_that_nobody_could_use_is_no_debt(world, others):
    world.configure(tenants={"stuck": others})
    world.fill(2 if others else 1, "stuck", 1000)
    pool = Pool(world, 2)
    play(world, pool, 10, [(t, lambda: world.send("alone", 0.5)) for t in range(10)])
    world.fill(20, "newcomer", 0.5)
    world.fill(20, "alone", 0.5)
    play(world, pool, 14)
    assert pool.seconds_by_tenant(10, 14)["alone"] == pytest.approx(2, abs=0.5)


def test_a_tenant_is_forgotten_once_its_debt_is_passed(world):
    world.fill(1, "once", 2)
    world.fill(40, "steady", 0.5)
    pool = Pool(world, 1)
    play(world, pool, 3)
    assert world.tenant("once")["used"] >= 2_000_000_000
    play(world, pool, 6)
    assert not world.redis.hexists(world.key("q:q"), "once")


def test_a_drain_forgets_even_the_deepest_debtors(world):
    world.configure(tenants={"t0": {"weight": 0.001}})
    world.publish([world.new_task(f"t{n}") for n in range(scaled(200, 30))], whole=True)
    world.drain()
    world.assert_clean()


def test_newcomers_are_served_in_the_order_that_they_came(world):
    for name in "zyxw":
        world.send(name)
    assert [task.tenant for task in world.drain()] == list("zyxw")


def test_shares_hold_across_rebases(world):
    # At these weights the clock reaches its rebase in about 40 minutes.
    world.configure(tenants={"a": {"weight": 0.001}, "b": {"weight": 0.003}})
    world.fill(60, "a")
    world.fill(120, "b")
    served = Counter()
    for _ in range(120):
        (task,) = world.start(1)
        world.t += 400
        world.finish(task)
        served[task.tenant] += 1
    assert world.queue()["epoch"] >= 4
    assert served["a"] == pytest.approx(30, abs=1)
    world.drain()
    world.assert_clean()


def test_a_rebase_reaches_every_tenant_in_steps(world):
    # This takes the clock to half a second before its rebase.
    world.send("first")
    (first,) = world.start()
    world.t = 2**51 / 1e9 - 0.5
    world.finish(first)
    names = [f"t{n}" for n in range(scaled(200, 60))]
    world.publish([world.new_task(name) for name in names * 2], whole=True)
    pool = []
    for _ in range(2):
        started = world.start(len(names))
        assert sorted(task.tenant for task in started) == sorted(names)
        world.t += 1
        pool += started
        world.finish(*started)
        world.sweep()
    assert world.queue()["epoch"] == 1
    world.assert_clean()


def test_charging_by_cost_ignores_run_time(world):
    world.configure(queues={"q": {"charge": "cost"}}, tenants={"cheap": {"weight": 2}})
    world.fill(30, "dear", 0.01, cost=5)
    world.fill(90, "cheap", 0.2, cost=1)
    pool = Pool(world, 2)
    play(world, pool, 6)
    served = Counter(task.tenant for task in pool.starts[:55])
    assert served == {"dear": 5, "cheap": 50}


def test_max_running_holds_one_tenant_back_and_no_other(world):
    world.configure(tenants={"a": {"max_running": 2}})
    world.fill(10, "a")
    first, _ = world.start(4)
    assert world.fetched.again_in_s is None
    world.fill(1, "b")
    assert [task.tenant for task in world.start(4)] == ["b"]
    world.take_wake_up()
    world.finish(first)
    assert world.take_wake_up()
    assert [task.tenant for task in world.start(4)] == ["a"]


def test_priority_orders_a_tenant_and_buys_nothing_from_others(world):
    for name, priority in (("late", 9), ("first", 0), ("middle", 3), ("second", 0)):
        world.send("a", id=name, priority=priority)
    world.send("b", id="other", priority=9)
    assert [task.id for task in world.drain()] == ["first", "other", "second", "middle", "late"]


def test_deadlines_never_reorder(world):
    for name, by in (("none", None), ("far", 100), ("near", 1)):
        world.send(id=name, by=by)
    assert [task.id for task in world.drain()] == ["none", "far", "near"]


@pytest.mark.parametrize(("strict", "order"), [(False, "qrqr"), (True, "qqrr")])
def test_a_worker_serves_its_queues_in_turn_or_strictly(world, strict, order):
    world.fill(2, queue="q")
    world.fill(2, queue="r")
    assert "".join(t.stored.queue for t in world.start(4, "q r", strict=strict)) == order


@pytest.mark.parametrize("name", ["a b", "*", "{x}:1", "100%", "é\n\0", "0", "x" * 256])
def test_any_name_and_any_bytes_come_back_as_they_went(world, name):
    payload = bytes(range(256)) + b" \n"
    world.send(name, id=name, payload=payload)
    world.finish(*world.start(), outcome="unstarted")
    (task,) = world.drain()
    assert (task.tenant, task.id, task.stored.payload) == (name, name, payload)
    world.assert_clean()
