"""What a task costs Redis from its publish to its finish, with real producers and workers."""

import argparse
import functools
import os
import signal

from benchmarks.peers import FAIRQUEUE, STOCK
from benchmarks.rig import EARLIER, Rig, peers_at, real_server, report, take_turns

TASKS = 4000
POOLS = {"prefork": 4, "threads": 32}
# The last commit that knew nothing of shards.
UNSHARDED = peers_at("f84ae2f")


def spent_us(redis):
    """All of Redis's CPU so far, and the part of it that scripts took."""
    cpu, commands = redis.info("cpu"), redis.info("commandstats")
    scripts = (commands.get(f"cmdstat_{name}", {}).get("usec", 0) for name in ("fcall", "evalsha"))
    return (cpu["used_cpu_sys"] + cpu["used_cpu_user"]) * 1e6, sum(scripts)


def microseconds_per_task(server, peer, pool):
    """For the publish and for the drain: (CPU, script time)."""
    with Rig(server, peer) as rig:
        worker = rig.start_idle_worker(slots=POOLS[pool], pool=pool)
        os.killpg(worker.pid, signal.SIGSTOP)
        marks = [spent_us(rig.redis)]
        rig.publish_elsewhere(TASKS)
        marks.append(spent_us(rig.redis))
        os.killpg(worker.pid, signal.SIGCONT)
        rig.wait_for_runs(TASKS)
        marks.append(spent_us(rig.redis))
    return [
        [(after - before) / TASKS for before, after in zip(*marks[at : at + 2], strict=True)]
        for at in (0, 1)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pools", nargs="*", help=f"any of: {', '.join(POOLS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--evalsha", action="store_true", help="on a server without Functions")
    options = parser.parse_args()
    with real_server(*["--rename-command", "FCALL", ""] * options.evalsha) as server:
        for pool in options.pools or POOLS:
            measure = functools.partial(microseconds_per_task, server, pool=pool)
            results = take_turns(measure, [FAIRQUEUE, STOCK, *EARLIER, *UNSHARDED], options.rounds)
            for kind, at in (("CPU", 0), ("script time", 1)):
                for part, phases in (("a task", (0, 1)), ("its publish", (0,)), ("the rest", (1,))):
                    figures = {
                        name: [sum(one[phase][at] for phase in phases) for one in rounds]
                        for name, rounds in results.items()
                        if name != STOCK or kind == "CPU"
                    }
                    report(f"{POOLS[pool]} slots of {pool}: Redis's {kind} for {part}, µs", figures)


if __name__ == "__main__":
    main()
