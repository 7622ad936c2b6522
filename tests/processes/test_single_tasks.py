"""Cancelling and bumping, with real workers."""

import pytest

from tests.support.waiting import wait_for


@pytest.mark.real_redis
def test_a_cancel_that_races_a_fetch_has_one_outcome_and_reports_it_truly(fleet):
    tasks = fleet.setup()
    fleet.fq.pause(tenant="a")
    results = {(result := tasks.work.delay("a")).id: result for _ in range(300)}
    fleet.worker(slots=4)
    fleet.fq.resume(tenant="a")
    fleet.starts(1)

    # It always aims at the task that the worker wants next.
    said = {}
    while head := fleet.fq.tasks("a", state="queued", limit=1):
        said[head[0].id] = fleet.fq.cancel(head[0].id)
    queue = fleet.drained()

    cancelled = {task_id for task_id, was_cancelled in said.items() if was_cancelled}
    assert sorted(row["id"] for row in fleet.starts()) == sorted(results.keys() - cancelled)
    assert {task_id for task_id, one in results.items() if one.state == "REVOKED"} == cancelled
    assert queue.totals.revoked == len(cancelled) > 0


def test_a_bumped_task_starts_next_whatever_its_countdown(fleet):
    tasks = fleet.setup()
    tasks.hold.delay("a", "go")
    others = [tasks.work.delay("a") for _ in range(3)]
    urgent = tasks.work.apply_async(("a",), countdown=3600, priority=9)
    fleet.worker(slots=1)
    fleet.starts(1)

    assert fleet.fq.bump(urgent.id)
    assert fleet.fq.cancel(others[1].id)
    fleet.release("go")

    assert [row["id"] for row in fleet.starts(4)[1:]] == [urgent.id, others[0].id, others[2].id]
    wait_for(lambda: fleet.fq.find(urgent.id) is None)
    assert urgent.get(30) == "a"
