"""Promises 1 to 5 on seeded random loads, against answers that are computed here."""

import random
from collections import Counter, defaultdict
from functools import partial

import pytest

from fairqueue._broker import admin
from tests.support.virtual import Pool, play, scaled


def max_min(capacity, demands, weights):
    """Weighted max-min shares, by filling: whoever asks for less than its share gets it all."""
    shares, left = {}, dict(demands)
    while left:
        level = (capacity - sum(shares.values())) / sum(weights[name] for name in left)
        content = {name: asked for name, asked in left.items() if asked <= level * weights[name]}
        shares |= content or {name: level * weights[name] for name in left}
        left = {name: asked for name, asked in left.items() if name not in shares}
    return shares


def test_the_computed_answer_matches_one_worked_by_hand():
    shares = max_min(10, {"a": 1, "b": 99, "c": 99}, {"a": 1, "b": 1, "c": 2})
    assert shares == {"a": 1, "b": 3, "c": 6}


def worst_share_error(world, seed, *, fifo=False):
    """Plays a random load. Returns the largest gap to the max-min answer, as a part of capacity."""
    draw, seconds = random.Random(seed), scaled(60, 24)
    slots = draw.randint(2, scaled(5, 3))
    names = [f"t{n}" for n in range(draw.randint(3, 5))]
    weights = {name: draw.choice([1, 2, 4]) for name in names}
    # One flood, one quiet tenant, and others on either side of their share.
    demands = {name: slots * draw.uniform(0.1, 0.7) for name in names}
    demands |= {"t0": slots * 2.5, "t1": slots * 0.05}
    weights["t0"] = 1
    world.configure(tenants={name: {"weight": weight} for name, weight in weights.items()})
    events, owners = [], {}
    for name in names:
        length = draw.uniform(0.2, 0.7)
        for second in range(0, seconds, 3):
            count = round(demands[name] * (second + 3) / length) - round(
                demands[name] * second / length
            )
            lengths = [length * draw.uniform(0.9, 1.1) for _ in range(count)]
            # As one tenant, all the work is served in the order of arrival.
            tasks = [world.new_task("all" if fifo else name, took) for took in lengths]
            owners |= {task.task_id: name for task in tasks}
            if tasks:
                events.append((second, partial(world.publish, tasks, whole=True)))
    pool = Pool(world, slots)

    def no_slot_idles():
        assert len(pool.running) == slots or not world.queue()["queued"]

    play(world, pool, seconds, events, no_slot_idles)
    used = Counter()
    for task in pool.starts:
        used[owners[task.id]] += min(seconds, pool.ends_at(task)) - task.at
    fair = max_min(slots, demands, weights)
    return max(abs(used[name] / seconds - fair[name]) for name in names) / slots


@pytest.mark.short
@pytest.mark.parametrize("seed", range(scaled(4, 2)))
def test_worker_time_follows_weighted_max_min(world, seed):
    assert worst_share_error(world, seed) < scaled(0.025, 0.05)


@pytest.mark.parametrize("seed", range(scaled(3, 1)))
def test_fifo_fails_the_same_check(world, seed):
    assert worst_share_error(world, seed, fifo=True) > 0.1


@pytest.mark.parametrize("seed", range(scaled(4, 1)))
def test_the_lead_stays_within_the_stated_bound(world, seed):
    draw = random.Random(seed)
    slots, longest = draw.randint(1, 6), 1.5
    weights = {name: draw.choice([0.5, 1, 3]) for name in "abc"}
    world.configure(tenants={name: {"weight": weight} for name, weight in weights.items()})
    for name, lengths in zip("abc", ([0.05, longest], [longest], [0.1, 0.3]), strict=True):
        tasks = [world.new_task(name, draw.choice(lengths)) for _ in range(scaled(600, 250))]
        world.publish(tasks, whole=True)
    pool = Pool(world, slots)

    def check():
        used = pool.seconds_by_tenant(0, world.t)
        for one, other in ("ab", "ac", "bc"):
            lead = abs(used[one] / weights[one] - used[other] / weights[other])
            assert lead <= slots * longest / min(weights[one], weights[other]) + 0.001

    play(world, pool, scaled(100, 40) / slots, after_each=check)
    assert all(world.tenant(name)["queued"] for name in "abc")


class Model:
    """What must be waiting, kept in plain lists beside the broker, which is checked against it."""

    BOUNDS = {"a": 3, "b": 8, "c": 40}  # noqa: RUF012
    QUEUE_BOUND = 20

    def __init__(self, world, draw):
        self.world, self.draw = world, draw
        self.waiting, self.running, self.accepted = defaultdict(list), [], 0
        self.ended, self.refused = [], Counter()
        tenants = {name: {"max_queued": bound} for name, bound in self.BOUNDS.items()}
        world.configure(True, tenants=tenants, queues={"q": {"max_queued": self.QUEUE_BOUND}})

    def expected_refusal(self, tenant, count):
        own, total = len(self.waiting[tenant]), sum(map(len, self.waiting.values()))
        if own + count > self.BOUNDS[tenant]:
            return "tenant_full"
        is_small = own == 0 and count == 1
        return "queue_full" if total + count > (20 if is_small else 18) else None

    def stored(self):
        world = self.world
        lanes = {k: world.redis.lrange(k, 0, -1) for k in world.redis.keys("*:lane:*")}
        return lanes, world.counts()["accepted"], world.queue()["bytes"]

    def send(self):
        world, draw = self.world, self.draw
        tenant, count = draw.choice("abcc"), draw.choice([1, 1, 1, 3])
        tasks = [world.new_task(tenant, priority=draw.choice([0, 0, 3])) for _ in range(count)]
        expected = self.expected_refusal(tenant, count)
        before = expected and self.stored()
        verdict = world.publish(tasks, whole=count > 1)
        assert (verdict and verdict.reason) == expected
        if verdict:
            assert self.stored() == before
            self.refused[expected] += 1
            return
        for task in tasks:
            self.accepted += 1
            self.waiting[tenant].append((task.priority, self.accepted, task.task_id))

    def start(self):
        started = self.world.start(1)
        assert started or not any(self.waiting.values())
        for task in started:
            row = min(self.waiting[task.tenant])
            assert task.id == row[2]
            self.waiting[task.tenant].remove(row)
            self.running.append((task, row))

    def end(self):
        if self.running:
            task, row = self.running.pop(self.draw.randrange(len(self.running)))
            outcome = self.draw.choice(["succeeded", "failed", "unstarted", "undecodable"])
            self.world.finish(task, outcome=outcome)
            if outcome == "unstarted":
                self.waiting[task.tenant].append(row)
            else:
                self.ended.append(task.id)
                self.world.reports()

    def revoke(self):
        if line := self.waiting[self.draw.choice("abc")]:
            task_id = line.pop(self.draw.randrange(len(line)))[2]
            admin.revoke(self.world.broker, [task_id])
            assert self.world.reports() == [("revoked", task_id)]
            self.ended.append(task_id)


@pytest.mark.short
@pytest.mark.parametrize("seed", range(scaled(3, 1)))
def test_order_bounds_refusals_and_the_account_hold_at_every_step(world, seed):
    draw = random.Random(seed)
    model = Model(world, draw)
    steps = [model.send] * 5 + [model.start] * 4 + [model.end] * 4 + [model.revoke]
    for _ in range(scaled(400, 200)):
        world.t += draw.choice([0, 0.01])
        draw.choice(steps)()
        world.assert_balanced()
    while model.running or any(model.waiting.values()):
        model.start()
        model.end()
    assert set(model.refused) == {"tenant_full", "queue_full"}
    assert len(model.ended) == len(set(model.ended)) == model.accepted == world.counts()["accepted"]
    world.assert_clean()
