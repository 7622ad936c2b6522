"""Producers and workers of the release that wrote layout 1, beside those of this one."""

import json
import os
from collections import Counter

import pytest
from celery import states

from fairqueue import QuotaExceeded
from fairqueue._broker import admin
from tests.support import released
from tests.support.fleet import APP, assert_balanced
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis
LATE = {"task_acks_late": True, "task_reject_on_worker_lost": True}


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    """The setting that makes a process of the fleet run the old release."""
    if not released.is_in_history() and not os.environ.get("CI"):
        pytest.skip("needs the repository's history")
    return {"path": str(released.install(tmp_path_factory.mktemp("layout-1")))}


def run_old(fleet, old, source):
    """Returns what the source left in `found`."""
    check = "from fairqueue._broker.broker import LAYOUT\nassert LAYOUT == 1\nfound = None"
    process = fleet.script(f"{check}\n{source}\nimport json; print(json.dumps(found))", **old)
    assert process.popen.wait(90) == 0, process.log
    return json.loads(process.log.splitlines()[-1])


def old_command(fleet, old, *words):
    process = fleet.spawn("-m", "fairqueue", "-A", APP, *words, **old)
    assert process.popen.wait(90) == 0, process.log


def ended(fleet):
    return Counter(row["id"] for row in fleet.record("end"))


def test_every_kind_of_state_comes_through(fleet, old):
    policy = {"lease": "2s", "max_deliveries": 2, "tenants": {"metered": {"quota": "5/month"}}}
    tasks = fleet.setup(policy | {"plans": {"pro": {"weight": 4}}}, **LATE)
    survivor = fleet.worker(slots=1, **old)
    first = """
tasks.end_by.apply_async(("acme", "kill"), task_id="dead")
tasks.hold.apply_async(("acme", "running"), task_id="running", priority=9)
"""
    run_old(fleet, old, first)
    fleet.starts(1, id="running")
    killed = fleet.worker(slots=1, **old)
    run_old(fleet, old, 'tasks.hold.apply_async(("acme", "lost"), task_id="lost")')
    fleet.starts(1, id="lost")
    old_command(fleet, old, "pause", "--tenant", "paused")
    backlog = """
fq.set_tenant("acme", plan="pro")
for n in range(300):
    tasks.work.apply_async(("acme",), task_id=f"queued{n}")
tasks.work.apply_async(("acme",), task_id="scheduled", countdown=8)
tasks.work.apply_async(("acme",), task_id="revoked").revoke()
tasks.work.apply_async(("metered",), task_id="metered", cost=4)
tasks.work.apply_async(("paused",), task_id="paused")
tasks.work.apply_async(("acme",), task_id="closed", queue="closed")
"""
    run_old(fleet, old, backlog)
    old_command(fleet, old, "pause", "--queue", "closed")
    queue = fleet.queue()
    assert (queue.running, queue.held, queue.tenants["acme"].weight) == (2, 1, 4)
    assert_balanced(queue)
    with pytest.raises(QuotaExceeded):
        tasks.work.apply_async(("metered",), cost=2)
    killed.kill()

    new = fleet.worker("-Q", "celery,closed", slots=2)
    assert fleet.starts(2, id="lost")[1]["worker"] == new.name
    fleet.release("lost")
    waiting = {"lost", "scheduled", "metered", *(f"queued{n}" for n in range(300))}
    wait_for(lambda: ended(fleet).keys() == waiting, 60)
    assert [row["worker"] for row in fleet.starts(id="running")] == [survivor.name]
    fleet.release("running")
    survivor.stop()
    wait_for(lambda: fleet.app.AsyncResult("revoked").state == states.REVOKED)
    (dead,) = admin.list_dead(fleet.fq._broker)
    assert (dead.dead_id, b'"kill"' in dead.stored.payload) == ("dead", True)
    assert fleet.run("fairqueue", "resume", "--tenant", "paused").returncode == 0
    assert fleet.run("fairqueue", "resume", "--queue", "closed").returncode == 0
    fleet.drained("closed")
    assert fleet.drained().totals.accepted == 307
    assert ended(fleet) == Counter([*waiting, "running", "paused", "closed"])
    wait_for(lambda: not fleet.redis.exists("{fq}:queues", "{fq}:leases", "{fq}:q:celery"))


def test_a_rolling_upgrade_under_load_runs_each_task_once(fleet, old):
    tasks = fleet.setup({"lease": "4s"}, backend=False, **LATE)
    sending = """
import itertools, os, time
for n in itertools.takewhile(lambda _: not os.path.exists("stop.released"), itertools.count()):
    countdown = 0.5 if n % 9 == 0 else None
    tasks.work.apply_async((f"t{n % 7}", 0.01), task_id=f"old{n}", countdown=countdown)
    time.sleep(0.01)
print(n + 1)
"""
    first, producer, sent = fleet.worker(slots=2, **old), fleet.script(sending, **old), []

    def load_until(worker, count):
        for _ in range(50):
            sent.append(tasks.work.delay("new").id)
        fleet.starts(count, worker=worker.name)

    load_until(first, 50)
    second = fleet.worker(slots=2)
    load_until(second, 150)
    assert first.stop() == 0
    load_until(second, len(fleet.starts(worker=second.name)) + 100)
    fleet.release("stop")
    assert producer.popen.wait(60) == 0
    sent += [f"old{n}" for n in range(int(producer.log.split()[-1]))]
    assert fleet.drained().totals.accepted == len(sent)
    assert ended(fleet) == Counter(sent)


def test_an_old_producer_keeps_its_revokes_fan_outs_and_limits(fleet, old):
    tasks = fleet.setup({"tenants": {"limited": {"rate": "2/h"}}})
    fleet.worker(slots=2)
    tasks.work.delay("limited")
    fleet.fq.set_tenant("closed", max_queued=0)
    source = """
import fairqueue, time
run = fq.fan_out([tasks.add.s(n, 1) for n in range(5)], width=2, then=tasks.echo.s())
found = {"items": [item.value for item in run.get(60).items]}
later = tasks.work.apply_async(("acme",), countdown=3600)
while fq.stats().queues["celery"].scheduled:
    time.sleep(0.05)
app.control.broadcast = lambda *arguments, **options: None
later.revoke()
found["revoked"] = type(later.get(60, propagate=False)).__name__
for tenant in ("limited", "limited", "closed"):
    try:
        tasks.work.delay(tenant)
    except fairqueue.Refused as error:
        found[tenant] = error.reason
"""
    assert run_old(fleet, old, source) == {
        "items": [1, 2, 3, 4, 5],
        "revoked": "TaskRevokedError",
        "limited": "rate",
        "closed": "tenant_full",
    }
    fleet.drained()
    assert (len(fleet.starts(task="echo")), len(fleet.starts(task="work"))) == (1, 2)


@pytest.mark.parametrize("what", [("--tenant", "acme"), ("--queue", "celery")])
def test_a_new_pause_holds_for_an_old_worker(fleet, old, what):
    fleet.setup()
    fleet.worker("-Q", "celery,other", slots=1, **old)
    run_old(fleet, old, 'tasks.hold.delay("acme", "first"), tasks.work.delay("acme")')
    fleet.starts(1, task="hold")
    assert fleet.run("fairqueue", "pause", *what).returncode == 0
    fleet.release("first")
    run_old(fleet, old, 'tasks.add.apply_async((1, 1), queue="other").get(30)')
    assert not fleet.starts(task="work")
    assert fleet.run("fairqueue", "resume", *what).returncode == 0
    fleet.starts(1, task="work")


def test_a_rollback_gives_the_old_release_all_that_waits(fleet, old):
    tasks = fleet.setup({"tenants": {"metered": {"quota": "2/month"}}})
    sent = [tasks.work.delay("metered").id, tasks.work.apply_async(("b",), countdown=2).id]
    sent += [tasks.work.delay("acme").id for _ in range(100)]
    fleet.fq.fan_out([tasks.echo.s() for _ in range(4)], width=2).cancel()
    (revoked := tasks.echo.delay()).revoke()
    tasks.echo.apply_async(queue="closed")
    assert fleet.run("fairqueue", "pause", "--queue", "closed").returncode == 0
    fleet.worker("-Q", "celery,closed", slots=2, **old)
    wait_for(lambda: fleet.fq.stats().workers)
    assert fleet.queue().workers == 0
    assert fleet.run("fairqueue", "eject").returncode == 0
    assert revoked.state == states.REVOKED
    wait_for(lambda: ended(fleet) == Counter(sent), 60)
    assert Counter(row["metadata"]["tenant"] for row in fleet.starts())["acme"] == 100
    source = """
import fairqueue
try:
    tasks.work.apply_async(("metered",), cost=2)
except fairqueue.QuotaExceeded as error:
    found = error.remaining
"""
    assert run_old(fleet, old, source) == 1
    wait_for(lambda: fleet.queue("closed").held == 1)
    assert not fleet.starts(task="echo")
