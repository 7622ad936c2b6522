"""Countdowns, expiry, wake-ups, and the reports of what never ran."""

import pytest

from fairqueue._broker import leasing, reports
from fairqueue._broker.broker import Broker
from fairqueue._broker.publishing import Batch
from tests.support.virtual import EPOCH, scaled

pytestmark = pytest.mark.short


def test_a_countdown_waits_in_redis_and_ages_from_its_due_time(world):
    world.configure(queues={"q": {"max_wait": "1m"}})
    world.send(eta=3600)
    assert world.start() == []
    assert world.fetched.again_in_s == 3600
    assert world.sweep().oldest["q"] == (0, "")
    world.t = 3605
    assert world.sweep().oldest["q"] == (5, "a")
    assert len(world.drain()) == 1
    world.assert_clean()


def test_a_producers_wrong_clock_moves_neither_countdown_nor_deadline(world, monkeypatch):
    monkeypatch.setattr(Broker, "now", lambda self: EPOCH - 500)
    batch = Batch()
    batch.add([world.new_task(eta=-490, by=-480)])
    batch.commit(world.broker)
    world.t = 10
    (task,) = world.start()
    assert (task.stored.due_ms, task.stored.deadline_ms) == (
        (EPOCH + 10) * 1000,
        (EPOCH + 20) * 1000,
    )


def test_a_deadline_is_the_latest_start(world):
    world.send(id="just", by=5)
    world.send(id="late", by=5)
    world.t = 5
    assert [task.id for task in world.start()] == ["just"]
    world.t = 5.001
    assert world.start() == []
    assert world.fetched.reporting == ["q"]
    assert world.reports() == [("expired", "late")]


def test_a_countdown_past_the_deadline_expires_at_once(world):
    assert world.send(id="retry", eta=10, by=5, started=True) is None
    assert world.reports() == [("expired", "retry")]
    world.assert_clean()


@pytest.mark.parametrize(("queue", "by"), [({"max_wait": 5}, None), ({}, 5)])
def test_work_expires_while_every_slot_is_busy(world, queue, by):
    world.configure(queues={"q": queue})
    world.publish([world.new_task(f"t{n % 40}", by=by) for n in range(80)], whole=True)
    world.t = 6
    assert world.sweep().reporting == ["q"]
    assert world.counts()["expired"] == 80
    world.assert_clean()


def test_live_work_starts_behind_a_mass_of_expired_tasks(world):
    size = scaled(3000, 300)
    world.fill(size, by=1)
    world.send(id="live")
    world.send("other", id="other")
    world.t = 2
    started = world.start(2)
    assert {task.id for task in started} == {"live", "other"}
    assert len(set(world.reports())) == size
    world.finish(*started)
    world.assert_clean()


def test_a_mass_of_tasks_falls_due_in_order_while_work_starts(world):
    tasks = [world.new_task(eta=60) for _ in range(scaled(2000, 250))]
    world.publish(tasks, whole=True)
    world.t = 60
    started = world.fetch(4)
    assert (len(started), world.fetched.again_in_s) == (4, 0)
    started += world.start(len(tasks) - 4)
    assert [task.id for task in started] == [task.task_id for task in tasks]


def test_only_work_that_can_start_wakes_a_worker(world):
    world.configure(defaults={"max_running": 1})
    world.send()
    assert leasing.wait_for_work(world.broker, ["q"], 1)
    world.start(2)
    world.send()
    assert not world.take_wake_up()


def test_a_worker_that_fills_up_passes_on_what_is_left(world):
    world.fill(2)
    world.take_wake_up()
    world.start()
    assert world.take_wake_up()


def test_a_worker_that_fills_up_from_another_queue_passes_on_the_timer(world):
    world.send(eta=5)
    world.send(queue="r")
    world.take_wake_up()
    world.start(1, "q r")
    assert world.take_wake_up()
    world.start(1, "q")
    assert not world.take_wake_up()


def claim(world, name, settled=""):
    return reports.take(world.broker, "q", name, settled)


def test_reports_are_lent_to_one_worker_and_go_to_another_if_it_dies(world):
    world.fill(3, eta=2, by=1)
    lent = claim(world, "dies")
    assert len(lent) == 3
    assert claim(world, "other") == []
    world.t += 31
    assert world.sweep().reporting == ["q"]
    assert claim(world, "other") == lent
    assert claim(world, "next", settled="other") == []
    assert world.sweep().reporting == []
    world.assert_clean()


@pytest.mark.parametrize("later", [0, 60])
def test_a_claim_whose_reply_was_lost_is_given_the_same_reports(world, later):
    world.fill(70, eta=2, by=1)
    lost = claim(world, "one")
    world.t += later
    assert claim(world, "one") == lost
    assert len(lost + claim(world, "two", settled="one")) == 70


@pytest.mark.real_redis
def test_a_recorder_hears_the_name_of_a_task_that_expires_as_it_arrives(world):
    world.redis.hset(world.key("meta"), "trace", "recorder")
    with world.redis.pubsub() as recorder:
        recorder.subscribe("recorder")
        assert recorder.get_message(timeout=30)["type"] == "subscribe"
        world.send(eta=10, by=5)
        assert recorder.get_message(timeout=30)["data"].startswith(b"q a task ")
