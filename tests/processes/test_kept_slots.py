"""Real workers keep slots free for a plan and for newcomers, however long a flood's tasks are."""

import pytest

from tests.support.kept_runs import KEPT, PLANS, POLICY, SLOTS, Flood, counted_slots
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis
POOLS = pytest.mark.parametrize("pool", ["prefork", "threads"])


def assert_takes(flood, count):
    """None of the flood's tasks ends meanwhile, so the claims can only start in kept slots.

    The second round follows fetches that had the first round's slots to give to the flood.
    """
    running = flood.running(at_least=count)
    for _ in range(2):
        flood.claim_kept_slots()
    assert flood.running() == running
    assert len(running) == count


@POOLS
def test_a_flood_leaves_the_kept_slots_free(fleet, pool):
    fleet.setup(POLICY, backend=False)
    fleet.worker("-P", pool, slots=SLOTS)
    flood = Flood(fleet)
    assert_takes(flood, SLOTS - KEPT)
    flood.end_running()
    assert_takes(flood, SLOTS - KEPT)


def test_with_nothing_kept_the_flood_takes_every_slot(fleet):
    fleet.setup(PLANS, backend=False)
    fleet.worker(slots=SLOTS)
    assert len(Flood(fleet).running(at_least=SLOTS)) == SLOTS


def test_newcomers_and_the_plan_do_not_take_each_others_slots(fleet):
    hold = fleet.setup(POLICY, backend=False).hold
    fleet.worker(slots=SLOTS)
    flood = Flood(fleet)
    flood.running(at_least=SLOTS - KEPT)
    for tenant in ("first", "second"):
        hold.apply_async((tenant, "newcomers"), task_id=tenant)
    fleet.starts(1, id="first")
    flood.claim_kept_slots(["big", "big"])
    assert not fleet.starts(id="second")

    fleet.release("newcomers")
    wait_for(lambda: fleet.record("end", id="second") and fleet.queue().running == SLOTS - KEPT)
    for number in range(3):
        hold.apply_async(("big", "never"), task_id=f"big{number}")
    fleet.starts(1, id="big1")
    flood.claim_kept_slots([None])
    assert not fleet.starts(id="big2")


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_kept_slots_follow_the_fleet(fleet, how):
    fleet.setup(POLICY, backend=False)
    fleet.worker(slots=SLOTS)
    flood = Flood(fleet)
    assert_takes(flood, SLOTS - KEPT)

    other = fleet.worker(slots=4)
    assert_takes(flood, SLOTS + 4 - KEPT)

    other.kill() if how == "kill" else other.popen.terminate()
    wait_for(lambda: counted_slots(fleet) == SLOTS)
    flood.end_running()
    assert_takes(flood, SLOTS - KEPT)


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_an_idle_worker_that_has_gone_keeps_no_slots_for_the_others(fleet, how):
    fleet.setup(POLICY, backend=False)
    _, other = fleet.workers(2, slots=SLOTS)
    wait_for(lambda: counted_slots(fleet) == 2 * SLOTS)
    getattr(other, how)()
    wait_for(lambda: counted_slots(fleet) == SLOTS)
    assert_takes(Flood(fleet), SLOTS - KEPT)


@POOLS
@pytest.mark.parametrize("count", [1, 7])
def test_a_workers_other_queues_cannot_take_them(fleet, pool, count):
    fleet.setup(POLICY, backend=False)
    others = [f"other{number}" for number in range(count)]
    flood = Flood(fleet, others)
    fleet.worker("-P", pool, "-Q", ",".join([*others, "celery"]), slots=SLOTS)
    assert_takes(flood, SLOTS - KEPT)
    flood.end_running()
    assert_takes(flood, SLOTS - KEPT)


@pytest.mark.parametrize("policy", [PLANS, None], ids=["only the plans", "no policy"])
def test_a_producer_need_not_know_of_them(fleet, policy):
    fleet.setup(policy, backend=False)
    flood = Flood(fleet)
    fleet.worker(slots=SLOTS, policy=POLICY)
    assert_takes(flood, SLOTS - KEPT)
    flood.end_running()
    assert_takes(flood, SLOTS - KEPT)
