"""Leases, lost workers, outages and the dead list."""

from functools import partial

import pytest

from fairqueue._broker import admin, leasing
from fairqueue._broker.leasing import Ending, WorkerInfo
from fairqueue._broker.rules import TaskFacts
from tests.support.virtual import EPOCH

pytestmark = pytest.mark.short


def test_a_renewed_lease_lasts_for_a_task_of_any_length(world):
    world.configure(acks_late=True, lease=2)
    world.send()
    (task,) = world.start()
    world.pass_time(10, renewing=[task])
    assert world.start() == []
    assert world.counts()["busy_ms"] == 10_000
    world.finish(task)
    assert world.counts()["busy_ms"] == 10_000
    world.assert_clean()


def test_a_heartbeat_renews_only_its_own_workers_leases(world):
    world.configure(acks_late=True, lease=2)
    world.fill(2, payload=b"the message")
    (known,), (silent,) = world.start(worker="alive"), world.start(worker="silent")
    world.pass_time(2.5, renewing=[known])
    (again,) = world.start(2)
    assert again.stored == silent.stored._replace(tries=1, redelivered=True)
    assert world.renew(known, silent) == [silent.lease]


@pytest.mark.parametrize("acks_late", [False, True])
@pytest.mark.parametrize("arrives", ["before", "after"])
def test_a_fetch_that_its_worker_gave_up_on_keeps_no_task(world, acks_late, arrives):
    world.configure(acks_late)
    world.fill(4)
    delayed = partial(leasing.fetch, world.broker, "w", 0, 2, ["q"])
    world.next_lease = 2
    if arrives == "before":
        delayed()
    world.fetch(0, "", [Ending(f"w.{number}", "unstarted") for number in (0, 1)])
    assert delayed().tasks == []
    assert [(task.id, task.stored.tries) for task in world.drain()] == [
        (f"t{number}", 0) for number in range(4)
    ]
    world.assert_clean()


def test_a_sweep_tells_a_worker_of_leases_that_it_does_not_know(world):
    world.fill(2)
    started, info = world.start(2), WorkerInfo("w", "host", 2, ["q"], "")
    assert leasing.sweep(world.broker, info, 15, held=2).lease_ids == []
    assert set(leasing.sweep(world.broker, info, 15, held=1).lease_ids) == {
        task.lease for task in started
    }


def test_a_late_finish_releases_nothing(world):
    world.configure(True, lease=2, defaults={"max_running": 1}, resources={"r": {"limit": 1}})
    world.fill(2, resources="r")
    (frozen,) = world.start()
    world.pass_time(2.5)
    (second,) = world.start()
    world.finish(frozen, frozen)
    assert world.queue()["running"] == 1
    assert world.start() == []
    world.finish(second)
    assert len(world.drain()) == 1
    world.assert_clean()


@pytest.mark.parametrize("facts", [TaskFacts(False), TaskFacts(True, ("task",))])
def test_a_task_that_was_acked_early_is_reported_and_not_run_again(world, facts):
    world.broker.facts = facts
    world.send(id="lost")
    world.start()
    world.pass_time(31)
    assert world.start() == []
    assert world.reports() == [("lapsed", "lost")]
    world.assert_clean()


def test_the_tasks_of_a_lost_worker_return_in_their_order(world):
    world.configure(acks_late=True)
    world.fill(15)
    ids = [task.id for task in world.start(12)]
    world.pass_time(31)
    assert [task.id for task in world.start(12)] == ids


def test_after_an_outage_workers_get_one_whole_lease(world):
    world.configure(acks_late=True)
    world.pass_time(40)
    world.fill(2)
    (alive,), (dead,) = world.start(worker="alive"), world.start(worker="dead")
    world.t += 600
    world.pass_time(29)
    assert world.renew(alive) == []
    assert world.start() == []
    world.pass_time(2)
    assert [task.id for task in world.start(2)] == [dead.id]


@pytest.mark.parametrize(
    "outcome",
    ["succeeded", "failed", "timed_out", "retried", "ignored", "revoked", "undecodable", "lapsed"],
)
def test_every_ending_lets_the_tenants_next_task_start_in_the_same_call(world, outcome):
    world.configure(defaults={"max_running": 1})
    world.fill(2)
    (task,) = world.start(2)
    (second,) = world.fetch(2, "q", [world.ending(task, outcome)])
    world.finish(second)
    world.assert_clean()


def test_a_task_is_dead_after_max_deliveries_and_can_be_retried(world):
    world.configure(acks_late=True, max_deliveries=3)
    world.send(id="poison", payload=b"its bytes")
    world.send(id="next")
    for tries in range(3):
        (task,) = world.start()
        assert (task.id, task.stored.tries) == ("poison", tries)
        world.finish(task, outcome="lost")
    assert [task.id for task in world.drain()] == ["next"]
    assert world.reports() == [("dead", "poison")]
    (dead,) = admin.list_dead(world.broker)
    assert (dead.reason, dead.stored.payload, dead.died_at) == ("dead", b"its bytes", EPOCH)
    assert admin.remove_dead(world.broker, "poison", retry=True)
    assert not admin.remove_dead(world.broker, "poison", retry=True)
    assert [(task.stored.payload, task.stored.tries) for task in world.drain()] == [
        (b"its bytes", 0)
    ]
    world.assert_clean()


def bury(world, name):
    world.send(id=name)
    world.finish(*world.start(), outcome="undecodable")
    world.t += 1


def test_the_dead_list_keeps_the_newest_ten_thousand(world):
    bury(world, "oldest")
    filler = {f"filler{n}": (EPOCH + 0.5) * 1000 for n in range(9999)}
    world.redis.zadd(world.key("dead-times"), filler)
    bury(world, "newest")
    assert admin.count_dead(world.broker) == 10_000
    assert admin.read_dead(world.broker, "newest") and not admin.read_dead(world.broker, "oldest")


def test_the_dead_list_is_bounded_in_bytes_too(world):
    bury(world, "oldest")
    world.redis.hset(world.key("meta"), "dead_bytes", 256 * 2**20)
    bury(world, "newest")
    assert [task.dead_id for task in admin.list_dead(world.broker)] == ["newest"]


def test_a_requeued_task_goes_behind_the_others(world):
    world.send(id="first")
    world.send(id="second")
    world.finish(*world.start(), outcome="requeued")
    assert [task.id for task in world.drain()] == ["second", "first"]
