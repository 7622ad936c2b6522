"""Tasks finished within their deadline, as one tenant pushes the load past capacity."""

import argparse
import contextlib
import random
import time

import matplotlib.pyplot as plt

from benchmarks.peers import FAIRQUEUE, STOCK
from benchmarks.rig import Rig, real_server
from fairqueue import Refused

SLOTS, TASK_S, DEADLINE_S, TARGET_S = 4, 0.1, 2.0, 0.2
CAPACITY = SLOTS / TASK_S
LOADS = (0.5, 1, 2, 5, 10)
# Three quiet tenants ask for a tenth of the capacity each. The noisy one asks for the rest.
QUIET = ("quiet1", "quiet2", "quiet3")
SYSTEMS = {
    "stock Celery": (STOCK, {}),
    "stock with expires": (STOCK, {"expires": DEADLINE_S}),
    "fairqueue": (FAIRQUEUE, {"deadline": DEADLINE_S}),
}


def arrivals(load, seconds):
    """(time, tenant), as seeded Poisson streams."""
    choices, at = random.Random(1), 0
    while (at := at + choices.expovariate(load * CAPACITY)) < seconds:
        yield at, choices.choices([*QUIET, "noisy"], [0.1, 0.1, 0.1, load - 0.3])[0]


def run(server, system, load, seconds):
    """Tasks in time per second, and the part of the quiet tenants' tasks that were in time."""
    peer, options = SYSTEMS[system]
    policy = {"queues": {"celery": {"target_wait": TARGET_S}}}
    with Rig(server, peer, policy=policy) as rig:
        rig.start_idle_worker(slots=SLOTS)
        began, quiet_sent = time.time(), 0
        for at, tenant in arrivals(load, seconds):
            time.sleep(max(0, began + at - time.time()))
            quiet_sent += tenant != "noisy"
            with contextlib.suppress(Refused):
                rig.peer.task.apply_async((tenant, time.time(), TASK_S), **options)
        ended = time.time()
        time.sleep(DEADLINE_S)
        in_time = [(tenant, at) for tenant, sent, at in rig.runs() if at - sent <= DEADLINE_S]
    per_second = sum(at <= ended for _, at in in_time) / (ended - began)
    return per_second, sum(tenant != "noisy" for tenant, _ in in_time) / quiet_sent


def plot(results, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for system, rows in results.items():
        left.plot(LOADS, [per_second for per_second, _ in rows], marker="o", label=system)
        right.plot(LOADS, [100 * quiet for _, quiet in rows], marker="o")
    for axes, title in (
        (left, "Tasks finished in time, per second"),
        (right, "Other tenants' tasks finished in time, %"),
    ):
        axes.set(title=title, xscale="log", xlabel="offered load, times capacity", ylim=(0, None))
        axes.set_xticks(LOADS, [f"{load:g}" for load in LOADS])
        axes.minorticks_off()
    left.legend(loc="center right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--plot", default="docs/images/overload.png")
    options = parser.parse_args()
    results = {}
    with real_server() as server:
        for system in SYSTEMS:
            rows = results[system] = [run(server, system, load, options.seconds) for load in LOADS]
            peak = max(per_second for per_second, _ in rows)
            print(f"\n{system}")
            for load, (per_second, quiet) in zip(LOADS, rows, strict=True):
                print(
                    f"  {load:>4g}x: {per_second:5.1f} a second in time ({per_second / peak:4.0%} "
                    f"of its peak); other tenants {quiet:6.1%} in time",
                    flush=True,
                )
    plot(results, options.plot)


if __name__ == "__main__":
    main()
