"""What Celery's own calls do on an app with fairqueue, with a real broker and no worker."""

import contextlib

import pytest
from celery import Celery, group
from celery.app import control
from kombu import Exchange, Queue
from kombu.exceptions import LimitExceeded
from kombu.transport import redis as stock

from fairqueue import FairQueue, QueueFull
from tests.support.waiting import wait_for

pytestmark = pytest.mark.short


@pytest.mark.hook(
    "Celery._pool",
    "AMQP._producer_pool",
    "kombu.transport.TRANSPORT_ALIASES",
    "kombu.transport._transport_cache",
)
def test_an_app_that_has_published_already_becomes_fair(fleet, monkeypatch):
    monkeypatch.setattr("kombu.transport._transport_cache", {"redis": stock.Transport})
    aliases = {"redis": "kombu.transport.redis:Transport"}
    monkeypatch.setattr("kombu.transport.TRANSPORT_ALIASES", aliases)
    app = Celery(broker=fleet.url, set_as_current=False)
    app.send_task("job")
    fq = FairQueue(app)
    app.send_task("job")
    with app.pool.acquire() as connection:
        app.send_task("job", connection=connection)
    assert (fleet.redis.llen("celery"), fq.stats().queues["celery"].queued) == (1, 2)


@pytest.mark.hook("Channel.client")
def test_the_settings_are_read_while_redis_is_down(fleet, server):
    fleet.setup(broker_transport_options={"global_keyprefix": "app:"})
    server.kill()
    assert fleet.fq._broker.keys.meta == "app:{fq}:meta"


@pytest.mark.hook("Channel._has_queue", "Channel._delete")
def test_a_queue_with_only_fair_tasks_exists_until_it_is_deleted(fleet):
    fleet.setup().work.delay("acme")
    with fleet.app.connection() as connection:
        queue = fleet.app.amqp.queues["celery"](connection.default_channel)
        assert queue.queue_declare(passive=True).message_count == 1
        queue.declare()
        queue.delete()
    assert fleet.queue().queued == 0


@pytest.mark.hook("celery._state._task_stack")
def test_a_task_applied_in_place_passes_on_the_tenant_of_the_task_around_it(fleet):
    tasks = fleet.setup()

    @fleet.app.task(shared=False)
    def inner():
        tasks.echo.delay()

    @fleet.app.task(shared=False, bind=True)
    def outer(self):
        self.request.properties = {"fairqueue": {"tenant": "acme"}}
        inner.apply(throw=True)

    outer.apply(throw=True)
    assert fleet.queue().tenants["acme"].queued == 1


@pytest.mark.real_redis
@pytest.mark.hook(
    "ResultConsumer.consume_from", "ResultConsumer.cancel_for", "ResultConsumer._pubsub"
)
def test_a_group_subscribes_to_its_results_at_once_and_a_refused_one_to_none(fleet):
    tasks = fleet.setup({"defaults": {"max_queued": 150}})
    result = group(tasks.work.s("acme") for _ in range(100)).delay()
    wait_for(lambda: len(fleet.redis.pubsub_channels()) == len(result))
    calls = fleet.redis.info("commandstats")
    assert (calls["cmdstat_subscribe"]["calls"], "cmdstat_unsubscribe" in calls) == (2, False)
    with pytest.raises(QueueFull):
        group(tasks.work.s("acme") for _ in range(100)).delay()
    wait_for(lambda: "cmdstat_unsubscribe" in fleet.redis.info("commandstats"))
    assert len(fleet.redis.pubsub_channels()) == len(result)


def test_a_caller_who_holds_the_only_producer_can_send_a_group_and_wait_for_room(fleet):
    tasks = fleet.setup(broker_pool_limit=1)
    with fleet.app.producer_or_acquire() as producer:
        group(tasks.echo.s(), tasks.echo.s()).apply_async(producer=producer)
        tasks.echo.apply_async(producer=producer, block=5)
    assert fleet.queue().queued == 3


def test_a_refused_group_sends_nothing_to_a_stock_list_and_no_event(fleet):
    policy = {"queues": {"plain": {"enabled": False}}, "tenants": {"full": {"max_queued": 0}}}
    tasks, events = fleet.setup(policy, task_send_sent_event=True), fleet.redis.pubsub()
    events.psubscribe("*celeryev*")
    assert events.get_message(timeout=60)["type"] == "psubscribe"
    with pytest.raises(Exception, match="full"):
        group(tasks.echo.s().set(queue="plain"), tasks.work.s("full")).delay()
    accepted = group(tasks.echo.s().set(queue="plain"), tasks.work.s("acme")).delay()
    sent = [events.get_message(timeout=60)["data"] for _ in accepted]
    assert (fleet.redis.llen("plain"), fleet.queue().queued) == (1, 1)
    assert [b"task.sent" in event for event in sent] == [True, True]
    assert events.get_message(timeout=0.1) is None


def test_a_task_that_no_queue_takes_is_warned_of(fleet, caplog):
    tasks = fleet.setup()
    fleet.app.conf.task_queues = [Queue("celery", Exchange("jobs"), "bound")]
    tasks.echo.apply_async(exchange="jobs", routing_key="unbound")
    assert "no queue is bound to exchange 'jobs' by routing key 'unbound'" in caplog.text


def test_an_apps_own_control_class_still_works_and_revokes_reach_the_broker(fleet):
    calls = []

    class Control(control.Control):
        def broadcast(self, command, **options):
            calls.append(command)

    app = Celery(broker=fleet.url, control=Control, set_as_current=False)
    fq = FairQueue(app)
    app.control.revoke(app.send_task("job").id)
    assert (calls, fq.stats().queues["celery"].totals.revoked) == (["revoke"], 1)


def test_a_pooled_connection_that_another_user_has_reopened_still_publishes(fleet):
    tasks = fleet.setup(backend=False)
    for _ in range(3):
        tasks.echo.delay()
        with fleet.app.connection_or_acquire() as connection:
            assert not connection.fairqueue_producer.channel.closed
            connection.collect()
            connection.ensure_connection()
    assert fleet.queue().queued == 3


def test_a_router_can_borrow_the_pools_only_connection(fleet):
    tasks = fleet.setup(backend=False, broker_pool_limit=1)

    def shortest_queue(*_, **__):
        with fleet.app.pool.acquire(block=True, timeout=5):
            return {"queue": "celery"}

    fleet.app.conf.task_routes = [shortest_queue]
    tasks.echo.delay()
    assert fleet.queue().queued == 1


def test_a_group_takes_a_connection_before_the_backends_lock_as_a_single_task_does(fleet):
    tasks, free = fleet.setup(broker_pool_limit=1), []
    consumer = fleet.app.backend.result_consumer
    start = consumer.start

    def noting(*arguments):
        with contextlib.suppress(LimitExceeded), fleet.app.pool.acquire(block=False):
            free.append(True)
        start(*arguments)

    consumer.start = noting
    result = group(tasks.echo.s(), tasks.echo.s()).delay()
    assert (free, len(consumer.subscribed_to)) == ([], len(result))
