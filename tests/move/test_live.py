"""What a move does while tasks run, and while both stores are changed."""

import pytest

from fairqueue._broker import admin, limits, resources, usage
from fairqueue._broker.broker import Broker
from fairqueue._broker.move import rounds
from fairqueue._broker.move.rounds import Left
from fairqueue._broker.move.stores import MoveError, Store, unfinished
from fairqueue._broker.names import Copy
from fairqueue._policy.model import TenantPolicy, parse_resource_override
from fairqueue._policy.units import Rate
from tests.move.moving import (
    begun,
    beside,
    catch_up,
    finish,
    killed_after,
    move_all,
    open_move,
    run_all,
    wait_for_mark,
)
from tests.support.cluster_world import ClusterWorld
from tests.support.virtual import EPOCH

pytestmark = pytest.mark.real_redis
ORDERED, UNIQUE = {"order": "k"}, {"unique": "u", "merges": True}


def ids(started):
    return [task.id for task in started]


def used(world, tenant="a"):
    found = usage.read(world.broker, tenant, None, None)
    return found.tasks, found.cost, found.quota and found.quota.used


@pytest.mark.short
def test_the_source_starts_nothing_until_the_mark_lapses(world, other):
    begun(world, other)
    world.take_wake_up()
    world.send(id="late")
    world.take_wake_up()
    assert (world.start(), world.fetched.again_in_s, world.take_wake_up()) == ([], 1, False)
    wait_for_mark(world)
    assert ids(world.start()) == ["late"]


@pytest.mark.short
@pytest.mark.parametrize("flow", [ORDERED, {"unique": "u"}])
def test_a_running_task_keeps_its_key_and_its_retry_takes_that_along(world, other, flow):
    for name in ("first", "second", "third"):
        world.send(id=name, flow=flow)
    (first,) = world.start()
    world.send(id="free")
    world.send(id="first", eta=60, started=True, flow=flow | {"is_retry": True})
    world.send(id="countdown", eta=30, flow=flow)
    move = begun(world, other)
    assert (move.left, ids(other.drain())) == (Left(waiting=4, running=1), ["free"])
    world.finish(first, outcome="retried")
    finish(move)
    assert other.drain() == []
    world.t = 61
    assert ids(other.drain()) == ["first", "second", "third", "countdown"]
    assert (world.counts()["ejected"], other.counts()["accepted"]) == (5, 5)
    world.redis.delete(world.key("move"))
    world.assert_clean()


def test_after_a_kill_no_task_starts_behind_a_key_that_has_moved(world, other):
    world.send(id="moved", flow=ORDERED)
    begun(world, other)
    world.send(id="behind", flow=ORDERED)
    world.send(id="free", flow={"order": "other"})
    world.pass_time(60)
    admin.pause_tenant(world.broker, "a", False)  # This looks for keys whose owner is lost.
    assert ids(world.drain()) == ["free"]
    assert unfinished(world.broker) == ("new", False, 0, 1)
    move_all(world, other)
    assert ids(other.drain()) == ["moved", "behind"]
    assert unfinished(world.broker) is None


def test_calls_merge_into_a_moved_task_up_to_its_first_limit(world, other):
    flow = UNIQUE | {"debounce": 10_000, "max_debounce": 15_000}
    world.send(id="first", flow=flow)
    world.t = 9
    move_all(world, other)
    other.send(id="second", payload=b"newer", flow=flow)
    world.t = 14.9
    assert other.start() == []
    world.t = 15
    assert [(task.id, task.stored.payload) for task in other.drain()] == [("first", b"newer")]


def test_a_dead_workers_tasks_move_with_no_worker_left(world, other):
    world.configure(acks_late=True)
    world.send(id="lost")
    world.start()
    move = begun(world, other)
    while move.left and world.t < 3 * world.policy.lease:
        world.t += 1
        catch_up(move)
    assert [(task.id, task.stored.tries) for task in other.drain()] == [("lost", 1)]


def test_a_flood_does_not_keep_a_quiet_tenant_waiting(world, other, monkeypatch):
    world.fill(2000, "flood")
    world.send("quiet")
    world.send("flood", queue="other")
    move = open_move(world, other)
    list(move.begin())
    assert killed_after(monkeypatch, 30, lambda: catch_up(move))
    assert (other.tenant("quiet")["queued"], other.queue("other")["queued"]) == (1, 1)
    assert other.tenant("flood")["queued"] < 1000


def test_the_target_refuses_nothing_and_then_holds_to_its_bound(world, sharded):
    world.fill(50)
    world.configure(queues={"q": {"max_queued": 10}}, defaults={"rate": "1/hour"})
    move_all(world, sharded)
    assert sharded.queue()["queued"] == 50
    assert sharded.send().reason == "queue_full"
    assert len(run_all(sharded, "a")) == 50


def test_a_quota_gets_each_change_once_through_any_number_of_moves(world, other, sharded):
    world.configure(defaults={"quota": "100/day"})
    world.send(cost=10, billing={"refund_on": "failed"})
    move = begun(world, other)
    other.send(cost=5)
    world.send(cost=20)
    catch_up(move)
    assert (used(world)[2], used(other)[2]) == (30, 35)
    assert world.send(cost=71).reason == "quota"
    usage.refund(world.broker, "a", 2)
    finish(move)
    other.finish(*other.start(), outcome="failed")
    assert (used(world), used(other)) == ((0, 0, 28), (3, 23, 23))
    move_all(other, sharded)
    sharded.send(cost=1)
    move_all(sharded, world)
    assert used(world) == (4, 24, 24)
    world.t += 86_400
    other.send(cost=3)
    move_all(other, world)
    assert used(world)[2] == 3


def test_settings_follow_the_source_but_spare_the_targets_own(world, other):
    def own(store):
        found = admin.read_override(store.broker, "a")
        return found.layer.model_dump(exclude_none=True), found.paused

    world.configure(resources={"llm": {"limit": 4}}, plans={"old": {"weight": 7}})
    admin.set_override(world.broker, "a", TenantPolicy(weight=2, max_running=1, max_queued=5))
    admin.set_override(world.broker, "b", TenantPolicy(plan="old"))
    resources.set_override(world.broker, Copy("llm"), parse_resource_override({"rate": "5/s"}))
    admin.pause_queue(world.broker, "q", True)
    world.configure(resources={"llm": {"limit": 4}})
    world.send("b")
    begun(world, other)
    assert (other.start(), other.tenant("b")["weight"]) == ([], 7)
    assert resources.overrides(other.broker) == resources.overrides(world.broker) != {}

    admin.set_override(other.broker, "a", TenantPolicy(weight=3, max_queued=6))
    admin.set_override(world.broker, "a", TenantPolicy(weight=9), ["max_running"])
    admin.pause_tenant(world.broker, "a", True)
    admin.pause_queue(world.broker, "q", False)
    resources.reset(world.broker, Copy("llm"))
    assert move_all(world, other).settings.conflicts == ["weight of tenant 'a'"]
    assert own(other) == ({"weight": 3, "max_queued": 6}, True)
    assert (len(other.start()), resources.overrides(other.broker)) == (1, {})

    admin.pause_tenant(other.broker, "a", False)
    assert begun(other, world).settings.conflicts == []
    assert own(world) == own(other)


@pytest.mark.parametrize("algorithm", ["token_bucket", "sliding_log"])
def test_rates_and_limiters_stay_spent(world, sharded, algorithm):
    def remaining(store, key):
        return limits.spend(store.broker, meter, key, 1, 0).remaining

    world.configure(defaults={"rate": "2/hour", "algorithm": algorithm})
    meter, keys = limits.Meter("log in", algorithm, Rate(5, 3600), 5), ["a:b", "é", "c", "d"]
    world.fill(2, "x y")
    assert [remaining(world, key) for key in [*keys, "own", "own"]] == [4] * 5 + [3]
    assert remaining(sharded, "own") == 4
    move_all(world, sharded)
    assert sharded.send("x y").reason == "rate"
    assert [remaining(sharded, key) for key in [*keys, "own"]] == [3] * 5


def test_a_revoke_in_either_store_reaches_its_task(world, other):
    world.send(id="moved")
    move = begun(world, other)
    world.send(id="unmoved")
    admin.revoke(world.broker, ["moved", *map(str, range(250))])
    admin.revoke(other.broker, ["unmoved"])
    finish(move)
    assert (other.drain(), len(other.reports())) == ([], 2)
    assert other.redis.zcard(other.key("revoked")) == 250


def test_times_follow_a_clock_that_differs(world, other):
    world.send(id="due", eta=100, by=200)
    other.broker = Broker(other.broker.client, world.broker.policy, lambda: EPOCH + world.t + 50)
    other.broker.now = world.broker.now
    move_all(world, other)
    world.t = 99
    assert other.start() == []
    world.t = 100
    assert other.start()[0].stored.deadline_ms == (EPOCH + 250) * 1000


def test_moves_that_would_do_harm_are_refused(world, other, sharded):
    def refusal(source, target):
        with pytest.raises(MoveError) as raised:
            open_move(source, target)
        return str(raised.value)

    assert "same store" in refusal(world, beside(world, world.url.replace("/0", "")))
    world.send(flow=ORDERED)
    begun(world, other)
    assert "is running" in refusal(other, world)
    wait_for_mark(world)
    assert "to another store" in refusal(world, sharded)
    assert "to another store" in refusal(sharded, world)
    list(open_move(other, world).begin())
    assert "move back" in refusal(world, other)


def test_a_full_target_loses_nothing_and_a_move_can_be_abandoned(world, server):
    world.configure(keep_usage=0)
    full = beside(world, server.url)
    move = begun(world, full)
    for number in range(200):
        world.send(id=str(number), flow=ORDERED)
    full.redis.config_set("maxmemory", 1)
    with pytest.raises(MoveError, match="maxmemory"):
        catch_up(move)
    wait_for_mark(world)
    in_journal = unfinished(world.broker).in_journal
    assert in_journal == 200 - world.queue()["queued"] > 0
    assert rounds.abandon(Store(world.broker, "old")) == in_journal
    assert ids(world.drain()) == list(map(str, range(200)))
    assert unfinished(world.broker) is None


def test_a_cluster_starts_nothing_until_the_mark_lapses(world, cluster):
    source = ClusterWorld(cluster, shards=3)
    begun(source, beside(source, world.url))
    source.send(id="late")
    assert (source.start(), source.fetched.again_in_s) == ([], 1)
    wait_for_mark(source)
    source.sweep()
    assert ids(source.start()) == ["late"]


def test_a_clusters_revoke_is_copied_once_and_not_from_each_shard(world, sharded, monkeypatch):
    sharded.send(id="moved")
    move = begun(sharded, world)
    admin.revoke(sharded.broker, ["moved"])
    copied, revoke = [], admin.revoke
    monkeypatch.setattr(admin, "revoke", lambda to, ids: (copied.extend(ids), revoke(to, ids)))
    finish(move)
    assert (copied, world.drain(), len(world.reports())) == (["moved"], [], 1)
    world.send(id="moved")
    assert ids(world.drain()) == ["moved"]


def test_dead_tasks_past_the_lists_size_push_out_the_oldest(world, other):
    def bury(store, *names):
        for name in names:
            store.t = world.t = world.t + 1
            store.send(id=name)
            store.finish(*store.start(), outcome="undecodable")

    bury(other, "a", "b", "c")
    bury(world, "d")
    other.redis.hincrby(other.broker.keys.meta, "dead_bytes", 2**30)
    move_all(world, other)
    assert [dead.dead_id for dead in admin.list_dead(other.broker)] == ["d"]
