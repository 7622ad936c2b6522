"""Limits that workers enforce: deferred rates, fleet-wide rate limits, pushback and budgets."""

import pytest
from celery import group, states

from fairqueue import Overloaded, QueueFull
from tests.support.fleet import most_at_once
from tests.support.servers import script_calls
from tests.support.waiting import wait_for


def assert_no_faster_than(starts, per_second):
    """A process can be late to note its start, so a few may bunch."""
    times = sorted(row["at"] for row in starts)
    assert times[-1] - times[0] >= (len(times) - 5) / per_second


def test_racing_producers_meet_an_exact_bound(fleet):
    fleet.setup({"defaults": {"max_queued": 100}}, backend=False)
    race = fleet.script(
        "import os, fairqueue\n"
        "for _ in range(3): os.fork()\n"
        "for _ in range(40):\n"
        "    try: tasks.work.delay('acme'); os.write(1, b'+')\n"
        "    except fairqueue.QueueFull: os.write(1, b'-')\n"
    )
    wait_for(lambda: len(race.log) >= 8 * 40)
    assert (race.log.count("+"), race.log.count("-"), fleet.queue().queued) == (100, 220, 100)


@pytest.mark.short
def test_a_deferred_rate_holds_for_the_fleet_with_retries_included(fleet):
    tasks = fleet.setup({"tenants": {"slow": {"rate": "10/s", "burst": 1, "on_limit": "defer"}}})
    fleet.workers(3, slots=1)
    results = [tasks.end_by.delay("slow", "retry") for _ in range(15)]
    wait_for(lambda: fleet.queue().held > 5)
    assert tasks.work.delay("free").get(30) == "free"
    assert [result.get(30) for result in results] == ["slow"] * 15
    assert_no_faster_than(fleet.starts(30, task="end_by"), 10)


@pytest.mark.real_redis
def test_tenants_that_wait_for_their_rate_hold_up_nobody_and_nobody_spins(fleet):
    limited = {"rate": "1/h", "burst": 1, "on_limit": "defer"}
    policy = {"defaults": limited, "tenants": {"free": {"rate": "unlimited"}}}
    tasks = fleet.setup(policy, backend=False)
    # The first task of each takes the whole burst.
    for _ in range(2):
        group(tasks.work.s(f"t{n}") for n in range(1000)).delay()
    fleet.worker()
    wait_for(lambda: fleet.queue().held == 1000 and not fleet.queue().running, 100)

    before, done = script_calls(fleet.redis), tasks.work.apply_async(("free",), countdown=2)
    fleet.starts(1, id=done.id)
    assert script_calls(fleet.redis) - before < 20
    assert fleet.queue().oldest_age == 0


def test_celerys_rate_limit_holds_for_the_fleet_and_in_the_broker(fleet):
    tasks = fleet.setup({"fleet_rate_limits": True}, options={"add": {"rate_limit": "10/s"}})
    fleet.workers(2, slots=2)
    results = group(tasks.add.s(1, 1) for _ in range(30)).delay()
    assert tasks.echo.delay(1).get(30) == 1
    assert fleet.queue().running <= 4
    assert results.get(60) == [2] * 30
    assert_no_faster_than(fleet.starts(task="add"), 10)
    assert fleet.starts(task="echo")[0]["at"] < fleet.starts(task="add")[-1]["at"]


def test_block_waits_for_room(fleet):
    tasks = fleet.setup({"defaults": {"max_queued": 1}})
    tasks.work.delay("acme")
    with pytest.raises(QueueFull):
        tasks.work.apply_async(("acme",), block="50ms")
    fleet.worker(slots=1, wait=False)
    assert tasks.work.apply_async(("acme",), block="60s").get(30) == "acme"
    assert fleet.drained().totals.refused == {"tenant_full": 1}


@pytest.mark.short
@pytest.mark.parametrize("resource", ["llm", None])
def test_pushback_pauses_the_resource_and_spends_no_retry(fleet, resource):
    options = {"end_by": {"resource": resource, "autoretry_for": [], "max_retries": 0}}
    tasks = fleet.setup({"resources": {"llm": {"limit": 1}}}, options=options)
    pushed = tasks.end_by.apply_async(
        ("a", "pushback"), {"retry_after": 1}, link_error=tasks.errback.s()
    )
    fleet.workers(2, slots=1)
    first = fleet.starts(1)[0]
    other = tasks.ask.delay("b")
    assert (pushed.get(30), other.get(30)) == ("a", "b")
    waited = [
        row["at"] - first["at"] >= 1
        for row in fleet.starts()[1:]
        if resource or row["task"] != "ask"
    ]
    assert waited == [True] * (2 if resource else 1)
    assert fleet.drained().totals.finished == {"succeeded": 2}


def test_an_open_circuit_leaves_tasks_queued(fleet):
    breaker = {"min_calls": 4, "cooldown": "3s"}
    policy = {"resources": {"llm": {"limit": 1, "breaker": breaker}}}
    tasks = fleet.setup(policy, options={"end_by": {"resource": "llm"}})
    for _ in range(4):
        tasks.end_by.delay("acme", "error")
    waiting = group(tasks.ask.s("acme") for _ in range(10)).delay()
    fleet.worker(slots=2)
    wait_for(lambda: fleet.fq.stats().resources["llm"].breaker == "open")
    assert waiting.get(30) == ["acme"] * 10
    assert fleet.starts()[4]["at"] - fleet.starts()[3]["at"] >= 3
    assert fleet.fq.stats().resources["llm"].breaker == "closed"


def test_an_adaptive_limit_follows_the_tasks_latency(fleet):
    aimd = {"adaptive": "aimd", "limit": 2, "max_limit": 6, "slow": "1s"}
    tasks = fleet.setup({"resources": {"llm": aimd}}, backend=False)
    fleet.worker("-P", "threads", slots=8)
    group(tasks.ask.s("acme", 0.05) for _ in range(150)).delay()
    wait_for(lambda: fleet.fq.stats().resources["llm"].limit == 6)
    fleet.drained()
    assert most_at_once(fleet.spans()) <= 6
    group(tasks.ask.s("acme", until="never") for _ in range(10)).delay()
    wait_for(lambda: fleet.fq.stats().resources["llm"].limit < 6)


@pytest.mark.hook("Task.retry")
def test_a_spent_retry_budget_fails_the_task_at_once(fleet):
    tasks = fleet.setup(options={"end_by": {"retry_budget": "50%"}})
    fleet.worker(slots=1)
    stubborn = tasks.end_by.delay("acme", "retry", times=9)
    with pytest.raises(KeyError):
        stubborn.get(30)
    assert len(fleet.starts()) == 1 + 3
    group(tasks.end_by.s("acme", "fine") for _ in range(12))().get(30)
    fleet.drained()
    earned = tasks.end_by.delay("acme", "retry", times=2)
    assert (earned.get(30), earned.state) == ("acme", states.SUCCESS)


def test_a_standing_queue_sheds_its_cause_and_nobody_else(fleet):
    tasks = fleet.setup({"queues": {"celery": {"target_wait": "200ms"}}}, backend=False)
    fleet.worker(slots=1)
    group(tasks.work.s("flood", 0.1) for _ in range(300)).delay()

    def is_shed(importance):
        try:
            tasks.work.apply_async(("flood", 0.1), importance=importance)
        except Overloaded as refusal:
            return refusal.http_status == 503
        return False

    for importance in ("bulk", "normal", "interactive"):
        wait_for(lambda importance=importance: is_shed(importance))
    assert not is_shed("critical")
    fleet.starts(1, id=tasks.work.apply_async(("quiet",), importance="bulk").id)
    assert fleet.queue().shed_level == 3
