"""RabbitMQ as Celery's broker, with the fair queues in a store."""

from urllib.parse import urlsplit

import pytest
from celery import chain, chord, group

from fairqueue import QueueFull
from tests.support.brokers import rabbitmq, shared_rabbitmq  # noqa: F401
from tests.support.proxy import Proxy
from tests.support.stock import stock_app, waiting_in_broker
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis


@pytest.fixture
def setup(fleet, rabbitmq):  # noqa: F811
    def setup(policy=None, **settings):
        return fleet.setup(policy, **{"store": fleet.url, "broker": rabbitmq, **settings})

    return setup


def test_a_stock_producers_quiet_tenant_passes_its_flood(fleet, setup):
    tasks = setup(task_queue_max_priority=9)
    fleet.fq.pause(queue="celery")
    stock = stock_app(fleet)
    for _ in range(150):
        stock.send_task("work", ["flood", 0.005], ignore_result=True)
    urgent = stock.send_task("work", ["flood", 0.005], priority=5, compression="zlib")
    for _ in range(10):
        stock.send_task("work", ["quiet", 0.005], ignore_result=True)
    named = {"fairqueue_tenant": "named", "fairqueue_member": "ann"}
    stock.send_task("echo", headers=named)
    with stock.producer_or_acquire() as producer:
        producer.publish(b"\xff junk", routing_key="celery", content_type="application/data")
    wait_for(lambda: waiting_in_broker(fleet) == 163)
    assert "163" in fleet.run("fairqueue", "status").stdout.split()
    fleet.worker(slots=1)
    wait_for(lambda: fleet.queue().queued == 163)
    direct = tasks.work.apply_async(["flood", 0.005], priority=9)
    fleet.fq.resume(queue="celery")
    assert fleet.drained().totals.dead == 1
    starts = fleet.starts()
    tenants = [start["metadata"]["tenant"] for start in starts]
    assert tenants[:60].count("quiet") == 10
    assert [one["id"] for one in starts if "flood" in one["args"]][:2] == [direct.id, urgent.id]
    assert fleet.starts(task="echo")[0]["metadata"]["member"] == "ann"
    assert not fleet.redis.exists(fleet.fq._broker.keys.receipts)


def test_control_events_beat_and_rpc_results_work_as_on_stock(fleet, setup):
    schedule = {"tick": {"task": "work", "schedule": 0.2, "args": ["beat"]}}
    policy = {"queues": {"plain": {"enabled": False}}}
    tasks = setup(policy, backend="rpc://", beat_schedule=schedule, task_send_sent_event=True)
    worker = fleet.worker("-E", "-Q", "celery,plain")
    control, seen = fleet.app.control, []
    once = {"reply": True, "limit": 1, "timeout": 30}
    inspect = control.inspect(limit=1, timeout=30)
    with fleet.app.connection_for_read() as connection:
        receiver = fleet.app.events.Receiver(connection, handlers={"*": seen.append})
        with receiver.consumer_context(wakeup=False) as (listening, _, _):
            result = tasks.add.delay(1, 2)
            assert result.get(30) == 3
            while not any(event["type"] == "task-succeeded" for event in seen):
                listening.drain_events(timeout=30)
    kinds = {event["type"] for event in seen if event.get("uuid") == result.id}
    assert {"task-received", "task-started", "task-succeeded"} <= kinds
    assert chain(tasks.add.s(1, 1), tasks.add.s(5))().get(30) == 7
    assert group(tasks.add.s(n, n) for n in range(3))().get(30) == [0, 2, 4]

    # The tenant crosses the broker, through a retry and on to a child.
    retried = tasks.end_by.apply_async(["other", "retry"], queue="plain", tenant="acme")
    child = tasks.send.apply_async(["acme", tasks.echo.s()], queue="plain", deadline="1h")
    assert retried.get(30) == "other"
    assert fleet.starts(1, id=child.get(30))[0]["metadata"]["tenant"] == "acme"
    assert "plain" not in fleet.fq.stats().queues or not fleet.queue("plain").totals.accepted

    def active():
        return {queue["name"] for queue in inspect.active_queues()[worker.name]}

    assert (inspect.ping(), active()) == ({worker.name: {"ok": "pong"}}, {"celery", "plain"})
    late = tasks.echo.apply_async(["late"], queue="added")
    control.add_consumer("added", **once)
    assert (late.get(30), active()) == ("late", {"celery", "plain", "added"})
    control.cancel_consumer("added", **once)
    wait_for(lambda: "added" not in fleet.fq.stats().workers[0].queues)
    assert active() == {"celery", "plain"}

    revoked = tasks.echo.apply_async(countdown=600)
    revoked.revoke()
    assert fleet.queue().totals.revoked == 1
    tasks.echo.apply_async(countdown=600)
    assert control.purge() == 1

    beat = fleet.spawn("-m", "celery", "-A", "tests.support.app", "beat")
    assert fleet.starts(2, task="work")[0]["metadata"]["tenant"] == "beat"
    beat.kill()
    assert worker.stop() == 0
    assert "Traceback" not in worker.log


def test_intake_pauses_at_the_bound_and_other_queues_go_on(fleet, setup):
    tasks = setup(
        {"queues": {"celery": {"max_queued": 20}, "other": {"max_queued_bytes": "10kB"}}},
        task_default_queue_type="quorum",
        broker_transport_options={"confirm_publish": True, "visibility_timeout": 1},
    )
    fleet.fq.pause(queue="celery")
    stock = stock_app(fleet)
    for number in range(60):
        stock.send_task("work", ["flood"], task_id=f"t{number}", ignore_result=True)
    worker = fleet.worker("-Q", "celery,other", slots=1)
    wait_for(lambda: "the queue is at its max_queued" in worker.log)
    wait_for(lambda: (fleet.queue().queued, waiting_in_broker(fleet)) == (18, 42))
    with pytest.raises(QueueFull):
        tasks.work.delay("flood")
    tasks.work.delay("small")
    oversized = stock.send_task("echo", ["x" * 50_000], queue="other")
    behind = stock.send_task("echo", ["behind"], queue="other")
    assert (len(oversized.get(30)), behind.get(30)) == (50_000, "behind")
    assert (fleet.queue().queued, waiting_in_broker(fleet)) == (19, 42)
    fleet.fq.resume(queue="celery")
    ids = [start["id"] for start in fleet.starts(61, task="work") if "flood" in start["args"]]
    assert sorted(ids) == sorted(f"t{number}" for number in range(60))


def test_a_lost_reply_or_a_kill_during_intake_loses_and_repeats_nothing(fleet, setup, server):
    setup()
    fleet.fq.pause(queue="celery")
    stock = stock_app(fleet)
    for number in range(200):
        stock.send_task("work", ["acme"], task_id=f"t{number}", ignore_result=True)
    # Alike in every byte, and yet two tasks.
    for _ in range(2):
        stock.send_task("work", ["acme"], task_id="twin", ignore_result=True)
    with Proxy(server.port) as proxy:
        proxy.on_loss = lambda: doomed.kill()
        proxy.lose_replies(1, to=b"t100")
        doomed = fleet.worker(slots=1, wait=False, store=proxy.url)
        doomed.popen.wait(60)
        # It has stored a batch, and has not acknowledged it.
        stored = fleet.queue().queued
        wait_for(lambda: stored + waiting_in_broker(fleet) > 202)
        proxy.on_loss = lambda: None
        proxy.lose_replies(2, to=b"t190")
        fleet.worker(slots=2, store=proxy.url)
        wait_for(lambda: fleet.queue().queued >= 202 and not waiting_in_broker(fleet))
        fleet.fq.resume(queue="celery")
        assert (fleet.drained().totals.accepted, proxy.losses_left) == (202, 0)
    expected = [f"t{number}" for number in range(200)] + ["twin"] * 2
    assert sorted(start["id"] for start in fleet.starts()) == sorted(expected)


def test_a_message_that_the_broker_would_drop_passes_the_bound(fleet, setup):
    setup(
        {"queues": {"celery": {"max_queued": 1}}},
        task_default_queue_type="quorum",
        broker_transport_options={"confirm_publish": True, "visibility_timeout": 0.2},
    )
    fleet.fq.pause(queue="celery")
    fleet.tasks.echo.delay()
    stock = stock_app(fleet)
    stock.send_task("echo", task_id="tired", ignore_result=True)
    with stock.connection_for_read() as connection:
        queue = stock.amqp.queues["celery"](connection.channel())
        for _ in range(2):
            wait_for(queue.get).requeue()
    wait_for(lambda: waiting_in_broker(fleet) == 1)
    stock.send_task("echo", ignore_result=True)
    worker = fleet.worker(slots=1)
    wait_for(lambda: fleet.fq.find("tired") and "max_queued" in worker.log)
    wait_for(lambda: waiting_in_broker(fleet) == 1)
    assert fleet.queue().queued == 2


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_worker_goes_on_after_losing_its_connections(fleet, setup, rabbitmq, pool):  # noqa: F811
    # On gevent, Celery restores a reduced prefetch from a stock task's greenlet. That can collide
    # with its own loop on the socket, and the task is then dropped.
    policy = {"queues": {"plain": {"enabled": False}}}
    tasks = setup(policy, worker_enable_prefetch_count_reduction=False)
    stock, port = stock_app(fleet), urlsplit(rabbitmq).port
    with Proxy(port) as proxy:
        through_proxy = rabbitmq.replace(str(port), str(urlsplit(proxy.url).port))
        worker = fleet.worker("-P", pool, "-Q", "celery,plain", slots=2, url=through_proxy)
        held = tasks.hold.delay("acme", "go")
        fleet.starts(1, task="hold")
        proxy.lose_replies(1, containing=b"cut the intake")
        assert stock.send_task("echo", ["cut the intake"]).get(30) == "cut the intake"
        assert proxy.losses_left == 0
        proxy.lose_replies(1, containing=b"cut the consumer")
        tasks.echo.apply_async(["cut the consumer"], queue="plain")
        wait_for(lambda: "Connection to broker lost" in worker.log)
        assert (stock.send_task("echo", [1]).get(30), tasks.echo.delay(2).get(30)) == (1, 2)
        fleet.release("go")
        assert held.get(30) == "acme"
        assert fleet.drained().totals.accepted == 4
        assert len(fleet.starts(5)) == 5
        assert worker.stop() == 0


def test_a_rollback_switches_the_queue_off_and_ejects_it(fleet, setup):
    policy = fleet.folder / "fairqueue.toml"
    policy.write_text("")
    tasks = setup(policy)
    worker = fleet.worker(slots=2)
    summed = chord([tasks.add.s(n, n) for n in range(4)], tasks.total.s())()
    assert summed.get(30) == 12
    fleet.fq.pause(queue="celery")
    results = [
        tasks.work.apply_async([f"t{n}"], compression="zlib", deadline="1h") for n in range(70)
    ]
    policy.write_text("[queues.celery]\nenabled = false\n")

    def consumers():
        with fleet.app.connection_for_read() as connection:
            return connection.channel().queue_declare("celery", passive=True).consumer_count

    wait_for(lambda: consumers() == 1)
    policy.write_text("")
    wait_for(lambda: consumers() == 0)
    assert worker.stop() == 0
    assert (
        "Moved 70 tasks of queue 'celery' to Celery's broker"
        in fleet.run("fairqueue", "eject").stdout
    )
    assert (fleet.drained().totals.ejected, waiting_in_broker(fleet)) == (70, 70)
    fleet.worker(fair=False, slots=2)
    assert [result.get(30) for result in results] == [f"t{n}" for n in range(70)]
