"""The real scripts on a virtual clock, with workers that exist only as arithmetic."""

import heapq
import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
import redis

from fairqueue import Policy
from fairqueue._broker import leasing, records, reports
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Client, PoolServer
from fairqueue._broker.cluster import Cluster
from fairqueue._broker.leasing import CALL_LEASES, Ending, Keeping, WorkerInfo
from fairqueue._broker.local import local_server
from fairqueue._broker.names import escape_once, resource_set
from fairqueue._broker.publishing import Batch
from fairqueue._broker.rules import TaskFacts, ms
from fairqueue._broker.tasks import NewTask, StoredTask
from tests.support.servers import PROGRAM

# 2027-01-15 08:00 UTC, which starts an hour.
EPOCH = 1_800_000_000
# The keys that a drained broker may keep for ever: none is about one task or one tenant.
SHARED_KEYS = ("meta", "workers", "overrides", "paused", "dead", "dead-times")
LASTING_KEYS = (
    "queues",
    "busy",
    "senders",
    "revoked",
    "rule-times",
    "rules-by-policy",
    "resource-overrides",
    "usage-months",
)
QUEUE_SUMS = (
    "queued", "scheduled", "staged", "unreported", "running", "held", "bytes", "gaps",
    "waiting_tenants", "at_share",
)  # fmt: skip
# How the keys start whose names have no layout in them.
BOTH_LAYOUTS = (*SHARED_KEYS, "batch:", "rate:", "quota:", "deferred:")


def scaled(real, embedded):
    """A size for a real server, or a smaller one for the embedded broker."""
    return real if PROGRAM else embedded


def on(**keys):
    """The fields of a task that needs these resources, each under a key or None."""
    texts = {name: escape_once("" if key is None else str(key)) for name, key in keys.items()}
    return {"resources": resource_set(keys), "flow": {"keys": texts}}


class Started(NamedTuple):
    lease: str
    stored: StoredTask
    at: float

    @property
    def tenant(self):
        return self.stored.tenant

    @property
    def id(self):
        return self.stored.task_id

    @property
    def worker(self):
        return self.lease.partition(".")[0]


def by_worker(tasks):
    found = defaultdict(list)
    for task in tasks:
        found[task.worker].append(task)
    return found.items()


class World:
    """One broker. `t` is its clock, in seconds since `EPOCH`."""

    def __init__(self, url):
        self.t, self.url = 0.0, url
        self.policy = Policy()
        if "+cluster" in url:
            self.redis, client = None, Client(Cluster(url), patient=True)
        else:
            self.redis = redis.Redis.from_url(url)
            client = Client(PoolServer(redis.ConnectionPool.from_url(url)))
        self.broker = Broker(client, lambda: self.policy, lambda: EPOCH + self.t)
        self.fetched = None
        self._ids, self.next_lease = itertools.count(), 0

    def close(self):
        self.broker.client.close()
        if self.redis:
            self.redis.close()

    def configure(self, acks_late=False, **policy):
        self.policy = Policy(**policy)
        self.broker.facts = TaskFacts(acks_late)

    def new_task(self, tenant="a", seconds=0, *, queue="q", id=None, eta=None, by=None, **fields):
        """A task that runs for `seconds`. `eta` and `by` (its deadline) are times, like `t`."""
        fields.setdefault("payload", str(seconds).encode())
        times = {"eta_ms": eta, "deadline_ms": by}
        fields.update({name: ms(EPOCH + t) for name, t in times.items() if t is not None})
        if place := fields.get("item"):
            fields["item"] = {"place": place, "id": id, "timeout": None}
        return NewTask(queue, tenant, id or f"t{next(self._ids)}", "task", **fields)

    def publish(self, new_tasks, **mode):
        """None if they are accepted, and else the verdict."""
        batch = Batch(**mode)
        for new_task in new_tasks:
            batch.add([new_task])
        if verdict := batch.commit(self.broker):
            batch.discard(self.broker)
        return verdict

    def send(self, *task, started=False, **fields):
        return self.publish([self.new_task(*task, **fields)], started=started)

    def fill(self, count, *task, **fields):
        new_tasks = (self.new_task(*task, **fields) for _ in range(count))
        assert self.publish(new_tasks, whole=True) is None

    def fetch(self, free=1, queues="q", endings=(), worker="w", **options):
        """One call. `queues` is their names, joined by spaces, or a `QueueList`."""
        number, self.next_lease = self.next_lease, self.next_lease + free
        source = queues.split() if isinstance(queues, str) else queues
        self.fetched = leasing.fetch(self.broker, worker, number, free, source, endings, **options)
        tasks = enumerate(self.fetched.tasks, number)
        return [Started(leasing.lease_id(worker, n), stored, self.t) for n, stored in tasks]

    def start(self, free=1, queues="q", endings=(), **options):
        """Fetches as a worker does: again, for as long as the broker says that it is behind."""
        started = []
        for _ in range(10_000):
            asked = min(CALL_LEASES, free - len(started))
            got = self.fetch(asked, queues, endings, **options)
            started, endings = started + got, ()
            if len(started) == free or (self.fetched.again_in_s != 0 and len(got) < asked):
                return started
        raise AssertionError("the broker asks for fetch after fetch")

    def start_when_possible(self):
        """One task, as soon as time alone lets one start."""
        while not (started := self.start()):
            self.t += self.fetched.again_in_s
        return started[0]

    def ending(self, task, outcome="succeeded", detail=""):
        return Ending(task.lease, outcome, round((self.t - task.at) * 1e6), detail)

    def finish(self, *tasks, outcome="succeeded", detail=""):
        for worker, own in by_worker(tasks):
            for at in range(0, len(own), CALL_LEASES):
                endings = [self.ending(task, outcome, detail) for task in own[at:][:CALL_LEASES]]
                self.fetch(0, "", endings, worker)

    def renew(self, *tasks):
        """Returns the leases that are gone."""
        gone = []
        for worker, own in by_worker(tasks):
            running_us = [(task.lease, self.ending(task).took_us) for task in own]
            gone += leasing.renew(self.broker, worker, running_us)
        return gone

    def keep_slots(self, worker, keeping):
        leasing.keep_slots(self.broker, worker, keeping, 3)

    def sweep(self, queues="q", insist=True):
        """By a worker that holds no lease. Unless it insists, it sweeps only what is due."""
        info = WorkerInfo("sweeper", "host", 1, queues.split(), "")
        insisted, oldest = info.queues if insist else (), dict.fromkeys(info.queues, (0, ""))
        for _ in range(10_000):
            swept = leasing.sweep(self.broker, info, 15, insisted=insisted)
            insisted, oldest = (), oldest | swept.oldest
            if swept.again_in_s != 0:
                return swept._replace(oldest=oldest)
        raise AssertionError("the broker asks for round after round")

    def pass_time(self, seconds, renewing=(), queues="q"):
        """Time passes while some worker makes its rounds."""
        until = self.t + seconds
        self.sweep(queues)
        while self.t < until:
            self.t = min(until, self.t + self.policy.lease / 4)
            if renewing:
                self.renew(*renewing)
            self.sweep(queues)

    def drain(self, queues="q", seconds=0.01):
        """Runs all that can start, one task at a time, and returns those tasks."""
        ran = []
        while got := self.start(1, queues, [self.ending(task) for task in ran[-1:]]):
            ran += got
            self.t += seconds
        return ran

    def reports(self, queue="q"):
        """Takes every report, as (kind, task id or run id)."""
        found, lease = [], ""
        while True:
            finished, lease = lease, f"r{next(self._ids)}"
            if not (taken := reports.take(self.broker, queue, lease, finished)):
                return found
            found += [(kind, task.task_id if task else name) for kind, name, task in taken]

    def key(self, name):
        return f"{{fq}}:{name}" if name.startswith(BOTH_LAYOUTS) else f"{{fq}}:2:{name}"

    def take_wake_up(self, queue="q"):
        return bool(self.redis.delete(self.key(f"q:{queue}:wake")))

    def queue(self, name="q"):
        return records.read_queue(self.broker, name)

    def tenant(self, name, queue="q"):
        return self.tenants([name], queue)[0]

    def tenants(self, names, queue="q"):
        return records.read_tenants(self.broker, queue, names)

    def counts(self, queue="q"):
        return +records.take_snapshot(self.broker, queue, 0, 1).counts

    def assert_balanced(self, name="q"):
        queue, counts = self.queue(name), self.counts(name)
        ends = ("finished:", "expired", "revoked", "dead", "ejected")
        ended = sum(count for counter, count in counts.items() if counter.startswith(ends))
        assert counts["accepted"] == queue["queued"] + queue["scheduled"] + queue["running"] + ended

    def assert_clean(self, queues="q"):
        """Nothing is counted, and no key is left but shared ones, usage and those that expire."""
        self.sweep(queues)
        for name in queues.split():
            self.reports(name)
        self.sweep(queues)
        allowed = {*SHARED_KEYS, *LASTING_KEYS}
        for name in self.policy.resources:
            allowed |= {f"r:{name}", f"r:{name}:samples", f"r:{name}:controller"}
        for name in queues.split():
            self.assert_balanced(name)
            queue = self.queue(name)
            assert {figure: queue[figure] for figure in QUEUE_SUMS if queue[figure]} == {}
            assert self.redis.hkeys(self.key(f"q:{name}")) in ([], [b"*"])
            counts = records.take_snapshot(self.broker, name, 0, 1).counts
            assert not any(count for key, count in counts.items() if key.startswith("waiting:"))
            allowed |= {f"q:{name}", f"q:{name}:counts", f"q:{name}:wake"}
            allowed |= {f"q:{name}:slots", f"q:{name}:slot-times"}
            allowed |= {f"q:{name}:history", f"q:{name}:long-history"}
            assert not queue["claims"]
        # A worker's own record lasts until one lease after its last call.
        for worker in self.redis.zrange(self.key("lease-times"), 0, -1):
            allowed |= {"lease-times", own := f"leases:{worker.decode()}"}
            assert self.redis.hkeys(self.key(own)) in ([], [b"*"])
        lasting = {key.decode() for key in self.redis.keys("*") if self.redis.pttl(key) == -1}
        left = lasting - set(map(self.key, allowed))
        assert {key for key in left if ":rules:" not in key and ":usage:" not in key} == set()


class Pool:
    """Slots that run each task for as long as its payload says, and renew once a second."""

    _numbers = itertools.count()

    def __init__(self, world, slots, queues="q", ends=lambda task: ()):
        """`ends` is called as each task ends, and may give its outcome and detail."""
        self.world, self.slots, self.queues, self.ends = world, slots, queues, ends
        self.running, self.starts, self.worker = {}, [], f"pool{next(self._numbers)}"

    @staticmethod
    def ends_at(task):
        return task.at + float(task.stored.payload)

    @property
    def keeping(self):
        queues = [q for q in self.queues.split() if q in self.world.policy._keeping_queues]
        return Keeping(self.slots, queues) if queues else None

    def beat(self):
        if self.keeping:
            self.world.keep_slots(self.worker, self.keeping)

    def pull(self):
        world = self.world
        ended = [task for task in self.running.values() if self.ends_at(task) <= world.t]
        for task in ended:
            del self.running[task.lease]
        free = self.slots - len(self.running)
        endings = [world.ending(task, *self.ends(task)) for task in ended]
        options = {"worker": self.worker, "keeping": self.keeping}
        started = world.start(free, self.queues, endings, **options) if free else []
        self.running.update({task.lease: task for task in started})
        self.starts += started
        again_s = world.fetched.again_in_s if len(started) < free else None
        self.again_at = world.t + again_s if again_s else float("inf")

    def next_at(self):
        return min([self.again_at, *map(self.ends_at, self.running.values())])

    def seconds_by_tenant(self, start, end):
        used = Counter()
        for task in self.starts:
            used[task.tenant] += max(0, min(end, self.ends_at(task)) - max(start, task.at))
        return used


class Visitors:
    """Callers who each keep one task in the system, under a new tenant id every time."""

    def __init__(self, world, pool, count, length, **fields):
        self.world, self.pool, self.length, self._fields = world, pool, length, fields
        self.tenant_of = "visitor{}".format
        self._count, self._numbers, self._seen = count, itertools.count(), 0
        self._waiting, self._running = set(), set()

    def replace_leavers(self):
        started = {task.id for task in self.pool.starts[self._seen :]} & self._waiting
        self._seen, self._waiting = len(self.pool.starts), self._waiting - started
        self._running = (self._running | started) & {t.id for t in self.pool.running.values()}
        while len(self._waiting) + len(self._running) < self._count:
            tenant = self.tenant_of(next(self._numbers))
            task = self.world.new_task(tenant, self.length(), **self._fields)
            assert self.world.publish([task]) is None
            self._waiting.add(task.task_id)


def play(world, pools, until, events=(), after_each=lambda: None):
    """Runs the pools up to a time. An event is (time, function)."""
    pools = pools if isinstance(pools, list) else [pools]
    due = [(at, n, action) for n, (at, action) in enumerate(events)]
    heapq.heapify(due)
    beat_at = world.t + 1
    for pool in pools:
        pool.beat()
    while True:
        while due and due[0][0] <= world.t:
            heapq.heappop(due)[2]()
        if world.t >= beat_at:
            beat_at += 1
            world.renew(*(task for pool in pools for task in pool.running.values()))
            for pool in pools:
                pool.beat()
        for pool in pools + pools[:-1]:
            pool.pull()
        after_each()
        if world.t >= until:
            return
        world.t = min(until, beat_at, *(p.next_at() for p in pools), *(e[0] for e in due[:1]))


@pytest.fixture(scope="session")
def shared_server():
    with local_server(program=PROGRAM) as server:
        yield server


@pytest.fixture
def world(shared_server):
    made = World(shared_server.url)
    made.redis.flushall()
    yield made
    made.close()
