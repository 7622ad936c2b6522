"""A queue's bound over shards: never passed, and never refused far below."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairqueue._broker import room
from tests.cluster.publishing_world import Died, sharded, shards  # noqa: F401
from tests.support.clusters import tenant_on

pytestmark = [pytest.mark.real_redis, pytest.mark.short]
A, B, C, D = (tenant_on(shard, shards=4) for shard in range(4))


@pytest.fixture
def world(sharded, monkeypatch):  # noqa: F811
    # Tasks leave a virtual world faster than they can leave a real one.
    monkeypatch.setattr(room, "_LONGEST_REST_S", 0)
    return sharded


def bound(world, tasks=1_000_000, **more):
    world.configure(queues={"q": {"max_queued": tasks, **more}})


def flood(world, tenant, **fields):
    """How many are accepted before the first refusal."""
    return next(count for count in range(10_000) if world.send(tenant, **fields))


def units(world):
    return [shard.run("survey_room", "q", "queue_full", 1, 0)[0] for shard in world.broker.shards]


def test_one_tenant_fills_nine_tenths_and_small_ones_the_rest(world):
    bound(world, 400)
    assert flood(world, A) == 360
    assert len([call for call in world.calls if call == (1, "survey_room")]) < 25
    assert sum(world.send(f"small{number}") is None for number in range(50)) == 40
    assert world.all_counts()["refused:queue_full"] == 11
    verdict = world.send(B)
    assert (verdict.reason, verdict.limit) == ("queue_full", 400)


def test_bytes_have_parts_of_their_own(world):
    bound(world, max_queued_bytes=100_000)
    assert flood(world, A, payload=b"x" * 1000) > 80
    assert 88_000 < world.total("bytes") <= 90_000
    assert world.send(A, payload=b"x" * 1000).reason == "queue_bytes"
    assert world.send(B, payload=b"x" * 9000) is None
    assert world.send(C, payload=b"x" * 100_001).reason == "message_size"


def test_a_changed_bound_rescales_every_part(world):
    bound(world, 40)
    assert flood(world, A) == 36
    bound(world, 100)
    assert flood(world, B) == 90 - 36
    bound(world, 0)
    assert world.send(C).reason == "queue_full"


@pytest.mark.parametrize("shards", [16])
@pytest.mark.parametrize("most", [1, 3, 10, 18, 150])
def test_no_history_passes_the_bound_or_is_refused_below_it(world, most):
    bound(world, most)
    draw, held, refused = random.Random(most), 0, 0
    tenants = [f"t{number}" for number in range(12)]
    for _ in range(150):
        tenant = draw.choice(tenants[: draw.choice([2, 12])])
        if draw.random() < 0.25:
            with world.on(world.broker.of_tenant(tenant).number) as shard:
                held -= len(shard.start(draw.randint(1, 1 + most // 8)))
            continue
        count = draw.randint(1, 1 + most // 12)
        if world.publish([world.new_task(tenant) for _ in range(count)], whole=True):
            refused += 1
            assert held + count > most * 0.8
        else:
            held += count
            assert held <= most
    assert world.total("queued") == held
    assert 0 < refused == world.all_counts()["refused:queue_full"]


@pytest.mark.parametrize("shards", [16])
@pytest.mark.parametrize("most", [1, 10, 100])
def test_many_producers_at_once(world, most):
    bound(world, most)
    with ThreadPoolExecutor(8) as pool:
        verdicts = list(pool.map(world.send, (f"t{number}" for number in range(most + 7))))
    assert most * 0.8 <= verdicts.count(None) == world.total("queued") <= most


def test_a_shard_that_is_down_keeps_only_its_own_part(world):
    bound(world, 200)
    world.down = {3}
    assert flood(world, A) == 135
    world.down = set()
    assert flood(world, B) == 45


def test_small_tenants_have_room_while_the_shard_of_a_flood_is_down(world):
    bound(world, 400)
    assert flood(world, A) == 360
    world.down = {0}
    small = [tenant_on(1, f"small{number}-", 4) for number in range(31)]
    assert [world.send(tenant) is None for tenant in small] == [True] * 30 + [False]


def test_a_producer_that_dies_while_it_borrows_leaks_nothing(world):
    def die(shard, name):
        if (shard, name) == (0, "move_room"):
            raise Died

    bound(world, 100)
    whole, world.before = sum(units(world)), die
    with pytest.raises(Died):
        flood(world, A)
    assert sum(units(world)) < whole
    world.before = world.after
    flood(world, B)
    assert (world.total("queued"), sum(units(world))) == (90, whole)


@pytest.mark.parametrize("loser", [0, 1])
def test_a_move_that_a_failover_loses_on_one_side_is_mended(world, loser):
    bound(world, 100)
    whole, shard = sum(units(world)), world.broker.shards[loser]
    flood(world, A)
    assert shard.client.command("DEL", f"{shard.keys.shared}2:room:q")
    with world.on(0) as view:
        view.drain()
    assert flood(world, C) == 90
    assert sum(units(world)) == whole


def test_a_shard_that_forgets_the_queue_remembers_what_it_gave(world):
    bound(world, 100)
    world.send(B)
    with world.on(1) as view:
        view.drain()
    flood(world, A)
    with world.on(1) as view:
        for view.t in (100, 200, 200 + 86400):
            view.sweep("other")
        assert not view.broker.client.command("EXISTS", view.broker.keys.queue("q"))
    assert flood(world, B) == 1


def test_a_refused_flood_does_not_read_every_shard_each_time(sharded, monkeypatch):  # noqa: F811
    monkeypatch.setitem(room._REST_S, "queue_full", 1)
    monkeypatch.setattr(room, "_LONGEST_REST_S", 600)
    monkeypatch.setattr(room, "_resting_until", {})
    bound(sharded, 200)
    assert flood(sharded, A) >= 160
    sharded.calls.clear()
    assert all(sharded.send(A) for _ in range(20))
    assert {shard for shard, _ in sharded.calls} == {0}
    assert sharded.send(B) is None


def test_the_commonest_publish_takes_the_short_way(world, cluster):
    for _ in range(3):
        world.send(A)
    node = cluster.node_of(0).redis
    node.config_resetstat()
    world.send(A)
    assert node.info("commandstats")["cmdstat_hmget"]["calls"] == 2
