"""Each release's samples open whole, and drain, in this one."""

import base64
import json
from datetime import date
from pathlib import Path

import pytest
from celery import states

from fairqueue._broker import resources
from fairqueue._broker.names import Copy
from tests.stored.release import set_up
from tests.support import flow_tasks
from tests.support.fleet import assert_balanced
from tests.support.waiting import wait_for

SAMPLES = sorted(path.name for path in Path(__file__).parent.glob("release-*.json"))


def decoded(commands):
    for command in commands:
        yield [one if isinstance(one, str) else base64.b64decode(one["base64"]) for one in command]


def load(sample, fleet, cluster):
    for command in decoded(sample["backend"]):
        fleet.redis.execute_command(*command)
    for command in decoded(sample["store"]):
        node = cluster and cluster.node_of(int(command[1].split("-")[1]))
        (node or fleet).redis.execute_command(*command)


def test_the_first_samples_are_there():
    assert {"release-0.2.0-redis.json", "release-0.2.0-cluster.json"} <= set(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_opens_and_drains(fleet, name, request):
    sample = json.loads(Path(__file__).with_name(name).read_text())
    cluster = request.getfixturevalue("cluster") if "cluster" in name else None
    fleet.store = cluster and cluster.url
    load(sample, fleet, cluster)
    set_up(fleet, sample["policy"], sample["options"])
    fq, broker, result = fleet.fq, fleet.fq._broker, fleet.app.AsyncResult

    broker.clock = lambda: sample["written_at"] + 0.5
    queue = fleet.queue()
    assert (queue.queued, queue.scheduled, queue.running, queue.totals.merged) == (15, 3, 3, 2)
    assert (queue.waiting["order"], queue.waiting["resource"]) == (9, 2)
    assert_balanced(queue)
    assert (fq.find("step3").member, fq.stats().resources["host"].in_use) == ("ann", 1)
    assert resources.read_override(broker, Copy("host", "slow")) == {"limit": 1}
    usage = fq.usage("metered")
    assert (usage.quota.remaining, usage.days[date(2023, 11, 14)].cost) == (5, 4)
    assert fq.fan_out_result(sample["run"]).progress().ok == 1
    broker.clock = None

    fleet.worker()
    assert (result("chord").get(30), result("spend").get(30)) == (6, "initech")
    assert [item.value for item in fq.fan_out_result(sample["run"]).get(30).items] == [1, 2, 3, 4]
    assert result("then").get(30)["ok"] == 4
    wait_for(lambda: result("refunded").state == states.FAILURE)
    fleet.drained()
    assert [row["number"] for row in fleet.record("end", task="step")] == list(range(10))
    assert flow_tasks.count_out_of_order(fleet) == 0
    assert [row["revision"] for row in fleet.starts(task="reindex")] == [2]
    assert len(fleet.starts(task="visit")) == 3
