"""A report that is cut short is made again, and one bad errback holds up no other."""

from unittest.mock import Mock

import pytest
import redis
from celery import states

from fairqueue._broker import leasing
from fairqueue._broker.leasing import Ending
from fairqueue._celery.worker import reporting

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


def test_an_errback_that_fails_holds_up_no_other_report(fleet):
    tasks, broker = fleet.setup(), fleet.fq._broker

    @fleet.app.task(shared=False)
    def mail(request, error, traceback):
        raise ConnectionRefusedError

    results = [tasks.work.apply_async(("acme",), link_error=mail.s()) for _ in range(2)]
    lose_all(broker, 2)
    assert reporting.Reporter(fleet.app, broker).drain("celery") == 2
    assert [result.state for result in results] == [states.FAILURE] * 2
