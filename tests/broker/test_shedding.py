"""Standing queues: who is shed, in which order, and what that saves."""

import random
from collections import Counter

import pytest

from fairqueue import Overloaded
from fairqueue._broker import admin
from tests.support.virtual import Pool, play, scaled

short = pytest.mark.short


def shed_classes(world, tenant="flood"):
    return [rank for rank in range(4) if world.send(tenant, importance=rank)]


@short
def test_classes_are_shed_in_steps_and_critical_work_never(world):
    world.configure(queues={"q": {"target_wait": 1}})
    world.fill(50, "flood")
    shed = {}
    for world.t in (1.5, 2.5, 3.5, 4.5, 60):
        shed[world.t] = shed_classes(world)
    assert shed == {1.5: [], 2.5: [0], 3.5: [0, 1], 4.5: [0, 1, 2], 60: [0, 1, 2]}
    error = world.send("flood").to_error()
    assert isinstance(error, Overloaded) and error.http_status == 503 and error.retry_after >= 1
    assert world.send("flood", started=True, importance=0) is None


@short
def test_a_quiet_tenant_that_also_waits_is_not_shed(world):
    world.configure(queues={"q": {"target_wait": 1}})
    world.fill(200, "flood")
    world.fill(3, "quiet")
    world.t = 60
    assert (shed_classes(world), shed_classes(world, "quiet")) == ([0, 1, 2], [])


def test_a_wait_of_the_tenants_own_making_is_not_overload(world):
    world.configure(queues={"q": {"target_wait": 1}})
    world.fill(50, "flood")
    admin.pause_tenant(world.broker, "flood", True)
    world.t = 60
    assert shed_classes(world) == []
    admin.pause_tenant(world.broker, "flood", False)
    assert shed_classes(world) == []


def test_a_burst_that_drains_sheds_nothing(world):
    world.configure(queues={"q": {"target_wait": 1}})
    world.fill(15, "flood", 0.1)
    refused = []
    events = [
        (n / 2, lambda: refused.append(world.send("flood", 0.1, importance=0))) for n in range(10)
    ]
    play(world, Pool(world, 1), 5, events)
    assert refused == [None] * 10


def test_classes_return_from_the_top_as_the_wait_falls(world):
    world.configure(queues={"q": {"target_wait": 1}})
    world.fill(100, "flood", 0.05)
    pool, first_accepted = Pool(world, 1), {}

    def offer():
        for rank in range(3):
            if world.send("flood", 0.05, importance=rank) is None:
                first_accepted.setdefault(rank, world.t)

    play(world, pool, 12, [(4.2 + n / 4, offer) for n in range(30)])
    assert 4.2 < first_accepted[2] <= first_accepted[1] <= first_accepted[0]


@short
def test_adaptive_lifo_serves_the_newest_only_while_the_queue_stands(world):
    world.configure(queues={"q": {"target_wait": 1, "order": "adaptive_lifo"}})
    for name in "abcd":
        world.send(id=name)
    world.t = 1.5
    world.finish(*(early := world.start()))
    world.t = 2.5
    assert [task.id for task in early + world.drain()] == list("adcb")
    for name in "ef":
        world.send(id=name)
    assert [task.id for task in world.drain()] == list("ef")
    world.t += 5
    world.assert_clean()


def test_a_shed_tenant_is_remembered_through_an_empty_moment_and_no_longer(world):
    world.configure(queues={"q": {"target_wait": 1}})
    world.fill(5, "flood")
    world.t = 10
    world.drain()
    world.sweep()
    assert world.tenant("flood")["shed"] == 3
    world.t += 12
    world.assert_clean()


def goodput(world, queue, overload=10):
    """In-time finishes as a part of capacity, and the part of the quiet tenant's that were."""
    world.configure(queues={"q": queue})
    draw, slots, length, deadline = random.Random(3), 2, scaled(0.1, 0.2), 5
    seconds, per_s, events, sent = scaled(25, 12), slots / length, [], Counter()

    def send(tenant):
        sent[tenant] += 1
        world.send(tenant, length, by=world.t + deadline)

    for tenant, rate in (("flood", per_s * overload), ("quiet", per_s / 10)):
        at = 0
        while (at := at + draw.expovariate(rate)) < seconds - (tenant == "quiet"):
            # Arrivals share ticks, which spares the model a fetch for each.
            events.append((round(at / 0.05) * 0.05, lambda tenant=tenant: send(tenant)))
    pool = Pool(world, slots)
    play(world, pool, seconds, events)
    in_time = Counter(
        task.tenant
        for task in pool.starts
        if task.stored.deadline_ms / 1000 - world.broker.now() + world.t >= pool.ends_at(task)
    )
    return (
        in_time.total() / len(pool.starts),
        len(pool.starts) / (per_s * seconds),
        in_time["quiet"] / sent["quiet"],
    )


@pytest.mark.parametrize("order", ["fifo", "adaptive_lifo"])
def test_goodput_holds_at_ten_times_capacity(world, order):
    in_time, busy, quiet = goodput(world, {"target_wait": 0.5, "order": order})
    assert in_time * busy > 0.9
    assert quiet == 1


def test_dropping_at_the_head_alone_does_not_hold_it(world):
    in_time, busy, _ = goodput(world, {}, overload=scaled(10, 5))
    assert in_time * busy < 0.7
