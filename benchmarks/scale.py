"""The scripts' own cost in Redis: with a million tenants or keys, many workers, and huge jobs."""

import argparse
import itertools
import math
import time

import redis

from benchmarks.cost import spent_us
from benchmarks.rig import compare, real_server, report, take_turns
from fairqueue import Policy
from fairqueue._broker import admin, inspector, leasing, reports
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Client, PoolServer
from fairqueue._broker.figures import Figures
from fairqueue._broker.leasing import Ending, QueueList, WorkerInfo
from fairqueue._broker.publishing import Batch
from fairqueue._broker.tasks import NewTask
from fairqueue._broker.upgrade.mover import Mover
from fairqueue._celery.worker.heartbeat import beats_a_renewal, chores_pace, pace_in_fleet_of

POLICY = Policy(
    defaults={"max_queued": "unlimited"},
    queues={"q": {"max_queued": 10**7}},
    resources={"host": {"limit": 2}},
)
SMALL, LARGE = b"x" * 150, b"x" * 10**6
SLOTS = 4


class Scheduler:
    """The real scripts on a server of their own, driven by simulated workers."""

    def __init__(self, server):
        self.redis = redis.Redis.from_url(server.url, socket_timeout=120)  # For a large flush.
        self.redis.flushall()
        client = Client(PoolServer(self.redis.connection_pool))
        self.broker = Broker(client, lambda: POLICY)
        self._numbers, self._next_lease = itertools.count(), 0
        self.redis.config_set("slowlog-log-slower-than", 200)
        self.redis.config_set("slowlog-max-len", 200_000)

    def set_clock_ahead(self, seconds):
        self.broker.clock = lambda: time.time() + seconds

    def publish(self, tenants, payload=SMALL, queue="q", **options):
        batch = Batch(whole=True)
        ids = (f"{number:036}" for number in self._numbers)
        batch.add(NewTask(queue, one, next(ids), "job", payload, 100, **options) for one in tenants)
        assert batch.commit(self.broker) is None

    def publish_with_keys(self, needs):
        """Each is a tenant, resources, a flow and a member."""
        batch = Batch(whole=True)
        batch.add(
            NewTask(
                "q",
                tenant,
                f"{next(self._numbers):036}",
                "job",
                SMALL,
                100,
                resources=resources,
                flow=flow,
                member=member,
            )
            for tenant, resources, flow, member in needs
        )
        assert batch.commit(self.broker) is None

    def fill(self, tenants, each):
        names = (f"tenant{number // each}" for number in range(tenants * each))
        while part := list(itertools.islice(names, 40 * each)):
            self.publish(part)

    def fetch(self, free, finished=(), queues=("q",), worker="w"):
        """The new leases with their tasks."""
        first, self._next_lease = self._next_lease, self._next_lease + free
        endings = [Ending(lease, "succeeded", 20_000) for lease in finished]
        tasks = leasing.fetch(self.broker, worker, first, free, queues, endings).tasks
        return {leasing.lease_id(worker, n): task for n, task in enumerate(tasks, first)}

    def microseconds_per_task(self, tasks=1000, queues=("q",)):
        """Script time for one publish, and one call that ends a task and fetches the next."""
        held, before = self.fetch(1, (), queues), spent_us(self.redis)[1]
        for _ in range(tasks):
            held = self.fetch(1, held, queues)
            self.publish_with_keys((t.tenant, t.resources, t.flow, t.member) for t in held.values())
        took_us = spent_us(self.redis)[1] - before
        self.fetch(0, held, ())
        return took_us / tasks

    def sweep(self, info=None):
        info = info or WorkerInfo("sweeper", "host", 1, ["q"], "")
        while leasing.sweep(self.broker, info, 15, held=SLOTS).again_in_s == 0:
            pass

    def run_all(self):
        held = {}
        while held := self.fetch(32, held):
            pass

    def report_all(self):
        for number in itertools.count():
            if not reports.take(self.broker, "q", str(number), str(number - 1)):
                return

    def longest(self, title, work):
        self.redis.slowlog_reset()
        work()
        entries = self.redis.execute_command("SLOWLOG", "GET", 200_000)
        ours = (row for row in entries if row[3][0] in (b"FCALL", b"EVALSHA"))
        times = sorted(row[2] / 1000 for row in ours) or [0]
        nearly = times[len(times) * 99 // 100]
        print(
            f"  {title:<52}{times[-1]:>5.1f} ms (99th percentile {nearly:.1f}; "
            f"{sum(ms >= 10 for ms in times)} of {len(times):,} over 10)",
            flush=True,
        )


def tenants(first, second, options):
    few, many = Scheduler(first), Scheduler(second)
    few.fill(10, 1000)
    many.fill(options.tenants, 2)
    schedulers = {f"{options.tenants:,} tenants": many, "10 tenants": few}
    compare(
        "Script time for a task, µs",
        lambda name: schedulers[name].microseconds_per_task(),
        list(schedulers),
        options.rounds,
    )


KINDS_OF_KEY = {
    "a resource's key": lambda key: ("host", {"keys": {"host": key}}, None),
    "ordered_by": lambda key: ("", {"order": key}, None),
    "unique_by": lambda key: ("", {"unique": key, "merges": True}, None),
}


def _with_keys(server, needs_of, count, each, tenants=10):
    scheduler = Scheduler(server)
    numbers = (number % count for number in range(count * each))
    while part := list(itertools.islice(numbers, 4000)):
        scheduler.publish_with_keys((f"tenant{n % tenants}", *needs_of(f"key{n}")) for n in part)
    return scheduler


def keys(first, second, options):
    with real_server() as third:
        plain = Scheduler(third)
        plain.fill(10, 1000)
        for kind, needs_of in KINDS_OF_KEY.items():
            schedulers = {
                f"{options.keys:,} keys": _with_keys(first, needs_of, options.keys, 1),
                "10 keys": _with_keys(second, needs_of, 10, 1 if kind == "unique_by" else 1000),
                "a plain task": plain,
            }
            results = take_turns(
                lambda name, of=schedulers: of[name].microseconds_per_task(),
                list(schedulers),
                options.rounds,
            )
            report(f"Script time for a task with {kind}, µs", results)
            report("The same", {name: results[name] for name in ("10 keys", "a plain task")})


def members(first, second, options):
    def needs_of(member):
        return "", None, member

    with real_server() as third:
        plain = Scheduler(third)
        plain.fill(10, 1000)
        schedulers = {
            f"{options.members:,} members": _with_keys(first, needs_of, options.members, 2, 1),
            "10 members": _with_keys(second, needs_of, 10, 1000, 1),
            "a plain task": plain,
        }
        results = take_turns(
            lambda name: schedulers[name].microseconds_per_task(), list(schedulers), options.rounds
        )
    report("Script time for a task with a member, µs", results)
    report("The same", {name: results[name] for name in ("10 members", "a plain task")})


def usage(first, second, options):
    schedulers = {"keeping usage": Scheduler(first), "keep_usage = 0": Scheduler(second)}
    without = POLICY.model_copy(update={"keep_usage": 0})
    schedulers["keep_usage = 0"].broker.policy = lambda: without
    for scheduler in schedulers.values():
        scheduler.fill(10, 1000)
    compare(
        "Script time for a task, µs",
        lambda name: schedulers[name].microseconds_per_task(),
        list(schedulers),
        options.rounds,
    )


def idle_keys(server, _second, _options):
    print("\nRedis's keys, and the bytes that they take, after tasks with 10 and with 50,000 keys")
    for kind, needs_of in KINDS_OF_KEY.items():
        left = []
        for count in (10, 50_000):
            scheduler = _with_keys(server, needs_of, count, 1)
            scheduler.run_all()
            names = scheduler.redis.keys()
            left.append(f"{len(names)} of {sum(map(scheduler.redis.memory_usage, names)):,} bytes")
        print(f"  {kind:<32}{', and '.join(left)}", flush=True)


def queues(first, second, options):
    many = QueueList.of(["q", *map(str, range(999))], strict=False)
    cases = {"1,000 queues": (Scheduler(first), many), "1 queue": (Scheduler(second), ["q"])}
    for scheduler, _ in cases.values():
        scheduler.fill(10, 1000)
    compare(
        "Script time for a task when one of a worker's queues has work, µs",
        lambda name: cases[name][0].microseconds_per_task(queues=cases[name][1]),
        list(cases),
        options.rounds,
    )


def share_of_redis(server, workers, queue_names, is_full, seconds=15):
    """Each simulated worker makes the calls that a real one does, at a real one's pace."""
    scheduler = Scheduler(server)
    broker, held = scheduler.broker, {}
    infos = [WorkerInfo(f"w{n}", f"w{n}@host", SLOTS, queue_names, "") for n in range(workers)]
    for queue in queue_names if is_full else ():
        count = workers * SLOTS + 100
        scheduler.publish((f"tenant{n % 20}" for n in range(count)), queue=queue)
    for info in infos:
        held[info.worker_id] = scheduler.fetch(SLOTS, (), queue_names, info.worker_id)
        scheduler.sweep(info)
    every_s, mover = pace_in_fleet_of(workers), Mover(broker)
    beats_a_chore = max(1, math.ceil(chores_pace(every_s) / every_s))
    began_at, before_us = time.monotonic(), spent_us(scheduler.redis)[0]
    for turn in range(round(seconds / every_s * workers)):
        time.sleep(max(0, began_at + turn * every_s / workers - time.monotonic()))
        info, figures = infos[turn % workers], Figures()
        running_us, own = round((time.monotonic() - began_at) * 1e6), held[info.worker_id]
        if turn % beats_a_renewal(every_s) == 0:
            assert not leasing.renew(broker, info.worker_id, [(lease, running_us) for lease in own])
        for task in own.values():
            figures.note_busy(task, round(every_s * 1e6))
        scheduler.sweep(info)
        if turn % beats_a_chore == 0:
            figures.send(broker)
            mover.step(queue_names)
        broker.client.command("EXISTS", *(f"{q}:{step}" for q in queue_names for step in "0369"))
        for _ in range(0 if is_full else 2):  # For each wait that times out.
            broker.client.command("ZPOPMIN", broker.keys.queue("q", "wake"))
    return (spent_us(scheduler.redis)[0] - before_us) / 1e6 / (time.monotonic() - began_at)


def upkeep(server, _second, _options):
    print("\nRedis's CPU, as a share of one core, for the upkeep of")
    for title, *case in (
        ("1,000 idle workers", 1000, ["q"], False),
        ("1,000 full workers", 1000, ["q"], True),
        ("one full worker on 30 queues of 20 tenants", 1, [f"q{n}" for n in range(30)], True),
    ):
        print(f"  {title:<52}{share_of_redis(server, *case):>6.1%}", flush=True)


def longest(server, _second, _options):
    print("\nThe longest script, by SLOWLOG")
    scheduler = Scheduler(server)
    scheduler.redis.set_response_callback("SLOWLOG", lambda reply: reply)
    broker, publish, soon_ms = scheduler.broker, scheduler.publish, round(time.time() + 600) * 1000
    scheduler.sweep()

    def purge():
        inspector.inspect(broker)
        admin.purge(broker, "q")
        scheduler.report_all()

    def fall_due():
        for _ in range(150):
            publish(["large"], LARGE, eta_ms=soon_ms)
        scheduler.set_clock_ahead(601)
        scheduler.sweep()

    def expire():
        for number in range(1000):
            publish([f"stale{number}"] * 50, deadline_ms=soon_ms + 600_000)
        scheduler.set_clock_ahead(1202)
        scheduler.sweep()
        scheduler.report_all()

    wide = [f"tenant{number}" for number in range(10_000)]
    for title, work in (
        ("150 countdown tasks of 1 MB are sent and fall due", fall_due),
        ("status, and a purge of them", purge),
        ("a group of 150 of 1 MB", lambda: publish(["large"] * 150, LARGE)),
        ("running them, 32 at a time", scheduler.run_all),
        ("a group over 10,000 tenants", lambda: publish(wide)),
        ("status, and a purge of it", purge),
        ("50,000 tasks of 1,000 tenants expire at once", expire),
    ):
        scheduler.longest(title, work)


PARTS = {
    part.__name__: part
    for part in (longest, upkeep, queues, tenants, keys, idle_keys, members, usage)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--tenants", type=int, default=1_000_000)
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--members", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with real_server() as first, real_server() as second:
        for name in options.only or PARTS:
            PARTS[name](first, second, options)


if __name__ == "__main__":
    main()
