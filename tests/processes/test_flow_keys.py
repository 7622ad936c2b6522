"""Flow control by key, on workers that the tests share. Each test has keys of its own."""

import time
from uuid import uuid4

import pytest
from celery import Celery, group, states

from examples.webhooks.receiver import Receiver
from fairqueue import FairQueue, Overloaded, QuotaExceeded
from fairqueue._broker.local import local_server
from tests.support import flow_tasks
from tests.support.fleet import Fleet, most_at_once
from tests.support.servers import PROGRAM
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis
POOLS = {"prefork": "celery", "threads": "threads"}
POLICY = {"max_deliveries": 1, "plans": {"small": {"quota": "10/month"}}}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flow")
    with local_server(program=PROGRAM) as server, Fleet(server.url, folder) as fleet:
        flow_tasks.setup(fleet, POLICY, worker_lost_wait=0.1)
        for pool, queue in POOLS.items():
            fleet.worker("-P", pool, "-Q", queue, wait=False)
        for worker in fleet.processes:
            worker.wait_until_ready()
        yield fleet


@pytest.fixture
def key():
    """It serves as the test's tenant too."""
    return uuid4().hex


def wait_until_idle(fleet):
    """Then the broker has heard how each task ended."""
    wait_for(lambda: not any(queue.running for queue in fleet.fq.stats().queues.values()))


def is_free(fleet, resource, key, **options):
    wait_until_idle(fleet)
    try:
        with fleet.fq.slot(resource, key=key, timeout=0.1, **options):
            return True
    except Overloaded:
        return False


@pytest.mark.parametrize("fate", ["expired", "revoked", "terminated", "failed", "dead"])
def test_a_task_that_ends_in_any_way_frees_its_key(fleet, key, fate):
    step, dead_before = fleet.tasks.step, fleet.fq.stats().dead
    step.delay(key, key, 0, until=key)
    trouble = {"failed": {"trouble": "error"}, "dead": {"trouble": "die"}}
    kwargs = {"until": "never"} if fate == "terminated" else trouble.get(fate)
    doomed = step.apply_async((key, key, 1), kwargs, deadline=0.1 if fate == "expired" else None)
    last = step.delay(key, key, 2)
    if fate == "expired":
        time.sleep(0.1)
    if fate == "revoked":
        doomed.revoke()
    fleet.release(key)
    if fate == "terminated":
        fleet.starts(1, id=doomed.id)
        doomed.revoke(terminate=True)
    last.get(60)
    has_run = fate not in ("expired", "revoked")
    assert [row["number"] for row in fleet.starts(key=key)] == ([0, 1, 2] if has_run else [0, 2])
    wait_for(doomed.ready)
    assert doomed.state == (states.FAILURE if fate in trouble else states.REVOKED)
    assert fleet.fq.stats().dead - dead_before == (fate == "dead")


def test_calls_from_several_processes_run_once_after_the_running_copy(fleet, key):
    reindex = fleet.tasks.reindex
    # While this copy runs the next cannot start, however slowly the calls come.
    running = reindex.delay("acme", key, "first", until=key)
    fleet.starts(1, key=key)
    callers = flow_tasks.start_debounced_callers(fleet, key, processes=2, calls=30)
    called_at = time.time()
    last = reindex.delay("acme", key, "last")
    fleet.release(key)
    assert (running.get(60), last.get(60)) == ("first", "last")
    assert flow_tasks.answers_of(callers) == ["last"] * 60
    starts = fleet.starts(key=key)
    assert [row["revision"] for row in starts] == ["first", "last"]
    assert starts[1]["at"] > called_at + 0.99


def test_a_copy_that_is_due_waits_for_the_running_one(fleet, key):
    reindex = fleet.tasks.reindex
    reindex.delay(key, key, 1, until=key)
    fleet.starts(1, key=key)
    second = reindex.delay(key, key, 2)
    assert reindex.delay(key, "another document", 3).get(60) == 3
    assert len(fleet.starts(key=key)) == 1
    fleet.release(key)
    assert second.get(60) == 2
    assert most_at_once(flow_tasks.spans(fleet, key=key)) == 1


@pytest.mark.parametrize("pool", POOLS)
def test_settled_tokens_replace_the_estimate(fleet, key, pool):
    def spend(estimate, true):
        return fleet.tasks.spend.apply_async(
            (key, key, estimate), {"tokens": true}, queue=POOLS[pool]
        )

    # Each estimate that stood would hold the next task back for most of an hour.
    assert [result.get(30) for result in [spend(900, 0) for _ in range(3)]] == [key] * 3
    assert is_free(fleet, "model", key, tokens=0)
    spend(0, 900).get(30)
    assert not is_free(fleet, "model", key, tokens=1)
    assert is_free(fleet, "model", f"not {key}", tokens=1)


@pytest.mark.parametrize("pool", POOLS)
def test_a_settled_cost_is_spent_from_the_quota(fleet, key, pool):
    fleet.fq.set_tenant(key, plan="small")
    fleet.tasks.spend.apply_async((key, key, 0), {"cost": 10}, queue=POOLS[pool]).get(30)
    with pytest.raises(QuotaExceeded):
        fleet.tasks.spend.delay(key, key, 0)


@pytest.fixture(params=["without the code", "stock"])
def stranger(request, fleet):
    """The `send_task` of an app that has none of the tasks."""
    with Celery(broker=fleet.url, set_as_current=False) as app:
        if request.param != "stock":
            FairQueue(app, fleet.settings["policy"])
        yield app.send_task


def test_any_producers_tasks_get_their_keys(fleet, key, stranger):
    with Receiver() as host:
        for number in range(8):
            stranger("step", (key, key, number, "retry" if number == 1 else None))
            stranger("call_host", (key, host.url), {"id": number})
            stranger("reindex", (key, f"document {key}", number))
        wait_for(lambda: len(host.received["/"]) == 8)
    wait_for(lambda: len(fleet.record("end", key=key)) == 8)
    wait_for(lambda: fleet.record("start", key=f"document {key}", revision=7))
    wait_until_idle(fleet)
    assert host.most_at_once <= 2
    assert flow_tasks.count_out_of_order(fleet, key=key) == 0
    assert most_at_once(flow_tasks.spans(fleet, key=f"document {key}")) == 1


@pytest.mark.parametrize(("trouble", "opens"), [("bug", False), ("down", True), ("retry", True)])
def test_only_the_listed_errors_open_a_keys_breaker(fleet, key, trouble, opens):
    for _ in range(5):
        fleet.tasks.look_up.delay(key, key, trouble)
    fleet.starts(4 if opens else 5, key=key)
    assert is_free(fleet, "search", key) is not opens
    assert is_free(fleet, "search", f"not {key}")


def test_one_tenants_errors_do_not_stop_another(fleet, key):
    look_up = fleet.tasks.look_up
    failing = [look_up.s(f"bad {key}", key, "down") for _ in range(50)]
    sent = group(*failing, *(look_up.s(key, key) for _ in range(20))).delay()
    assert [result.get(30) for result in sent.results[50:]] == [None] * 20
    assert len(fleet.starts(key=key)) < 70


@pytest.mark.parametrize("named", ["host", "search", None])
def test_a_pushback_pauses_the_named_resource_for_its_own_key(fleet, key, named):
    fleet.tasks.look_up.delay(key, key, retry_after="600", resource=named)
    fleet.starts(1, key=key)
    for resource in ("host", "search"):
        assert is_free(fleet, resource, key) is (named not in (resource, None))
    fleet.tasks.look_up.delay(key, f"not {key}").get(30)


def test_a_pushback_of_a_unix_time_is_capped_and_logged_and_can_be_reset(fleet, key):
    fleet.tasks.look_up.delay(key, key, retry_after=time.time(), resource="host")
    fleet.starts(1, key=key)
    assert not is_free(fleet, "host", key)
    assert "capped at max_pushback (3600s)" in fleet.processes[0].log
    waiting = fleet.tasks.look_up.delay(key, key)
    fleet.fq.reset_resource("host", key)
    waiting.get(30)


def test_a_task_that_always_pushes_back_expires(fleet, key):
    result = fleet.tasks.push_back.apply_async((key,), deadline=1)
    wait_for(result.ready)
    assert result.state == states.REVOKED
