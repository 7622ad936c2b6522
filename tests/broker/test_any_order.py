"""Seeded calls in any order, with repeats, late arrivals and clock steps."""

import contextlib
import random
from collections import Counter
from datetime import date
from functools import partial

import pytest
import redis

from fairqueue._broker import admin, leasing, runs, usage
from fairqueue._broker.groups import RunOptions
from fairqueue._broker.leasing import Ending, Keeping
from fairqueue._broker.publishing import Batch
from fairqueue._policy.model import TenantPolicy
from tests.support.virtual import on, scaled

TENANTS, QUEUES, WORKERS = "abcd", "qr", "xyz"
TENANT_BOUND, QUEUE_BOUND, MOST_RUNNING, LIMIT = 12, 30, 3, 2
SUMS = ("queued", "scheduled", "staged", "unreported", "running", "bytes")
OUTCOMES = ["succeeded"] * 4 + [
    "failed",
    "unstarted",
    "requeued",
    "pushback",
    "lost",
    "undecodable",
]
# The calls that a process may send again, or that the network may deliver after it gave up.
REPEATED = ("enqueue", "reserve", "upload", "commit_group", "step_group", "fetch", "renew", "sweep")


class Callers:
    def __init__(self, world, draw):
        self.world, self.draw = world, draw
        self.running, self.sent, self.delayed = [], [], []
        self.accepted, self.has_seen = 0, Counter()
        world.configure(
            acks_late=True,
            lease=4,
            defaults={
                "max_queued": TENANT_BOUND,
                "max_running": MOST_RUNNING,
                "member_max_queued": 5,
                "member_max_running": 1,
                "quota": "1000000/month",
            },
            tenants={"c": {"alert_age": 3}, "d": {"rate": "5/s", "on_limit": "defer"}},
            queues={
                "q": {"max_queued": QUEUE_BOUND, "headroom": 1, "reserved_for_tenants": {"b": 2}},
                "r": {"max_queued": QUEUE_BOUND},
            },
            resources={
                "llm": {"limit": LIMIT},
                "host": {"limit": LIMIT, "rate": "5/s", "breaker": {"min_calls": 2, "cooldown": 2}},
            },
        )
        self.run, self.fault = world.broker.run, None
        world.broker.run = self.run_with_fault

    def run_with_fault(self, name, *arguments, **options):
        if name not in REPEATED:
            return self.run(name, *arguments, **options)
        call, fault, self.fault = partial(self.run, name, *arguments, **options), self.fault, None
        if fault == "delayed":
            self.delayed.append(call)
            raise redis.TimeoutError
        reply = call()
        if fault == "reply lost":
            raise redis.TimeoutError
        if not (name == "enqueue" and reply) and name != "reserve":
            self.sent.append(call)
        return reply

    def holdings(self, queue, tenant=None):
        record = self.world.tenant(tenant, queue) if tenant else self.world.queue(queue)
        return sum(record[figure] for figure in SUMS[:4])

    def draw_needs(self, may_merge):
        choice = self.draw.choice
        needs = choice([{}, {}, on(llm=None), on(host=choice("xy")), on(llm=None, host="x")])
        keys = choice(
            [{}, {}, {"order": choice("op")}, {"unique": "u"}, {"order": "o", "unique": "v"}]
        )
        if may_merge and "unique" in keys:
            keys |= choice([{}, {"debounce": 300, "max_debounce": 900}]) | {"merges": True}
        return needs | {
            "flow": needs.get("flow", {}) | keys | choice([{}, {}, {}, {"is_retry": True}])
        }

    def publish(self):
        world, draw = self.world, self.draw
        queue, size = draw.choice(QUEUES), draw.choice([1, 1, 1, 4])
        run = RunOptions(f"run{draw.random()}", width=2) if draw.random() < 0.1 else None
        tasks = [
            world.new_task(
                draw.choice(TENANTS),
                queue=queue,
                id=draw.choice([None, None, "same"]),
                eta=draw.choice([None, None, world.t + 2]),
                by=draw.choice([None, None, world.t + 1, world.t + 5]),
                member=draw.choice([None, None, *"mno"]),
                billing=draw.choice([None, None, {"refund_on": "expired failed revoked"}]),
                cost=draw.choice([1, 1, 2]),
                priority=draw.choice([0, 0, 3]),
                **self.draw_needs(may_merge=size == 1 and not run),
                payload=bytes(draw.choice([10, 2000])),
                kept=draw.choice([0, 5]),
                item=run and runs.item_of(run.run_id, number),
            )
            for number in range(size)
        ]
        batch, self.fault = Batch(whole=True, run=run), draw.choice([None] * 4 + ["reply lost"])
        batch.add(tasks)
        try:
            verdict = batch.commit(world.broker)
        except redis.TimeoutError:
            verdict = batch.commit(world.broker)
        self.has_seen[verdict and verdict.reason] += 1
        if verdict:
            batch.discard(world.broker)
            return
        if batch.merged_into:
            return
        self.accepted += size
        # Tasks that return to a queue may take it past its bound, but a publish never does.
        assert self.holdings(queue) <= QUEUE_BOUND
        assert all(self.holdings(queue, task.tenant) <= TENANT_BOUND for task in tasks)

    def fetch(self):
        world, worker, free = self.world, self.draw.choice(WORKERS), self.draw.randint(1, 3)
        # A fetch extends its worker's leases, and a worker that is so alive renews them too.
        self.renew([worker])
        self.give_back_unknown(worker)
        self.fault = self.draw.choice([None] * 6 + ["reply lost", "delayed"])
        first = world.next_lease
        try:
            self.running += world.fetch(free, "q r", worker=worker, keeping=Keeping(5, ["q"]))
        except redis.TimeoutError:
            leases = (leasing.lease_id(worker, first + n) for n in range(free))
            world.fetch(0, "", [Ending(lease, "unstarted") for lease in leases], worker)

    def give_back_unknown(self, worker):
        numbers = self.world.redis.hkeys(self.world.key(f"leases:{worker}"))
        leases = {leasing.lease_id(worker, int(number)) for number in numbers if number != b"*"}
        unknown = sorted(leases - {task.lease for task in self.running})
        self.world.fetch(0, "", [Ending(lease, "unstarted") for lease in unknown], worker)

    def finish(self):
        if self.running:
            task = self.running.pop(self.draw.randrange(len(self.running)))
            ending = Ending(task.lease, self.draw.choice(OUTCOMES), self.draw.randint(0, 10**6), 50)
            self.world.fetch(0, "", [ending], task.worker)

    def renew(self, workers=None):
        alive = workers or self.draw.sample(WORKERS, 2)
        self.world.renew(*(t._replace(at=self.world.t) for t in self.running if t.worker in alive))

    def repeat(self):
        for calls in (self.sent, self.delayed):
            if calls:
                calls.pop(self.draw.randrange(len(calls)))()
        del self.sent[:-20]

    def pass_time(self):
        self.world.t += self.draw.choice([0.01] * 8 + [0.5] * 8 + [1.5] * 8 + [100, -100])
        self.world.sweep("q r", insist=False)

    def operate(self):
        broker, tenant, queue = self.world.broker, *map(self.draw.choice, (TENANTS, QUEUES))
        weight = TenantPolicy(weight=self.draw.choice([0.01, 1, 10_000]))
        self.draw.choice(
            [
                partial(admin.revoke, broker, ["same", f"t{self.draw.randrange(300)}"]),
                partial(admin.set_override, broker, tenant, weight),
                partial(admin.pause_tenant, broker, tenant, self.draw.random() < 0.3),
                partial(admin.purge, broker, queue, tenant),
                partial(self.world.reports, queue),
                partial(self.world.reports, queue),
            ]
        )()

    def check(self):
        world = self.world
        for copy in ("llm", "host=x", "host=y"):
            assert world.redis.zcard(world.key(f"r:{copy}:holders")) <= LIMIT
        for queue in QUEUES:
            world.assert_balanced(queue)
            total, tenants = world.queue(queue), world.tenants(TENANTS, queue)
            assert [total[f] for f in SUMS] == [sum(t[f] for t in tenants) for f in SUMS]
            assert max(tenant["running"] for tenant in tenants) <= MOST_RUNNING

    def drain(self):
        world = self.world
        for tenant in TENANTS:
            admin.pause_tenant(world.broker, tenant, False)
        for _ in range(100):
            world.pass_time(6, queues="q r")
            world.drain("q r")
            if not any(
                world.queue(q)[f] for q in QUEUES for f in ("queued", "scheduled", "running")
            ):
                return
            if not any(world.queue(q)["queued"] for q in QUEUES):
                world.t += 20


@pytest.mark.short
@pytest.mark.parametrize("seed", range(scaled(4, 1)))
def test_the_account_adds_up_no_bound_is_passed_and_nothing_is_left(world, seed):
    draw = random.Random(seed)
    callers = Callers(world, draw)
    steps = [callers.publish] * 5 + [callers.fetch, callers.finish] * 3 + [callers.operate] * 2
    steps += [callers.renew, callers.repeat, callers.pass_time]
    with contextlib.ExitStack() as undo:
        undo.callback(vars(world.broker).pop, "run")
        for _ in range(scaled(500, 120)):
            draw.choice(steps)()
            callers.check()
    callers.drain()
    assert sum(world.counts(queue)["accepted"] for queue in QUEUES) == callers.accepted
    used = [usage.read(world.broker, tenant, date(2027, 1, 1), None) for tenant in TENANTS]
    assert sum(one.tasks for one in used) == callers.accepted
    assert [one.cost for one in used] == [one.quota.used for one in used]
    assert not any(world.counts(queue)["evicted"] for queue in QUEUES)
    assert scaled(callers.has_seen["queue_full"] + callers.has_seen["tenant_full"], True)
    world.assert_clean("q r")
