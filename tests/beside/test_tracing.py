"""Beside the real Sentry SDK and OpenTelemetry's Celery instrumentation."""

import textwrap
from collections import Counter

import pytest

from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis
each_tracer = pytest.mark.parametrize("tracer", ["opentelemetry", "sentry"])
FLOWS = """
    with trace("chain"):
        (tasks.add.s(1, 1) | tasks.echo.s()).delay().get(60)
    with trace("chord"):
        chord([tasks.add.s(1, 1), tasks.add.s(2, 2)])(tasks.total.s()).get(60)
"""


def traced(fleet, source):
    imports = "from celery import chord, group\nfrom tests.support.app import trace\n"
    process = fleet.script(imports + textwrap.dedent(source))
    assert process.popen.wait(120) == 0, process.log


def spans_by_root(fleet, runs):
    """For each trace, by its root's name: how many spans it has of each kind and name."""
    wait_for(lambda: len(fleet.record("span", kind="run")) >= runs, 60)
    spans = fleet.record("span")
    roots = {span["trace"]: span["name"] for span in spans if span["kind"] == "root"}
    traces = {}
    for span in spans:
        if span["kind"] != "root":
            name = roots.get(span["trace"], "a stray trace")
            traces.setdefault(name, Counter())[span["kind"], span["name"]] += 1
    return traces


@each_tracer
def test_a_chain_and_a_chord_have_the_traces_that_they_have_on_stock(fleet, tracer):
    found = []
    for fair in (False, True):
        fleet.setup(fair=fair)
        fleet.settings["tracer"] = tracer
        worker = fleet.worker(slots=1)
        traced(fleet, FLOWS)
        worker.stop()
        found.append(spans_by_root(fleet, runs=5))
        (fleet.folder / "record.jsonl").unlink()
    assert found[0] == found[1]
    assert found[1].keys() == {"chain", "chord"}
    assert found[1]["chord"]["publish", "total"] >= found[1]["chord"]["run", "total"] == 1


@each_tracer
def test_a_fan_outs_then_and_an_expired_tasks_errback_stay_in_the_trace(fleet, tracer):
    tasks = fleet.setup()
    fleet.settings["tracer"] = tracer
    traced(
        fleet,
        """
        with trace("fan-out"):
            fq.fan_out([tasks.add.s(n, n) for n in range(3)], then=tasks.echo.s())
        with trace("expiry"):
            tasks.add.apply_async((1, 1), deadline=0, countdown=1, link_error=tasks.errback.s())
        """,
    )
    worker = fleet.worker(slots=1)
    for task in (tasks.echo, tasks.errback):
        wait_for(lambda task=task: fleet.record("end", task=task.name), 60)
    worker.stop()
    runs = {
        root: {name: count for (kind, name), count in spans.items() if kind == "run"}
        for root, spans in spans_by_root(fleet, runs=5).items()
    }
    assert runs == {"fan-out": {"add": 3, "echo": 1}, "expiry": {"errback": 1}}


FAILURES = """
    import contextlib, redis
    from fairqueue import QueueFull
    from kombu.exceptions import EncodeError, OperationalError

    def fails(error, send):
        with trace(error.__name__):
            try:
                send()
            except error:
                return
        raise AssertionError(error)

    for _ in range(200):
        fails(QueueFull, lambda: tasks.work.delay("full"))
    fails(QueueFull, group(tasks.work.s("full"), tasks.work.s("acme")).delay)
    fails(EncodeError, lambda: tasks.echo.delay(object()))
    with trace("accepted"):
        tasks.work.delay("acme")
    with contextlib.suppress(redis.ConnectionError):
        redis.Redis.from_url(app.conf.broker_url).execute_command("SHUTDOWN", "NOSAVE")
    fails(OperationalError, lambda: tasks.work.delay("acme"))
"""


@each_tracer
@pytest.mark.hook("Signal._live_receivers")
def test_a_refusal_or_a_failed_publish_leaves_no_span_open(fleet, tracer):
    fleet.setup({"tenants": {"full": {"max_queued": 0}}}, backend=False)
    fleet.settings["tracer"] = tracer
    traced(fleet, FAILURES)
    spans = fleet.record("span")
    assert {row["span"] for row in fleet.record("span opened")} <= {span["span"] for span in spans}
    # Were a span left open, the roots that follow would hang under it, in its trace.
    roots = {span["trace"]: span["name"] for span in spans if span["kind"] == "root"}
    assert len(roots) == 204
    failed = {(roots[span["trace"]], span["trace"]) for span in spans if span["failed"]}
    assert Counter(name for name, _ in failed) == {
        "QueueFull": 200,
        "EncodeError": 1,
        "OperationalError": 1,
    }


AWAITED = """
    import asyncio

    async def send(name):
        with trace(name):
            await tasks.work.adelay(name)
            await tasks.work.aapply_async((name,), block=5)

    for name in ("first", "second"):
        asyncio.run(send(name))
"""


@each_tracer
def test_an_awaited_call_is_in_its_callers_trace(fleet, tracer):
    fleet.setup()
    fleet.settings["tracer"] = tracer
    traced(fleet, AWAITED)
    worker = fleet.worker(slots=1)
    fleet.drained()
    worker.stop()
    traces = spans_by_root(fleet, runs=4)
    assert traces.keys() == {"first", "second"}
    assert all(spans["publish", "work"] >= spans["run", "work"] == 2 for spans in traces.values())
