"""A group over several shards is whole or refused, whatever becomes of its producer."""

import contextlib
import itertools

import pytest
from redis import exceptions

from fairqueue._broker.publishing import Batch
from tests.cluster.publishing_world import Died, sharded, shards  # noqa: F401
from tests.support.clusters import tenant_on

pytestmark = [pytest.mark.real_redis, pytest.mark.short]
A, B, C, D = (tenant_on(shard, shards=4) for shard in range(4))


@pytest.fixture
def world(sharded):  # noqa: F811
    return sharded


def group_of(world, *tenants, **fields):
    batch = Batch(whole=True)
    batch.add([world.new_task(tenant, **fields) for tenant in tenants])
    return batch


def fail_after(world, count, error):
    """The reply to that many scripts from now is never seen."""
    left = itertools.count(count - 1, -1)

    def after(_shard, name):
        if name != "store_rules" and next(left) == 0:
            raise error

    world.after = after


def queued(world):
    return world.each(lambda shard: shard.queue()["queued"])


def leftovers(cluster):
    return [key for key in cluster.keys() if ":g:" in key or key.endswith((":mail", ":groups"))]  # noqa: SIM118


# Three reserve and upload, two seal, one commits and is asked, two hear, and the lead is told so.
STEPS = 13


def test_each_task_goes_to_its_tenants_shard_in_order(world, cluster):
    tasks = [world.new_task(tenant) for tenant in [B, D, A] * 150]
    assert world.publish(tasks, whole=True) is None
    assert leftovers(cluster) == []
    ran = world.each(lambda shard: [task.id for task in shard.start(200)])
    assert ran == [[task.task_id for task in tasks if task.tenant == one] for one in (A, B, C, D)]


def test_tenants_of_one_shard_need_one_call(world):
    assert group_of(world, B, tenant_on(1, "other", 4)).commit(world.broker) is None
    assert [call for call in world.calls if call[1] != "store_rules"] == [(1, "enqueue")]


@pytest.mark.parametrize("step", range(1, STEPS + 1))
def test_a_producer_that_dies_leaves_all_or_nothing(world, cluster, step):
    world.configure(defaults={"quota": "2/day"})
    fail_after(world, step, Died)
    with pytest.raises(Died):
        group_of(world, B, C, D, B, C, D).commit(world.broker)
    is_accepted = (1, "commit_group") in world.calls
    world.settle_down(3 if is_accepted else 124)
    assert queued(world) == ([0, 2, 2, 2] if is_accepted else [0] * 4)
    assert (world.total("staged", "scheduled"), leftovers(cluster)) == (0, [])
    assert [bool(world.send(tenant, cost=2)) for tenant in (B, C, D)] == [is_accepted] * 3


@pytest.mark.parametrize("gives_up", [False, True])
@pytest.mark.parametrize("step", range(1, STEPS + 1))
def test_after_a_lost_reply_it_is_repeated_or_given_up_whole(world, cluster, step, gives_up):
    world.configure(defaults={"quota": "2/day"})
    batch = group_of(world, B, C, D)
    fail_after(world, step, exceptions.ConnectionError)
    try:
        assert batch.commit(world.broker) is None
    except exceptions.ConnectionError:
        assert (batch.discard if gives_up else batch.commit)(world.broker) is None
    each = int((1, "commit_group") in world.calls)
    assert each or gives_up
    world.settle_down(3)
    assert (queued(world), world.total("staged"), leftovers(cluster)) == ([0, *[each] * 3], 0, [])
    assert [world.send(tenant, cost=2 - each) for tenant in (B, C, D)] == [None] * 3


def test_a_follower_that_is_down_at_the_commit_is_accepted_however_late(world, cluster):
    world.after = lambda _, name: world.down.add(2) if name == "commit_group" else None
    assert group_of(world, A, C).commit(world.broker) is None
    world.settle_down(600)
    world.down.clear()
    with world.on(2) as follower:
        follower.sweep()
    world.carry_from(2)  # It asks before the lead's letter comes.
    assert queued(world) == [1, 0, 1, 0]
    world.settle_down(3)
    assert (queued(world), leftovers(cluster)) == ([1, 0, 1, 0], [])


def test_a_sealed_follower_waits_while_its_lead_is_down(world):
    def after(_shard, name):
        if name == "commit_group":
            world.down.add(0)

    world.after = after
    assert group_of(world, A, C).commit(world.broker) is None
    world.settle_down(600)
    world.down.clear()
    assert (queued(world), world.total("staged")) == ([1, 0, 0, 0], 1)
    world.settle_down(3)
    assert queued(world) == [1, 0, 1, 0]


def test_a_shard_that_is_down_fails_the_call_and_the_others_keep_nothing(world):
    world.down, batch = {3}, group_of(world, A, B, D)
    with contextlib.suppress(exceptions.ConnectionError):
        batch.commit(world.broker)
        raise AssertionError("it was answered")
    batch.discard(world.broker)
    world.down = set()
    assert world.total("staged", "queued", "bytes") == 0


def test_a_slow_producer_keeps_every_part_open(world):
    def after(_shard, name):
        if name == "upload":
            world.settle_down(20)

    world.after = after
    assert group_of(world, A, *[B] * 500, C).commit(world.broker) is None
    assert queued(world) == [1, 500, 1, 0]


@pytest.mark.parametrize("limit", [{"max_queued": 3}, {"quota": "3/day"}, {"rate": "3/h"}])
def test_a_refusal_gives_back_room_rate_and_quota_everywhere(world, cluster, limit):
    world.configure(defaults=limit)
    assert world.send(D) is None
    batch = group_of(world, *[A, B, D] * 3)
    assert batch.commit(world.broker).tenant == D
    assert (world.total("staged"), leftovers(cluster)) == (0, [])
    refusals = world.each(
        lambda shard: sum(n for key, n in shard.counts().items() if "refused" in key)
    )
    assert refusals == [0, 0, 0, 1]
    assert [world.send(tenant) for tenant in [A, B] * 3] == [None] * 6


def test_a_refused_group_may_be_tried_again(world):
    world.configure(defaults={"max_queued": 1})
    world.send(C)
    batch = group_of(world, A, C)
    assert batch.commit(world.broker).reason == "tenant_full"
    world.each(lambda shard: shard.drain())
    assert batch.commit(world.broker) is None
    assert queued(world) == [1, 0, 1, 0]


def test_the_queues_bound_is_judged_over_the_whole_group(world):
    world.configure(queues={"q": {"max_queued": 100}})
    verdict = group_of(world, *[A, B, C] * 31).commit(world.broker)
    assert (verdict.reason, verdict.bound, verdict.amount) == ("cost", "queue", 93)
    assert group_of(world, *[A] * 70, *[B] * 15).commit(world.broker) is None
    assert group_of(world, *[C, D] * 10).commit(world.broker).reason == "queue_full"
    assert world.total("queued", "staged") == 85
