"""Seeded hostile loads, against the share that each party would get if work were a fluid."""

import random
from collections import Counter
from functools import partial

import pytest

from fairqueue._broker import admin
from fairqueue._policy.model import TenantPolicy
from tests.support.virtual import Pool, Visitors, play, scaled

PHASE_S = scaled(12, 8)
PHASES = scaled(4, 2)
STEADY = ("t0", "t1", "t2")


class Backlog:
    """Keeps tenants backlogged with tasks whose length changes under the scheduler's feet."""

    def __init__(self, world, pool, draw, is_fifo):
        self.world, self.pool, self.draw, self.is_fifo = world, pool, draw, is_fifo
        self.lengths, self.owners, self.waiting, self.seen = {}, {}, Counter(), 0

    def change_lengths(self):
        lengths = scaled([0.02, 0.1, 0.3], [0.15, 0.3])
        self.lengths = {name: self.draw.choice(lengths) for name in STEADY}

    def top_up(self):
        for task in self.pool.starts[self.seen :]:
            self.waiting[self.owners.get(task.id)] -= 1
        self.seen = len(self.pool.starts)
        for name in STEADY:
            if self.waiting[name] <= self.pool.slots:
                lengths = (self.lengths[name] * self.draw.uniform(0.5, 1.5) for _ in range(8))
                tasks = [self.world.new_task("all" if self.is_fifo else name, s) for s in lengths]
                self.owners |= {task.task_id: name for task in tasks}
                self.waiting[name] += len(tasks)
                self.world.publish(tasks, whole=True)


def worst_error(world, seed, *, is_fifo=False):
    """The largest gap to the fluid share in any phase, as a part of the capacity."""
    draw = random.Random(seed)
    pool = Pool(world, draw.randint(2, scaled(6, 3)))
    backlog = Backlog(world, pool, draw, is_fifo)
    visitors = pool.slots + draw.randint(1, 6)
    crowd = Visitors(world, pool, visitors, partial(draw.uniform, 0.05, 0.25))
    if is_fifo:
        crowd.tenant_of = lambda number: "all"

    def after_each():
        backlog.top_up()
        crowd.replace_leavers()

    worst = 0
    for phase in range(PHASES):
        # Every other phase has weights that the visitors can compete with.
        heaviest = 10_000 if phase % 2 else 10
        weights = {name: round(heaviest ** draw.random()) for name in STEADY}
        weights[draw.choice(STEADY)] = heaviest
        for name, weight in weights.items():
            admin.set_override(world.broker, name, TenantPolicy(weight=weight))
        backlog.change_lengths()
        after_each()
        start, end = world.t + 1, world.t + PHASE_S
        play(world, pool, end, after_each=after_each)
        used = Counter()
        for task in pool.starts:
            seconds = min(end, pool.ends_at(task)) - max(start, task.at)
            used[backlog.owners.get(task.id, "visitors")] += max(0, seconds)
        weights["visitors"] = visitors
        for name, weight in weights.items():
            worst = max(worst, abs(used[name] / used.total() - weight / sum(weights.values())))
    return worst


@pytest.mark.short
@pytest.mark.parametrize("seed", range(scaled(4, 1)))
def test_everyone_gets_the_fluid_share(world, seed):
    assert worst_error(world, seed) < scaled(0.04, 0.1)


@pytest.mark.parametrize("seed", range(scaled(2, 1)))
def test_fifo_fails_the_same_check(world, seed):
    assert worst_error(world, seed, is_fifo=True) > 0.25
