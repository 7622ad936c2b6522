"""`ordered_by`: one task of a key at a time, in order of arrival."""

import random
from collections import defaultdict

import pytest

from fairqueue._broker import admin, moving
from tests.support.virtual import on, scaled

pytestmark = pytest.mark.short
KEY = {"flow": {"order": "k"}}


def ids(tasks):
    return [task.id for task in tasks]


def retry(world, task, **fields):
    flow = task.stored.flow | {"is_retry": True}
    assert world.send(task.tenant, id=task.id, started=True, flow=flow, **fields) is None


def test_a_key_runs_in_order_whatever_the_priorities_beside_other_keys(world):
    for name, priority in (("1", 9), ("2", 0), ("3", 5)):
        world.send(id=name, priority=priority, **KEY)
    world.send(id="other key", flow={"order": "j"})
    world.send("b", id="other tenant", **KEY)
    world.send(id="other queue", queue="r", **KEY)
    world.fill(2, id="no key", flow={"order": ""})
    started = world.start(9, "q r")
    assert sorted(ids(started)) == [
        "1",
        "no key",
        "no key",
        "other key",
        "other queue",
        "other tenant",
    ]
    world.finish(*started)
    assert ids(world.drain()) == ["2", "3"]
    world.assert_clean("q r")


@pytest.mark.parametrize("countdown", [0, 60])
def test_a_retry_keeps_its_place_and_holds_what_is_behind_it(world, countdown):
    for name in "123":
        world.send(id=name, **KEY)
    (first,) = world.start(3)
    retry(world, first, eta=countdown)
    assert world.start(3) == []
    world.finish(first, outcome="retried")
    if countdown:
        world.pass_time(59)
        assert (world.start(), world.queue()["held"], world.sweep().oldest["q"][0]) == ([], 2, 0)
        world.t += 1
    (again,) = world.start(3)
    assert (again.id, world.queue()["held"], world.sweep().oldest["q"][0]) == ("1", 0, 0)
    world.finish(again)
    assert ids(world.drain()) == ["2", "3"]
    world.assert_clean()


def test_work_behind_a_running_task_gets_late(world):
    world.fill(2, **KEY)
    running = world.start(2)
    world.pass_time(10, renewing=running)
    assert (world.queue()["held"], world.sweep().oldest["q"]) == (0, (10, "a"))


@pytest.mark.parametrize("due_before", [1, 200])
def test_a_countdown_joins_the_order_when_it_falls_due(world, due_before):
    world.fill(due_before, "b", eta=4)
    world.send(id="2", eta=5, **KEY)
    world.send(id="1", **KEY)
    world.t = 6
    world.send(id="3", **KEY)
    assert ids(task for task in world.drain() if task.tenant == "a") == ["1", "2", "3"]


@pytest.mark.parametrize(
    "end", ["expired", "revoked", "revoked retry", "dead", "lapsed", "undecodable", "failed"]
)
def test_a_task_that_ends_in_any_way_frees_its_key(world, end):
    world.configure(lease=2, max_deliveries=1, acks_late=end == "dead")
    world.send(id="first", by=1, **KEY)
    world.send(id="next", **KEY)
    if end == "revoked retry":
        (first,) = world.start()
        retry(world, first, eta=3600)
        world.finish(first, outcome="retried")
    if end.startswith("revoked"):
        admin.revoke(world.broker, ["first"])
    elif end in ("undecodable", "failed"):
        world.finish(*world.start(), outcome=end)
    elif end != "expired":
        world.start(worker="killed")
    world.pass_time(6)
    assert ids(world.drain()) == ["next"]
    world.assert_clean()


def test_a_task_behind_another_can_expire_or_be_revoked(world):
    for name, deadline in (("1", None), ("2", 1), ("3", None), ("4", None)):
        world.send(id=name, by=deadline, **KEY)
    running = world.start()
    admin.revoke(world.broker, ["3"])
    world.pass_time(2)
    assert world.reports() == [("revoked", "3"), ("expired", "2")]
    world.finish(*running)
    assert ids(world.drain()) == ["4"]


def test_a_purge_and_an_eject_take_all_that_waits_for_keys(world):
    world.configure(resources={"host": {"limit": 1}})
    for tenant in ("purged", "ejected"):
        for n in range(40):
            needs = on(host=n % 3)
            needs["flow"] |= {"order": str(n % 5), "unique": str(n % 7)}
            world.send(tenant, id=f"{tenant}{n}", **needs)
    running = world.start(2)
    purged = admin.purge(world.broker, "q", "purged")
    ejected = moving.eject(world.broker, "q", lambda stored: ("stock", stored.task_id))
    assert (purged + ejected + len(running), world.redis.llen("stock")) == (80, ejected)
    world.redis.delete("stock")
    world.finish(*running)
    world.assert_clean()


def test_a_retry_under_another_order_key_cannot_deadlock_on_its_unique_key(world):
    world.send(id="1", flow={"order": "a", "unique": "u"})
    world.send(id="2", flow={"order": "b", "unique": "u"})
    (first,) = world.start(2)
    world.send(id="1", started=True, flow={"order": "b", "unique": "u", "is_retry": True})
    world.finish(first, outcome="retried")
    assert ids(world.drain()) == ["2", "1"]


@pytest.mark.parametrize("seed", range(scaled(3, 1)))
def test_keys_keep_their_order_through_retries_pushback_and_lost_workers(world, seed):
    world.configure(acks_late=True, lease=2, max_deliveries=99, resources={"host": {"limit": 2}})
    draw, keys, each = random.Random(seed), scaled(12, 4), scaled(15, 5)
    for n in range(keys * each):
        needs = on(host=n % keys % 3)
        needs["flow"]["order"] = str(n % keys)
        world.send(id=f"{n % keys}-{n // keys:03}", priority=draw.choice([0, 5]), **needs)
    starts, running, most = defaultdict(list), [], 0
    while world.counts()["finished:succeeded"] < keys * each:
        assert world.t < 1000
        for task in world.start(draw.randint(1, 4), worker=f"w{world.next_lease}"):
            key = task.stored.flow["order"]
            assert key not in (one.stored.flow["order"] for one in running)
            starts[key].append(task.id)
            running.append(task)
        most = max(most, len(running))
        world.pass_time(0.2, renewing=running)
        if running:
            task, roll = running.pop(draw.randrange(len(running))), draw.random()
            if roll < 0.15:
                retry(world, task, eta=world.t + draw.choice([0, 1]), resources="host")
                world.finish(task, outcome="retried")
            elif roll < 0.25:
                world.finish(task, outcome="pushback", detail=100)
            else:
                world.finish(task, outcome="lost" if roll < 0.35 else "succeeded")
    assert all(order == sorted(order) and len(set(order)) == each for order in starts.values())
    assert most >= scaled(5, 3)
    world.assert_clean()
