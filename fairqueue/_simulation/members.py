"""How a trace's members fared. The result is small, however many there are."""

from __future__ import annotations

from collections import defaultdict

from fairqueue._simulation.figures import Tally
from fairqueue._simulation.results import Member, Members
from fairqueue._simulation.trace import Trace

# The indexes of each member's tasks, by its tenant and its name.
Places = dict[tuple[str, str | None], list[int]]


def places_of_members(trace: Trace) -> Places:
    """From the member with the most work. Tenants that have no members are left out."""
    tasks, tenants = trace.tasks, {task.tenant for task in trace.tasks if task.member}
    places: Places = defaultdict(list)
    for index, task in enumerate(tasks):
        if task.tenant in tenants:
            places[task.tenant, task.member].append(index)
    return dict(sorted(places.items(), key=lambda own: -sum(tasks[i].duration_us for i in own[1])))


def measure_members(places: Places, tally: Tally, fifo: Tally, top: int) -> Members:
    groups: dict[str, list[int]] = {"busiest": [], "others": []}
    tenants: set[str] = set()
    falls = rises = 0
    for (tenant, _), indexes in places.items():
        groups["others" if tenant in tenants else "busiest"] += indexes
        tenants.add(tenant)
        old_us, new_us = fifo.mean_wait_us(indexes), tally.mean_wait_us(indexes)
        if old_us is not None and new_us is not None:
            falls, rises = falls + (new_us < old_us), rises + (new_us > old_us)
    return Members(
        count=len(places),
        tenants=len(tenants),
        groups={group: tally.of_tasks(indexes) for group, indexes in groups.items()},
        top=[
            Member(tenant=tenant, member=member, figures=tally.of_tasks(indexes))
            for (tenant, member), indexes in list(places.items())[:top]
        ],
        wait_falls=falls,
        wait_rises=rises,
    )
