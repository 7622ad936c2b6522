"""What a policy's kept slots cost, and whom they help: it is compared with itself without them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from fairqueue._policy.model import Policy, QueuePolicy
from fairqueue._simulation.figures import Tally
from fairqueue._simulation.plan import Pool, changed, pools_for
from fairqueue._simulation.results import Change, KeptSlots, Run
from fairqueue._simulation.trace import Trace

_Holder = tuple[Literal["tenant", "plan", "others"], str | None]


def without_kept_slots(policy: Policy) -> Policy:
    queues = {
        name: changed(queue, headroom=0, reserved_for_plans={}, reserved_for_tenants={})
        for name, queue in policy.queues.items()
    }
    return changed(policy, queues=queues)


def _holders(queue: QueuePolicy, policy: Policy, tenants: list[str]) -> dict[_Holder, list[str]]:
    """For each of the queue's reservations, those of the tenants that it is for."""
    holders: dict[_Holder, list[str]] = {}
    for plan, slots in queue.reserved_for_plans.items():
        if slots:
            holders["plan", plan] = [name for name in tenants if policy._tenant(name).plan == plan]
    for tenant, slots in queue.reserved_for_tenants.items():
        if slots:
            holders["tenant", tenant] = [tenant] if tenant in tenants else []
    return holders


def warnings(trace: Trace, policy: Policy, slots: int) -> Iterator[str]:
    """The kept slots that do not fit, and those that no task of the trace can use."""
    for pool in pools_for(trace, policy, slots):
        kept = sum(policy._queue(name)._kept_slots for name in pool.keeping)
        if kept >= pool.slots:
            yield (
                f"the kept slots do not fit: it asks for {kept:,} of {pool.slots:,}, and everyone "
                f"else always gets one. Keep fewer, or give --slots {kept + 1} or more."
            )
        for name in pool.keeping:
            tenants = sorted({task.tenant for task in trace.tasks if task.queue == name})
            if not tenants:
                yield f"queue {name} keeps slots, and the trace has no task in it."
                continue
            for (kind, holder), own in _holders(policy._queue(name), policy, tenants).items():
                if not own:
                    hint = " Give its tenants their plan under [tenants]." if kind == "plan" else ""
                    yield f"{kind} {holder} has slots in queue {name}, and no task there.{hint}"


def _harm(change: Change) -> tuple[int, float]:
    """A mean wait also falls when tasks expire, so those that did not run count first."""
    before, after = change.before, change.after
    longer_s = after.wait.mean - before.wait.mean if before.wait and after.wait else 0
    return before.ran - after.ran, longer_s


def compare(policy: Policy, pools: list[Pool], before: Tally, after: Tally, run: Run) -> KeptSlots:
    """`run` has the figures of `after`."""
    plain, tenants = before.run(run.name), list(run.tenants)
    queues = [policy._queue(name) for pool in pools for name in pool.keeping]
    holders = {k: own for queue in queues for k, own in _holders(queue, policy, tenants).items()}
    holders["others", None] = sorted(set(tenants).difference(*holders.values()))
    groups = [
        Change(
            kind=kind,
            name=name,
            tenants=len(own),
            before=before.of_tenants(own),
            after=after.of_tenants(own),
        )
        for (kind, name), own in holders.items()
        if own
    ]
    changes = [
        Change(kind="tenant", name=name, tenants=1, before=plain.tenants[name], after=own)
        for name, own in run.tenants.items()
    ]
    return KeptSlots(
        slots=sum(queue._kept_slots for queue in queues),
        idle_before=plain.idle,
        makespan_before=plain.makespan,
        groups=groups,
        gained=sorted((c for c in changes if _harm(c) < (0, 0)), key=_harm),
        worse_off=sorted((c for c in changes if _harm(c) > (0, 0)), key=_harm, reverse=True),
    )
