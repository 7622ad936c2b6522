"""A store that is apart from Celery's broker, where that broker is another Redis."""

import pytest
from celery import chord

from fairqueue._broker.local import local_server
from tests.support.servers import PROGRAM
from tests.support.waiting import wait_for


@pytest.mark.hook("Consumer.consume", "Consumer.cancel_by_queue")
def test_tasks_run_from_the_store(fleet):
    with local_server(program=PROGRAM) as store:
        tasks = fleet.setup(store=store.url)
        first = tasks.work.delay("acme")
        assert (fleet.queue().queued, fleet.redis.llen("celery")) == (1, 0)
        fleet.worker()
        assert first.get(30) == "acme"
        assert chord([tasks.add.s(n, n) for n in range(5)], tasks.total.s())().get(30) == 20
        assert fleet.drained().totals.accepted == 7
        assert not fleet.redis.keys("{fq}*")
        assert fleet.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=30)
        wait_for(lambda: not fleet.fq.stats().workers[0].queues)
