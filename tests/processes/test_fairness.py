"""Real prefork workers share their time by weight, and bound and expire what waits."""

import re
import time
from collections import Counter

import pytest
from celery import group, states

from fairqueue import QueueFull
from tests.support.fleet import most_at_once
from tests.support.servers import script_calls
from tests.support.waiting import wait_for


def flood(tasks, tenant, count, seconds):
    group(tasks.work.s(tenant, seconds) for _ in range(count)).delay()


def passed_by(fleet, worker, tasks):
    """How many of the flood's tasks the worker takes between a quiet tenant's publish and its."""

    def taken():
        return re.findall(r"Task work\[(.+)\] received", worker.log)

    quiet = tasks.work.delay("quiet").id
    before = len(taken())
    fleet.starts(1, id=quiet)
    return taken().index(quiet) - before


def assert_time_follows(weights, fleet, runs, tolerance):
    """Over the first `runs`, no tenant had more slot time for its weight than another.

    A run holds its slot for longer than its function runs, and for less than the gap between its
    neighbours in the same process. A busy machine widens that range, and does not move it.
    """
    wait_for(lambda: len(fleet.record("end")) >= runs + 40, 120)
    ends = {row["id"]: row["at"] for row in fleet.record("end")}
    starts, least, most = fleet.starts(), Counter(), Counter()
    for place, row in enumerate(starts[:runs]):
        before = [ends[one["id"]] for one in starts[:place] if one["pid"] == row["pid"]]
        after = [one["at"] for one in starts[place + 1 :] if one["pid"] == row["pid"]]
        began, ended = row["at"], ends.get(row["id"], row["at"])
        tenant = row["metadata"]["tenant"]
        least[tenant] += (ended - began) / weights[tenant]
        most[tenant] += (min(after, default=ended) - max(before, default=began)) / weights[tenant]
    assert least.keys() == weights.keys()
    assert max(least.values()) <= min(most.values()) * (1 + tolerance), (least, most)


@pytest.mark.short
def test_a_quiet_tenant_passes_a_flood(fleet):
    tasks = fleet.setup(backend=False)
    worker = fleet.worker()
    flood(tasks, "flood", 1000, 0.05)
    fleet.starts(20)
    assert passed_by(fleet, worker, tasks) <= 8


def test_it_passes_just_after_one_of_the_floods_tasks_took_ten_seconds(fleet):
    tasks = fleet.setup(backend=False)
    worker = fleet.worker()
    slow = tasks.work.delay("flood", 10)
    flood(tasks, "flood", 1000, 0.05)
    wait_for(lambda: fleet.record("end", id=slow.id))
    assert passed_by(fleet, worker, tasks) <= 8
    assert fleet.queue().queued > 100


@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.real_redis)])
def test_shares_follow_weights(fleet, workers):
    weights = {"a": 1, "b": 2, "c": 4}
    policy = {"tenants": {name: {"weight": weight} for name, weight in weights.items()}}
    tasks = fleet.setup(policy, backend=False)
    fleet.workers(workers)
    group(tasks.work.s(name, 0.1) for _ in range(250 * workers) for name in weights).delay()
    assert_time_follows(weights, fleet, runs=240 * workers, tolerance=0.15)


@pytest.mark.real_redis
def test_long_tasks_get_no_more_time_than_short_ones(fleet):
    tasks = fleet.setup(backend=False)
    flood(tasks, "long", 100, 0.4)
    flood(tasks, "short", 2000, 0.02)
    fleet.worker()
    assert_time_follows({"long": 1, "short": 1}, fleet, runs=900, tolerance=0.15)


def test_charging_by_cost_ignores_run_time(fleet):
    tasks = fleet.setup({"queues": {"celery": {"charge": "cost"}}}, backend=False)
    group(tasks.work.s("dear").set(cost=3) for _ in range(60)).delay()
    flood(tasks, "cheap", 100, 0.02)
    fleet.worker(slots=1)
    served = Counter(row["metadata"]["tenant"] for row in fleet.starts(80)[:80])
    assert served == pytest.approx({"dear": 20, "cheap": 60}, abs=1)


def test_max_running_leaves_the_other_slots_to_others(fleet):
    tasks = fleet.setup({"tenants": {"capped": {"max_running": 2}}})
    flood(tasks, "capped", 12, 0.2)
    fleet.worker()
    assert tasks.work.delay("other").get(30) == "other"
    fleet.drained()
    assert most_at_once([span for span in fleet.spans() if span[2] == "capped"]) == 2


@pytest.mark.short
def test_the_task_past_the_bound_is_refused_and_the_rest_run_once(fleet):
    tasks = fleet.setup({"defaults": {"max_queued": 20}})
    accepted = [tasks.work.delay("acme").id for _ in range(20)]
    with pytest.raises(QueueFull):
        tasks.work.delay("acme")
    fleet.worker()
    fleet.drained()
    assert Counter(row["id"] for row in fleet.starts()) == Counter(accepted)


@pytest.mark.real_redis
@pytest.mark.timeout(300)
def test_a_live_task_does_not_wait_for_the_expired_to_be_reported(fleet):
    tasks = fleet.setup()
    fleet.fq._broker.clock = lambda: time.time() - 3600
    ids = [str(number) for number in range(8000)]
    stale = group(tasks.add.s(1, 1).set(task_id=task_id) for task_id in ids)
    stale.apply_async(tenant="acme", deadline="10m")
    fleet.fq._broker.clock = None
    live = tasks.work.delay("acme")
    fleet.worker("-l", "WARNING", slots=1, wait=False)
    fleet.starts(1, id=live.id)
    assert fleet.queue().unreported > 4000
    assert fleet.drained(timeout=240).totals.expired == 8000
    backend = fleet.app.backend
    wait_for(lambda: not fleet.redis.exists("{fq}:2:reporting"))
    stored = fleet.redis.mget([backend.get_key_for_task(task_id) for task_id in ids])
    assert {backend.decode(meta)["status"] for meta in stored} == {states.REVOKED}
    assert not fleet.record("start", task="add")


@pytest.mark.real_redis
def test_one_round_trip_for_each_publish_and_each_finish(fleet):
    tasks = fleet.setup({"lease": "1h"}, backend=False)
    tasks.work.delay("acme")

    with fleet.redis.monitor() as monitor:
        for _ in range(200):
            tasks.work.delay("acme")
        fleet.redis.echo("done")
        sent = []
        while not (command := monitor.next_command())["command"].startswith("ECHO"):
            if command["client_type"] != "lua":
                sent.append(command["command"].split()[0])
    assert sent.count("FCALL") + sent.count("EVALSHA") == 200
    assert len(sent) < 210
    before = script_calls(fleet.redis)
    fleet.worker()
    wait_for(lambda: len(fleet.record("end")) == 201)
    assert script_calls(fleet.redis) - before < 201 + 40
