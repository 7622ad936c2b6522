"""A flood of tasks that run until they are told to end, on a queue that keeps slots."""

import itertools
import json
import time

from celery import group

from tests.support.waiting import wait_for

PLANS = {"plans": {"enterprise": {"weight": 1}}, "tenants": {"big": {"plan": "enterprise"}}}
POLICY = PLANS | {
    "lease": "2s",
    "queues": {"celery": {"headroom": 1, "reserved_for_plans": {"enterprise": 2}}},
}
SLOTS, KEPT = 6, 3


class Flood:
    def __init__(self, fleet, queues=("celery",), count=60):
        self._fleet, self._numbers = fleet, itertools.count()
        self._released = set()
        names = (f"flood{number}" for number in range(count))
        group(
            fleet.tasks.hold.s("flood", name).set(task_id=name, queue=queue)
            for name, queue in zip(names, itertools.cycle(queues))
        ).delay()

    def running(self, at_least=0):
        def found():
            started = {row["id"] for row in self._fleet.starts() if row["id"].startswith("flood")}
            return started - self._released

        wait_for(lambda: len(found()) >= at_least, 60, f"{at_least} of the flood's tasks")
        return found()

    def end_running(self):
        for name in self.running():
            self._released.add(name)
            self._fleet.release(name)

    def claim_kept_slots(self, tenants=("big", "big", None)):
        """Takes a slot for each, all at once, and leaves them. `None` stands for a newcomer.

        Returns the seconds from each publish to its start.
        """
        fleet, until, waits = self._fleet, f"claim{next(self._numbers)}", []
        ids = [f"{until}-{number}" for number in range(len(tenants))]
        for task_id, tenant in zip(ids, tenants, strict=True):
            published_at = time.time()
            fleet.tasks.hold.apply_async((tenant or task_id, until), task_id=task_id)
            waits.append(fleet.starts(1, id=task_id)[0]["at"] - published_at)
        fleet.release(until)
        wait_for(lambda: all(fleet.record("end", id=task_id) for task_id in ids))
        return waits


def counted_slots(fleet):
    """How many of its workers' slots the queue counts on."""
    slots = json.loads(fleet.fq._broker.run("inspect", "celery", 0, 1))["slots"]
    return int(slots.partition(" ")[0] or 0)
