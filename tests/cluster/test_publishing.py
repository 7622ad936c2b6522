"""A chord and a fan-out over several shards, on real workers."""

import ast

import pytest
from celery import chord

from fairqueue import CostTooHigh
from tests.support.clusters import tenant_on
from tests.support.fleet import Fleet, most_at_once
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis


@pytest.fixture
def fleet(server, cluster, tmp_path):
    with Fleet(server.url, tmp_path, store=cluster.url) as made:
        yield made


def test_a_chord_and_a_fan_out_over_several_tenants(fleet, cluster):
    tasks = fleet.setup({"queues": {"celery": {"max_queued": 50}}})
    fleet.workers(2, "-P", "threads", slots=4)
    tenants = [tenant_on(shard) for shard in (0, 1, 3, 7)] * 5
    assert chord(map(tasks.work.s, tenants), tasks.echo.s())().get(60) == tenants
    with pytest.raises(CostTooHigh):
        fleet.fq.fan_out(map(tasks.work.s, tenants * 3))

    items = [tasks.hold.s(tenant, "go") for tenant in tenants]
    elsewhere = tenant_on(9)
    items.append(tasks.end_by.s(tenants[1], "retry", tenant=elsewhere))
    items.append(tasks.send.s(tenants[2], tasks.work.s(elsewhere), "replace"))
    then = tasks.echo.s().set(tenant=elsewhere)
    run = fleet.fq.fan_out_result(fleet.fq.fan_out(items, width=3, timeout=None, then=then).id)
    fleet.starts(3, task="hold")
    assert (run.progress().running, run.progress().waiting) == (3, 19)
    fleet.release("go")
    report = run.get(60)
    assert [item.value for item in report.items] == [*tenants, tenants[1], elsewhere]
    assert most_at_once(fleet.spans(task="hold")) == 3
    assert [row["metadata"]["tenant"] for row in fleet.starts(task="end_by")] == [tenants[1]] * 2
    assert fleet.starts(task="work")[-1]["metadata"]["tenant"] == tenants[2]

    def is_kept_for_ever(node):
        return any(node.redis.ttl(key) == -1 for key in node.redis.keys("*:batch:*"))

    wait_for(lambda: not any(map(is_kept_for_ever, cluster.primaries)))
    fleet.drained()
    _, sent = fleet.starts(task="echo")
    assert sent["metadata"]["tenant"] == elsewhere
    assert ast.literal_eval(sent["args"])[0] == report.model_dump()
