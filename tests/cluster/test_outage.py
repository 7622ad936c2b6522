"""What an operator sees, and can still do, while some of a Cluster's shards are down."""

import signal

import pytest
from kombu.exceptions import OperationalError
from redis import exceptions

from fairqueue._broker.asking import name_shards
from fairqueue._broker.client import take_connection
from fairqueue._broker.sharding import shard_of
from tests.cli.desk import samples
from tests.cluster.desks import ShardedDesk
from tests.console.reader import Reader, share_no_readings
from tests.support.clusters import local_cluster, tenant_on

pytestmark = pytest.mark.real_redis


@pytest.fixture
def desk(fleet, monkeypatch):
    share_no_readings(monkeypatch)
    return ShardedDesk(fleet)


def set_up(desk, cluster):
    """Returns the shards on the first node, and a tenant on those and off them."""
    node = cluster.node_of(0)
    down = [shard for shard in range(16) if cluster.node_of(shard) is node]
    lost, kept = tenant_on(0, "lost"), tenant_on(1, "kept")
    resources = {tenant_on(shard, "api"): {"limit": 1} for shard in (0, 1)}
    policy = {"resources": resources, "tenants": {lost: {"weight": 2}}}
    desk.setup(policy, store=cluster.url, backend=False)
    for tenant in (lost, kept):
        desk.send(tenant, task_id=f"of-{tenant}")
        desk.send(tenant, 2)
    desk.worker()
    return down, lost, kept


def flat(text):
    return " ".join(text.split())


def check_the_figures(desk, down, kept):
    stats, named = desk.fq.stats(), f"{name_shards(down).capitalize()} of 16 do not answer"
    assert (stats.shards, stats.shards_down) == (16, down)
    assert (list(stats.queues["celery"].tenants), stats.queues["celery"].workers) == ([kept], 1)
    assert [shard_of(name, 16) for name in stats.resources] == [1]
    for command in ("status", "top", "resource show"):
        assert named in flat(desk.run(*command.split()))
    assert desk.run("check", code=2).startswith(f"PAGE: {named}")
    assert desk.json("check", code=2)["shards_down"] == down
    assert f"not checked on {name_shards(down)}" in desk.run("validate")
    found = samples(desk.scrape())
    assert (found["up",], found["shards_down",]) == (1, len(down))
    assert found["queued_tasks", "celery"] == 3
    assert not [key for key in found if key[0].endswith(("_total", "_bucket", "_count", "_sum"))]
    return named


def check_the_console(desk, named, lost, kept):
    reader = Reader(desk.fq)
    assert reader.get().texts("h1") == ["Part of the store is down"]
    for link in (
        *("/", "/queues", "/queue?name=celery", "/tenants", "/tenants?list=all", "/tasks", "/dead"),
        *("/resources", f"/resource?name={tenant_on(1, 'api')}", "/workers", "/policy", "/changes"),
        *(f"/find?q={kept}", f"/find?q=of-{kept}", "/find?q=kep"),
    ):
        assert named in reader.open(link).texts("#outage")[0]
    assert len(reader.get("tasks").texts("tbody tr")) == 3
    for link in (f"/tenant?id={lost}", f"/task?id=of-{lost}", f"/find?q=of-{lost}"):
        assert named in reader.open(link, 503).text


def test_a_killed_node(desk):
    with local_cluster() as cluster:
        down, lost, kept = set_up(desk, cluster)
        fq, nodes = desk.fq, cluster.primaries
        cluster.node_of(0).kill()
        check_the_console(desk, check_the_figures(desk, down, kept), lost, kept)

        assert fq.find(f"of-{kept}").position == 0
        assert fq.why(kept)[0].waits_for == "own_backlog"
        assert "This is task" in desk.run("why", f"of-{kept}")
        assert (len(fq.tasks(kept)), fq.usage(kept).tasks) == (3, 3)
        desk.run("tenant", "set", kept, "weight=3")
        assert "Set weight=3" in Reader(fq).get("changes").text
        assert fq.bump(f"of-{kept}") and fq.cancel(f"of-{kept}")
        for call in (fq.find, fq.cancel, fq.bump, fq.retry_dead, fq.drop_dead):
            with pytest.raises(exceptions.ConnectionError, match="the task may be there"):
                call(f"of-{lost}")
        with pytest.raises(exceptions.ConnectionError, match="shard 0, which has tenant"):
            fq.why(lost)
        assert "shard 0, which has tenant" in desk.run("why", lost, code=1)
        for command in ("usage --csv", "tasks list", "dead list", "tenant show", "pause -Q celery"):
            output = desk.run(*command.split(), code=1)
            assert name_shards(down) in output and "tenant,since" not in output
        assert fq.stats().queues["celery"].paused
        with pytest.raises(exceptions.ConnectionError, match="made on the others"):
            fq.set_resource(tenant_on(1, "api"), limit=5)
        assert fq.stats().resources[tenant_on(1, "api")].limit == 5
        with pytest.raises(OperationalError, match="made on the others"):
            desk.fleet.app.control.revoke(fq.tasks(kept)[0].id)
        assert len(fq.tasks(kept)) == 1

        closed = fq.limiter("calls", rate="100/min", on_error="closed")
        allowed = [bool(closed.allow(f"key{number}")) for number in range(30)]
        assert allowed == [shard_of(f"calls:key{number}", 16) not in down for number in range(30)]

        for node in nodes:
            node.kill()
        assert samples(desk.scrape()) == {("up",): 0}
        assert "Cannot reach Redis" in desk.run("status", code=1)


def test_work_that_waits_for_a_resource_on_a_killed_node(desk):
    with local_cluster() as cluster:
        api, tenant = tenant_on(0, "api"), tenant_on(1)
        desk.setup({"resources": {api: {"limit": 1}}}, store=cluster.url, backend=False)
        job = desk.flow_task(resource=api)
        _, second = job.delay(tenant), job.delay(tenant)
        desk.worker()
        assert len(desk.start(2)) == 1
        cluster.node_of(0).kill()
        desk.now += 400
        said, found = f"resource '{api}', whose shard 0 does not answer", desk.fq.find(second.id)
        assert said in found.message and found.starts_in is None
        assert said in desk.run("why", tenant)
        assert said in Reader(desk.fq).get().text


def test_a_frozen_node_costs_a_reading_one_timeout(desk, cluster, monkeypatch):
    down, _, kept = set_up(desk, cluster)
    node, ports = cluster.node_of(0), []

    def noted(pool):
        ports.append(pool.connection_kwargs["port"])
        return take_connection(pool)

    monkeypatch.setattr("fairqueue._broker.cluster.take_connection", noted)
    process = node.process
    process.send_signal(signal.SIGSTOP)
    try:
        stats = desk.fq.stats()
    finally:
        process.send_signal(signal.SIGCONT)
    assert (stats.shards_down, list(stats.queues["celery"].tenants)) == (down, [kept])
    assert ports.count(node.port) == 1


def test_a_resume_that_misses_a_shard_is_seen(desk, cluster):
    _, lost, kept = set_up(desk, cluster)
    desk.fq.pause(queue="celery")
    desk.broker.of_tenant(kept).run("pause_queue", "celery", 0)
    desk.now += 5
    queue = desk.fq.stats().queues["celery"]
    assert (queue.paused, len(queue.paused_shards), queue.held) == (False, 15, 3)
    assert (queue.oldest_tenant, queue.tenants[lost].held_by) == (kept, "pause")
    for output in (desk.run("status"), desk.run("check", code=1), desk.run("why", lost)):
        assert "Pause or resume it again" in flat(output)
    assert "Pause or resume it again" in Reader(desk.fq).get().text
    desk.run("resume", "-Q", "celery")
    assert desk.run("check").startswith("OK")
