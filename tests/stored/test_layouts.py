"""What a release left in Redis opens whole, and drains, in this one."""

import base64
import json
from pathlib import Path

import pytest
from celery import states

from fairqueue import QuotaExceeded
from fairqueue._broker import admin
from fairqueue._broker.broker import LAYOUT
from tests.support.fleet import assert_balanced
from tests.support.waiting import wait_for


@pytest.mark.short
@pytest.mark.parametrize("layout", range(1, LAYOUT + 1))
def test_a_dump_opens_and_drains(fleet, layout):
    dump = json.loads(Path(__file__).with_name(f"layout-{layout}.json").read_text())
    for command in dump["commands"]:
        words = (
            word if isinstance(word, str) else base64.b64decode(word["base64"]) for word in command
        )
        fleet.redis.execute_command(*words)
    tasks = fleet.setup(dump["policy"], task_acks_late=True)
    fq, broker, result = fleet.fq, fleet.fq._broker, fleet.app.AsyncResult

    broker.clock = lambda: dump["written_at"] + 0.5
    queue = fleet.queue()
    # Layout 1 kept a revoked task queued until it came to the front.
    assert queue.queued + queue.totals.revoked == 8
    assert (queue.held, queue.scheduled, queue.running) == (1, 3, 1)
    assert (queue.tenants["acme"].weight, fq.stats().resources["llm"].in_use) == (4, 1)
    assert_balanced(queue)
    assert [dead.dead_id for dead in admin.list_dead(broker)] == ["dead"]
    with pytest.raises(QuotaExceeded) as refused:
        tasks.work.apply_async(("metered",), cost=2)
    assert refused.value.remaining == 1
    broker.clock = None

    fleet.worker(slots=2)
    values = {"leased": "leased", "queued": 'odd {"é"} tenant', "scheduled": "acme", "chord": 6}
    assert {name: result(name).get(30) for name in values} == values
    assert [item.value for item in fq.fan_out_result(dump["run"]).get(30).items] == [1, 2, 3, 4]
    assert result("then").get(30)["ok"] == 4
    ended = {"expired": states.REVOKED, "revoked": states.REVOKED, "dead": states.FAILURE}
    wait_for(lambda: {name: result(name).state for name in ended} == ended)
    assert result("paused").state == states.PENDING
    admin.pause_tenant(broker, "paused", False)
    assert admin.remove_dead(broker, "dead", retry=True)
    fleet.drained()
    assert [result(name).get(30) for name in ("paused", "dead", "metered")] == [
        "paused",
        "acme",
        "metered",
    ]
