"""A store beside brokers other than RabbitMQ: another Redis, SQS on moto, and a folder."""

import pytest
import redis
from celery import chord

from fairqueue._broker.local import local_server
from tests.support.brokers import sqs  # noqa: F401
from tests.support.clusters import cluster, shared_cluster  # noqa: F401
from tests.support.proxy import Proxy
from tests.support.servers import PROGRAM
from tests.support.stock import stock_app, waiting_in_broker
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis
BOUND = {"queues": {"celery": {"max_queued": 20}}}


@pytest.fixture
def store():
    with local_server(program=PROGRAM) as started:
        yield started


def send_as_stock(fleet, count, tenant=lambda number: "flood", headers=None):
    stock = stock_app(fleet)
    for number in range(count):
        own = {"task_id": f"t{number}", "ignore_result": True, "headers": headers}
        stock.send_task("work", [tenant(number)], **own)
    return [f"t{number}" for number in range(count)]


def ids_run(fleet, count):
    fleet.starts(count, task="work")
    fleet.drained()
    return [start["id"] for start in fleet.starts(task="work")]


@pytest.mark.short
@pytest.mark.hook("Consumer.consume", "Consumer.cancel_by_queue")
def test_another_redis_keeps_in_order_what_the_store_has_no_room_for(fleet, store):
    options = {"visibility_timeout": 1, "global_keyprefix": "app:"}
    tasks = fleet.setup(BOUND, store=store.url, broker_transport_options=options)
    summed = chord([tasks.add.s(n, n) for n in range(5)], tasks.total.s())()
    worker = fleet.worker(slots=1)
    assert summed.get(30) == 20
    fleet.fq.pause(queue="celery")
    memory = redis.Redis(port=store.port)
    memory.config_set("maxmemory", 1)
    ids = send_as_stock(fleet, 50, headers={"note": "a cut emoji: \ud83d"})
    fleet.redis.lpush("app:celery", b"junk")
    wait_for(lambda: "the store is out of memory" in worker.log)
    wait_for(lambda: waiting_in_broker(fleet) == 51)
    memory.config_set("maxmemory", 0)
    wait_for(lambda: (fleet.queue().queued, waiting_in_broker(fleet)) == (18, 33))
    fleet.fq.resume(queue="celery")
    assert ids_run(fleet, 50) == ids
    wait_for(lambda: fleet.queue().totals.dead == 1)
    assert not fleet.redis.keys("*{fq}*")
    assert fleet.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=30)
    wait_for(lambda: not fleet.fq.stats().workers[0].queues)


def kill_during_intake(fleet, store, *options):
    """The worker has stored the batch with task t9, and has not acknowledged it."""
    with Proxy(store.port) as proxy:
        proxy.on_loss = lambda: doomed.kill()
        proxy.lose_replies(1, to=b"t9\0")
        doomed = fleet.worker(*options, slots=1, wait=False, store=proxy.url)
        doomed.popen.wait(60)
    assert fleet.fq.find("t9")


def test_what_a_killed_worker_took_from_another_redis_runs_once(fleet, store):
    fleet.setup(store=store.url, broker_transport_options={"visibility_timeout": 1})
    fleet.fq.pause(queue="celery")
    ids = send_as_stock(fleet, 30)
    kill_during_intake(fleet, store)
    assert fleet.redis.hlen("unacked")
    fleet.worker(slots=1)
    wait_for(lambda: not fleet.redis.exists("unacked", "celery"))
    fleet.fq.resume(queue="celery")
    assert sorted(ids_run(fleet, 30)) == sorted(ids)


def test_sqs_through_a_kill_the_bound_and_a_rollback(fleet, server, sqs):  # noqa: F811
    sqs["broker_transport_options"] |= {"visibility_timeout": 2, "polling_interval": 0.1}
    policy = {"queues": {"plain": {"enabled": False}, **BOUND["queues"]}}
    tasks = fleet.setup(policy, store=fleet.url, **sqs)
    fleet.fq.pause(queue="celery")
    ids = send_as_stock(fleet, 30)
    kill_during_intake(fleet, server)
    worker = fleet.worker("-Q", "celery,plain,empty", slots=1)
    wait_for(lambda: "max_queued" in worker.log and (waiting_in_broker(fleet) or 0) >= 12)
    assert fleet.queue().queued == 18
    assert tasks.work.apply_async(["plain"], queue="plain", task_id="plain").get(30) == "plain"
    fleet.fq.resume(queue="celery")
    assert sorted(ids_run(fleet, 31)) == sorted([*ids, "plain"])
    assert "Traceback" not in worker.log
    worker.kill()
    tasks.work.delay("acme")
    assert "Moved 1 task" in fleet.run("fairqueue", "eject", "celery").stdout
    assert waiting_in_broker(fleet) == 1


def test_prefork_works_on_a_transport_with_no_event_loop(fleet):
    (folder := fleet.folder / "broker").mkdir()
    places = dict.fromkeys(["data_folder_in", "data_folder_out"], str(folder))
    options = places | {"control_folder": str(fleet.folder / "control"), "polling_interval": 0.05}
    tasks = fleet.setup(store=fleet.url, broker="filesystem://", broker_transport_options=options)
    ids = send_as_stock(fleet, 20)
    worker = fleet.worker(slots=2)
    assert sorted(ids_run(fleet, 20)) == sorted(ids)
    assert chord([tasks.add.s(n, n) for n in range(20)], tasks.total.s())().get(30) == 380
    assert tasks.end_by.delay("acme", "retry").get(30) == "acme"
    held = tasks.hold.delay("acme", "go")
    fleet.starts(1, task="hold")
    worker.popen.terminate()
    fleet.release("go")
    assert (worker.popen.wait(60), held.get(30)) == (0, "acme")
    fleet.drained()


def test_a_cluster_takes_in_up_to_its_bound_and_ejects_from_every_shard(fleet, cluster):  # noqa: F811
    policy = {"queues": {"celery": {"max_queued": 100}}}
    fleet.setup(policy, store=cluster.url, broker_transport_options={"visibility_timeout": 1})
    fleet.fq.pause(queue="celery")
    ids = send_as_stock(fleet, 150, lambda number: f"tenant{number % 7}")
    worker = fleet.worker(slots=1)
    wait_for(lambda: "max_queued" in worker.log and not fleet.redis.exists("unacked"))
    assert worker.stop() == 0
    assert 80 <= fleet.queue().queued == 150 - waiting_in_broker(fleet) <= 90
    assert fleet.run("fairqueue", "eject").returncode == 0
    assert (fleet.queue().queued, waiting_in_broker(fleet)) == (0, 150)
    fleet.fq.resume(queue="celery")
    fleet.worker(slots=2)
    assert sorted(ids_run(fleet, 150)) == sorted(ids)
