"""A report that is cut short is made again, and one bad errback holds up no other."""

from unittest.mock import Mock

import pytest
import redis
from celery import states

from fairqueue._broker import leasing, reports
from fairqueue._broker.leasing import Ending
from fairqueue._celery.worker import reporting
from tests.support.waiting import wait_for

pytestmark = pytest.mark.short


def lose_all(broker, count):
    leasing.fetch(broker, "w", 0, count, ["celery"])
    leasing.fetch(broker, "w", 0, 0, [], [Ending(f"w.{n}", "lapsed") for n in range(count)])


def test_a_report_that_was_cut_short_is_finished_later(fleet, monkeypatch):
    tasks, broker = fleet.setup(), fleet.fq._broker
    tasks.work.apply_async(("acme",), link_error=tasks.errback.s())
    lose_all(broker, 1)
    with monkeypatch.context() as patch, pytest.raises(redis.ConnectionError):
        patch.setattr(reporting, "_call_errbacks", Mock(side_effect=redis.ConnectionError))
        reporting.Reporter(fleet.app, broker).drain("celery")
    later = broker.now() + 3600
    broker.clock = lambda: later
    assert reporting.Reporter(fleet.app, broker).drain("celery") == 1
    assert fleet.queue().tenants["acme"].queued == 1


def lose_with_errbacks(fleet, count, errback):
    """Returns the ids of `count` lost tasks. Their errback runs in place, and is given the id."""

    @fleet.app.task(shared=False)
    def call(request, error, traceback):
        errback(request.id)

    ids = [fleet.tasks.work.apply_async(("acme",), link_error=call.s()).id for _ in range(count)]
    lose_all(fleet.fq._broker, count)
    return ids


@pytest.mark.parametrize("by_another_worker", [False, True])
def test_an_outage_repeats_no_report_that_was_made(fleet, monkeypatch, by_another_worker):
    fleet.setup()
    broker, backend, called = fleet.fq._broker, fleet.app.backend, []
    ids = lose_with_errbacks(fleet, 4, called.append)
    reporter, store = reporting.Reporter(fleet.app, broker), backend.store_result

    def store_two(task_id, *arguments, **options):
        if task_id == ids[2]:
            raise redis.ConnectionError
        store(task_id, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(redis.ConnectionError):
        patch.setattr(backend, "store_result", store_two)
        reporter.drain("celery")
    if by_another_worker:
        later = broker.now() + 3600
        broker.clock = lambda: later
        other = reporting.Reporter(fleet.app, broker)
        assert other.can_report("celery", 0)
        assert other.drain("celery") == 2
    assert reporter.drain("celery") == (0 if by_another_worker else 2)
    assert called == ids
    assert reports.next_task_name(broker, "celery") == ""


def test_an_outage_after_the_errbacks_does_not_repeat_them(fleet, monkeypatch):
    fleet.setup()
    called = []
    ids = lose_with_errbacks(fleet, 1, called.append)
    reporter = reporting.Reporter(fleet.app, fleet.fq._broker)
    with monkeypatch.context() as patch, pytest.raises(redis.ConnectionError):
        patch.setattr(reporter, "_send_event", Mock(side_effect=redis.ConnectionError))
        reporter.drain("celery")
    assert (reporter.drain("celery"), called) == (1, ids)


def test_a_report_that_can_never_be_stored_holds_up_no_other(fleet, monkeypatch):
    fleet.setup()
    backend, called = fleet.app.backend, []
    ids = lose_with_errbacks(fleet, 2, called.append)
    monkeypatch.setattr(backend, "store_result", Mock(side_effect=[ValueError, ValueError, None]))
    assert reporting.Reporter(fleet.app, fleet.fq._broker).drain("celery") == 2
    assert called == ids[1:]


def test_the_lease_on_reports_is_renewed_while_an_errback_runs(fleet):
    fleet.setup()
    broker, taken = fleet.fq._broker, []
    key = broker.keys.queue("celery", "report-leases")

    def outlast_the_lease(task_id):
        later = broker.now() + 3600
        broker.clock = lambda: later
        wait_for(lambda: fleet.redis.zcount(key, later * 1000, "+inf"))
        taken.append(reports.take(broker, "celery", "other"))

    lose_with_errbacks(fleet, 1, outlast_the_lease)
    assert reporting.Reporter(fleet.app, broker).drain("celery") == 1
    assert taken == [[]]


@pytest.mark.parametrize("size", [1, 5000])
def test_a_revoked_task_is_reported_without_its_arguments(fleet, size):
    tasks = fleet.setup()
    result = tasks.echo.apply_async(("secret" * size,), countdown=3600, compression="zlib")
    tasks.echo.apply_async(("secret" * size,), countdown=3600).revoke()
    result.revoke()
    stored = [*fleet.redis.hvals("{fq}:2:tasks"), *fleet.redis.hvals("{fq}:2:payloads")]
    assert [len(record) < 300 and b"secret" not in record for record in stored] == [True, True]
    assert reporting.Reporter(fleet.app, fleet.fq._broker).drain("celery") == 2
    assert result.state == states.REVOKED


def test_an_errback_that_fails_holds_up_no_other_report(fleet):
    tasks, broker = fleet.setup(), fleet.fq._broker

    @fleet.app.task(shared=False)
    def mail(request, error, traceback):
        raise ConnectionRefusedError

    results = [tasks.work.apply_async(("acme",), link_error=mail.s()) for _ in range(2)]
    lose_all(broker, 2)
    assert reporting.Reporter(fleet.app, broker).drain("celery") == 2
    assert [result.state for result in results] == [states.FAILURE] * 2
