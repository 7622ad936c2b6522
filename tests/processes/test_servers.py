"""The ways in which people run Redis, and the ways in which it fails."""

import contextlib
import shutil
import signal
import subprocess
import threading

import pytest
import redis
from celery import group
from kombu.exceptions import OperationalError

from fairqueue import Overloaded
from fairqueue._broker.local import free_port, local_server
from tests.support.fleet import Fleet, Process
from tests.support.proxy import Proxy
from tests.support.servers import PROGRAM, flush_scripts
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis
SECRET = "s3cr3t-pw"


def over_tls(folder):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key, certificate, port = folder / "key.pem", folder / "cert.pem", free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *request.split(), *names, *files], check=True, capture_output=True)
    options = f"--tls-port {port} --tls-auth-clients no --tls-key-file {key}".split()
    options += ["--tls-cert-file", str(certificate), "--requirepass", SECRET]
    query = f"ssl_cert_reqs=required&ssl_ca_certs={certificate}"
    return options, f"rediss://:{SECRET}@localhost:{port}/0?{query}"


def over_a_socket(folder):
    path = folder / "r.sock"
    return ["--unixsocket", str(path), "--requirepass", SECRET], f"redis+socket://:{SECRET}@{path}"


def as_an_acl_user(folder):
    rules = f"app on >{SECRET} ~app:* &* +@all -@dangerous -@admin"
    return [
        "--user",
        "default",
        "off",
        "--user",
        *rules.split(),
    ], f"redis://app:{SECRET}@127.0.0.1:PORT/3"


@pytest.mark.short
@pytest.mark.parametrize("way", [over_tls, over_a_socket, as_an_acl_user])
def test_everything_connects_and_nothing_prints_the_password(way, tmp_path_factory):
    folder = tmp_path_factory.mktemp("r")
    options, url = way(folder)
    with (
        local_server(options, program=PROGRAM) as server,
        Fleet(url.replace("PORT", str(server.port)), folder) as fleet,
    ):
        prefix = {"global_keyprefix": "app:"}
        tasks = fleet.setup(backend=False, broker_transport_options=prefix)
        worker = fleet.worker(slots=1)
        (tasks.work.s("acme") | tasks.echo.s()).delay()
        fleet.spawn("-c", "from tests.support.app import tasks; tasks.add.delay(1, 1)", fair=False)
        fleet.starts(3)
        fleet.drained()
        limiter = fleet.fq.limiter("api", rate="1/h", on_error="closed")
        assert [bool(limiter.allow("key")) for _ in range(2)] == [True, False]
        status = fleet.run("fairqueue", "status")
        assert status.returncode == 0, status.stderr
        assert "acme" in status.stdout
        assert SECRET not in worker.log + status.stdout + status.stderr


def test_producers_and_workers_follow_a_sentinel_failover(tmp_path):
    with contextlib.ExitStack() as stack:
        sync = ["--repl-diskless-sync-delay", "0"]
        master = stack.enter_context(local_server(sync, program=PROGRAM))
        follow = ["--replicaof", "127.0.0.1", str(master.port)]
        replica = stack.enter_context(local_server(follow, program=PROGRAM))
        port, config = free_port(), tmp_path / "sentinel.conf"
        config.write_text(
            f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {master.port} 1\n"
            "sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 5000\n"
        )
        standby = redis.Redis(port=replica.port)
        wait_for(lambda: standby.info("replication")["master_link_status"] == "up")
        sentinel = Process([PROGRAM, config, "--sentinel"], None, tmp_path / "sentinel.log")
        stack.callback(sentinel.kill)
        wait_for(lambda: "+slave" in sentinel.log)
        fleet = stack.enter_context(Fleet(f"sentinel://127.0.0.1:{port}", tmp_path))
        options = {"broker_transport_options": {"master_name": "main"}, "task_acks_late": True}
        tasks = fleet.setup({"lease": "3s"}, backend=False, **options)
        fleet.worker(slots=2)
        ids = {tasks.work.delay("acme", 0.05).id for _ in range(150)}
        offset = redis.Redis(port=master.port).info("replication")["master_repl_offset"]
        wait_for(lambda: standby.info("replication")["master_repl_offset"] >= offset)
        master.kill()

        def publish():
            with contextlib.suppress(OperationalError):
                return tasks.work.delay("after").id

        ids.add(wait_for(publish, 60))
        fleet.drained()
        assert {row["id"] for row in fleet.record("end")} == ids


@pytest.mark.short
@pytest.mark.parametrize("backend", [False, True])
@pytest.mark.hook("Channel._queue_bind")
def test_a_full_redis_refuses_new_work_and_still_drains(fleet, backend):
    tasks = fleet.setup(backend=backend)
    tasks.echo.apply_async(deadline=0, countdown=1)
    accepted = [(tasks.echo.s("x" * 20_000) | tasks.work.si("acme")).delay() for _ in range(100)]
    fleet.redis.config_set("maxmemory", 1)
    for publish in (tasks.echo.delay, group(tasks.echo.s() for _ in range(300)).delay):
        with pytest.raises(Overloaded, match="maxmemory"):
            publish()
    fleet.worker(slots=2)
    totals = fleet.drained().totals
    # With results on the same Redis, the tasks run and Celery fails to store what they return.
    assert totals.finished == {"failed" if backend else "succeeded": 2 * len(accepted)}
    assert totals.refused == {"broker_full": 2}
    fleet.redis.config_set("maxmemory", 0)
    fleet.starts(1, id=tasks.echo.delay().id)


def test_an_evicting_server_is_warned_of_and_losing_every_key_stops_nothing(fleet):
    fleet.redis.config_set("maxmemory-policy", "allkeys-lru")
    tasks = fleet.setup()
    worker = fleet.worker(slots=1)
    assert "maxmemory-policy allkeys-lru" in worker.log
    tasks.hold.delay("acme", "go")
    fleet.starts(1)
    fleet.redis.flushall()
    fleet.release("go")
    assert tasks.work.delay("acme").get(30) == "acme"


@pytest.mark.short
def test_flushing_the_scripts_under_load_goes_unnoticed(fleet):
    tasks = fleet.setup(backend=False)
    worker = fleet.worker(slots=2)
    for number in range(200):
        tasks.work.delay("acme")
        if number % 10 == 0:
            flush_scripts(fleet.redis)
    assert fleet.drained().totals.finished == {"succeeded": 200}
    assert "Cannot fetch" not in worker.log


@pytest.mark.short
def test_a_lost_reply_neither_doubles_nor_loses_a_task(server, tmp_path):
    with Proxy(server.port) as proxy, Fleet(proxy.url, tmp_path) as fleet:
        policy = {"lease": "10m", "defaults": {"rate": "1/h", "burst": 304}}
        tasks = fleet.setup(policy, backend=False)
        tasks.work.delay("acme")
        for marker, times, publish in [
            (b"acme", 3, lambda: tasks.work.delay("acme")),
            (b"acme", 2, group(tasks.work.s("acme") for _ in range(300)).delay),
        ]:
            proxy.lose_replies(to=marker, times=times)
            publish()
            assert not proxy.losses_left
        assert fleet.queue().queued == 302
        tasks.work.apply_async(("acme",), cost=2)
        proxy.lose_replies(containing=b"acme", times=3)
        fleet.worker(slots=2)
        fleet.starts(303)
        assert fleet.drained().totals.finished == {"succeeded": 303}
        assert (len(fleet.starts()), proxy.losses_left) == (303, 0)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_publishing_to_a_dead_redis_fails_with_celerys_own_error(fleet, server, fault):
    tasks, errors = fleet.setup(backend=fault == signal.SIGKILL), []
    tasks.echo.delay()
    server.process.send_signal(fault)

    def publish(send):
        try:
            send()
        except Exception as error:
            errors.append(type(error))

    sends = (tasks.echo.delay, group(tasks.echo.s(), tasks.echo.s()).delay)
    for send in sends:
        threading.Thread(target=publish, args=(send,), daemon=True).start()
    wait_for(lambda: len(errors) == 2, 40)
    assert errors == [OperationalError] * 2


def test_running_tasks_survive_an_outage_longer_than_their_lease(tmp_path):
    durable = ["--appendonly", "yes", "--appendfsync", "always"]
    with local_server(durable, program=PROGRAM) as server, Fleet(server.url, tmp_path) as fleet:
        tasks = fleet.setup({"lease": "2s"}, backend=False, task_acks_late=True)
        workers = fleet.workers(2, slots=2)
        tasks.hold.delay("acme", "go")
        fleet.starts(1)
        server.kill()
        wait_for(lambda: all(worker.log.count("Trying again in") >= 3 for worker in workers))
        server.start()
        fleet.starts(1, id=tasks.work.delay("acme", 3).id)
        wait_for(lambda: fleet.record("end", task="work"))
        fleet.release("go")
        assert fleet.drained().totals.redelivered == 0
