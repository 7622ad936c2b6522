"""Fan-out: a bounded width, clocks that start at the slot, and a run that outlives its caller."""

import ast
import tracemalloc

import pytest
from celery import exceptions, group

from fairqueue import CostTooHigh, QueueFull
from tests.support.fleet import most_at_once
from tests.support.waiting import wait_for


def counts(report):
    return report.ok, report.failed, report.timed_out, report.never_started


def report_sent_to_then(fleet):
    fleet.starts(1, task="echo")
    fleet.drained()
    (call,) = fleet.starts(task="echo")
    assert call["metadata"]["tenant"] == "acme"
    return ast.literal_eval(call["args"])[0]


def test_time_in_the_queue_is_not_in_the_timeout(fleet):
    tasks = fleet.setup(backend=False)
    fleet.worker(slots=1)
    tasks.hold.delay("busy", "go")
    fleet.starts(1)
    run = fleet.fq.fan_out((tasks.work.s(str(n)) for n in range(40)), width=8, timeout="5s")
    wait_for(lambda: fleet.queue().oldest_age > 5)
    fleet.release("go")
    report = run.get(timeout=90)
    assert (report.ran, *counts(report)) == (40, 40, 0, 0, 0)
    assert [item.value for item in report.items] == [str(n) for n in range(40)]


def test_no_more_than_the_width_run_at_once(fleet):
    tasks = fleet.setup(backend=False)
    fleet.worker(slots=12)
    run = fleet.fq.fan_out((tasks.hold.s(str(n), "go") for n in range(40)), width=8, timeout=None)
    fleet.starts(8)
    fleet.release("go")
    assert (run.get(timeout=90).ok, most_at_once(fleet.spans())) == (40, 8)


def test_with_a_barrier_no_wave_overlaps_the_last(fleet):
    tasks = fleet.setup()
    fleet.worker(slots=6)
    items = [tasks.work.s(f"wave{n // 4}", 0.05 + n % 4 / 10) for n in range(14)]
    assert fleet.fq.fan_out(items, width=4, barrier=True).get(timeout=60).ok == 14
    waves = [[span for span in fleet.spans() if span[2] == f"wave{n}"] for n in range(4)]
    for earlier, later in zip(waves, waves[1:], strict=False):  # noqa: RUF007
        assert max(end for _, end, _ in earlier) < min(start for start, _, _ in later)


@pytest.mark.short
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_each_item_has_its_own_outcome_and_a_hung_one_frees_its_slot(fleet, pool):
    tasks = fleet.setup()
    fleet.worker("-P", pool, slots=1)
    items = [tasks.end_by.s("acme", how) for how in ("hang", "error", "retry", "fine")]
    items.append(tasks.send.s("acme", tasks.add.s(1, 2) | tasks.add.s(4), "replace"))
    report = fleet.fq.fan_out(items, width=1, timeout="4s", then=tasks.echo.s()).get(timeout=30)
    assert [item.status for item in report.items] == ["timed_out", "failed", "ok", "ok", "ok"]
    assert (report.items[1].error, report.items[4].value) == ("ValueError: on purpose", 7)
    assert report_sent_to_then(fleet) == report.model_dump()


@pytest.mark.parametrize("pool", ["threads", "solo"])
def test_a_thread_that_cannot_be_ended_is_reported_and_keeps_its_slot(fleet, pool):
    tasks = fleet.setup()
    fleet.worker("-P", pool, slots=2)
    run = fleet.fq.fan_out([tasks.hold.s("acme", "go"), tasks.work.s("acme")], width=1, timeout=4)
    wait_for(lambda: run.progress().timed_out)
    assert (run.progress().waiting, fleet.queue().running) == (1, 1)
    fleet.release("go")
    assert [item.status for item in run.get(timeout=30).items] == ["timed_out", "ok"]


def test_a_tasks_own_shorter_time_limit_still_holds(fleet):
    tasks = fleet.setup(options={"hold": {"time_limit": 0.5}})
    fleet.worker(slots=1)
    assert fleet.fq.fan_out([tasks.hold.s("acme", "never")], timeout="1h").get(30).timed_out == 1


def test_past_the_deadline_the_rest_never_start(fleet):
    tasks = fleet.setup()
    fleet.worker(slots=2)
    items = [tasks.work.s("acme", 0.5) for _ in range(40)]
    report = fleet.fq.fan_out(items, timeout="1m", deadline="4s", then=tasks.echo.s()).get(30)
    assert 0 < report.ran == report.ok <= 18
    assert report.never_started == 40 - report.ran
    assert report_sent_to_then(fleet)["ran"] == len(fleet.starts(task="work")) == report.ran


def test_any_process_can_follow_and_cancel_a_run(fleet):
    tasks = fleet.setup()
    fleet.worker(slots=1)
    inside = tasks.send.delay("acme", group(tasks.hold.s("", "go") for _ in range(5)), "fan_out")
    run = fleet.fq.fan_out_result(inside.get(30))
    assert fleet.starts(1, task="hold")[0]["metadata"]["tenant"] == "acme"
    progress = run.progress()
    assert (progress.total, progress.running, progress.waiting, progress.done) == (5, 1, 4, False)
    with pytest.raises(exceptions.TimeoutError):
        run.get(timeout=0.05)
    run.cancel()
    fleet.release("go")
    assert counts(run.get(timeout=30)) == (1, 0, 0, 4)
    assert fleet.drained().totals.revoked == 4
    with pytest.raises(LookupError, match="no fan-out"):
        fleet.fq.fan_out_result("unknown").progress()


@pytest.mark.parametrize("acks_late", [False, True])
def test_a_run_outlives_its_caller_and_a_worker(fleet, acks_late):
    fleet.setup({"lease": "2s"}, task_acks_late=acks_late)
    doomed = fleet.worker(slots=2)
    caller = fleet.script(
        "items = [tasks.hold.s('acme', 'go') for _ in range(10)]\n"
        "fq.fan_out(items, width=3, timeout=None, then=tasks.echo.s()).get()"
    )
    fleet.starts(2)
    caller.kill()
    doomed.kill()
    fleet.release("go")
    fleet.worker(slots=2)
    report = report_sent_to_then(fleet)
    assert (report["ok"], report["failed"]) == ((10, 0) if acks_late else (8, 2))


def test_a_run_is_admitted_whole_or_refused_whole(fleet):
    tasks = fleet.setup({"defaults": {"max_queued": 150}})
    with pytest.raises(CostTooHigh):
        fleet.fq.fan_out(tasks.work.s("acme") for _ in range(151))
    with pytest.raises(TypeError, match="one task's signature"):
        fleet.fq.fan_out(
            [*(tasks.work.s("acme") for _ in range(120)), tasks.echo.s() | tasks.echo.s()]
        )
    assert not fleet.redis.keys("*batch*")
    fleet.fq.fan_out(tasks.work.s("acme") for _ in range(150))
    assert (fleet.queue().queued, fleet.queue().scheduled) == (8, 142)
    with pytest.raises(QueueFull):
        tasks.work.delay("acme")
    assert fleet.fq.fan_out([]).get().ran == 0


@pytest.mark.real_redis
@pytest.mark.timeout(300)
def test_the_caller_keeps_nothing_for_each_item(fleet):
    tasks, sizes = fleet.setup(), []

    def items():
        for number in range(5001):
            if number in (1000, 5000):
                sizes.append(tracemalloc.get_traced_memory()[0])
            yield tasks.echo.s(number)

    tracemalloc.start()
    try:
        assert fleet.fq.fan_out(items()).progress().total == 5001
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 4000 * 25
