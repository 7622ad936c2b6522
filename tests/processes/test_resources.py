"""Patient queues, and resources that the whole fleet shares."""

from collections import Counter

import pytest
from celery import group

from tests.support.fleet import most_at_once
from tests.support.waiting import wait_for

PATIENT = {"queues": {"bulk": {"patient": True}}}
TAKE_SLOTS = """
import time
from tests.support.tasks import note
for n in range({count}):
    with fq.slot("llm", timeout=90):
        note({folder!r}, "start", id=n, task="slot", metadata={{}})
        time.sleep({seconds})
        note({folder!r}, "end", id=n)
"""


def slot_caller(fleet, count, seconds):
    return fleet.script(TAKE_SLOTS.format(folder=str(fleet.folder), count=count, seconds=seconds))


@pytest.mark.real_redis
@pytest.mark.parametrize("name", ["work", "ask"])
def test_patient_work_is_served_beside_an_urgent_flood(fleet, name):
    task = getattr(fleet.setup(PATIENT | {"resources": {"llm": {"limit": 2}}}), name)
    fleet.worker()
    fleet.worker("-Q", "bulk", slots=1)
    group(task.s("urgent", 0.1) for _ in range(1000)).apply_async(ignore_result=True)
    fleet.starts(8)
    assert group(task.s("patient", 0.1) for _ in range(5)).apply_async(queue="bulk").get(30)
    order = [row["metadata"]["tenant"] for row in fleet.starts()]
    places = [place for place, tenant in enumerate(order) if tenant == "patient"]
    # About half a second of urgent work between one patient task and the next.
    assert places[-1] - places[0] <= 4 * 20
    assert fleet.queue().queued > 0


def test_a_plain_worker_leaves_patient_queues_alone_and_warns_of_a_mix(fleet):
    tasks = fleet.setup(PATIENT, task_queues={"celery": {}, "bulk": {}})
    plain = fleet.worker(slots=1)
    patient = tasks.echo.apply_async((1,), queue="bulk")
    assert tasks.echo.delay(2).get(30) == 2
    assert (fleet.queue("bulk").queued, fleet.queue("bulk").workers) == (1, 0)
    mixed = fleet.worker("-Q", "celery,bulk", slots=1)
    assert patient.get(30) == 1
    assert "mixes patient queues (bulk)" in mixed.log
    assert "mixes" not in plain.log


@pytest.mark.short
def test_workers_and_callers_together_keep_to_the_limit(fleet):
    tasks = fleet.setup({"resources": {"llm": {"limit": 3}}})
    fleet.workers(3)
    group(tasks.ask.s("acme", 0.15) for _ in range(120)).delay()
    callers = [slot_caller(fleet, 5, 0.15) for _ in range(2)]
    others = [tasks.hold.delay("acme", "go") for _ in range(8)]
    fleet.starts(len(others), task="hold")
    assert [caller.popen.wait(60) for caller in callers] == [0, 0]
    fleet.release("go")
    fleet.drained()
    inside = fleet.spans(task="ask") + fleet.spans(task="slot")
    assert (len(inside), most_at_once(inside)) == (130, 3)
    assert fleet.starts(task="slot")[0]["at"] < fleet.starts(task="ask")[-1]["at"]


def test_tenants_share_a_scarce_resource_by_weight(fleet):
    policy = {"resources": {"llm": {"limit": 2}}, "tenants": {"big": {"weight": 3}}}
    # Charged by cost, the counts are the same however long the machine takes over each task.
    tasks = fleet.setup(policy | {"queues": {"celery": {"charge": "cost"}}})
    group(tasks.ask.s(tenant, 0.1) for _ in range(100) for tenant in ("big", "small")).delay()
    fleet.worker()
    served = Counter(row["metadata"]["tenant"] for row in fleet.starts(80)[:80])
    assert served == pytest.approx({"big": 60, "small": 20}, abs=5)


@pytest.mark.parametrize("holder", ["caller", "worker"])
def test_a_holder_that_dies_loses_its_slot(fleet, holder):
    tasks = fleet.setup({"lease": "1s", "resources": {"llm": {"limit": 1}}})
    process = slot_caller(fleet, 1, 90) if holder == "caller" else fleet.worker(slots=1)
    tasks.ask.delay("acme", 90)
    fleet.starts(1)
    process.kill()
    with fleet.fq.slot("llm", timeout=30):
        assert fleet.fq.stats().resources["llm"].in_use == 1


def test_a_task_whose_producer_does_not_know_its_resource_still_waits_for_it(fleet):
    policy = {"resources": {"llm": {"limit": 1}}}
    fleet.setup()
    for _ in range(6):
        fleet.app.send_task("ask", ("acme", 0.1))
    fleet.worker(policy=policy)
    wait_for(lambda: len(fleet.spans()) == 6)
    assert most_at_once(fleet.spans()) == 1
    fleet.drained()
