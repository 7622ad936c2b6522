"""Members share their tenant's time, and have bounds of their own."""

import random
import struct
from collections import Counter
from functools import partial

import pytest

from fairqueue import CostTooHigh, QueueFull
from fairqueue._broker import admin, moving
from fairqueue._policy.model import TenantPolicy
from tests.support.virtual import Pool, on, play, scaled

pytestmark = pytest.mark.short


def members_of(tasks):
    return [task.stored.member for task in tasks]


def shares(pool, start, end):
    used = Counter()
    for task in pool.starts:
        used[task.stored.member] += max(0, min(end, pool.ends_at(task)) - max(start, task.at))
    return {member: seconds / used.total() for member, seconds in used.items()}


@pytest.mark.parametrize("members", [50, 10**6])
def test_a_tenants_share_does_not_grow_with_its_members(world, members):
    count = scaled(300, 100)
    world.publish(
        [world.new_task("many", 0.1, member=f"m{n % members}") for n in range(count)], whole=True
    )
    world.fill(count, "one", 0.1, member="only")
    play(world, pool := Pool(world, 4), count / 40)
    used = pool.seconds_by_tenant(0, count / 40)
    assert used["many"] / used.total() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("slots", "needs"), scaled([(1, {}), (5, {}), (5, on(r=None))], [(2, {})]), ids=str
)
def test_members_get_equal_time_whatever_their_tasks_lengths(world, slots, needs):
    world.configure(resources={"r": {"limit": 2}})
    seconds = scaled(80, 60) / (2 if needs else slots)
    for member, length in {"short": 0.07, None: 0.2, "long": 1}.items():
        world.fill(round(40 / length), "a", length, member=member, **needs)
    play(world, pool := Pool(world, slots), seconds)
    assert list(shares(pool, 0, seconds).values()) == pytest.approx([1 / 3] * 3, abs=0.03)


def test_with_charge_by_cost_members_get_equal_cost(world):
    world.configure(queues={"q": {"charge": "cost"}})
    world.fill(40, member="cheap", cost=1)
    world.fill(40, member="dear", cost=4)
    assert Counter(members_of(world.drain()[:40]))["cheap"] == pytest.approx(32, abs=2)


def test_members_stay_equal_after_thousands_of_the_largest_costs(world):
    world.configure(queues={"q": {"charge": "cost"}})
    world.send(member="later", eta=60)
    team = bytearray(world.redis.hget(key := world.key("q:q:members:a"), "*"))
    struct.pack_into("<d", team, 6 * 8, 2.0**63)  # Its clock, after 4,096 of them.
    world.redis.hset(key, "*", bytes(team))
    for member in "xy":
        world.fill(10, member=member)
    assert members_of(world.drain()[:10]).count("x") == 5
    assert world.redis.hlen(key) == 2


@pytest.mark.parametrize("importer", ["importer", None])
def test_a_quiet_member_passes_a_colleagues_import(world, importer):
    world.fill(scaled(300, 100), "a", 0.1, member=importer)
    times = [0.53, 1.03, 1.53]
    events = [(at, partial(world.send, "a", 0.1, member="quiet")) for at in times]
    play(world, pool := Pool(world, 4), 2, events)
    starts = [task.at for task in pool.starts if task.stored.member == "quiet"]
    assert max(start - sent for start, sent in zip(starts, times, strict=True)) <= 0.1


def test_ever_new_members_do_not_starve_a_steady_one(world):
    length, pool = partial(random.Random(1).uniform, 0.04, 0.06), Pool(world, 2)
    world.publish([world.new_task("a", length(), member="steady") for _ in range(200)], whole=True)
    sent = []

    def keep_three_visitors():
        ended = {task.id for task in pool.starts} - {task.id for task in pool.running.values()}
        while len(set(sent) - ended) < 3:
            sent.append(name := f"visitor{len(sent)}")
            world.send("a", length(), member=name, id=name)

    play(world, pool, seconds := scaled(10, 4), after_each=keep_three_visitors)
    assert 0.2 <= shares(pool, 0, seconds)["steady"] <= 0.32
    assert world.tenant("a")["member_count"] <= 4
    assert world.redis.hlen(world.key("q:q:members:a")) < 12


def test_one_members_long_tasks_do_not_take_all_the_slots(world):
    world.fill(scaled(300, 100), "a", 0.05, member="short")
    events = [(0.2, partial(world.fill, 20, "a", 600, member="long"))]
    play(world, pool := Pool(world, 8), scaled(1.5, 0.7), events)
    assert 1 <= members_of(pool.running.values()).count("long") <= 4


def test_priority_orders_one_members_tasks_and_passes_no_colleague(world):
    for number in range(2):
        world.send(member="x", priority=6, id=f"x-low{number}")
        world.send(member="y", priority=9, id=f"y{number}")
    world.send(member="x", priority=0, id="x-high0")
    world.send(member="x", priority=0, id="x-high1")
    assert [task.id for task in world.drain()[:4]] == ["x-high0", "y0", "x-high1", "y1"]
    world.assert_clean()


def test_an_order_key_holds_across_members(world):
    for number in range(6):
        world.send(id=str(number), member="xxy"[number % 3], flow={"order": "k"})
    assert [task.id for task in world.drain()] == list("012345")
    world.assert_clean()


def test_member_max_queued_counts_all_that_holds_a_payload(world):
    world.configure(defaults={"member_max_queued": 3})
    world.send(member="x", id="first")
    world.send(member="x", eta=60, id="later", kept=1)
    world.send(member="x", by=-1)
    error = world.send(member="x").to_error()
    assert (type(error), error.reason, error.http_status) == (QueueFull, "member_full", 429)
    assert "member 'x' of tenant 'a'" in str(error)
    revoke = partial(admin.revoke, world.broker, ["later"])
    for make_room in (world.reports, revoke, lambda: world.finish(*world.start())):
        make_room()
        assert [world.send(member="x"), world.send(member="x").reason] == [None, "member_full"]
    assert [world.send(member="y"), world.send("b", member="x")] == [None, None]
    assert world.publish([world.new_task() for _ in range(5)]) is None
    assert world.send(member="x", started=True) is None
    world.drain()
    world.assert_clean()


@pytest.mark.parametrize("size", [20, 150])
def test_a_group_is_held_to_each_members_bound_and_to_the_tenants(world, size):
    def group(name_of):
        tasks = [world.new_task(member=name_of(number)) for number in range(size)]
        return (verdict := world.publish(tasks, whole=True)) and verdict.to_error()

    world.configure(defaults={"member_max_queued": size - 1})
    assert "member_max_queued" in str(error := group(lambda _: "x"))
    assert isinstance(error, CostTooHigh)
    world.configure(defaults={"max_queued": size - 1})
    assert isinstance(group(str), CostTooHigh)
    world.configure(defaults={"member_max_queued": size - 1})
    assert group(lambda number: "xy"[number % 2]) is None
    assert group(lambda number: "zy"[number % 2]).reason == "member_full"
    assert Counter(members_of(world.drain())) == {"x": size / 2, "y": size / 2}
    world.assert_clean()


@pytest.mark.parametrize("hog", ["hog", None])
def test_the_last_tenth_of_a_tenants_bound_is_kept_for_small_members(world, hog):
    world.configure(defaults={"max_queued": 50})
    world.send(member="first")
    assert [world.send(member=hog) is None for _ in range(50)].count(True) == 44
    assert [world.send(member=f"m{n}") is None for n in range(6)] == [True] * 5 + [False]


def test_a_colleagues_flood_does_not_get_a_small_member_shed(world):
    world.configure(queues={"q": {"target_wait": 1}})
    world.fill(40, member="flood")
    world.t = 10
    assert world.send(member="flood").reason == "overloaded"
    assert world.send(member="quiet") is None


def test_a_new_member_for_each_task_does_not_escape_shedding(world):
    world.configure(queues={"q": {"target_wait": 0.5}})
    events = [(n / 40, partial(world.send, "a", 0.1, member=str(n))) for n in range(200)]
    play(world, Pool(world, 1), 5, events)
    assert world.queue()["queued"] < 30


@pytest.mark.parametrize("needs", [{}, on(r=None)], ids=str)
def test_member_max_running_holds_that_members_work_alone(world, needs):
    world.configure(defaults={"member_max_running": 2}, resources={"r": {"limit": 9}})
    world.fill(6, member="x", **needs)
    world.fill(3, member="y", **needs)
    world.fill(3, **needs)
    running = world.start(20)
    assert Counter(members_of(running)) == {"x": 2, "y": 2, None: 3}
    world.t = 20
    assert (world.queue()["held"], world.counts()["waiting:member"]) == (5, 5)
    assert world.sweep().oldest["q"] == (0, "")
    world.finish(running.pop(members_of(running).index("x")))
    assert world.sweep().oldest["q"] == (0, "a")
    running += (again := world.start(20))
    assert members_of(again) == ["x"]
    admin.set_override(world.broker, "a", TenantPolicy(member_max_running=3))
    running += (again := world.start(20))
    assert sorted(members_of(again)) == ["x", "y"]
    world.finish(*running)
    assert len(world.drain()) == 2
    world.assert_clean()


def test_a_lowered_cap_applies_at_once(world):
    world.fill(5, member="x")
    world.start(2)
    world.configure(defaults={"member_max_running": 2})
    assert world.start(3) == []


def test_a_tenants_age_is_that_of_its_oldest_member(world):
    for world.t, member in ((0, "x"), (1, "y"), (2, "x"), (3, "z")):
        world.send(member=member)
    world.t, ages = 10, []
    while (age := world.sweep().oldest["q"][0]) > 0:
        ages.append(age)
        world.start()
    assert ages == [10, 9, 8, 8]


@pytest.mark.parametrize("cap", [1, "unlimited"])
@pytest.mark.parametrize("limit", ["deadline", "max_wait"])
def test_members_tasks_expire_while_every_slot_is_busy(world, limit, cap):
    queue = {"max_wait": 5} if limit == "max_wait" else {}
    world.configure(queues={"q": queue}, defaults={"member_max_running": cap})
    world.fill(3, member="x", by=5 if limit == "deadline" else None)
    running = world.start()
    world.t = 1
    world.fill(2, member="y", by=5.5 if limit == "deadline" else None)
    world.t = 4
    world.send(member="y", id="lasts")
    world.t = 7
    world.sweep()
    assert world.counts()["expired"] == 4
    world.finish(*running)
    assert [task.id for task in world.drain()] == ["lasts"]
    world.assert_clean()


def test_a_purge_and_an_eject_take_every_members_tasks(world):
    world.configure(defaults={"member_max_running": 1}, resources={"r": {"limit": 9}})
    for tenant in ("purged", "ejected"):
        for number in range(scaled(120, 30)):
            needs = on(r=None) if number % 2 else {}
            world.send(tenant, member=f"m{number % 7}", id=f"{tenant}{number:03}", **needs)
    running = world.start(4)
    purged = admin.purge(world.broker, "q", "purged")
    ejected = moving.eject(world.broker, "q", lambda stored: ("stock", stored.task_id))
    assert purged + ejected + len(running) == scaled(240, 60)
    order = [int(name[-3:]) for name in reversed(world.redis.lrange("stock", 0, -1))]
    for member_and_kind in range(14):
        own = [number for number in order if number % 14 == member_and_kind]
        assert own == sorted(own)
    world.redis.delete("stock")
    world.finish(*running)
    world.assert_clean()


def test_a_member_comes_through_losses_and_the_dead_list(world):
    world.configure(acks_late=True, max_deliveries=3)
    world.send("a/b", member="c/d é", id="poison")
    for _ in range(3):
        (task,) = world.start()
        assert (task.tenant, task.stored.member) == ("a/b", "c/d é")
        world.finish(task, outcome="lost")
    assert admin.read_dead(world.broker, "poison").stored.member == "c/d é"
    admin.remove_dead(world.broker, "poison", retry=True)
    assert members_of(world.drain()) == ["c/d é"]
    world.assert_clean()
