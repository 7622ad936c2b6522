import re
import subprocess
import sys
from pathlib import Path

import pytest
from celery import Celery, chord, exceptions, group

from fairqueue import CostTooHigh, FairQueue, QueueFull, RateLimited
from fairqueue.testing import FakeBroker, fake_broker  # noqa: F401
from tests.support.fleet import assert_balanced

pytestmark = pytest.mark.usefixtures("fake_broker")
POLICY = {
    "tenants": {"pro": {"weight": 3}, "free": {"rate": "2/min"}, "small": {"max_queued": 1}},
    "queues": {"stock": {"enabled": False}},
    "resources": {"llm": {"limit": 1}},
}


@pytest.fixture
def fairqueue_app(fleet):
    """The app's real broker is a server of this test's, which must never hear of it."""
    fleet.setup(POLICY)
    yield fleet.fq
    assert fleet.redis.keys() == []


@pytest.fixture
def broker(request):
    return request.getfixturevalue("fake_broker")


def test_tasks_run_in_fair_order(fleet, broker):
    for tenant in ["basic"] * 8 + ["pro"] * 8:
        fleet.tasks.work.delay(tenant)
    assert [one.tenant for one in broker.run(8)].count("pro") == 6
    assert fleet.queue().queued == 8
    assert_balanced(fleet.queue())


def test_refusals_are_real_and_follow_the_clock(fleet, broker):
    work = fleet.tasks.work
    for tenant in ("free", "free", "small"):
        work.delay(tenant)
    with pytest.raises(QueueFull):
        work.delay("small")
    broker.advance("29s")
    with pytest.raises(RateLimited):
        work.delay("free")
    broker.advance("1s")
    work.delay("free")
    assert fleet.queue().oldest_age == 30


def test_a_group_is_refused_whole(fleet):
    with pytest.raises(CostTooHigh):
        group(fleet.tasks.work.s("small") for _ in range(2)).delay()
    assert fleet.queue().queued == 0


def test_expired_work_is_revoked_with_its_chain(fleet, broker):
    tasks = fleet.tasks
    late = (tasks.add.s(1, 2).set(deadline="5s") | tasks.add.s(3)).delay()
    live = tasks.add.apply_async((1, 1), deadline="7s")
    broker.advance(6)
    assert [one.id for one in broker.run()] == [live.id]
    assert (late.parent.state, late.state, live.get()) == ("REVOKED", "REVOKED", 2)


def test_drain_follows_retries_within_its_horizon(fleet, broker):
    result = fleet.tasks.end_by.delay("acme", "retry", times=2, countdown=600)
    assert [one.state for one in broker.run()] == ["RETRY"]
    assert broker.drain(within="9m") == []
    assert [one.state for one in broker.drain()] == ["RETRY", "SUCCESS"]
    assert result.get() == "acme"


def test_a_canvas_keeps_its_tenant(fleet, broker):
    tasks = fleet.tasks
    flow = chord([tasks.add.s(1, 2), tasks.add.s(3, 4)], tasks.total.s() | tasks.add.s(5))
    result = flow.apply_async(tenant="acme")
    ran = broker.run()
    assert [(one.tenant, one.result) for one in ran] == [("acme", n) for n in (3, 7, 10, 15)]
    assert result.get() == 15


def test_a_failure_is_stored_and_calls_its_errback(fleet, broker):
    result = fleet.tasks.end_by.apply_async(("acme", "error"), link_error=fleet.tasks.errback.s())
    failed, errback = broker.run()
    assert (failed.state, type(failed.result), errback.result) == ("FAILURE", ValueError, result.id)
    with pytest.raises(ValueError, match="on purpose"):
        result.get()


def test_a_fan_out_reports_and_times_out_on_the_clock(fleet, broker):
    @fleet.fq.task(resource="llm", shared=False)
    def ask(seconds):
        broker.advance(seconds)
        return seconds

    run = fleet.fq.fan_out([ask.s(n) for n in (4, 9, 4)], timeout=5, then=fleet.tasks.echo.s())
    assert broker.run()[-1].result["timed_out"] == 1
    assert [item.status for item in run.get(0).items] == ["ok", "timed_out", "ok"]


def test_pushback_revokes_and_stock_queues(fleet, broker):
    tasks = fleet.tasks
    pushed = tasks.end_by.delay("acme", "pushback", retry_after=30)
    revoked, stock = tasks.echo.delay(1), tasks.echo.apply_async((2,), queue="stock")
    revoked.revoke()
    broker.run()
    assert (pushed.state, revoked.state, stock.get()) == ("PENDING", "REVOKED", 2)
    broker.drain()
    assert pushed.get() == "acme"


def test_slots_and_limiters_use_the_fake(fleet, broker):
    limiter = fleet.fq.limiter("api", rate="1/min")
    with fleet.fq.slot("llm"):
        assert fleet.fq.stats().resources["llm"].in_use == 1
    assert [bool(limiter.allow()) for _ in range(2)] == [True, False]
    with FakeBroker(fleet.fq):
        assert limiter.allow()


def test_waiting_for_a_result_fails_at_once(fleet):
    with pytest.raises(exceptions.TimeoutError, match=r"run\(\)"):
        fleet.tasks.echo.delay().get()


def test_the_app_is_restored(fleet):
    app = Celery(broker=fleet.url[:-1] + "1", set_as_current=False, task_always_eager=True)
    fq = FairQueue(app)

    @fq.task(shared=False)
    def task():
        return 1

    with FakeBroker(fq):
        task.delay()
        assert fq.stats().queues["celery"].queued == 1
    assert task.delay().get() == 1
    app.conf.task_always_eager = False
    task.delay()
    assert fq.stats().queues["celery"].totals.accepted == 1
    with app.connection_for_write() as real:
        assert real.default_channel.client.keys("{fq}:*")


def test_the_how_to_passes_as_written(fleet, tmp_path):
    page = (Path(__file__).parents[2] / "docs/how-to/testing.md").read_text()
    for source, name in re.findall(r"```python\n(# (\S+\.py)\n.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(source.replace("redis://localhost", fleet.url))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert "3 passed" in done.stdout, done.stdout
