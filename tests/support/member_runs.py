"""Backlogs of members' tasks, and their shares of worker time by the tasks' own records."""

import itertools
import math
import time
from collections import Counter, defaultdict
from typing import NamedTuple

from celery import group

from tests.support.waiting import wait_for

SLOTS = 4
LENGTHS_S = {"short": 0.02, "medium": 0.05, "long": 0.12}


class Sender(NamedTuple):
    tenant: str
    seconds: float
    # Its tasks go to these in turn. With none, each task has a member of its own.
    members: tuple[str | None, ...] = ()


# Each of a run's senders should get the same share.
TENANTS = {
    "one member": Sender("alone", 0.04, ("ann",)),
    "50 members": Sender("crowd", 0.04, tuple(f"user{number}" for number in range(50))),
    "a new id for each task": Sender("churn", 0.04),
}
MEMBERS = {name: Sender("acme", seconds, (name,)) for name, seconds in LENGTHS_S.items()} | {
    "no member": Sender("acme", 0.03, (None,))
}


class Share(NamedTuple):
    """A run holds its slot for longer than its function runs, and for less than the gap between its
    neighbours in the same process. A busy machine widens that range, and does not move it.
    """

    of_functions: float
    least: float
    most: float


def run(fleet, senders, seconds):
    """Each sender's share of the first `seconds`, in all of which each had a backlog."""
    work = fleet.setup({"defaults": {"max_queued": "unlimited"}}, backend=False).work
    backlogs = []
    for name, sender in senders.items():
        count = math.ceil(SLOTS * seconds * 1.7 / len(senders) / sender.seconds)
        members = itertools.cycle(sender.members or [f"new{number}" for number in range(count)])
        call = work.s(sender.tenant, sender.seconds)
        backlogs.append(
            [call.clone().set(member=next(members), task_id=f"{name}/{n}") for n in range(count)]
        )
    group(filter(None, itertools.chain(*itertools.zip_longest(*backlogs)))).delay()
    fleet.worker(slots=SLOTS)

    def enough():
        """Counts the time that was asked for, so a busy machine does the same work."""
        time.sleep(0.25)  # Reading the record takes a core from the worker.
        asked_s = (senders[_sender_of(row)].seconds for row in fleet.record("end"))
        return sum(asked_s) >= SLOTS * seconds

    wait_for(enough, 100 + 2 * seconds)
    return _shares(fleet)


def _sender_of(row):
    return row["id"].partition("/")[0]


def _shares(fleet):
    ends, by_process = {row["id"]: row["at"] for row in fleet.record("end")}, defaultdict(list)
    for row in fleet.record("start"):
        by_process[row["pid"]].append(row)
    least, most = Counter(), Counter()
    for rows in by_process.values():
        for before, row, after in zip([None, *rows], rows, [*rows[1:], None], strict=False):
            if ended := ends.get(row["id"]):
                freed_at = ends.get(before["id"], row["at"]) if before else row["at"]
                least[_sender_of(row)] += ended - row["at"]
                most[_sender_of(row)] += (after["at"] if after else ended) - freed_at
    return {
        name: Share(
            least[name] / least.total(),
            least[name] / (least[name] + most.total() - most[name]),
            most[name] / (most[name] + least.total() - least[name]),
        )
        for name in least
    }
