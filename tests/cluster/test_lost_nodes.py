"""Real workers on a Cluster that has lost a node, or that asks for a login."""

import re
import shutil
import signal
import subprocess
import threading

import pytest
from celery import group
from kombu.exceptions import OperationalError
from redis import exceptions

from tests.support.clusters import local_cluster, tenant_on
from tests.support.fleet import ROOT, Fleet
from tests.support.virtual import World
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis
SECRET = "s3cr3t-pw"
(ACL_RULES,) = re.findall(">PASSWORD (.*)", (ROOT / "docs/how-to/cluster.md").read_text())


def spared_shards(cluster, node):
    return [
        shard for one, own in cluster.shards_by_node().items() if one is not node for shard in own
    ]


def test_a_dead_nodes_work_waits_and_the_rest_goes_on(server, tmp_path):
    durable = ["--appendonly", "yes", "--cluster-node-timeout", "1000"]
    with local_cluster(options=durable) as cluster, Fleet(server.url, tmp_path) as fleet:
        policy = {"resources": {"llm": {"limit": 1}}}
        fleet.setup(policy, store=cluster.url)
        node = cluster.node_of(home := fleet.fq._broker.home_of("llm").number)
        others = [one.port for one in cluster.nodes if one is not node]
        url = ";".join(f"redis+cluster://127.0.0.1:{port}" for port in (node.port, others[0]))
        tasks = fleet.setup(policy, store=url)
        lost, kept = tenant_on(home), tenant_on(spared_shards(cluster, node)[0])
        waiting = [tasks.work.delay(lost), tasks.ask.delay(kept)]
        node.kill()
        witness = next(one for one in cluster.nodes if one is not node)
        wait_for(lambda: b"master,fail " in witness.cluster("NODES"))

        worker = fleet.worker("-P", "threads")
        producer = fleet.script(f"print(tasks.work.delay({kept!r}).get(60))")
        assert (producer.popen.wait(60), producer.log.strip()) == (0, kept)
        with pytest.raises(OperationalError):
            tasks.work.delay(lost)
        with pytest.raises(OperationalError):
            group(tasks.work.s(kept), tasks.work.s(lost)).delay()
        assert tasks.work.delay(kept).get(60) == kept
        assert len(fleet.starts()) == 2
        assert f"Cannot use shard {home} of the store" in worker.log

        policy = {"max_retries": 30, "interval_start": 0.5, "interval_max": 0.5}
        restart = threading.Timer(0.5, node.start)
        restart.start()
        try:
            waiting.append(tasks.work.apply_async([lost], retry_policy=policy))
        finally:
            restart.join()
        assert [result.get(60) for result in waiting] == [lost, kept, lost]
        wait_for(lambda: not fleet.fq.stats().shards_down)
        assert fleet.drained().totals.finished == {"succeeded": 5}
        assert not [key for key in cluster.keys() if ":g:" in key]  # noqa: SIM118
        assert "Traceback" not in worker.log


def test_a_frozen_node_costs_the_other_shards_no_lease(server, tmp_path):
    with local_cluster() as cluster, Fleet(server.url, tmp_path, store=cluster.url) as fleet:
        tasks = fleet.setup({"lease": 3}, task_acks_late=True)
        node = cluster.node_of(0)
        spared = spared_shards(cluster, node)
        workers = fleet.workers(2, "-P", "threads")
        held = [tasks.hold.delay(tenant_on(shard), "go") for shard in (0, spared[0], spared[-1])]
        fleet.starts(3)
        node.process.send_signal(signal.SIGSTOP)
        assert node is cluster.nodes[0]  # The first in the URL, and in the Cluster's own list.
        newcomer = fleet.worker("-P", "threads", wait=False)
        producer = fleet.script(f"tasks.work.delay({tenant_on(spared[0])!r}).get(60)")
        for shard in spared[:7]:  # They last for longer than two leases.
            assert tasks.work.delay(tenant_on(shard), 1).get(60)
        assert newcomer.wait_until_ready() and producer.popen.wait(60) == 0
        node.process.send_signal(signal.SIGCONT)
        assert wait_for(lambda: not fleet.fq.stats().shards_down)
        fleet.release("go")
        assert all(result.get(60) for result in held)
        assert (fleet.drained().totals.redelivered, len(fleet.starts())) == (0, 11)
        assert not [worker.name for worker in workers if "lapsed" in worker.log]


def use_everything(fleet, store):
    policy = {"resources": {"llm": {"limit": 1}}, "defaults": {"rate": "100/s", "quota": "99/day"}}
    tasks = fleet.setup(policy, store=store)
    worker, fq, tenants = fleet.worker(slots=2), fleet.fq, [tenant_on(shard) for shard in range(4)]
    assert group(map(tasks.work.s, tenants)).delay().get(60) == tenants
    assert fq.fan_out(map(tasks.ask.s, tenants), width=2, then=tasks.echo.s()).get(60).ok == 4
    with pytest.raises(Exception, match="expired"):
        tasks.echo.apply_async(countdown=1, deadline=0).get(60)
    with fq.slot("llm"):
        assert fq.limiter("api", rate="1/h", on_error="closed").allow()
    fq.set_tenant("acme", weight=2)
    fleet.app.control.revoke("some-id")
    fleet.drained()
    status = fleet.run("fairqueue", "status")
    assert (status.returncode, worker.stop()) == (0, 0), status.stderr
    assert "Cannot use shard" not in worker.log
    assert SECRET not in worker.log + status.stdout + status.stderr


def make_certificate(folder):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key, certificate = folder / "key.pem", folder / "cert.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *request.split(), *names, *files], check=True, capture_output=True)
    return key, certificate


def test_tls_with_a_password_and_a_wrong_password(fleet, tmp_path):
    key, certificate = make_certificate(tmp_path)
    with local_cluster(tls=(key, certificate)) as cluster:
        for node in cluster.nodes:
            node.redis.config_set("requirepass", SECRET)
        url = f"rediss+cluster://:{SECRET}@127.0.0.1:{cluster.nodes[0].port}"
        url += f"?ssl_ca_certs={certificate}"
        use_everything(fleet, url)

        tasks = fleet.setup(store=url.replace(SECRET, f"not-{SECRET}"))
        with pytest.raises(OperationalError, match=r"at 127.0.0.1:\d+ says.*password") as raised:
            tasks.echo.delay()
        status, worker = fleet.run("fairqueue", "status"), fleet.worker(wait=False)
        wait_for(lambda: "password" in worker.log)
        assert status.returncode and "password" in status.stderr
        assert SECRET not in f"{raised.value}{status.stderr}{worker.log}"


def test_tls_to_nodes_without_it_gets_advice(cluster):
    url = cluster.url.replace("redis+", "rediss+")
    with pytest.raises(exceptions.TimeoutError, match="must start with redis, not rediss"):
        World(f"{url}?socket_timeout=0.2&socket_connect_timeout=0.2").broker.shards[0].read()


@pytest.mark.parametrize("has_functions", [True, False])
def test_a_narrow_acl_user_with_and_without_functions(fleet, has_functions):
    with local_cluster() as cluster:
        if "fcall" not in cluster.nodes[0].redis.acl_cat("scripting"):
            pytest.skip("this server has no Functions")
        rules = ACL_RULES.split() + ([] if has_functions else ["-fcall", "-function"])
        for node in cluster.nodes:
            node.redis.execute_command("ACL", "SETUSER", "fairqueue", "on", f">{SECRET}", *rules)
        use_everything(fleet, cluster.url.replace("//", f"//fairqueue:{SECRET}@"))
        for node in cluster.nodes:
            denied = {row["object"] for row in node.redis.acl_log()}
            # redis-py tries some `CLIENT` commands as it connects, and does without them.
            denied = {name for name in denied if not name.startswith("client")}
            assert denied == (set() if has_functions else {"fcall"})
            calls = node.redis.info("commandstats")
            assert ("cmdstat_evalsha" in calls) != has_functions


def test_a_frozen_node_costs_one_timeout_however_long_it_lasts(cluster, monkeypatch):
    monkeypatch.setattr("fairqueue._broker.cluster._SILENT_S", 0.1)
    shard = World(f"{cluster.url}?socket_timeout=1").broker.shards[0]
    shard.read()
    process, timeouts = cluster.node_of(0).process, 0

    def answers():
        nonlocal timeouts
        try:
            return shard.read()
        except (exceptions.ConnectionError, exceptions.TimeoutError) as error:
            timeouts += isinstance(error, exceptions.TimeoutError)

    process.send_signal(signal.SIGSTOP)
    try:
        for _ in range(8):
            with pytest.raises(AssertionError, match="gave up"):
                wait_for(answers, 0.2)
    finally:
        process.send_signal(signal.SIGCONT)
    assert (bool(wait_for(answers)), timeouts) == (True, 1)
