"""Real workers on a real Cluster, with another Redis as Celery's broker."""

from collections import Counter

import pytest
from celery import group

from fairqueue import PolicyError
from tests.support.clusters import tenant_on
from tests.support.fleet import Fleet, most_at_once
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis


@pytest.fixture
def fleet(server, cluster, tmp_path):
    with Fleet(server.url, tmp_path, store=cluster.url) as made:
        yield made


def fill(task, count, *arguments):
    group(task.si(*arguments).set(ignore_result=True) for _ in range(count)).delay()


def seconds_by_tenant(spans):
    seconds = Counter()
    for start, end, tenant in spans:
        seconds[tenant] += end - start
    return seconds


@pytest.mark.short
def test_weights_hold_across_shards_and_a_quiet_tenant_passes_the_flood(fleet, cluster):
    weights = {tenant_on(0): 1, tenant_on(1): 2, tenant_on(3): 4}
    assert len({cluster.node_of(shard) for shard in (0, 1, 3)}) == 3
    tasks = fleet.setup({"tenants": {name: {"weight": it} for name, it in weights.items()}})
    for name in weights:
        fill(tasks.work, 600, name, 0.1)
    fleet.fq.pause(queue="celery")
    fleet.workers(2, "-P", "threads", slots=4)
    fleet.fq.resume(queue="celery")
    fleet.starts(40)
    passed = []
    for shard in (0, 5, 6, 7, 8):
        result = tasks.work.delay(tenant_on(shard, "quiet"))
        before = len(fleet.starts())
        fleet.starts(1, id=result.id)
        passed.append([row["id"] for row in fleet.starts()].index(result.id) - before)
    assert sorted(passed)[2] <= 8, passed
    fleet.starts(480)
    seconds = seconds_by_tenant(span for span in fleet.spans()[40:] if span[2] in weights)
    for name, weight in weights.items():
        assert seconds[name] / seconds.total() == pytest.approx(weight / 7, abs=0.03), seconds


def test_a_resource_is_reached_and_never_passed_from_many_shards(fleet):
    tasks = fleet.setup({"resources": {"llm": {"limit": 3}}})
    fleet.workers(2, "-P", "threads", slots=4)
    for shard in range(6):
        fill(tasks.ask, 15, tenant_on(shard), 0.03)
    assert fleet.drained().totals.finished == {"succeeded": 90}
    assert most_at_once(fleet.spans()) == 3
    wait_for(lambda: fleet.fq.stats().resources["llm"].in_use == 0)


def test_a_killed_worker_loses_no_task_and_frees_its_resource(fleet):
    policy = {"lease": 2, "resources": {"llm": {"limit": 2}}}
    tasks = fleet.setup(policy, task_acks_late=True)
    doomed = fleet.worker()
    results = [tasks.ask.delay(tenant_on(shard), until="go") for shard in range(4)]
    results.append(tasks.hold.delay(tenant_on(9), "go"))
    fleet.starts(3)
    doomed.kill()
    fleet.release("go")
    fleet.worker()
    assert [result.get(60) for result in results] == [tenant_on(n) for n in (0, 1, 2, 3, 9)]
    assert fleet.drained().totals.redelivered == 3


def test_an_idle_worker_hears_of_countdowns_and_expiries_on_any_shard(fleet):
    tasks = fleet.setup()
    fleet.worker(slots=1)
    late = tasks.work.apply_async([tenant_on(4)], countdown=0.3)
    expired = tasks.work.apply_async([tenant_on(11)], countdown=5, deadline=1)
    assert late.get(30) == tenant_on(4)
    wait_for(lambda: expired.state == "REVOKED")
    assert fleet.drained().totals.expired == 1


def test_a_node_as_celerys_broker_is_refused_with_advice(fleet, cluster):
    for node in cluster.primaries:
        url = f"redis://127.0.0.1:{node.port}"
        fleet.store = None
        with pytest.raises(PolicyError, match="cannot be Celery's broker"):
            fleet.setup(broker=url, backend=False).work.delay("acme", 0)
    for store in (None, cluster.url):
        worker = fleet.worker(wait=False, store=store)
        assert worker.popen.wait(60) == 1
        assert "cannot be Celery's broker" in worker.log and "Traceback" not in worker.log
