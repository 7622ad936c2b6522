"""One trace under FIFO and under each policy, on private brokers."""

from __future__ import annotations

from collections.abc import Callable

from fairqueue._broker.local import local_server
from fairqueue._policy.model import Policy
from fairqueue._simulation import kept
from fairqueue._simulation.fifo import replay_fifo
from fairqueue._simulation.figures import Tally, heavy_tenants
from fairqueue._simulation.members import measure_members, places_of_members
from fairqueue._simulation.plan import pools_for
from fairqueue._simulation.replay import replay
from fairqueue._simulation.results import Run, Simulation
from fairqueue._simulation.trace import Trace


def replays_for(trace: Trace, policies: list[tuple[str, Policy]], slots: int) -> dict[str, Policy]:
    """By fingerprint: each policy, and also without its kept slots if it has any."""
    needed = [policy for _, policy in policies]
    needed += [
        kept.without_kept_slots(policy)
        for _, policy in policies
        if any(pool.keeping for pool in pools_for(trace, policy, slots))
    ]
    return {policy._fingerprint: policy for policy in needed}


def simulate(
    trace: Trace,
    policies: list[tuple[str, Policy]],
    slots: int,
    program: str | None,
    top_members: int,
    on_progress: Callable[[int], None] = lambda settled: None,
) -> Simulation:
    """`on_progress` gets the tasks whose fate is known, over all the replays."""
    tallies: dict[str, Tally] = {}
    for fingerprint, policy in replays_for(trace, policies, slots).items():
        pools = pools_for(trace, policy, slots)
        with local_server(program=program) as server:
            fates = replay(
                trace,
                policy,
                pools,
                server,
                lambda settled: on_progress(len(tallies) * len(trace.tasks) + settled),
            )
        tallies[fingerprint] = Tally(trace, fates, policy, pools)

    first, members = policies[0][1], places_of_members(trace)
    pools = pools_for(trace, first, slots)
    fifo = Tally(trace, replay_fifo(trace, pools), first, pools)

    def measure(name: str, tally: Tally) -> Run:
        run = tally.run(name)
        run.members = measure_members(members, tally, fifo, top_members) if members else None
        return run

    runs = [measure("FIFO", fifo)]
    for name, policy in policies:
        tally, pools = tallies[policy._fingerprint], pools_for(trace, policy, slots)
        runs.append(run := measure(name, tally))
        if any(pool.keeping for pool in pools):
            before = tallies[kept.without_kept_slots(policy)._fingerprint]
            run.kept = kept.compare(policy, pools, before, tally, run)
    return Simulation(
        tasks=len(trace.tasks),
        span=trace.tasks[-1].sent_us / 1e6,
        heavy_tenants=heavy_tenants(trace),
        runs=runs,
    )
