"""Publishing and limiters while connections fail. Celery's own settings for them hold."""

import contextlib
import signal
import threading
import time
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from celery import group
from kombu.exceptions import OperationalError

from fairqueue import RateLimited
from fairqueue._broker import client
from fairqueue._broker.local import local_server
from tests.support.fleet import Fleet
from tests.support.proxy import Proxy
from tests.support.servers import PROGRAM
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.real_redis, pytest.mark.short]


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as made:
        yield made


@pytest.fixture
def proxied(proxy, tmp_path):
    with Fleet(proxy.url, tmp_path) as made:
        yield made


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between kombu's retries. Each calls `pauses.then(seconds so far)`, and is over."""

    class Pauses(list):
        def __call__(self, seconds):
            self.append(seconds)
            self.then(sum(self))

    monkeypatch.setattr("kombu.utils.functional.sleep", made := Pauses())
    return made


def calls(fleet, command):
    return fleet.redis.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]


def send_one(tasks, **options):
    tasks.work.apply_async(("acme",), **options)


def send_group(tasks, **options):
    group([tasks.work.s("acme")]).apply_async(**options)


each_way = pytest.mark.parametrize("send", [send_one, send_group])


def test_silent_connections_cost_each_call_one_timeout(proxied, proxy):
    tasks = proxied.setup(backend=False, broker_transport_options={"socket_timeout": 1})
    together = threading.Barrier(8)

    def publish(_):
        with proxied.app.producer_or_acquire() as producer:
            together.wait(60)
            send_one(tasks, producer=producer)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(publish, range(8)))
        list(pool.map(lambda _: proxied.fq.stats(), range(40)))
    proxy.silence_open_connections()
    for call in (lambda: send_one(tasks), lambda: send_group(tasks), proxied.fq.stats):
        before = proxy.unanswered
        call()
        assert proxy.unanswered - before <= 1
    assert (proxy.unanswered >= 2, proxied.queue().queued) == (True, 10)


@pytest.mark.parametrize(("interval_s", "pings"), [(1, 1), (600, 0)])
def test_health_check_interval_holds(fleet, interval_s, pings):
    options = {"health_check_interval": interval_s}
    tasks = fleet.setup(backend=False, broker_transport_options=options)
    for call in (lambda: send_one(tasks), fleet.fq.limiter("api", rate="100/s").allow):
        call()
        before = calls(fleet, "ping")
        time.sleep(1.05)  # At least the interval, which is all that is needed.
        call()
        assert calls(fleet, "ping") - before == pings


def test_max_connections_holds_without_failing_anyone(fleet):
    fleet.setup(backend=False, broker_transport_options={"max_connections": 2})
    watcher = fleet.redis
    before = watcher.info()["total_connections_received"]
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda number: fleet.fq.set_tenant(f"t{number}", weight=2), range(200)))
    assert watcher.info()["total_connections_received"] - before <= 2


def test_with_no_max_connections_many_threads_are_all_served(fleet):
    fleet.setup()
    fleet.redis.client_pause(500)
    with ThreadPoolExecutor(30) as pool:
        list(pool.map(lambda number: fleet.fq.set_tenant(f"t{number}", weight=2), range(30)))
    assert fleet.redis.hlen("{fq}:overrides") == 30


@each_way
@pytest.mark.parametrize(
    ("policy", "outage_s"), [(None, 0.35), ({"max_retries": 1, "interval_start": 3}, 1)]
)
def test_an_outage_is_ridden_out_as_kombu_does(fleet, server, pauses, send, policy, outage_s):
    tasks = fleet.setup(backend=False)
    send(tasks)
    server.kill()
    pauses.then = lambda so_far_s: so_far_s >= outage_s and server.process.poll() and server.start()
    send(tasks, **{"retry_policy": policy} if policy else {})
    assert fleet.queue().queued == 1


@each_way
@pytest.mark.parametrize("setting", [True, False])
def test_with_retries_off_an_outage_fails_at_once(fleet, server, pauses, send, setting):
    tasks = fleet.setup(backend=False, task_publish_retry=not setting)
    send(tasks)
    server.kill()
    pauses.then = lambda so_far_s: server.start()
    with pytest.raises(OperationalError):
        send(tasks, **{} if setting else {"retry": False})
    assert pauses == []


@each_way
@pytest.mark.parametrize("backend", [False, True])
def test_a_first_call_follows_its_retry_policy_too(fleet, server, pauses, send, backend):
    tasks = fleet.setup(backend=backend)
    server.kill()
    pauses.then = lambda so_far_s: so_far_s >= 9 and server.process.poll() and server.start()
    send(tasks, retry_policy={"max_retries": 3, "interval_start": 3, "interval_max": 3})
    assert fleet.queue().queued == 1


@each_way
@pytest.mark.parametrize("sent_before", [0, 1])
def test_another_clients_long_script_is_waited_out(fleet, send, sent_before):
    tasks = fleet.setup(backend=False, broker_transport_options={"socket_timeout": 60})
    for _ in range(sent_before):
        send(tasks)
    watcher = fleet.redis
    watcher.config_set("lua-time-limit", 1)

    def is_busy():
        try:
            return not watcher.ping()
        except redis.ResponseError:
            return True

    with ThreadPoolExecutor(2) as pool:
        pool.submit(fleet.redis.eval, "while true do end", 0)
        wait_for(is_busy)
        sent = pool.submit(send, tasks)
        with pytest.raises(futures.TimeoutError):
            sent.result(1.3)
        watcher.script_kill()
        sent.result(60)
    assert fleet.queue().queued == sent_before + 1


@pytest.fixture
def failover(server, tmp_path):
    with (
        local_server(program=PROGRAM) as other,
        Fleet(f"{server.url};{other.url}", tmp_path) as made,
    ):
        made.first, made.second = (redis.Redis(port=one.port) for one in (server, other))
        yield made


def test_one_slow_publish_is_repeated_on_its_own_server(proxy, tmp_path):
    with (
        local_server(program=PROGRAM) as other,
        Fleet(f"{proxy.url};{other.url}", tmp_path) as fleet,
    ):
        tasks = fleet.setup(backend=False, broker_transport_options={"socket_timeout": 2})
        send_one(tasks)
        proxy.silence_open_connections()
        send_one(tasks)
        assert (fleet.queue().queued, redis.Redis(port=other.port).keys()) == (2, [])


def test_with_retries_off_the_call_after_a_failure_goes_to_the_next_server(failover, server):
    tasks = failover.setup(backend=False, task_publish_retry=False)
    send_one(tasks)
    server.kill()
    with pytest.raises(OperationalError):
        send_one(tasks)
    send_one(tasks)
    assert failover.queue().queued == 1


@pytest.mark.usefixtures("impatient_limiters")
def test_one_slow_limiter_call_moves_nothing_to_the_next_server(failover, server, monkeypatch):
    tasks = failover.setup(backend=False)
    monkeypatch.setattr(client, "_SILENCE_S", 600)
    limiter = failover.fq.limiter("api", rate="100/s", on_error="closed")
    send_one(tasks)
    server.process.send_signal(signal.SIGSTOP)
    assert not limiter.allow()
    server.process.send_signal(signal.SIGCONT)
    send_one(tasks)
    wait_for(limiter.allow)
    assert (failover.queue().queued, failover.second.keys()) == (2, [])


@pytest.mark.usefixtures("impatient_limiters")
def test_a_limiter_leaves_a_server_that_stays_silent(failover, server, monkeypatch):
    monkeypatch.setattr(client, "_SILENCE_S", 0.1)
    failover.setup(backend=False)
    server.process.send_signal(signal.SIGSTOP)
    wait_for(failover.fq.limiter("api", rate="1/h", on_error="closed").allow)
    assert failover.second.keys()


def test_a_lost_reply_is_not_answered_from_the_memory_of_refusals(proxied, proxy):
    tasks = proxied.setup({"defaults": {"rate": "1/h", "burst": 1}}, backend=False)
    # Its clock stands still, so that the refusals are remembered however slow this machine is.
    now_s = proxied.fq._broker.now()
    proxied.fq._broker.clock = lambda: now_s

    def others_are_refused():
        for _ in range(10):
            with contextlib.suppress(RateLimited):
                send_one(tasks)

    proxy.lose_replies(2, to=b"the-first")
    proxy.on_loss = others_are_refused
    send_one(tasks, task_id="the-first")
    assert (proxy.losses_left, proxied.queue().queued) == (0, 1)


def test_a_limiter_whose_reply_is_lost_is_charged_once(proxied, proxy):
    proxied.setup(backend=False)
    limiter = proxied.fq.limiter("api", rate="3/h", on_error="closed")
    assert limiter.allow("key")
    proxy.lose_replies(1, to=b"api:key")
    assert [bool(limiter.allow("key")) for _ in range(3)] == [True, True, False]
    assert proxy.losses_left == 0


@each_way
@pytest.mark.hook("ResultConsumer.start", "ResultConsumer._reconnect_pubsub")
@pytest.mark.parametrize("fault", ["frozen before the first call", "frozen", "killed"])
def test_a_failed_redis_that_is_also_the_backend_fails_a_call_by_the_brokers_settings(
    fleet, server, pauses, send, fault
):
    """The backend alone would wait for ever here, and the test would time out."""
    tasks = fleet.setup(
        broker_transport_options={"socket_timeout": 0.3},
        redis_socket_timeout=3600,
        result_backend_transport_options={"retry_policy": {"max_retries": None}},
    )
    pauses.then = lambda so_far_s: None
    kept = [] if "before" in fault else [tasks.echo.delay() for _ in range(2)]
    server.kill() if fault == "killed" else server.process.send_signal(signal.SIGSTOP)
    for _ in range(3):
        with pytest.raises(OperationalError):
            send(tasks)
    # A result's `__del__` unsubscribes, and would wait for the backend as it does on stock.
    fleet.app.backend.remove_pending_result = lambda result: None
    del kept
