"""Runs many tenants' tasks through seeded faults, and checks that none is lost or miscounted.

Workers and their children are killed and frozen. Connections are cut, and requests and replies are
delayed and dropped. Redis is killed and filled, and its clock is set.

Most tasks have `acks_late`. The others, which fail if their worker is lost, have a queue and a
worker of their own, and that worker meets only the faults of Redis and the network.

Tasks have members, retry, settle, fail, are refunded and are refused, while Redis's clock passes a
month's end and a day's. Each tenant's usage must then match `tally.py`, which lists its margins.

With --cluster, the store is a Cluster that is resharded, failed over and killed (`cluster/run.py`).
"""

import argparse
import contextlib
import io
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter

import psutil
import redis

from fairqueue._broker import admin
from fairqueue._broker.local import local_server
from tests.chaos import tasks
from tests.chaos.clock import SettableClock
from tests.chaos.cluster import run as on_cluster
from tests.chaos.producer import Producer, policy_for
from tests.chaos.tally import Tally
from tests.support.fleet import Fleet, assert_balanced
from tests.support.proxy import Proxy
from tests.support.servers import PROGRAM
from tests.support.tasks import note
from tests.support.waiting import wait_for

LEASE_S, WORKERS = 2, 3
QUEUES = ("celery", "early")
# What may stay in Redis: state for each queue or process, usage, results, and Celery's bindings.
LASTING = (
    "_kombu.", "celery-task-meta-", "{fq}:meta", "{fq}:workers", "{fq}:dead", "{fq}:2:queues",
    "{fq}:2:rule", "{fq}:2:senders", "{fq}:2:lease", "{fq}:2:usage", "{fq}:quota:",
)  # fmt: skip
OF_A_QUEUE = re.compile(
    r"\{fq\}:2:q:\w+(:counts|:wake|:(long-)?history|:(served|busy|refused):\d+)?$"
)
# A run that had none of one of these has not tested usage.
MUST_HAPPEN = (
    "charged retries", "free retries", "settled on a later day", "refund_on on a later day",
    "fq.refund", "refused as quota",
)  # fmt: skip


class Chaos:
    def __init__(self, fleet, server, proxy, clock, seed):
        self.fleet, self.server, self.random = fleet, server, random.Random(seed)
        self.proxy, self.clock, self.redis = proxy, clock, redis.Redis.from_url(server.url)
        self.spared = fleet.worker("-Q", "early", wait=False)
        self.workers = fleet.workers(WORKERS)
        self.faults = Counter()
        # The end of the log of each worker that exited by itself. Celery's does so if a child is
        # killed while it starts: "Could not start worker processes".
        self.exits = []

    def _replace(self, worker):
        self.workers[self.workers.index(worker)] = self.fleet.worker(wait=False)

    def kill_worker(self, worker):
        worker.kill()
        note(self.fleet.folder, "gone", worker=worker.name)
        self._replace(worker)

    def restart_worker(self, worker):
        worker.popen.terminate()
        self._replace(worker)

    def kill_child(self, worker):
        with contextlib.suppress(psutil.Error, IndexError):
            self.random.choice(psutil.Process(worker.popen.pid).children()).kill()

    def freeze_worker(self, worker):
        worker.signal_all(signal.SIGSTOP)
        time.sleep(LEASE_S * self.random.uniform(0.5, 2))
        worker.signal_all(signal.SIGCONT)

    def cut_connections(self, worker):
        with contextlib.suppress(redis.RedisError):
            for kind in ("normal", "pubsub"):
                self.redis.client_kill_filter(_type=kind)

    def kill_redis(self, worker):
        self.server.kill()
        time.sleep(LEASE_S * self.random.uniform(0, 1.5))
        self.server.start()

    def _call(self):
        """What marks a request as one of a script, or as one of the spared worker's fetches."""
        return self.random.choice(
            [b"\nfetch\r", b"\nenqueue\r", b"\nrenew\r", b"\n0\r\n$5\r\nearly\r"]
        )

    def delay_request(self, worker):
        self.proxy.delay_next(self._call(), self.random.uniform(1, 6))

    def delay_reply(self, worker):
        self.proxy.delay_next(self._call(), self.random.uniform(1, 6), reply=True)

    def drop_replies(self, worker):
        self.proxy.lose_replies(3, to=self._call())

    def fill_redis(self, worker):
        with contextlib.suppress(redis.RedisError):  # It is still loading, with no limit.
            self.redis.config_set("maxmemory", 1)
            time.sleep(self.random.uniform(0.5, 2))
            self.redis.config_set("maxmemory", 0)

    def step_clock(self, worker):
        self.clock.step(self.random.choice([-3600, 3600]))

    def run_until(self, is_over):
        """Every kind of fault once, in a seeded order, and again until the work is done."""
        kinds = [self.kill_worker, self.restart_worker, self.kill_child, self.kill_child]
        kinds += [self.freeze_worker, self.cut_connections, self.kill_redis, self.fill_redis]
        kinds += [self.delay_request, self.delay_reply, self.drop_replies, self.step_clock] * 2
        while True:
            for fault in self.random.sample(kinds, len(kinds)):
                if self.faults.total() >= len(kinds) and is_over():
                    return
                time.sleep(self.random.uniform(0.3, 1.5))
                note(self.fleet.folder, "fault", kind=fault.__name__)
                fault(self.random.choice(self.workers))
                self.faults[fault.__name__] += 1
                for worker in self.workers:
                    if worker.popen.poll() is not None:
                        status, log = worker.popen.returncode, worker.log[-1500:]
                        self.exits.append(f"{worker.name} exited with status {status}:\n{log}")
                        self.kill_worker(worker)


def check_usage(fleet, tally, counted):
    tally.compare_accepted(counted)
    sums = tally.compare(fleet.fq)
    faults = tally.faults + [f"the run had no {n}" for n in MUST_HAPPEN if not tally.seen[n]]
    return not faults, [
        f"usage, after {listed(tally.seen)}",
        *sums,
        f"  in doubt: {listed(tally.doubts) or 'nothing'}",
        f"  differences from the tally {len(faults)}",
        *(f"    {fault}" for fault in faults[:20]),
    ]


def listed(counts):
    return ", ".join(f"{name} {n}" for name, n in sorted(counts.items()) if n)


def run(fleet, parts, count, seed):
    tasks.setup(fleet, {"lease": LEASE_S, **policy_for(count)})
    chaos = Chaos(fleet, *parts, seed)
    producer = Producer(fleet, chaos.proxy, chaos.clock, count, seed)
    sending = threading.Thread(target=producer.run, daemon=True)
    sending.start()
    gives_up_at = time.monotonic() + 60 + count / 20

    def is_over():
        with contextlib.suppress(redis.RedisError):
            assert_balanced(fleet.queue())
        return len(fleet.record("end")) > count * 0.9 or time.monotonic() > gives_up_at

    chaos.run_until(is_over)
    sending.join(120)
    assert not sending.is_alive(), "the producer is stuck"
    accepted = producer.accepted
    unsure = [call for call in producer.calls if call.answer == "unsure"]
    wait_for(lambda: is_reachable(fleet))
    # A countdown that was sent while the clock was ahead falls due by that clock.
    chaos.clock.set_to_highest()
    totals, early = (fleet.drained(queue, 120 + count / 100).totals for queue in QUEUES)
    ended = Counter(row["id"] for row in fleet.record("end"))
    buried = [task.stored for task in admin.list_dead(fleet.fq._broker)]
    dead = {task.task_id for task in buried}
    missing = [task_id for task_id in accepted if task_id not in ended and task_id not in dead]
    unstarted = (dead | set(missing)) - {row["id"] for row in fleet.starts()}

    def leftovers():
        keys = (key.decode() for key in fleet.redis.scan_iter(count=10_000))
        return [key for key in keys if not (key.startswith(LASTING) or OF_A_QUEUE.match(key))]

    with contextlib.suppress(AssertionError):
        wait_for(lambda: not leftovers(), 20)
    tally = Tally(fleet, producer, chaos.clock, [task.payload for task in buried])
    early_starts = Counter(row["name"] for row in fleet.starts(task="early"))
    twice = [name for name, starts in early_starts.items() if starts > 1 + (name in tally.repeats)]
    counted = totals.accepted + early.accepted
    is_usage_right, usage = check_usage(fleet, tally, counted)
    report = [
        *chaos.exits,
        f"workers that exited by themselves {len(chaos.exits)}",
        f"faults: {listed(chaos.faults)}",
        f"accepted {len(accepted)}; publishes that failed while Redis was down {len(unsure)}",
        f"ran to the end {len(ended)}, dead {len(dead)}, missing {len(missing)} {missing[:5]}",
        f"failed without having started {len(unstarted)}",
        f"ran twice without acks_late {len(twice)}",
        f"redelivered {totals.redelivered}, duplicate runs {ended.total() - len(ended)}",
        f"the account balances: {totals.accepted} accepted, finished {totals.finished}",
        f"and without acks_late: {early.accepted} accepted, finished {early.finished}",
        f"keys left over: {leftovers()}",
        *usage,
    ]
    is_lost = missing or unstarted or twice or leftovers()
    return count <= len(accepted) and is_usage_right and not is_lost, report


def is_reachable(fleet):
    with contextlib.suppress(redis.RedisError):
        return fleet.redis.ping()


@contextlib.contextmanager
def servers(folder):
    clock = SettableClock(PROGRAM, folder)
    durable = ["--appendonly", "yes", "--appendfsync", "always"]
    with (
        local_server(durable, program=str(clock.program)) as server,
        Proxy(server.port) as proxy,
        Fleet(proxy.url, folder) as fleet,
    ):
        yield fleet, (server, proxy, clock)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--tasks", type=int, help="at least this many")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", metavar="FOLDER", help="where to copy the records and logs")
    options = parser.parse_args()
    if not PROGRAM:
        sys.exit("The chaos run needs redis-server on the PATH")
    if options.cluster and not shutil.which("redis-cli"):
        sys.exit("The chaos run on a Cluster needs redis-cli on the PATH")
    # The workers have sessions of their own, and would outlive a run that was simply ended.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The chaos run was stopped"))
    passed, report, logs = False, [], io.StringIO()
    try:
        with (
            contextlib.redirect_stdout(logs),
            tempfile.TemporaryDirectory() as folder,
            (on_cluster.servers if options.cluster else servers)(folder) as (fleet, parts),
        ):
            if options.cluster:
                count = options.tasks or on_cluster.USUAL_TASKS
                passed = on_cluster.run(fleet, parts, count, options.seed, report)
            else:
                passed, report = run(fleet, parts, options.tasks or 20_000, options.seed)
            if options.keep:
                shutil.copytree(folder, options.keep, dirs_exist_ok=True)
    finally:
        if not passed:
            print(logs.getvalue())
        print(*report, f"chaos, seed {options.seed}: {'passed' if passed else 'FAILED'}", sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
