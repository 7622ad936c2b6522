"""Leases hold Celery's delivery rules when workers stop, freeze and die."""

import os
import signal

import pytest
from billiard.exceptions import WorkerLostError
from celery import states
from kombu.exceptions import DecodeError

from fairqueue._broker import admin
from tests.support.fleet import assert_balanced
from tests.support.waiting import wait_for

LEASE = {"lease": "2s"}


def holder_of(fleet, workers):
    name = fleet.starts(1)[0]["worker"]
    return next(worker for worker in workers if worker.name == name)


def wait_until_accepted(fleet):
    """Celery cancels only the tasks that it has heard a child accept."""
    wait_for(lambda: any((fleet.app.control.inspect(limit=1, timeout=10).active() or {}).values()))


def test_a_task_five_leases_long_runs_once(fleet):
    tasks = fleet.setup(LEASE, task_acks_late=True)
    fleet.workers(2, slots=1)
    assert tasks.work.delay("acme", 10).get(40) == "acme"
    assert fleet.drained().totals.redelivered == 0
    assert len(fleet.starts()) == 1


@pytest.mark.parametrize(
    "pool", [pytest.param("prefork", marks=pytest.mark.short), "threads", "solo"]
)
def test_the_lease_is_renewed_through_a_warm_shutdown(fleet, pool):
    tasks = fleet.setup(LEASE, task_acks_late=True)
    workers = fleet.workers(2, "-P", pool, slots=1)
    result = tasks.work.delay("acme", 6)
    assert holder_of(fleet, workers).stop() == 0
    assert result.get(10) == "acme"
    queue = fleet.drained()
    assert (len(fleet.starts()), queue.totals.finished, queue.workers) == (1, {"succeeded": 1}, 1)


def test_a_thawed_workers_late_finish_releases_nothing(fleet):
    tasks = fleet.setup(LEASE | {"defaults": {"max_running": 1}}, task_acks_late=True)
    workers = fleet.workers(2, slots=1)
    tasks.hold.delay("acme", "go")
    frozen = holder_of(fleet, workers)
    frozen.signal_all(signal.SIGSTOP)
    assert fleet.starts(2)[1]["again"]
    other = next(worker for worker in workers if worker is not frozen)
    # Only the first run may finish, so the second one's process is held still.
    second_pid = fleet.starts()[1]["pid"]
    pytest.importorskip("psutil").Process(second_pid).suspend()
    tasks.work.delay("acme")
    fleet.release("go")
    frozen.signal_all(signal.SIGCONT)
    wait_for(lambda: fleet.record("end"))
    assert tasks.work.delay("other").get(30) == "other"
    acme = fleet.queue().tenants["acme"]
    assert (acme.running, acme.queued) == (1, 1)
    other.signal_all(signal.SIGCONT)
    assert fleet.drained().totals.finished == {"succeeded": 3}


@pytest.mark.short
def test_a_killed_workers_tasks_run_again_only_with_acks_late(fleet):
    tasks = fleet.setup(LEASE, options={"hold": {"acks_late": True}})
    doomed = fleet.worker()
    late = [tasks.hold.delay("acme", "go") for _ in range(2)]
    early = [tasks.work.apply_async(("acme", 60), link_error=tasks.errback.s()) for _ in range(2)]
    fleet.starts(4)
    fleet.worker()
    doomed.kill()
    fleet.release("go")
    assert [result.get(30) for result in late] == ["acme", "acme"]
    for result in early:
        with pytest.raises(Exception, match="no acks_late"):
            result.get(30)
    assert {row["metadata"]["tenant"] for row in fleet.starts(2, task="errback")} == {"acme"}
    assert fleet.drained().totals.finished["lapsed"] == len(fleet.starts(task="work")) == 2


def test_a_worker_of_another_queue_reports_the_loss(fleet):
    tasks = fleet.setup(LEASE)
    doomed = fleet.worker("-Q", "bulk", slots=1)
    fleet.worker(slots=1)
    result = tasks.hold.apply_async(("acme", "never"), queue="bulk")
    fleet.starts(1)
    doomed.kill()
    with pytest.raises(Exception, match="no acks_late"):
        result.get(30)


@pytest.mark.short
def test_a_task_that_kills_its_process_ends_up_dead(fleet):
    tasks = fleet.setup({"max_deliveries": 3}, task_acks_late=True, task_reject_on_worker_lost=True)
    fleet.worker(slots=1)
    poison = (tasks.end_by.s("acme", "kill") | tasks.echo.s()).on_error(tasks.errback.s()).delay()
    assert tasks.work.delay("acme").get(60) == "acme"
    with pytest.raises(WorkerLostError, match="lost 3 times"):
        poison.get(60)
    fleet.starts(1, task="errback")
    assert len(fleet.starts(task="end_by")) == 3
    assert fleet.drained().totals.dead == 1
    assert [dead.stored.name for dead in admin.list_dead(fleet.fq._broker)] == ["end_by"]


@pytest.mark.hook("BasePool.apply_async")
@pytest.mark.parametrize("acks_late", [pytest.param(False, marks=pytest.mark.short), True])
def test_however_a_task_ends_the_tenants_next_one_starts(fleet, acks_late):
    # A leaked lease would last far longer than this test waits.
    policy = {"lease": "10m", "defaults": {"max_running": 1}}
    tasks = fleet.setup(policy, task_acks_late=acks_late)
    fleet.worker(slots=2)

    def terminate():
        result = tasks.end_by.delay("acme", "hang")
        fleet.starts(1, id=result.id)
        result.revoke(terminate=True)

    def revoke_while_queued():
        result = tasks.work.apply_async(("acme",), countdown=1)
        result.revoke()
        wait_for(lambda: fleet.queue().totals.revoked == 2)

    endings = [
        *(tasks.end_by.s("acme", how).delay for how in ("error", "retry", "reject", "ignore")),
        *(tasks.end_by.s("acme", how).delay for how in ("requeue", "kill")),
        tasks.end_by.s("acme", "hang").set(time_limit=0.5).delay,
        tasks.end_by.s("acme", "hang").set(soft_time_limit=0.5).delay,
        lambda: fleet.app.send_task("no.such.task", tenant="acme"),
        terminate,
        revoke_while_queued,
    ]
    for end in endings:
        end()
        assert tasks.work.delay("acme").get(30) == "acme"
    finished = fleet.drained().totals.finished
    assert [row["again"] for row in fleet.starts(args="['acme', 'requeue']")] == [False, True][
        : 1 + acks_late
    ]
    assert (finished["retried"], finished["ignored"], finished["timed_out"]) == (1, 1, 2)


@pytest.mark.real_redis
@pytest.mark.parametrize(
    "pool", [pytest.param("prefork", marks=pytest.mark.short), "threads", "gevent"]
)
def test_after_every_connection_drops_a_worker_has_exactly_its_slots(fleet, pool):
    tasks = fleet.setup(backend=False)
    fleet.worker("-P", pool, slots=3)
    for _ in range(2):
        tasks.hold.delay("acme", "first")
    fleet.starts(2)
    for kind in ("normal", "pubsub"):
        fleet.redis.client_kill_filter(_type=kind)
    for _ in range(5):
        tasks.hold.delay("acme", "second")
    fleet.starts(3)
    assert (fleet.queue().running, fleet.queue().queued) == (3, 4)
    fleet.release("first")
    fleet.starts(5)
    assert (fleet.queue().running, fleet.queue().queued) == (3, 2)
    fleet.release("second")
    assert fleet.drained().totals.finished == {"succeeded": 7}
    assert len(fleet.starts()) == 7


@pytest.mark.real_redis
@pytest.mark.hook("BasePool.flush", "TaskPool._pool", "ApplyResult._accepted", "ApplyResult._job")
@pytest.mark.hook("ApplyResult._write_to", "AsynPool._cache", "BaseProcess._is_alive")
@pytest.mark.hook("AsynPool._busy_workers")
def test_tasks_that_children_have_yet_to_accept_outlast_a_lost_connection(fleet):
    tasks = fleet.setup({"lease": "10m"}, backend=False)
    worker = fleet.worker(slots=4)
    children = pytest.importorskip("psutil").Process(worker.popen.pid).children()
    for child in children:
        child.suspend()

    def send_and_wait_until_written(count):
        tasks.hold.delay("acme", "go")
        inspect = fleet.app.control.inspect(limit=1, timeout=2)
        wait_for(lambda: stats_of(inspect).get("pool", {}).get("writes", {}).get("total") == count)

    def stats_of(inspect):
        return (inspect.stats() or {}).get(worker.name, {})

    for count in (1, 2, 3):
        send_and_wait_until_written(count)
    fleet.redis.client_kill_filter(_type="pubsub")
    wait_for(lambda: worker.log.count("Connected to redis") == 2)
    send_and_wait_until_written(4)
    for child in children:
        child.resume()
    assert len({row["pid"] for row in fleet.starts(4)}) == 4
    fleet.release("go")
    assert fleet.drained().totals.finished == {"succeeded": 4}
    assert len(fleet.starts()) == 4


def test_a_message_that_cannot_be_decoded_is_kept_as_dead(fleet):
    tasks = fleet.setup()
    refused = tasks.echo.apply_async((b"\x00bytes",), serializer="pickle")
    fleet.redis.lpush("celery", b"\xff not a message")
    fleet.worker(slots=1)
    assert tasks.echo.delay(1).get(30) == 1
    with pytest.raises(DecodeError):
        refused.get(30)
    wait_for(lambda: fleet.queue().totals.dead == 2)
    kept = b"".join(dead.stored.payload for dead in admin.list_dead(fleet.fq._broker))
    assert b"\xff not a message" in kept
    assert b"\x00bytes" in kept
    fleet.drained()


@pytest.mark.hook("Panel.data")
@pytest.mark.parametrize("revoker", ["with no worker up", "by a stock client"])
def test_a_revoke_outlives_the_workers(fleet, revoker):
    tasks = fleet.setup()
    if revoker == "with no worker up":
        result = tasks.work.delay("acme")
        result.revoke()
    else:
        first = fleet.worker("-Q", "elsewhere", slots=1)
        result = tasks.work.delay("acme")
        fleet.spawn(
            "-m", "celery", "-A", "tests.support.app", "control", "revoke", result.id, fair=False
        )
        wait_for(lambda: "flagged as revoked" in first.log)
        first.kill()
    fleet.worker(slots=1)
    assert fleet.drained().totals.revoked == 1
    wait_for(lambda: result.state == states.REVOKED)
    assert not fleet.starts()


@pytest.mark.parametrize("acks_late", [False, True])
def test_a_cold_shutdown_settles_its_leases_at_once(fleet, acks_late):
    tasks = fleet.setup({"lease": "10m"}, task_acks_late=acks_late)
    worker = fleet.worker(slots=1)
    tasks.hold.delay("acme", "never")
    fleet.starts(1)
    worker.popen.send_signal(signal.SIGQUIT)
    worker.popen.wait(60)
    queue = fleet.queue()
    assert (queue.running, queue.queued) == (0, int(acks_late))
    assert_balanced(queue)


@pytest.mark.hook("Request.cancel")
@pytest.mark.parametrize(
    ("pool", "to_children"),
    [pytest.param("prefork", False, marks=pytest.mark.short), ("prefork", True), ("gevent", False)],
)
def test_a_soft_shutdown_is_not_a_loss(fleet, pool, to_children):
    # With one delivery allowed, a single loss would make the task dead.
    policy = {"lease": "10m", "max_deliveries": 1}
    # Under gevent, Celery's signal handler fails if it has to sleep or to reach a result backend.
    may_wait = pool != "gevent"
    conf = {"task_acks_late": True, "worker_soft_shutdown_timeout": 0.2 if may_wait else 0}
    tasks = fleet.setup(policy, backend=may_wait, **conf)
    tasks.hold.delay("acme", "go")
    tasks.work.delay("acme")
    for count in (1, 2):
        worker = fleet.worker("-P", pool, slots=1)
        fleet.starts(count)
        wait_until_accepted(fleet)
        (worker.signal_all if to_children else worker.popen.send_signal)(signal.SIGQUIT)
        worker.popen.wait(60)
        assert (fleet.queue().queued, fleet.queue().totals.dead) == (2, 0)
    fleet.release("go")
    fleet.worker("-P", pool, slots=1)
    assert fleet.drained().totals.finished == {"succeeded": 2}
    starts = [(row["task"], row["again"]) for row in fleet.starts()]
    assert starts == [("hold", False), ("hold", True), ("hold", True), ("work", False)]


@pytest.mark.real_redis
@pytest.mark.hook("Request.cancel")
def test_a_task_that_celery_cancels_on_losing_its_connection_is_not_lost(fleet):
    cancels = {"worker_cancel_long_running_tasks_on_connection_loss": True}
    tasks = fleet.setup({"max_deliveries": 1}, backend=False, task_acks_late=True, **cancels)
    fleet.worker(slots=1)
    tasks.hold.delay("acme", "go")
    fleet.starts(1)
    wait_until_accepted(fleet)
    fleet.redis.client_kill_filter(_type="pubsub")
    assert fleet.starts(2)[1]["again"]
    fleet.release("go")
    assert fleet.drained().totals.finished == {"succeeded": 1}


def test_a_crash_during_a_warm_shutdown_is_a_loss(fleet):
    policy = {"lease": "10m", "max_deliveries": 1}
    tasks = fleet.setup(policy, task_acks_late=True, task_reject_on_worker_lost=True)
    worker = fleet.worker(slots=1)
    tasks.hold.delay("acme", "never")
    child = fleet.starts(1)[0]["pid"]
    worker.popen.terminate()
    wait_for(lambda: "Warm shutdown" in worker.log)
    os.kill(child, signal.SIGKILL)
    worker.popen.wait(60)
    assert fleet.queue().totals.dead == 1


def test_no_worker_holds_a_task_that_it_cannot_start(fleet):
    tasks = fleet.setup()
    for _ in range(3):
        tasks.hold.delay("acme", "never")
    fleet.workers(2, slots=1)
    assert len({row["worker"] for row in fleet.starts(2)}) == 2
    assert (fleet.queue().running, fleet.queue().queued) == (2, 1)


@pytest.mark.hook("Consumer.task_buckets")
def test_with_fleet_rate_limits_only_the_broker_holds_a_task_back(fleet):
    tasks = fleet.setup({"fleet_rate_limits": True}, options={"add": {"rate_limit": "1/h"}})
    fleet.worker(slots=1)
    assert tasks.add.delay(1, 1).get(30) == 2
    fleet.drained()
    # The broker forgets that start, which a limit in the worker would remember for an hour.
    assert fleet.redis.delete(*fleet.redis.keys("{fq}:2:r:*"))
    assert tasks.add.delay(2, 2).get(30) == 4
