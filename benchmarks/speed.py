"""fairqueue beside stock Celery and its peers, on one Redis, interleaved and repeated."""

import argparse
import functools
import importlib.util
import os
import signal
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import psutil
from celery import group

from benchmarks.distance import url_at
from benchmarks.peers import DRAMATIQ, FAIRQUEUE, RANCH, STOCK, STOCK_FAIR
from benchmarks.rig import EARLIER, Rig, compare, real_server, wait_for

TENANTS = [f"tenant{number}" for number in range(100)]
OTHERS = [name for name in (DRAMATIQ, RANCH) if importlib.util.find_spec(name.replace("-", "_"))]


def publish(rig, count):
    for number in range(count):
        rig.peer.send(TENANTS[number % len(TENANTS)])


def drained_per_second(server, peer, round_trip_ms=0, **pool):
    # celery-ranch reads its whole backlog for each task, so it gets a small one.
    count = 400 if peer == RANCH else 4000
    if round_trip_ms:
        count = 1000 // round_trip_ms if peer == STOCK else 1500
    with Rig(server, peer) as rig, url_at(server, round_trip_ms) as url:
        worker = rig.start_idle_worker(url=url, **pool)
        os.killpg(worker.pid, signal.SIGSTOP)
        rig.publish_elsewhere(count)
        began = time.time()
        os.killpg(worker.pid, signal.SIGCONT)
        # It can also leave tasks unrun, so all are timed to 70% of the backlog.
        timed = count * 7 // 10
        return timed / (sorted(at for _, _, at in rig.wait_for_runs(timed))[timed - 1] - began)


def published_per_second(server, peer, backend=False):
    with Rig(server, peer, backend=backend) as rig:
        return 2000 / rig.publish_elsewhere(2000, warm_up=200)


def group_members_per_second(server, peer, backend=False):
    with Rig(server, peer, backend=backend) as rig:
        publish(rig, 200)
        groups = [group([rig.peer.task.s("tenant") for _ in range(1000)]) for _ in range(3)]
        began = time.perf_counter()
        results = [members.delay() for members in groups]
        return len(results) * 1000 / (time.perf_counter() - began)


def latency_ms(server, peer):
    with Rig(server, peer) as rig:
        rig.start_idle_worker()
        for _ in range(100):
            rig.peer.send("tenant", time.time())
            time.sleep(0.025)
        return 1000 * statistics.median(at - sent for _, sent, at in rig.wait_for_runs(100))


def bytes_per_task(server, peer):
    with Rig(server, peer) as rig:
        publish(rig, 200)
        before = rig.redis.info()["used_memory"]
        publish(rig, 5000)
        return (rig.redis.info()["used_memory"] - before) / 5000


def idle_commands_per_second(server, peer):
    """Commands inside scripts count too."""
    with Rig(server, peer) as rig:
        rig.start_idle_worker()
        time.sleep(5)
        before = rig.redis.info()["total_commands_processed"]
        time.sleep(20)
        return (rig.redis.info()["total_commands_processed"] - before - 1) / 20


def worker_megabytes(server, countdowns):
    with Rig(server, FAIRQUEUE) as rig:
        if countdowns == "100,000 countdown tasks":
            group(rig.peer.task.s("tenant") for _ in range(100_000)).apply_async(countdown=3600)
        worker = psutil.Process(rig.start_idle_worker().pid)
        time.sleep(5)
        return sum(p.memory_info().rss for p in [worker, *worker.children()]) / 2**20


def seconds_behind_expired(server):
    """From a slot being freed to the start of the live task behind 20,000 expired ones."""
    with Rig(server, FAIRQUEUE, backend=True) as rig:
        task = rig.peer.task
        rig.start_idle_worker(slots=1)
        task.delay("tenant", 0, 30)
        # A live task at the head keeps the worker's rounds from dropping the rest early.
        task.delay("tenant")
        stale = group(task.s("tenant") for _ in range(20_000))
        results = stale.apply_async(deadline="5s")  # It passes while the slot is taken.
        task.delay("tenant")
        (_, _, freed), _, (_, _, started) = rig.wait_for_runs(3)
        wait_for(lambda: not rig.redis.exists("{fq}:2:reporting"))
        return started - freed, time.time() - freed, results[-1].state


def fan_out_kilobytes(server, items):
    with Rig(server, FAIRQUEUE) as rig:
        publish(rig, 1)
        tracemalloc.start()
        rig.peer.fq.fan_out(rig.peer.task.s("tenant") for _ in range(int(items.split()[0])))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / 1024


PAIR = [FAIRQUEUE, STOCK]


class Measure(NamedTuple):
    title: str
    take: Callable
    compared: list[str]
    digits: int = 0
    varies: bool = True


MEASURES = {
    "drain": Measure(
        "No-op tasks drained per second", drained_per_second, [*PAIR, *EARLIER, STOCK_FAIR, *OTHERS]
    ),
    **{
        f"drain-{pool}-{ms}ms": Measure(
            f"The same on {slots} slots of {pool}, {ms} ms from Redis",
            functools.partial(drained_per_second, round_trip_ms=ms, slots=slots, pool=pool),
            PAIR + EARLIER,
        )
        for pool, slots in (("prefork", 4), ("threads", 32))
        for ms in (1, 5)
    },
    "publish": Measure("Publishes per second", published_per_second, PAIR + EARLIER + OTHERS),
    "publish-results": Measure(
        "Publishes per second, with a Redis result backend",
        functools.partial(published_per_second, backend=True),
        PAIR,
    ),
    "group": Measure(
        "Members of groups of 1,000 published per second", group_members_per_second, PAIR
    ),
    "group-results": Measure(
        "Members published per second, with a Redis result backend",
        functools.partial(group_members_per_second, backend=True),
        PAIR,
    ),
    "latency": Measure(
        "Milliseconds from publish to start on an idle worker", latency_ms, PAIR + OTHERS, 2
    ),
    "bytes": Measure(
        "Redis bytes per small queued task", bytes_per_task, PAIR + OTHERS, varies=False
    ),
    "idle": Measure(
        "Redis commands per second from an idle worker", idle_commands_per_second, PAIR, 1, False
    ),
    "memory": Measure(
        "Worker megabytes", worker_megabytes, ["100,000 countdown tasks", "none"], 1, False
    ),
    "fan-out": Measure(
        "A fan-out caller's peak kilobytes",
        fan_out_kilobytes,
        ["100000 items", "1000 items"],
        varies=False,
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"any of: {', '.join(MEASURES)}, expired")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without", action="append", default=[], help="a peer to leave out")
    options = parser.parse_args()
    with real_server() as server:
        for name in options.only or [*MEASURES, "expired"]:
            if name == "expired":
                print(
                    "\nBehind 20,000 expired tasks a live one started after {:.2f} s; "
                    "after {:.1f} s the last was {}".format(*seconds_behind_expired(server))
                )
                continue
            title, measure, names, digits, varies = MEASURES[name]
            rounds = options.rounds if varies else 1
            names = [name for name in names if name not in options.without]
            compare(title, functools.partial(measure, server), names, rounds, digits)


if __name__ == "__main__":
    main()
