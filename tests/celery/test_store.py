"""`store=`: its URL, and publishing to it. Celery's broker is silent unless a test needs it."""

import asyncio
import socket

import pytest
import redis
from celery import Celery, chord, group
from kombu import Exchange, Queue, binding
from kombu.common import Broadcast
from kombu.exceptions import OperationalError

from fairqueue import FairQueue, PolicyError, QueueFull
from fairqueue._broker import receiving
from fairqueue._broker.local import free_port, local_server
from fairqueue._celery.worker.stock_reader import StockReader
from fairqueue._transport.store import open_store
from fairqueue.monitoring._watch import Watch
from fairqueue.testing import FakeBroker
from tests.support.clusters import cluster, shared_cluster  # noqa: F401
from tests.support.proxy import Proxy
from tests.support.servers import PROGRAM

pytestmark = pytest.mark.short


@pytest.fixture
def silent():
    """A port that takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def amqp_at(listener):
    return f"amqp://127.0.0.1:{listener.getsockname()[1]}"


def assert_untouched(listener):
    with pytest.raises(BlockingIOError):
        listener.accept()


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        (6379, "store is a URL"),
        ("", "is empty"),
        ("user:secret@127.0.0.1:6379", "has no scheme"),
        ("amqp://guest:secret@127.0.0.1", "goes in Celery's broker_url"),
        ("redis://", "not a valid URL"),
        ("redis://:secret@127.0.0.1:port", "not a valid URL"),
        ("redis://:secret@127.0.0.1/zero", "not a valid URL"),
        *((f"redis://:12{mark}secret@127.0.0.1", "Percent-encode") for mark in "/?#;"),
        *((f"redis+cluster://me:12{mark}secret@127.0.0.1", "Percent-encode") for mark in "?#"),
        ("redis://:secret@127.0.0.1?socket_timout=1", "socket_timeout"),
        ("redis://127.0.0.1?socket_timeout=nan", "a number of seconds"),
        ("redis://127.0.0.1?shards=4", "redis+cluster://"),
        ("redis://127.0.0.1:1;redis://127.0.0.1:2", "use sentinel://"),
        ("sentinel://:secret@127.0.0.1", "master_name"),
    ],
)
def test_a_wrong_url_says_what_to_do_and_hides_its_password(url, advice):
    with pytest.raises(PolicyError) as error:
        FairQueue(Celery(set_as_current=False), store=url)
    assert advice in str(error.value)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("broker", ["amqp://127.0.0.1", "redis+cluster://127.0.0.1"])
def test_a_broker_that_cannot_be_the_store_is_told_to_add_one(broker):
    with pytest.raises(PolicyError, match="store="):
        FairQueue(Celery(broker=broker, set_as_current=False))


def test_tls_checks_the_certificate_unless_the_url_says_otherwise():
    def need(query):
        return open_store(f"rediss://127.0.0.1{query}").connection.ssl["ssl_cert_reqs"]

    assert (need(""), need("?ssl_cert_reqs=CERT_NONE")) == ("required", "none")


@pytest.mark.real_redis
def test_a_socket_with_a_database_and_a_prefix(fleet, tmp_path_factory, silent):
    path = tmp_path_factory.mktemp("s") / "s"
    with local_server(["--unixsocket", str(path)], program=PROGRAM) as store:
        query = "global_keyprefix=own:&virtual_host=2"
        url = f"redis+socket://{path}?{query}"
        fleet.setup(store=url, broker=amqp_at(silent), backend=False).work.delay("acme")
        by_port = open_store(f"redis://127.0.0.1:{store.port}/2").pool(None)
        assert redis.Redis(connection_pool=by_port).exists("own:{fq}:2:q:celery")


@pytest.mark.parametrize("database", ["", "/3"])
def test_each_node_of_a_cluster_is_refused_as_a_single_redis(fleet, cluster, database):  # noqa: F811
    if database and cluster.nodes[0].redis.config_get("cluster-databases"):
        pytest.skip("a Cluster of this server has databases, so it says that the index is too high")
    for node in cluster.nodes:
        tasks = fleet.setup(store=f"redis://127.0.0.1:{node.port}{database}", backend=False)
        with pytest.raises(PolicyError, match=r"redis\+cluster://"):
            tasks.echo.delay()
    assert cluster.keys() == []


def test_fair_tasks_never_touch_the_broker(fleet, silent):
    topic = Exchange("events", "topic")
    queues = [
        Queue("celery", queue_arguments={"x-queue-type": "quorum"}),
        Queue("orders", topic, "order.*"),
        Queue("audit", bindings=[binding(topic, "*.paid")]),
    ]
    policy = {"queues": {"small": {"max_queued": 1}}}
    tasks = fleet.setup(policy, store=fleet.url, broker=amqp_at(silent), task_queues=queues)
    tasks.work.delay("acme")
    asyncio.run(tasks.work.adelay("acme"))
    chord([tasks.echo.s(n) for n in range(100)], tasks.total.s())()
    fleet.fq.fan_out([tasks.echo.s(n) for n in range(3)])
    tasks.echo.apply_async(exchange="events", routing_key="order.paid", declare=[])
    # With quorum queues, Celery sends a countdown through exchanges of its own.
    tasks.echo.apply_async(queue="orders", routing_key="order.new", countdown=600)
    tasks.echo.apply_async(queue="small", block=5)
    with pytest.raises(QueueFull):
        group(tasks.echo.s(), tasks.echo.s().set(queue="small"))()
    stats = fleet.fq.stats().queues
    waiting = {name: (queue.queued, queue.scheduled) for name, queue in stats.items()}
    assert waiting == {"celery": (105, 0), "orders": (1, 1), "audit": (1, 0), "small": (1, 0)}
    assert_untouched(silent)


def test_other_tasks_go_to_the_broker(fleet):
    both = Exchange("both")
    queues = [Queue("fair", both, "key"), Queue("plain", both, "key"), Broadcast("all")]
    with local_server(program=PROGRAM) as store:
        policy = {"queues": {"plain": {"enabled": False}}}
        tasks = fleet.setup(policy, store=store.url, backend=False, task_queues=queues)
        tasks.echo.apply_async(exchange="both", routing_key="key")
        group(tasks.echo.s().set(queue=name, routing_key=None) for name in ("one", "plain"))()
        assert (fleet.queue("one").queued, fleet.redis.llen("fair")) == (1, 0)
        assert (fleet.queue("fair").queued, fleet.redis.llen("plain")) == (1, 2)
        listener = fleet.redis.pubsub(ignore_subscribe_messages=True)
        listener.psubscribe("*all*")
        listener.get_message(timeout=30)
        sent = tasks.echo.apply_async(queue="all")
        assert sent.id.encode() in listener.get_message(timeout=30)["data"]
        with pytest.raises(ValueError, match="need a fair queue"):
            fleet.fq.fan_out([tasks.echo.s().set(queue="all")])
        with fleet.app.connection_for_write() as connection:
            assert connection.transport_options == {}


@pytest.mark.real_redis
def test_a_lost_reply_is_one_task_and_a_store_that_is_down_is_kombus_error(fleet, server, silent):
    with Proxy(server.port) as proxy:
        tasks = fleet.setup(store=proxy.url, broker=amqp_at(silent), backend=False)
        proxy.lose_replies(3, to=b"enqueue")
        tasks.echo.delay()
        assert (fleet.queue().totals.accepted, proxy.losses_left) == (1, 0)
    nowhere = f"redis://:secret@127.0.0.1:{free_port()}"
    tasks = fleet.setup(store=nowhere, broker=amqp_at(silent), backend=False)
    for publish in (tasks.echo.delay, group(tasks.echo.s(), tasks.echo.s()).delay):
        with pytest.raises(OperationalError):
            publish()
    said = fleet.run("fairqueue", "status").stderr
    assert "correct the app's store" in said
    assert "secret" not in said


def test_a_silent_broker_is_left_out_of_the_count(fleet, silent, monkeypatch):
    monkeypatch.setattr("fairqueue._transport.backlog._PATIENCE_S", 0.05)
    fleet.setup(store=fleet.url, broker=amqp_at(silent))
    assert [Watch(fleet.fq).stock_tasks(["celery"]) for _ in range(2)] == [{}, {}]


@pytest.mark.parametrize("scheme", ["redis", "redis+cluster"])
def test_the_fake_broker_and_eager_mode_reach_neither_store_nor_broker(fleet, silent, scheme):
    store = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}"
    policy = {"queues": {"plain": {"enabled": False}}}
    tasks = fleet.setup(policy, store=store, broker=amqp_at(silent), task_always_eager=True)
    assert tasks.add.delay(1, 2).get() == 3
    with FakeBroker(fleet.fq) as fake:
        for priority in (None, 9, 1):
            tasks.echo.apply_async([priority], priority=priority)
        assert [run.result for run in fake.drain()] == [9, 1, None]
        summed = chord([tasks.add.s(n, n) for n in range(3)], tasks.total.s())()
        tasks.echo.apply_async(queue="plain", tenant="acme")
        assert [run.tenant for run in fake.drain() if run.queue == "plain"] == ["acme"]
        assert (summed.get(), fleet.queue().queued) == (6, 0)
    assert_untouched(silent)


def test_a_deadline_that_no_float_holds_does_not_block_the_intake(fleet):
    fleet.setup(store=fleet.url)
    headers = {"task": "echo", "id": "odd", "fairqueue": {"tenant": "acme", "deadline": 10**400}}
    message = {"body": b"[[], {}, {}]", "headers": headers, "properties": {}}
    message |= {"content-type": "application/json", "content-encoding": "utf-8"}
    broker = fleet.fq._broker
    task = StockReader(fleet.app, broker, fleet.fq._catalogue).read("celery", 0, message, b"")
    assert receiving.store(broker, [receiving.IncomingTask(task, "receipt", False)]) is None
    assert fleet.fq.find("odd").tenant == "acme"
