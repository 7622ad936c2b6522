"""Fan-outs on a Cluster: one width, one stop and one `then` for all the shards."""

import random

import pytest
from redis import exceptions

from fairqueue._broker import admin, mail, runs
from fairqueue._broker.groups import RunOptions
from fairqueue._broker.rules import ms
from fairqueue._celery.fan_out.run import Run
from tests.cluster.publishing_world import Died, sharded, shards  # noqa: F401
from tests.support.clusters import tenant_on
from tests.support.virtual import EPOCH

pytestmark = [pytest.mark.real_redis, pytest.mark.short]
A, B, C, D = (tenant_on(shard, shards=4) for shard in range(4))


@pytest.fixture
def world(sharded):  # noqa: F811
    return sharded


def fan_out(world, tenants, **options):
    items = [world.new_task(one, item=runs.item_of("run", n)) for n, one in enumerate(tenants)]
    assert world.publish(items, run=RunOptions("run", **options)) is None
    return Run(None, world.broker, "run")


def index_of(task):
    return int(task.stored.item.split("/")[1])


def start_all(world):
    world.carry()
    return sorted((one for own in world.each(lambda s: s.start(64)) for one in own), key=index_of)


def succeed(world, *tasks):
    for task in tasks:
        shard = world.broker.of_tenant(task.tenant)
        runs.settle(shard, task.stored.item, b"o%d" % index_of(task))
        with world.on(shard.number):
            world.finish(task)


def results(world):
    state = runs.read_state(world.broker, "run")
    assert state["done"]
    return [one.decode() or "n" for one in runs.read_results(world.broker, "run", state["total"])]


def thens(world):
    return [
        name for own in world.each(lambda s: s.reports()) for kind, name in own if kind == "then"
    ]


def lasting_keys(cluster):
    """Of runs, groups and letters."""
    return [
        key
        for node in cluster.primaries
        for key in node.redis.keys("*")
        if (b":batch:" in key or b":g:" in key or key.endswith(b":mail"))
        and node.redis.ttl(key) < 0
    ]


def test_one_tenants_run_stays_on_its_shard_and_is_found_by_its_id(world, cluster):
    run = fan_out(world, [C] * 3, width=2)
    assert {shard for shard, _ in world.calls} == {2}
    succeed(world, *start_all(world))
    assert (run.progress().ok, run.progress().waiting) == (2, 1)
    world.down = {0, 3}
    succeed(world, *start_all(world))
    assert (results(world), lasting_keys(cluster)) == (["o0", "o1", "o2"], [])
    with pytest.raises(exceptions.ConnectionError):
        Run(None, world.broker, "other").progress()
    world.down = set()
    with pytest.raises(LookupError):
        Run(None, world.broker, "other").progress()


@pytest.mark.parametrize("barrier", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_width_holds_over_shards_whatever_the_letters_do(world, cluster, barrier, seed):
    draw, width, total = random.Random(seed), 3 + seed, 30
    fan_out(world, draw.choices([A, B, C, D], k=total), width=width, barrier=barrier)
    running, started, letters = [], 0, []
    while running or started < total:
        for shard in world.broker.shards:
            lent = shard.run("carry_mail", 1, "")
            letters += [(shard, [lent[0], letter]) for letter in lent[1:]]
            mail.carry(shard, lent)
        for shard, lent in draw.sample(letters, min(2, len(letters))):
            mail.carry(shard, lent)
        new, ended = start_all(world), started - len(running)
        allowed = min(total, ended + width - (ended % width if barrier else 0))
        assert list(map(index_of, new)) == list(range(started, allowed))
        running, started = running + new, allowed
        draw.shuffle(running)
        succeed(world, *(running.pop() for _ in range(draw.randint(1, len(running)))))
    world.carry()
    assert (results(world), lasting_keys(cluster)) == ([f"o{n}" for n in range(total)], [])


@pytest.mark.parametrize("stop", ["deadline", "cancel", "purge"])
def test_a_stop_reaches_every_part_and_running_items_finish(world, cluster, stop):
    deadline_ms = ms(EPOCH + 2) * (stop == "deadline")
    run = fan_out(world, [B, C, D] * 5, width=2, deadline_ms=deadline_ms, callback="then")
    running = start_all(world)
    world.t = 3
    if stop == "cancel":
        run.cancel()
    elif stop == "purge":
        admin.purge(world.broker, "q", D)
    world.settle_down()
    assert (run.progress().never_started, run.progress().done, thens(world)) == (13, False, [])
    succeed(world, *running)
    assert start_all(world) == []
    assert (results(world), thens(world)) == (["o0", "o1", *"n" * 13], ["run"])
    runs.advance(world.broker, "run", "sent")
    world.settle_down()
    assert (world.total("queued", "scheduled", "unreported"), lasting_keys(cluster)) == (0, [])


@pytest.mark.parametrize("items", [[B, B], [B, C]])
@pytest.mark.parametrize("then", [[B], [D], [A, B, D]])
def test_then_is_sent_once_to_any_shard_and_parts_last_until_it_is(world, cluster, items, then):
    fan_out(world, items, width=2, callback="signature")
    succeed(world, *start_all(world))
    world.settle_down(3)
    assert (thens(world), runs.read_callback(world.broker, "run")) == (["run"], b"signature")
    assert sum(key.endswith(b":items") for key in lasting_keys(cluster)) == len(set(items))
    name = runs.then_of(runs.find(world.broker, "run"), "run")
    for _ in range(2):
        assert world.publish(map(world.new_task, then), started=True, then_of=name) is None
    runs.advance(world.broker, "run", "sent")
    world.settle_down()
    assert (world.total("queued"), world.total("staged")) == (len(then), 0)
    assert (results(world), lasting_keys(cluster)) == (["o0", "o1"], [])


def test_an_answer_may_overtake_the_news_that_the_run_is_accepted(world):
    def die(_shard, name):
        if name == "commit_group":
            raise Died

    world.after = die
    with pytest.raises(Died):
        fan_out(world, [A, B], width=1)
    assert Run(None, world.broker, "run").progress().waiting == 2
    for _ in range(2):
        succeed(world, *start_all(world))
    assert results(world) == ["o0", "o1"]


@pytest.mark.parametrize("down", [0, 1])
def test_it_goes_on_when_a_shard_is_back(world, down):
    fan_out(world, [A, B, B, A], width=2)
    succeed(world, *start_all(world))
    world.down = {down}
    world.settle_down(100)
    world.down = set()
    world.settle_down(3)
    succeed(world, *start_all(world))
    assert results(world) == ["o0", "o1", "o2", "o3"]


@pytest.mark.parametrize("lost", [0, 1])
def test_a_part_that_redis_lost_ends_the_rest(world, cluster, lost):
    fan_out(world, [A, B, A, B] if lost else [A, B, B, B], width=1 if lost else 2)
    node, shard = cluster.node_of(lost).redis, world.broker.shards[lost]
    node.delete(*node.keys(shard.keys.run("run") + "*"))
    for _ in range(2):
        succeed(world, *start_all(world))
        world.settle_down(3)
    assert world.each(lambda one: one.queue()["scheduled"])[1 - lost] == 0
    assert not [key for key in lasting_keys(cluster) if b":batch:" in key]
    if lost:
        assert results(world) == ["o0", "n", "n", "n"]


def keep_a_replica(cluster, shard):
    """Returns a call that puts the shard back as it is now, as a failover may."""
    node, pattern = cluster.node_of(shard.number).redis, f"{shard.keys.shared}*"
    kept = {key: (max(0, node.pttl(key)), node.dump(key)) for key in node.keys(pattern)}

    def fail_over():
        node.delete(*node.keys(pattern))
        for key, stored in kept.items():
            node.restore(key, *stored)

    return fail_over


@pytest.mark.parametrize("shard", [0, 1])
@pytest.mark.parametrize(("kept", "lost"), [(-1, 0), (-1, 2), (0, 1), (1, 2), (1, 3), (2, 4)])
def test_it_ends_whatever_a_failover_has_undone(world, cluster, shard, kept, lost):
    """The shard goes back from step `lost` to step `kept`. At -1 there was no fan-out."""
    world.settle_down()
    for step in range(-1, lost):
        if step == kept:
            fail_over = keep_a_replica(cluster, world.broker.shards[shard])
        if step < 0:
            fan_out(world, [A, B, B, A], width=1)
        else:
            succeed(world, *start_all(world))
            world.carry()
    fail_over()
    for _ in range(6):
        world.settle_down(6)
        succeed(world, *start_all(world))
    assert (world.total("queued", "scheduled", "running"), lasting_keys(cluster)) == (0, [])
    if kept >= 0:
        assert results(world) == ["o0", "o1", "o2", "o3"]


def test_a_very_wide_wave_is_let_in_by_steps(world):
    fan_out(world, [A, B] * 5100, width=5100, barrier=True)
    for shard in world.broker.shards[:2]:
        world.broker.shards[0].run("hear_news", "run", shard.number, 2550, 0, 0)
    assert world.total("queued") == 5100
    world.settle_down(3)
    assert world.total("queued") == 10200
