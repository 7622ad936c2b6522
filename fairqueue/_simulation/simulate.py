"""One trace under FIFO and under each policy, on private brokers."""

from __future__ import annotations

import functools
from collections.abc import Callable

from fairqueue._broker.local import local_server
from fairqueue._policy.model import Policy
from fairqueue._simulation.fifo import replay_fifo
from fairqueue._simulation.figures import Simulation, heavy_tenants, measure
from fairqueue._simulation.plan import pools_for
from fairqueue._simulation.replay import replay
from fairqueue._simulation.trace import Trace


def simulate(
    trace: Trace,
    policies: list[tuple[str, Policy]],
    slots: int,
    program: str | None,
    on_progress: Callable[[int, int], None] = lambda policy, settled: None,
) -> Simulation:
    """`on_progress` gets a policy's place in the list, and the tasks whose fate is known."""
    runs = []
    for place, (name, policy) in enumerate(policies):
        pools = pools_for(trace, policy, slots)
        all_slots = sum(pool.slots for pool in pools)
        if not place:
            runs.append(measure("FIFO", trace, replay_fifo(trace, pools), all_slots))
        with local_server(program=program) as server:
            fates = replay(trace, policy, pools, server, functools.partial(on_progress, place))
        runs.append(measure(name, trace, fates, all_slots))
    return Simulation(
        tasks=len(trace.tasks),
        span=trace.tasks[-1].sent_us / 1e6,
        heavy_tenants=heavy_tenants(trace),
        runs=runs,
    )
