"""kombu's options for the order of queues and priorities mean what they do on stock Celery."""

import pytest

from tests.support.waiting import wait_for

STEPS = {"priority_steps": list(range(1, 11))}
PRIORITIES = [10, 1, 9, 2, 5, 10, 0, 3, 8, 1]


def order_of_starts(fleet, count, *options, **settings):
    """The arguments of the next `count` tasks, as a new worker with one slot runs them."""
    before = len(fleet.starts())
    one_at_a_time = ("-P", "solo", "--prefetch-multiplier", "1")
    worker = fleet.worker(*one_at_a_time, *options, slots=1, **settings)
    wait_for(lambda: len(fleet.record("end")) == before + count)
    worker.stop()
    return [row["args"] for row in fleet.starts()[before:]]


@pytest.mark.parametrize("strategy", ["sorted", "tests.support.faults:LastFirst"])
def test_queues_are_served_in_stocks_order(fleet, strategy):
    orders = []
    for fair in (False, True):
        tasks = fleet.setup(fair=fair)
        for queue in "bca" * 3:
            tasks.echo.apply_async((queue,), queue=queue)
        conf = {"broker_transport_options": {"queue_order_strategy": strategy}}
        orders.append(order_of_starts(fleet, 9, "-Q", "c,a,b", conf=conf))
    assert orders[0] == orders[1]


def test_sorted_queues_fill_many_free_slots_in_order(fleet):
    tasks = fleet.setup(broker_transport_options={"queue_order_strategy": "sorted"})
    for queue in "bca" * 3:
        tasks.hold.apply_async((queue, "never"), queue=queue)
    fleet.worker("-Q", "c,a,b", "-P", "threads", slots=4)
    assert sorted(row["metadata"]["tenant"] for row in fleet.starts(4)) == list("aaab")


def test_priority_steps_from_1_to_10_keep_stocks_order(fleet):
    def send(*, fair):
        tasks = fleet.setup(fair=fair, broker_transport_options=STEPS)
        for place, priority in enumerate(PRIORITIES):
            tasks.echo.apply_async((f"{priority} at {place}",), priority=priority)

    def stock_lists():
        return {key: fleet.redis.llen(key) for key in fleet.redis.keys("celery\x06*")}

    count = len(PRIORITIES)
    send(fair=False)
    lists = stock_lists()
    on_stock = order_of_starts(fleet, count)

    send(fair=True)
    assert order_of_starts(fleet, count) == on_stock

    send(fair=False)
    fleet.setup(broker_transport_options=STEPS)
    assert fleet.fq._adoption.take_in(["celery"])
    assert order_of_starts(fleet, count) == on_stock

    send(fair=True)
    assert fleet.fq._adoption.eject("celery") == count
    assert stock_lists() == lists
    assert order_of_starts(fleet, count, fair=False) == on_stock


def test_a_worker_warns_that_a_fair_queue_does_not_expire(fleet):
    fleet.setup()
    worker = fleet.script(
        "from kombu import Queue\n"
        "app.conf.task_queues = [Queue('celery'), Queue('brief', expires=5)]\n"
        "app.worker_main(['worker', '-P', 'solo', '-l', 'INFO', '--without-mingle'])"
    ).wait_until_ready()
    assert "Queue 'brief' has `expires`" in worker.log
    assert "Queue 'celery' has" not in worker.log
