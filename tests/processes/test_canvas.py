"""Canvas, retries and timing over the fair broker: the tenant and the deadline follow the work."""

from datetime import datetime, timedelta, timezone

import pytest
from celery import chain, chord, group, states
from celery.exceptions import ChordError, TaskRevokedError

from fairqueue import QueueFull
from tests.support.waiting import wait_for

pytestmark = pytest.mark.short


def metadata_of_all(fleet, key):
    """The term of each task that has run since the last call, as (task, value)."""
    fleet.drained()
    found = [(row["task"], row["metadata"].get(key)) for row in fleet.starts()]
    (fleet.folder / "record.jsonl").unlink()
    return found


@pytest.mark.parametrize("backend", ["redis", "file"])
@pytest.mark.hook(
    "_chain.apply_async", "Backend._call_task_errbacks", "Backend.on_chord_part_return"
)
def test_the_tenant_follows_every_kind_of_step(fleet, backend):
    (fleet.folder / "results").mkdir()
    t = fleet.setup(backend=backend == "redis" or f"file://{fleet.folder}/results")
    fleet.worker(slots=2)
    headers = {"trace": "abc"}
    pair = group(t.add.s(1, 1), t.add.s(2, 2))
    flows = {
        "chain": lambda: (t.work.s("acme") | t.echo.s() | t.echo.s()).delay(),
        "link": lambda: t.work.apply_async(("acme",), link=[t.echo.s(), t.echo.s()]),
        "errback": lambda: t.end_by.apply_async(("acme", "error"), link_error=t.errback.s()),
        "chord": lambda: chord(pair.clone(), t.total.s()).apply_async(tenant="acme"),
        "chord in a chain": lambda: (
            t.work.si("acme") | group(t.add.si(1, 1), t.add.si(1, 2)) | t.total.s()
        )(),
        "retry": lambda: t.end_by.apply_async(("other", "retry"), tenant="acme", headers=headers),
        "child": lambda: t.send.delay("acme", t.echo.s()),
        "replace": lambda: t.send.delay("acme", pair.clone(), "replace"),
        "send_task": lambda: fleet.app.send_task("work", ["acme"]),
        "set": lambda: t.echo.s().set(tenant="acme").delay(),
        # The result "x" lands on the argument that names the tenant.
        "shifted": lambda: (t.echo.s("x").set(tenant="acme") | t.work.s()).delay(),
        "whole chain": lambda: chain(t.work.si("a"), t.work.si("b")).apply_async(tenant="acme"),
    }
    flows["errback of a killed child"] = t.end_by.s("acme", "kill").on_error(t.errback.s()).delay
    for name, flow in flows.items():
        flow()
        assert {tenant for _, tenant in metadata_of_all(fleet, "tenant")} == {"acme"}, name
    assert headers == {"trace": "abc"}
    (t.work.s("acme") | t.work.si("acme2") | t.echo.s()).delay()
    assert [tenant for _, tenant in metadata_of_all(fleet, "tenant")] == ["acme", "acme2", "acme2"]


def test_retries_and_links_inherit_a_deadline_and_the_rest_do_not(fleet):
    t = fleet.setup()
    fleet.worker(slots=2)

    def deadlines(signature, **options):
        signature.apply_async(deadline="1h", **options)
        found = metadata_of_all(fleet, "deadline")
        return [deadline and deadline == found[0][1] for _, deadline in found]

    assert deadlines(t.end_by.s("a", "retry")) == [True, True]
    assert deadlines(t.echo.s() | t.echo.s() | t.echo.s()) == [True, True, True]
    assert deadlines(t.send.s("a", t.echo.s(), "replace")) == [True, True]
    assert deadlines(t.end_by.s("a", "error"), link_error=t.errback.s()) == [True, None]
    assert deadlines(chord([t.add.s(1, 1)], t.total.s())) == [True, None]
    assert deadlines(t.send.s("a", t.echo.s())) == [True, None]
    (t.echo.s().set(expires=60) | t.echo.s()).delay()
    assert not any(deadline for _, deadline in metadata_of_all(fleet, "deadline"))
    assert deadlines(t.echo.s().set(expires=60) | t.echo.s()) == [True, True]
    later = t.echo.s().set(deadline=timedelta(minutes=1))
    assert deadlines(t.echo.s() | later) == [True, False]


def test_nothing_hangs_on_a_task_that_expires(fleet):
    t = fleet.setup()
    stale = t.add.s(1, 1).set(deadline=0)
    links = (stale.clone() | t.echo.s() | t.echo.s()).on_error(t.errback.s()).delay()
    fanned = (stale.clone() | group(t.echo.s(), t.echo.s()) | t.total.s()).delay()
    body = chord([t.add.s(1, 1), stale.clone()], t.total.s().on_error(t.errback.s())).delay()
    expires = t.echo.apply_async(expires=0.01)
    dated = t.echo.apply_async(deadline=datetime.now(timezone.utc) - timedelta(days=1))
    fleet.worker(slots=2)
    for result in (links, fanned, expires, dated):
        with pytest.raises(TaskRevokedError):
            result.get(30)
        wait_for(lambda result=result: result.state == states.REVOKED)
    with pytest.raises(ChordError):
        fleet.app.AsyncResult(body.id).get(30)
    fleet.starts(2, task="errback")
    assert fleet.drained().totals.expired == 5
    assert {row["task"] for row in fleet.starts()} == {"add", "errback"}


@pytest.mark.parametrize("limit", ["deadline", "expires"])
def test_a_retry_due_after_its_deadline_expires_at_once(fleet, limit):
    t = fleet.setup()
    fleet.worker(slots=1)
    result = t.end_by.apply_async(("acme", "retry"), {"countdown": 600}, **{limit: 60})
    with pytest.raises(TaskRevokedError):
        result.get(30)
    assert fleet.drained().totals.expired == 1
    assert fleet.app.AsyncResult(result.id).state == states.REVOKED


def test_a_countdown_waits_in_the_broker_and_ages_from_when_it_is_due(fleet):
    t = fleet.setup({"queues": {"celery": {"max_wait": "3s"}}})
    fleet.worker(slots=1)
    t.echo.apply_async(countdown=3600)
    due = datetime.now(timezone.utc) + timedelta(seconds=4)
    result = t.echo.apply_async((1,), eta=due)
    queue = fleet.queue()
    assert (queue.scheduled, queue.running, queue.oldest_age) == (2, 0, 0)
    assert result.get(30) == 1
    assert fleet.starts()[0]["at"] >= due.timestamp()
    assert not fleet.app.control.inspect(limit=1, timeout=20).scheduled().popitem()[1]


@pytest.mark.hook("Signature.apply_async", "Task.replace")
def test_started_work_passes_a_full_queue_and_new_work_does_not(fleet):
    t = fleet.setup({"defaults": {"max_queued": 2, "rate": "1/h", "burst": 100}})
    fleet.worker(slots=1)
    fleet.fq.set_tenant("acme", max_queued=10)
    flows = [
        t.hold.si("acme", "go") | t.end_by.si("acme", "retry") | t.echo.s(),
        chord([t.work.s("acme"), t.work.s("acme")], group(t.echo.s(), t.echo.s()) | t.echo.s()),
        t.send.s("acme", t.echo.s("instead"), "replace"),
        t.end_by.s("acme", "error").on_error(t.errback.s()),
        t.send.s("acme", t.echo.s()),
        chord([t.send.s("acme", t.add.s(1, 1), "add_to_chord")], t.echo.s()),
    ]
    chained, body, replaced, _, child, grown = [flow.delay() for flow in flows]
    fleet.fq.set_tenant("acme", max_queued=0)
    fleet.release("go")
    assert (chained.get(30), replaced.get(30)) == ("acme", "instead")
    assert body.get(30) == [["acme", "acme"]] * 2
    assert len(grown.get(30)) == 2
    fleet.starts(1, task="errback")
    with pytest.raises(QueueFull):
        child.get(30)


def test_a_large_chord_runs_whole(fleet):
    t = fleet.setup()
    fleet.worker(slots=2)
    assert chord((t.add.s(n, 0) for n in range(250)), t.total.s())().get(90) == sum(range(250))
    assert t.add.chunks([(n, n) for n in range(4)], 2).apply_async(tenant="a").get(30) == [
        [0, 2],
        [4, 6],
    ]


def test_results_can_come_back_over_rpc(fleet):
    t = fleet.setup(backend="rpc://")
    fleet.worker(slots=1)
    assert group(t.add.s(1, 1), t.add.s(2, 2))().get(30) == [2, 4]
    with pytest.raises(TaskRevokedError):
        t.echo.apply_async(countdown=5, deadline=1).get(30)


def test_priority_orders_a_tenants_tasks_and_arrival_breaks_ties(fleet):
    t = fleet.setup()
    for label, priority in enumerate([9, 0, 5, 3, 0, None]):
        t.echo.apply_async((label,), priority=priority)
    fleet.worker(slots=1)
    assert [row["args"] for row in fleet.starts(6)] == [f"[{n}]" for n in (1, 4, 5, 2, 3, 0)]


def test_every_serializer_compression_and_protocol(fleet):
    formats = ["json", "pickle", "msgpack", "yaml"]
    t = fleet.setup(accept_content=formats)
    fleet.worker(slots=1)
    for serializer in formats:
        for compression in (None, "gzip", "bzip2"):
            result = t.echo.apply_async(
                ("é\n\x00",), serializer=serializer, compression=compression
            )
            assert result.get(30) == "é\n\x00"
    old = fleet.setup(accept_content=formats, task_protocol=1)
    assert (old.work.s("acme").set(countdown=0.2) | old.echo.s()).delay().get(30) == "acme"
    assert fleet.starts()[-1]["metadata"]["tenant"] == "acme"
