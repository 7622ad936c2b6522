"""What a task costs a Cluster's nodes together, beside one Redis, with real producers and workers.

Celery's broker is a further Redis, which carries no task and is not counted.
"""

import argparse
import contextlib
import functools
import os
import signal
import statistics
import time

import redis

from benchmarks.cost import POOLS, spent_us
from benchmarks.peers import FAIRQUEUE
from benchmarks.rig import Rig, real_server, report, spread, take_turns
from fairqueue._broker.local import local_server
from tests.support.clusters import local_cluster

TASKS, TENANTS, SINGLE = 8000, 1000, "one Redis"
PRIMARIES = {"1 primary": 1, "3 primaries": 3, "6 primaries": 6}


@contextlib.contextmanager
def store_for(name):
    """Its URL, and a client of each node."""
    if name == SINGLE:
        with local_server() as server:
            yield server.url, [redis.Redis.from_url(server.url)]
    else:
        with local_cluster(PRIMARIES[name]) as cluster:
            yield cluster.url, [node.redis for node in cluster.nodes]


def microseconds_per_task(broker, name, pool, seconds, tenants):
    """Each node's CPU for the publish and the drain, and the tasks drained in a second."""
    count = TASKS // 4 if seconds else TASKS
    with store_for(name) as (url, nodes), Rig(broker, FAIRQUEUE, store=url) as rig:
        worker = rig.start_idle_worker(slots=POOLS[pool], pool=pool)
        rig.publish_elsewhere(200)  # Every shard has then loaded the scripts and the rules.
        rig.wait_for_runs(200)
        os.killpg(worker.pid, signal.SIGSTOP)
        before = [spent_us(node)[0] for node in nodes]
        rig.publish_elsewhere(count, tenants=tenants, seconds=seconds)
        began = time.time()
        os.killpg(worker.pid, signal.SIGCONT)
        ended = max(at for _, _, at in rig.wait_for_runs(200 + count))
        spent = [spent_us(node)[0] - at for node, at in zip(nodes, before, strict=True)]
    return [us / count for us in spent], count / (ended - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pools", nargs="*", help=f"any of: {', '.join(POOLS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tenants", type=int, default=TENANTS)
    parser.add_argument("--seconds", type=float, default=0, help="how long each task runs")
    parser.add_argument("--without", action="append", default=[], help="a store to leave out")
    options = parser.parse_args()
    names = [name for name in (SINGLE, *PRIMARIES) if name not in options.without]
    with real_server() as broker:
        for pool in options.pools or POOLS:
            measure = functools.partial(
                microseconds_per_task,
                broker,
                pool=pool,
                seconds=options.seconds,
                tenants=options.tenants,
            )
            results = take_turns(measure, names, options.rounds)
            totals = {name: [sum(one) for one, _ in rounds] for name, rounds in results.items()}
            print(f"\n{POOLS[pool]} slots of {pool}: median (least to most) of {options.rounds}")
            for name, rounds in results.items():
                ratios = [a / b for a, b in zip(totals[name], totals[SINGLE], strict=True)]
                busiest = [max(one) / statistics.mean(one) for one, _ in rounds]
                print(
                    f"  {name:<14}{spread(totals[name], 0)} µs of CPU a task, {spread(ratios)} of "
                    f"one Redis's; the busiest node has {spread(busiest)} of an even part"
                )
            report("Tasks drained a second", {n: [r[1] for r in it] for n, it in results.items()})


if __name__ == "__main__":
    main()
