"""What ends in the broker is reported at once, and once."""

import pytest
from celery import states

from fairqueue._broker import admin
from tests.support.waiting import wait_for

# A worker whose heartbeat sweeps as it starts and then waits an hour, so no sweep can report.
NO_SWEEPS = """
from fairqueue._celery.worker import heartbeat
heartbeat._BUSY_S = heartbeat._IDLE_S = 3600
app.worker_main(["worker", "-c", "%d", "-l", "INFO", "--without-mingle", "--without-gossip"])
"""


def worker_without_sweeps(fleet, slots):
    fleet.script(NO_SWEEPS % slots).wait_until_ready()
    wait_for(lambda: fleet.queue().workers)
    assert fleet.tasks.add.delay(1, 1).get(30) == 2


@pytest.mark.short
def test_a_fan_outs_then_waits_for_no_heartbeat(fleet):
    tasks = fleet.setup({"lease": "4h"})
    worker_without_sweeps(fleet, slots=4)
    fleet.fq.fan_out([tasks.add.s(n, n) for n in range(3)], then=tasks.echo.s())
    wait_for(lambda: fleet.record("start", task="echo"))


def test_a_then_waits_for_no_heartbeat_on_a_worker_that_is_never_idle(fleet):
    tasks = fleet.setup({"lease": "4h"})
    worker_without_sweeps(fleet, slots=1)
    fleet.fq.fan_out([tasks.hold.s("acme", "item")], then=tasks.echo.s())
    fleet.starts(1, task="hold")
    tasks.hold.delay("other", "never")
    fleet.release("item")
    fleet.starts(2, task="hold")
    wait_for(lambda: fleet.queue().queued == 1)


def test_what_ends_outside_a_worker_waits_for_no_heartbeat(fleet):
    tasks = fleet.setup({"lease": "4h"})
    worker_without_sweeps(fleet, slots=1)
    expired = tasks.work.apply_async(("acme",), countdown=60, expires=30)
    wait_for(lambda: expired.state == states.REVOKED)
    purged = tasks.work.apply_async(("acme",), countdown=600)
    admin.purge(fleet.fq._broker, "celery")
    wait_for(lambda: purged.state == states.REVOKED)
    fleet.fq.fan_out([tasks.add.s(1, 1).set(countdown=600)], then=tasks.echo.s()).cancel()
    wait_for(lambda: fleet.record("start", task="echo"))


def test_an_errback_that_outlasts_the_lease_of_its_report_runs_once(fleet):
    tasks = fleet.setup({"lease": "2s"})
    fleet.workers(2, "-I", "tests.support.faults", slots=1)
    errback = fleet.app.signature("slow_errback")
    tasks.work.apply_async(("acme",), countdown=60, expires=30, link_error=errback)
    fleet.starts(1, task="slow_errback")
    broker = fleet.fq._broker
    leases = broker.keys.queue("celery", "report-leases")
    ((_, lapses_ms),) = fleet.redis.zrange(leases, 0, -1, withscores=True)
    wait_for(lambda: broker.read()[0] > lapses_ms)
    # The other worker takes any lease that has lapsed before it takes this later report.
    later = tasks.work.apply_async(("acme",), countdown=60, expires=30)
    wait_for(lambda: later.state == states.REVOKED)
    fleet.release("errback")
    wait_for(lambda: not fleet.redis.exists(leases))
    assert len(fleet.starts(task="slow_errback")) == 1
