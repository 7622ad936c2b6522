"""What a reader works out from several shards, and the commands beside real workers."""

import csv
from collections import Counter

import pytest

from fairqueue import Use
from fairqueue._broker import finding, history
from fairqueue._broker.sharding import shard_of
from tests.cluster.desks import ShardedDesk
from tests.console.reader import Reader, share_no_readings
from tests.support.clusters import tenant_on
from tests.support.fleet import APP
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis


@pytest.fixture
def desk(fleet, cluster):
    fleet.store = cluster.url
    return ShardedDesk(fleet)


def test_the_history_keeps_the_totals_of_a_shard_that_has_gone_idle(desk):
    desk.setup(backend=False)
    desk.now -= desk.now % 5
    brief, steady, other = tenant_on(3), tenant_on(4), tenant_on(5)
    desk.send(brief, 5)
    desk.worker()
    desk.start(5)
    desk.finish()
    desk.send(other, 2)
    for _ in range(4):
        desk.now += 5
        desk.send(steady)
        desk.worker()
    # One shard has taken its next sample, and the other that is busy is about to.
    desk.now += 5
    history.sample(desk.broker.of_tenant(steady), "celery")
    found = [
        (it.queued, it.accepted, it.finished) for it in history.read(desk.broker, "celery", 60)
    ]
    assert found == [(5, 5, 0), (3, 8, 5), (4, 9, 5), (5, 10, 5), (6, 11, 5), (6, 11, 5)]
    assert history.read(desk.broker, "celery", 5)[0].accepted == 11


def test_a_task_has_its_turn_after_the_tenants_of_other_shards(desk):
    desk.setup(backend=False)
    desk.worker()
    tenants = [tenant_on(shard) for shard in range(4)]
    for tenant in tenants:
        desk.send(tenant, 2)
    assert len(desk.start(4)) == 4
    for seconds, tenant in zip((3, 1, 4, 2), tenants, strict=True):
        desk.finish(took_s=seconds, only=lambda task, it=tenant: task.tenant == it)
    tasks = [finding.find(desk.broker, desk.fq.tasks(tenant)[0].id) for tenant in tenants]
    assert [finding.turn_in_queue(desk.broker, task) for task in tasks] == [2, 0, 3, 1]


def test_work_ages_once_a_hold_on_another_shard_has_ended_with_no_worker(desk):
    tenant = tenant_on((shard_of("api=eu", 16) + 1) % 16)
    desk.setup({"resources": {"api": {"limit": 1}}}, backend=False)
    job = desk.flow_task(resource=Use("api", key_from="key"))
    for _ in range(3):
        job.delay(tenant, "eu")
    desk.start(2)
    desk.finish("pushback", detail="10000")
    assert not desk.start(2)
    assert desk.fq.stats().queues["celery"].held == 3
    desk.now += 15
    queue = desk.fq.stats().queues["celery"]
    assert (queue.held, queue.oldest_age) == (0, 5)


def test_beside_real_workers(desk, fleet, cluster, monkeypatch):
    share_no_readings(monkeypatch)
    desk.setup()
    desk.broker.clock = None
    tasks, tenants = desk.tasks, [tenant_on(shard) for shard in range(6)]
    fleet.workers(2, slots=1)
    recorder = fleet.spawn("-m", "fairqueue", "-A", APP, "record", "trace.csv", "--limit", "14")
    wait_for(lambda: "Recording" in recorder.log, 60)
    for tenant in tenants[:2]:
        tasks.hold.delay(tenant, "go")
    fleet.starts(2)
    waiting = [tasks.work.delay(tenant) for tenant in tenants]

    assert "2/2" in desk.run("status") and "2/2" in desk.run("top")
    assert "a free slot: 2 of 2 slots are busy" in desk.run("why", tenants[5])
    assert "5 other tenants waiting" in desk.run("tasks", "show", waiting[0].id)
    reader = Reader(desk.fq)
    assert [row.split()[1:4] for row in reader.get("workers").texts("tbody tr")] == [
        ["1", "of", "1"]
    ] * 2
    assert len(reader.get("tasks", state="running").texts("tbody tr")) == 2
    wait_for(lambda: history.read(desk.broker, "celery", 60))
    assert reader.get().texts("h1") == ["Nothing is late"]

    fleet.release("go")
    fleet.drained()
    shard, source, target = desk.broker.shards[0], cluster.node_of(0), cluster.node_of(1)
    channel = shard.client.command("HGET", shard.keys.meta, "trace")
    cluster.begin_move(0, target)()
    try:
        wait_for(lambda: target.redis.pubsub_numsub(channel)[0][1], 60)
        wait_for(lambda: shard.client.command("HGET", shard.keys.meta, "trace"), 60)
        for tenant in tenants:
            tasks.work.delay(tenant)
        assert recorder.popen.wait(60) == 0
    finally:
        cluster.begin_move(0, source)()
    with open(fleet.folder / "trace.csv") as trace:
        heard = Counter(row["tenant"] for row in csv.DictReader(trace))
    assert heard == Counter(tenants * 2 + tenants[:2])
    assert "A shard moved" in recorder.log
