"""The isolation promises, and a slow network, on real workers."""

import itertools
from collections import Counter

import pytest
from celery import group, states

from fairqueue._broker import admin
from tests.support.fleet import Fleet
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for


def test_a_paying_tenant_keeps_its_share_among_visitors(fleet):
    tasks = fleet.setup({"tenants": {"paying": {"weight": 10}}}, backend=False)
    group(tasks.work.s("paying", 0.05) for _ in range(400)).delay()
    numbers = itertools.count()
    visitors = {tasks.work.delay(f"visitor{next(numbers)}", 0.05).id for _ in range(6)}
    fleet.worker(slots=2)

    def replace_leavers():
        ends = fleet.record("end")
        for task_id in visitors.intersection(row["id"] for row in ends):
            visitors.remove(task_id)
            visitors.add(tasks.work.delay(f"visitor{next(numbers)}", 0.05).id)
        return len(ends) >= 200

    wait_for(replace_leavers, 90)
    paying = [row["metadata"]["tenant"] == "paying" for row in fleet.starts()]
    assert 0.5 <= sum(paying) / len(paying) < 0.85


def test_long_tasks_leave_half_of_the_pool(fleet):
    tasks = fleet.setup(backend=False)
    group(tasks.work.s("short", 0.05) for _ in range(2000)).delay()
    fleet.worker("-P", "threads", slots=8)
    fleet.starts(50)
    group(tasks.hold.s("long", "never") for _ in range(20)).delay()
    fleet.starts(4, task="hold")
    fleet.starts(len(fleet.starts()) + 100)
    assert len(fleet.starts(task="hold")) == 4


@pytest.mark.real_redis
@pytest.mark.parametrize("reply", [False, True])
def test_a_fetch_that_is_delayed_past_its_timeout_fails_no_task(server, tmp_path, reply):
    with Proxy(server.port) as proxy, Fleet(proxy.url, tmp_path) as fleet:
        tasks = fleet.setup({"lease": "2s"}, broker_transport_options={"socket_timeout": 3})
        fleet.worker(slots=8)
        admin.pause_queue(fleet.fq._broker, "celery", True)
        results = [tasks.work.delay("acme", 0.3) for _ in range(40)]
        proxy.delay_next(b"\nfetch\r", 3.5, reply=reply)
        admin.pause_queue(fleet.fq._broker, "celery", False)
        assert fleet.drained().totals.finished == {"succeeded": 40}
        assert ({result.state for result in results}, proxy.delays) == ({states.SUCCESS}, [])


def test_a_task_that_kills_its_whole_worker_dies_alone(fleet):
    tasks = fleet.setup({"lease": "1s", "max_deliveries": 3}, task_acks_late=True)
    for tenant in "abc":
        tasks.hold.apply_async((tenant, "poison is dead"), task_id=tenant)
    tasks.end_by.apply_async(("poison", "kill"), task_id="poison")
    broker, workers = fleet.fq._broker, []

    def keep_workers_alive():
        # With threads, the task's process is the worker's. Each suspect needs a worker of its own.
        wanted = 4 if len(fleet.starts(id="poison")) >= 2 else 1
        for _ in range(wanted - sum(worker.popen.poll() is None for worker in workers)):
            workers.append(fleet.worker("-P", "threads", wait=False))
        return admin.count_dead(broker)

    wait_for(keep_workers_alive, 100)
    fleet.release("poison is dead")
    fleet.drained()
    assert [task.dead_id for task in admin.list_dead(broker)] == ["poison"]
    assert Counter(row["id"] for row in fleet.record("end")) == Counter("abc")


def test_a_worker_on_many_queues_is_woken_for_any_and_follows_a_change(fleet):
    tasks, queues = fleet.setup(), [f"q{number}" for number in range(60)]
    tasks.echo.apply_async(("early",), queue="q59", task_id="early")
    worker = fleet.worker("-Q", ",".join(queues), slots=2)
    assert fleet.app.AsyncResult("early").get(30) == "early"
    assert tasks.echo.apply_async(("later",), queue="q7", countdown=0.5).get(30) == "later"
    fleet.app.control.add_consumer("new", reply=True, destination=[worker.name], timeout=30)
    for queue in ("new", "q30"):
        assert tasks.echo.apply_async((queue,), queue=queue).get(30) == queue
