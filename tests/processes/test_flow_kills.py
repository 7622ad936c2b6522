"""Limits and order by key hold while workers are killed."""

import queue

import pytest

from examples.webhooks.receiver import Receiver
from tests.support import flow_tasks
from tests.support.fleet import most_at_once
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis


class StallingHost(Receiver):
    """Keeps the first call of a marked event open until its caller is gone."""

    def __init__(self):
        super().__init__()
        self.stalled, self.stalled_workers = set(), queue.SimpleQueue()

    def answer(self, call, event):
        if not event["stalls"] or event["id"] in self.stalled:
            return super().answer(call, event)
        self.stalled.add(event["id"])
        self.stalled_workers.put(event["worker"])
        call.rfile.read(1)
        return 500


def test_no_host_sees_a_third_call(fleet):
    tasks = flow_tasks.setup(fleet, {"lease": "2s"}, backend=False)
    workers = {worker.name: worker for worker in fleet.workers(3, slots=3)}
    with StallingHost() as first, StallingHost() as second:
        for ids, stalling in ((range(12), first), (range(12, 24), second)):
            for number in ids:
                for host in (first, second):
                    stalls = host is stalling and number == ids[2]
                    tasks.call_host.delay(f"tenant{number % 3}", host.url, id=number, stalls=stalls)
            victim = stalling.stalled_workers.get(timeout=60)
            wait_for(lambda host=stalling, done=ids[4]: done in host.received["/"])
            workers[victim].kill()
            totals = fleet.drained().totals
    assert totals.redelivered >= 2
    for host in (first, second):
        assert (host.most_at_once, set(host.received["/"])) == (2, set(range(24)))


def test_keys_keep_their_order_and_run_side_by_side(fleet):
    totals = flow_tasks.run_ordered(fleet, keys=6, steps=12, kills=2, slots=3).totals
    assert len({(row["key"], row["number"]) for row in fleet.record("end")}) == 6 * 12
    assert flow_tasks.count_out_of_order(fleet) == 0
    assert [most_at_once(flow_tasks.spans(fleet, key=key)) for key in range(6)] == [1] * 6
    assert most_at_once(flow_tasks.spans(fleet)) > 1
    assert min(totals.finished["retried"], totals.redelivered) >= 2
    assert fleet.record("trouble", kind="pushback")
