"""The scripts' own cost in Redis: at 10 tenants and at 100,000, and with many consumers."""

import argparse
import itertools
import statistics
import time

import redis

from benchmarks.rig import real_server, spread
from fairqueue import Policy
from fairqueue._broker import admin, leasing
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Client, PoolServer
from fairqueue._broker.leasing import Ending, WorkerInfo
from fairqueue._broker.publishing import Batch
from fairqueue._broker.tasks import NewTask

POLICY = Policy(defaults={"max_queued": "unlimited"}, queues={"q": {"max_queued": 10**7}})
PAYLOAD = b"x" * 150


class Scheduler:
    """The real scripts on a server of their own, driven by simulated consumers."""

    def __init__(self, server):
        self.redis = redis.Redis.from_url(server.url)
        self.ahead_s = 0
        client = Client(PoolServer(self.redis.connection_pool))
        self.broker = Broker(client, lambda: POLICY, lambda: time.time() + self.ahead_s)
        self._numbers = itertools.count()
        self.redis.config_set("slowlog-log-slower-than", 500)
        self.redis.config_set("slowlog-max-len", 200_000)

    def publish(self, tenants, **options):
        batch = Batch()
        batch.add(
            self.broker,
            [
                NewTask("q", tenant, f"{next(self._numbers):036}", "job", PAYLOAD, **options)
                for tenant in tenants
            ],
        )
        assert batch.commit(self.broker) is None

    def fill(self, tenants, tasks):
        each = tasks // tenants
        names = (f"tenant{number // each}" for number in range(tasks))
        while batch := list(itertools.islice(names, 100)):
            self.publish(batch)

    def fetch(self, finished=None):
        number = next(self._numbers)
        endings = [Ending(finished, "succeeded", 20_000)] if finished else []
        fetched = leasing.fetch(self.broker, "w", number, 1, ["q"], endings)
        return leasing.lease_id("w", number), fetched

    def microseconds_per_task(self, consumers, tasks):
        """Redis's time for one publish, and one call that ends a task and fetches the next."""
        leases = [self.fetch()[0] for _ in range(consumers)]
        self.redis.config_resetstat()
        for turn in range(tasks):
            leases[turn % consumers], fetched = self.fetch(leases[turn % consumers])
            self.publish([fetched.tasks[0].tenant])
        took_us = self.redis.info("commandstats")["cmdstat_evalsha"]["usec"]
        for lease in leases:
            leasing.fetch(self.broker, "w", 0, 0, [], [Ending(lease, "unstarted")])
        return took_us / tasks

    def longest(self, title, work):
        self.redis.slowlog_reset()
        work()
        entries = self.redis.slowlog_get(200_000)
        times = sorted(e["duration"] / 1000 for e in entries if e["command"].startswith(b"EVAL"))
        over = sum(ms >= 10 for ms in times)
        typical = (
            f"median {statistics.median(times):.1f} of {len(times)} over 0.5 ms"
            if times
            else "none over 0.5 ms"
        )
        print(
            f"  {title:<44}{max(times, default=0):>5.1f} ms ({typical}; {over} over 10)", flush=True
        )

    def catch_up(self):
        info = WorkerInfo("w", "w", 1, ["q"], "")
        while leasing.sweep(self.broker, info, 10).again_in_s == 0:
            pass
        lease, fetched = self.fetch()
        while fetched.again_in_s == 0:
            lease, fetched = self.fetch(lease)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    tenants, tasks = options.tenants, options.tenants * 10
    with real_server() as first, real_server() as second:
        small, large = Scheduler(first), Scheduler(second)
        small.fill(10, 10_000)
        print("\nThe longest script, by SLOWLOG")
        large.longest(f"filling with {tasks:,} tasks", lambda: large.fill(tenants, tasks))
        pairs = []

        def measure():
            for _ in range(options.rounds):
                pairs.append([one.microseconds_per_task(4, 3000) for one in (small, large)])

        large.longest("publishing and fetching", measure)
        many = {n: large.microseconds_per_task(n, 6000) for n in (4, 100, 1000, 5000) if n < tasks}
        soon_ms = round((time.time() + 600) * 1000)
        for _ in range(1000):
            large.publish(["stale"] * 100, deadline_ms=soon_ms)
        for batch in range(200):
            large.publish([f"later{batch}"] * 100, eta_ms=soon_ms)
        large.ahead_s = 601
        large.longest("100,000 expire and 20,000 fall due at once", large.catch_up)
        large.longest("purging the queue", lambda: admin.purge(large.broker, "q"))
        assert admin.count_waiting(large.broker, "q") == 0

    print(f"\nRedis microseconds per task: median (least to most) of {options.rounds}")
    print(f"  10 tenants, 10,000 queued: {spread([few for few, _ in pairs], 0)}")
    print(f"  {tenants:,} tenants, {tasks:,} queued: {spread([lots for _, lots in pairs], 0)}")
    print(f"  ratio {spread([lots / few for few, lots in pairs])}")
    print("\nWith many consumers, each holding a lease")
    for consumers, took_us in many.items():
        print(
            f"  {consumers:>5,}: {took_us:.0f} microseconds, or {1e6 / took_us:,.0f} tasks a second"
        )


if __name__ == "__main__":
    main()
