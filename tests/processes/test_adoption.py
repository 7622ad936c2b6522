"""Moving to fairqueue and back, under load, with nothing lost."""

from collections import Counter

import pytest

from tests.support.waiting import wait_for

PRODUCE = """
import pathlib, time
from tests.support.app import tasks
while not pathlib.Path("producer.released").exists():
    print(tasks.work.delay("old", 0.005).id)
    time.sleep(0.03)
"""


def assert_each_ran_once(fleet, ids):
    wait_for(lambda: len(fleet.record("end")) >= len(ids), 90)
    assert Counter(row["id"] for row in fleet.starts()) == Counter(ids)


@pytest.mark.short
def test_a_rollout_runs_old_and_new_work_once(fleet):
    tasks = fleet.setup(backend=False)
    stock_worker = fleet.worker(slots=1, fair=False)
    producer = fleet.spawn("-c", PRODUCE, fair=False)
    fleet.starts(5)
    fair_worker = fleet.worker(slots=2)
    ids = [tasks.work.delay("new", 0.005).id for _ in range(50)]
    # Stopped in the middle of a task, stock Celery may lose its acknowledgement and run it twice.
    fleet.app.control.cancel_consumer("celery", destination=[stock_worker.name], reply=True)
    wait_for(lambda: "Canceling queue" in stock_worker.log)
    wait_for(lambda: not fleet.redis.hlen("unacked"))
    assert stock_worker.stop() == 0
    fleet.starts(10, worker=fair_worker.name, args="['old', 0.005]")
    fleet.release("producer")
    assert producer.popen.wait(60) == 0
    assert_each_ran_once(fleet, ids + producer.log.split())
    assert {row["metadata"]["tenant"] for row in fleet.starts(worker=fair_worker.name)} == {
        "old",
        "new",
    }
    fleet.drained()


@pytest.mark.hook("Channel._q_for_pri")
def test_tasks_in_the_stock_lists_keep_their_priority_order_and_eta(fleet):
    old = fleet.setup(fair=False)
    old.echo.apply_async(("later",), countdown=3600)
    old.work.apply_async(("the result before",), parent_id="a link", priority=9)
    for label, priority in (("c", 9), ("a", 0), ("b", 0)):
        old.echo.apply_async((label,), priority=priority, tenant="acme")
    fleet.setup()
    fleet.worker(slots=1)
    assert [row["args"] for row in fleet.starts(3, task="echo")] == ["['a']", "['b']", "['c']"]
    assert {row["metadata"]["tenant"] for row in fleet.starts(4)} == {"acme", "default"}
    assert fleet.queue().scheduled == 1
    assert not fleet.redis.exists("celery")


@pytest.mark.short
@pytest.mark.hook("Channel._update_queue_cycle")
def test_a_rollback_under_load_loses_nothing(fleet):
    policy = fleet.folder / "policy.toml"
    policy.write_text("[queues.celery]\nenabled = true\n")
    tasks = fleet.setup(policy, backend=False)
    fleet.worker(slots=8, fair=False)
    fair_worker = fleet.worker(slots=1)
    ids = [tasks.work.delay(f"t{n % 5}", 0.2).id for n in range(150)]
    ids.append(tasks.work.apply_async(("acme",), countdown=2, deadline="1h").id)
    policy.write_text("[queues.celery]\nenabled = false\n")
    wait_for(lambda: "Reloaded the policy" in fair_worker.log)
    ids += [tasks.work.delay("acme").id for _ in range(20)]
    assert fleet.fq._adoption.eject("celery") > 0
    assert fair_worker.stop() == 0
    # A stopping worker gives back what it had fetched and not started.
    fleet.fq._adoption.eject("celery")
    assert_each_ran_once(fleet, ids)
    assert fleet.drained().totals.ejected > 0


@pytest.mark.hook("Channel._active_queues")
def test_one_worker_serves_a_fair_queue_and_a_stock_one(fleet):
    tasks = fleet.setup({"queues": {"old": {"enabled": False}}})
    chained = (tasks.work.s("acme").set(queue="old") | tasks.echo.s()).delay()
    for _ in range(200):
        tasks.work.apply_async(("flood", 0.1), queue="old")
    assert fleet.redis.llen("old") == 201
    fleet.worker("-Q", "celery,old", slots=2)
    assert chained.get(30) == "acme"
    assert fleet.starts(task="echo")[0]["metadata"]["tenant"] == "acme"
    assert fleet.redis.llen("old") > 0
    assert "old" not in fleet.fq.stats().queues
