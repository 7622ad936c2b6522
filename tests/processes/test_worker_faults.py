"""A worker goes on, and says what happened, when a task, its clock or Redis misbehaves."""

import itertools
import time
from datetime import datetime, timezone
from urllib.parse import urlsplit

import celery
import pytest
from celery import states
from kombu.serialization import registry
from kombu.utils import json

from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

FAULTS = ("-I", "tests.support.faults")
HOUR_S = 3600
TIMES = ("eta", "expires")


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def assert_fail_visibly(fleet, worker, results):
    for result in results:
        wait_for(lambda result=result: result.state == states.FAILURE)
    errbacks = fleet.starts(len(results), task="errback")
    assert [row["metadata"]["tenant"] for row in errbacks] == ["acme"] * len(results)
    assert all(f"Could not start task 'echo'[{r.id!r}]" in worker.log for r in results)
    # Both slots are still there.
    for _ in range(2):
        fleet.tasks.hold.delay("other", "go")
    fleet.starts(2, task="hold")
    fleet.release("go")
    totals = fleet.drained().totals
    assert (totals.finished["failed"], totals.redelivered) == (len(results), 0)


def send_two(tasks, value=None, **options):
    options |= {"tenant": "acme", "link_error": tasks.errback.s()}
    return [tasks.echo.apply_async((value,), **options) for _ in range(2)]


@pytest.mark.hook("Consumer.on_task_request", "ApplyResult._callback")
@pytest.mark.parametrize("acks_late", [pytest.param(False, marks=pytest.mark.short), True])
def test_a_task_too_deep_to_pickle_fails_and_the_worker_goes_on(fleet, acks_late):
    tasks = fleet.setup(task_acks_late=acks_late)
    worker = fleet.worker(*FAULTS, slots=2)
    results = send_two(tasks, nested(600))
    wait_for(results[0].ready)
    if results[0].successful():
        pytest.skip("this Python can pickle so deep a list")
    assert_fail_visibly(fleet, worker, results)
    replies = fleet.app.control.broadcast("jobs_in_pool", reply=True, limit=1, timeout=30)
    assert replies == [{worker.name: 0}]
    assert worker.stop() == 0


@pytest.mark.parametrize("limit", [[1], ["soon", None]])
def test_a_task_with_a_malformed_time_limit_fails_and_the_worker_goes_on(fleet, limit):
    tasks = fleet.setup(fair=False)
    send_two(tasks)
    messages = [json.loads(fleet.redis.rpop("celery")) for _ in range(2)]
    for message in messages:
        message["headers"]["timelimit"] = limit
        fleet.redis.lpush("celery", json.dumps(message))
    fleet.setup()
    results = [fleet.app.AsyncResult(message["headers"]["id"]) for message in messages]
    assert_fail_visibly(fleet, fleet.worker(slots=2), results)


@pytest.mark.parametrize("pool", ["threads", "gevent", "solo"])
def test_a_task_that_the_pool_cannot_decode_fails_and_the_worker_goes_on(fleet, pool, request):
    registry.register("once", json.dumps, json.loads, "application/x-once")
    request.addfinalizer(lambda: registry.unregister("once"))
    tasks = fleet.setup(task_acks_late=True, accept_content=["json", "application/x-once"])
    worker = fleet.worker("-P", pool, *FAULTS, slots=1)
    result = tasks.echo.apply_async((1,), serializer="once", link_error=tasks.errback.s())
    wait_for(lambda: result.state == states.FAILURE)
    fleet.starts(1, task="errback")
    assert "on purpose" in worker.log
    assert fleet.drained().totals.finished == {"failed": 1, "succeeded": 1}


@pytest.mark.hook("ApplyResult.f")
@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_a_task_whose_thread_dies_before_it_runs_fails_and_the_worker_goes_on(fleet, pool):
    tasks = fleet.setup(options={"echo": {"Request": "tests.support.faults:FailsWhenAccepted"}})
    worker = fleet.worker("-P", pool, *FAULTS, slots=2)
    assert_fail_visibly(fleet, worker, send_two(tasks))


def test_a_task_too_deep_to_decode_fails_and_the_worker_goes_on(fleet, request):
    deep = "[[" + "[" * 100_000 + "]" * 100_000 + "], {}, {}]"
    registry.register("deep", lambda body: deep, None, "application/json")
    request.addfinalizer(lambda: registry.type_to_name.update({"application/json": "json"}))
    tasks = fleet.setup()
    fleet.worker(slots=1)
    result = tasks.echo.apply_async(serializer="deep")
    wait_for(lambda: result.state == states.FAILURE)
    assert tasks.echo.delay(1).get(30) == 1
    assert fleet.drained().totals.dead == 1


def send_with_clock(fleet, monkeypatch, ahead_s, **in_seconds):
    """Sends from a machine whose clock is ahead of the worker's. Returns the result and times."""
    real = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real() + ahead_s)
        times = {
            name: datetime.fromtimestamp(time.time() + seconds, timezone.utc)
            for name, seconds in in_seconds.items()
        }
        result = fleet.app.send_task("times", **times)
    return result, [times[name].isoformat() if name in times else None for name in TIMES]


@pytest.mark.parametrize("protocol", [pytest.param(2, marks=pytest.mark.short), 1])
def test_a_worker_whose_clock_is_behind_starts_what_is_due(fleet, monkeypatch, protocol):
    fleet.setup(task_protocol=protocol)
    fleet.worker(*FAULTS, slots=1)
    result, times = send_with_clock(fleet, monkeypatch, HOUR_S, eta=0.2)
    assert result.get(30) == times


@pytest.mark.parametrize("protocol", [2, 1])
def test_a_worker_whose_clock_is_ahead_runs_what_has_not_expired(fleet, monkeypatch, protocol):
    fleet.setup(task_protocol=protocol)
    fleet.worker(*FAULTS, slots=1)
    result, times = send_with_clock(fleet, monkeypatch, -HOUR_S, expires=600)
    assert result.get(30) == times
    expired, _ = send_with_clock(fleet, monkeypatch, -HOUR_S, eta=2, expires=1)
    wait_for(lambda: expired.state == states.REVOKED)


@pytest.mark.real_redis
def test_a_failing_heartbeat_is_one_warning_and_so_is_its_recovery(fleet):
    fleet.setup({"lease": "2s"})
    worker = fleet.worker(slots=1)
    wait_for(lambda: fleet.queue().workers)
    key, admin = fleet.fq._broker.keys.workers, fleet.redis

    def failures():
        return admin.info("errorstats").get("errorstat_WRONGTYPE", {}).get("count", 0)

    admin.set(key, "the wrong type")
    wait_for(lambda: failures() >= 10)
    admin.delete(key)
    wait_for(lambda: "The heartbeat thread works again" in worker.log)
    (line,) = [line for line in worker.log.splitlines() if "The heartbeat thread failed" in line]
    assert "WARNING" in line
    assert "WRONGTYPE" in line


@pytest.mark.short
@pytest.mark.real_redis
@pytest.mark.hook("AsynPool._result_handler", "ResultHandler._recv_message")
@pytest.mark.hook("ResultHandler.fileno_to_outq", "ResultHandler._flush_outqueue")
@pytest.mark.parametrize("then", ["goes on", "stops"])
def test_a_result_that_is_half_read_outlasts_a_lost_connection(fleet, then):
    fleet.setup({"lease": "10m"}, backend=False)
    worker = fleet.worker(*FAULTS, "-l", "DEBUG", slots=1)
    fleet.app.send_task("half_sent")
    wait_for(lambda: fleet.record("half read"))
    fleet.redis.client_kill_filter(_type="pubsub")
    wait_for(lambda: worker.log.count("Connected to redis") == 2)
    # It answers only once it reads its children's pipes again.
    wait_for(lambda: fleet.app.control.ping(limit=1))
    if then == "stops":
        worker.popen.terminate()
        wait_for(lambda: "Stopping Pool" in worker.log)
    fleet.release("rest")
    assert fleet.drained(timeout=30).totals.finished == {"succeeded": 1}
    if then == "stops":
        assert worker.popen.wait(60) == 0


@pytest.mark.hook("Request._success_was_stored")
@pytest.mark.skipif(celery.VERSION[:2] < (5, 7), reason="Celery itself takes this for a failure")
def test_a_task_whose_child_dies_after_its_success_has_succeeded(fleet):
    (fleet.folder / "dying.py").write_text(
        "import os\nfrom celery import signals\n"
        "signals.task_postrun.connect(lambda **_: os.kill(os.getpid(), 9), weak=False)\n"
    )
    tasks = fleet.setup(options={"work": {"acks_late": True, "refund_on": ["failed"]}})
    fleet.worker("-I", "dying", slots=1)

    assert tasks.work.delay("acme").get(30) == "acme"

    assert fleet.drained().totals.finished == {"succeeded": 1}
    assert fleet.fq.usage("acme").cost == 1


@pytest.mark.real_redis
def test_a_fetched_task_starts_while_the_next_fetch_hangs(fleet):
    # With an order of its own a fetch takes one task, so the second follows the first at once.
    order = {"queue_order_strategy": "tests.support.faults:LastFirst"}
    tasks = fleet.setup({"lease": "10m"}, backend=False)
    for _ in range(2):
        tasks.hold.delay("acme", "go")
    fetches, has_started = itertools.count(), []

    def hang_the_second_fetch(data):
        if b"\nfetch\r" in data and fleet.queue().running and next(fetches) == 0:
            has_started.append(fleet.starts(1))

    with Proxy(urlsplit(fleet.url).port) as proxy:
        proxy.on_request = hang_the_second_fetch
        worker = fleet.worker(slots=2, url=proxy.url, conf={"broker_transport_options": order})
        fleet.starts(2)

    assert has_started
    assert "Cannot fetch" not in worker.log
