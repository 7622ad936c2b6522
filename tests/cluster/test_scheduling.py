"""The scheduler's promises across shards, on a virtual clock."""

import contextlib
import random
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from redis import exceptions

from fairqueue._broker import admin, records
from fairqueue._broker.across import calls
from fairqueue._broker.broker import Broker
from fairqueue._broker.leasing import Keeping, WorkerInfo
from fairqueue._broker.names import Copy
from fairqueue._broker.resource_figures import of_copies
from fairqueue._celery.worker import shard_waiter
from tests.broker import test_fairness as fairness
from tests.broker import test_isolation as isolation
from tests.broker import test_kept_slots as kept_slots
from tests.broker import test_keys as keys
from tests.broker import test_members as members
from tests.broker import test_resources as resources
from tests.broker import test_tokens as tokens
from tests.support.cluster_world import ClusterWorld
from tests.support.clusters import tenant_on
from tests.support.virtual import Pool, on, play
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real_redis
SHARDS = 8
A, B, C = (tenant_on(shard, shards=SHARDS) for shard in range(3))

# Tests of one Redis, whose tenants fall on different shards here, with their arguments.
AS_ON_ONE_REDIS = [
    (fairness.test_charging_by_cost_ignores_run_time,),
    (isolation.test_a_backlog_gets_its_share_among_ever_new_ids, 4, 10, 6),
    (isolation.test_a_quiet_tenant_waits_for_about_one_free_slot, 0),
    (isolation.test_long_tasks_take_no_more_than_their_share_of_the_slots, 1, 4, True),
    (isolation.test_that_share_is_of_the_whole_fleets_slots,),
    (isolation.test_a_new_weight_holds_within_a_second_whatever_came_before,
     isolation.by_override, 0.001, 1),
    (isolation.test_a_task_that_kills_its_workers_dies_alone, 3),
    (kept_slots.test_a_flood_leaves_the_kept_slots_to_those_they_are_for, [2, 2, 2]),
    (kept_slots.test_a_tenants_reservation_counts_toward_its_plans,),
    (kept_slots.test_a_stream_of_new_ids_cannot_use_headroom_to_starve_a_backlog,),
    (keys.test_a_waiting_task_holds_none_of_its_resources,),
    (keys.test_long_tasks_cannot_take_all_of_a_keys_slots,),
    (keys.test_overlapping_needs_never_deadlock_starve_or_pass_a_limit, 0),
    (members.test_members_get_equal_time_whatever_their_tasks_lengths, 5, on(r=None)),
    (resources.test_a_fleet_rate_limit_and_a_resource_both_hold,),
    (resources.test_tenants_share_a_scarce_resource_by_weight, {"limit": 2}, ""),
    (tokens.test_a_queue_whose_workers_are_busy_does_not_stall_a_rate, {"tokens": "100/s"}, True),
]  # fmt: skip


@pytest.fixture
def world(cluster):
    made = ClusterWorld(cluster, SHARDS)
    yield made
    made.close()


@pytest.fixture
def down(monkeypatch):
    """The numbers of the shards that cannot be reached."""
    numbers, run = set(), Broker.run

    def unless_down(shard, *arguments, **options):
        if shard.number in numbers:
            raise exceptions.ConnectionError("it is down")
        return run(shard, *arguments, **options)

    monkeypatch.setattr(Broker, "run", unless_down)
    return numbers


@pytest.fixture
def made(monkeypatch):
    """The shard of each call of `fetch_shard`."""
    shards, fetch = [], calls.fetch
    monkeypatch.setattr(
        calls, "fetch", lambda at, *a, **k: shards.append(at.number) or fetch(at, *a, **k)
    )
    return shards


def shares(pools, start, end):
    used = sum((pool.seconds_by_tenant(start, end) for pool in pools), Counter())
    return {tenant: seconds / used.total() for tenant, seconds in used.items()}


@pytest.mark.parametrize("case", AS_ON_ONE_REDIS, ids=lambda case: case[0].__name__[5:])
def test_as_on_one_redis(world, case):
    case[0](world, *case[1:])


@pytest.mark.parametrize("sizes", [[1], [4], [1] * 12], ids=["1 slot", "1 worker", "12 workers"])
def test_a_share_does_not_depend_on_the_tenants_neighbours(world, sizes):
    """B is alone on its shard. A shares one with others, and with one that sends only a trickle."""
    crowd = [tenant_on(0, prefix, SHARDS) for prefix in ("x", "y")]
    weights = {A: 1, B: 2, C: 4, **dict.fromkeys(crowd, 1)}
    trickle, draw, seconds = tenant_on(0, "z", SHARDS), random.Random(1), 120 / sum(sizes)
    world.configure(
        tenants={name: {"weight": it} for name, it in (weights | {trickle: 50}).items()}
    )
    for name in weights:
        world.publish(
            [world.new_task(name, draw.uniform(0.1, 0.5)) for _ in range(250)], whole=True
        )
    pools = [Pool(world, slots) for slots in sizes]
    play(
        world, pools, seconds, [(seconds * n / 20, lambda: world.send(trickle)) for n in range(20)]
    )
    got = shares(pools, 0, seconds)
    assert {name: got[name] for name in weights} == pytest.approx(
        {name: weight / 9 for name, weight in weights.items()}, abs=0.02
    )


@pytest.mark.parametrize("has_had_work", [False, True])
def test_an_idle_shard_earns_no_credit(world, has_had_work):
    if has_had_work:
        world.fill(2, B, 0.5)
    world.fill(200, A, 0.5)
    play(world, pool := Pool(world, 1), 60, [(40, lambda: world.fill(100, B, 0.5))])
    assert shares([pool], 40, 60)[B] == pytest.approx(0.5, abs=0.06)


def test_shares_hold_across_rebases(world):
    world.configure(tenants={A: {"weight": 0.001}, B: {"weight": 0.003}})
    world.fill(60, A)
    world.fill(120, B)
    served = Counter()
    for _ in range(120):
        (task,) = world.start(1)
        for _ in range(20):
            world.t += 20
            world.renew(task)
        world.finish(task)
        served[task.tenant] += 1
    assert records.read_queue(world.broker.shards[0], "q")["epoch"] >= 4
    assert served[A] == pytest.approx(30, abs=2)


def test_brief_tasks_are_fetched_several_to_a_call(world, made):
    world.publish([world.new_task(f"t{n % 100}", 0.001) for n in range(1000)], whole=True)
    play(world, pool := Pool(world, 4), 0.2)
    assert len(made) < 0.5 * len(pool.starts)


def test_a_tenant_with_little_waiting_is_not_shed_for_another_shards_flood(world):
    world.configure(queues={"q": {"target_wait": 1}})
    world.fill(200, A)
    world.fill(3, B)
    world.start()
    world.renew()
    world.t = 20
    assert world.send(A).reason == "overloaded"
    assert world.send(B) is None


def test_a_fetch_whose_reply_is_lost_keeps_no_task_and_no_resource(world, monkeypatch):
    world.configure(resources={"llm": {"limit": 1}})
    world.send(A, id="plain")
    world.send(B, id="needs", **on(llm=None))
    worker, fetch = world.worker("w"), calls.fetch

    def lose_tasks(*arguments, **options):
        if (reply := fetch(*arguments, **options)).tasks:
            raise exceptions.TimeoutError
        return reply

    with monkeypatch.context() as patch:
        patch.setattr(calls, "fetch", lose_tasks)
        assert worker.fetch(0, 2, ["q"]).tasks == []
    assert worker.shards.down == {0, 1}
    worker.probe()
    world.next_lease = 2
    assert sorted(task.id for task in world.drain()) == ["needs", "plain"]
    assert world.counts()["redelivered"] == 0
    world.assert_clean()


def test_a_shard_that_is_down_holds_up_only_its_tenants_and_its_resources(world, down):
    world.configure(resources={"llm": {"limit": 1}})
    home = world.broker.home_of("llm").number
    lost, first, second = (tenant_on((home + n) % SHARDS, shards=SHARDS) for n in range(3))
    world.fill(2, lost)
    (running,) = world.start()
    world.send(first, id="needs", **on(llm=None))
    world.send(first, id="behind it")
    world.send(second, id="other")
    down.add(home)
    worker, world.next_lease = world.worker("w"), 10
    for shard in range(SHARDS):
        worker.fetcher.turns("q").wake(shard)
    got = worker.fetch(1, 4, ["q"], [world.ending(running)]).tasks
    assert sorted(task.task_id for task in got) == ["behind it", "other"]
    down.clear()
    worker.probe()
    world.t += 3
    assert sorted(task.tenant for task in world.start(4)) == sorted([lost, first])
    assert world.counts()["finished:succeeded"] == 1


def test_tokens_are_settled_at_their_home(world):
    world.configure(resources={"llm": {"tokens": "100/s"}})
    world.fill(2, A, **tokens.needing(100))
    (first,) = world.start(2)
    for amount in (500, 1):
        world.settle(first, None, {"llm": amount})
    assert world.start_when_possible().at == pytest.approx(5)


def test_a_keys_pushback_holds_its_work_on_every_shard(world):
    world.configure(resources={"llm": {"limit": 1}})
    for tenant in (A, B):
        world.fill(2, tenant, **on(llm="k"))
    (first,) = world.start(4)
    world.finish(first, outcome="pushback", detail=10_000)
    assert (world.start(4), world.queue()["held"]) == ([], 4)
    second = world.start_when_possible()
    assert (second.at, world.queue()["held"]) == (pytest.approx(10, abs=0.01), 0)
    assert second.tenant != first.tenant


def test_a_dead_workers_hold_lapses_at_its_home(world):
    world.configure(lease=2, acks_late=True, resources={"llm": {"limit": 1}})
    world.send(A, **on(llm="k"))
    (held,) = world.start(worker="doomed")
    world.pass_time(6, renewing=[held])
    assert of_copies(world.broker, [Copy("llm", "k")])[0].in_use == 1
    world.pass_time(6)
    assert len(world.drain()) == 1
    world.assert_clean()


def test_a_purged_tenants_place_at_a_resource_goes_to_the_next(world):
    world.configure(resources={"llm": {"limit": 1}})
    world.send(A, **on(llm=None))
    (holder,) = world.start()
    for tenant in (B, C):
        world.send(tenant, **on(llm=None))
        assert world.start() == []
    admin.purge(world.broker, "q", B)
    world.finish(holder)
    assert [task.tenant for task in world.drain()] == [C]
    world.assert_clean()


def test_many_queues_that_are_kept_back_neither_spin_nor_hide_a_reservation(world):
    names = [f"q{number}" for number in range(50)]
    world.configure(queues={"z": {"reserved_for_tenants": {B: 1}}})
    world.publish([world.new_task(A, queue=name) for name in names * 2])
    options = {"queues": " ".join([*names, "z"]), "keeping": Keeping(2, ["z"])}
    assert len(world.fetch(2, **options)) == 1
    assert (world.fetch(1, **options), world.fetched.again_in_s) == ([], None)
    world.send(B, queue="z")
    assert [task.tenant for task in world.fetch(1, **options)] == [B]


def test_a_new_order_of_the_same_queues_costs_no_survey(world, made):
    world.fill(2, A)
    world.fetch(1, "q r", strict=True)
    made.clear()
    assert len(world.fetch(1, "r q", strict=True)) == 1
    assert made == [0]


def test_the_end_of_a_suspect_lets_another_shards_start(world):
    world.configure(acks_late=True, lease=2)
    for tenant in (A, B):
        world.send(tenant)
    for worker in "xy":
        assert len(world.start(2, worker=worker)) == 2
        world.pass_time(4)
    (first,) = world.start(2)
    assert world.start(1) == []
    (second,) = world.start(2, endings=[world.ending(first)])
    assert {first.tenant, second.tenant} == {A, B}


@pytest.mark.parametrize("charge", ["time", "cost"])
def test_a_tenant_with_very_many_blocked_strands_holds_up_no_other(world, made, charge):
    world.configure(
        queues={"q": {"charge": charge}}, resources={"llm": {"limit": 1}, "x": {"limit": 1}}
    )
    world.send(C, **on(llm=None))
    world.start()
    world.publish([world.new_task(A, **on(llm=None, x=f"k{n}")) for n in range(400)], whole=True)
    world.fill(50, B)
    for _ in range(10):
        (task,) = world.start()
        world.t += 0.01
        world.finish(task)
    assert len(made) < 250


def test_a_worker_that_has_filled_up_hands_a_timer_to_an_idle_one(world):
    assert world.start(worker="idle") == []
    world.send(A, eta=5)
    assert world.start(worker="full") == []
    world.send(B)
    assert len(world.start(worker="full")) == 1
    world.t = 5.1
    assert world.start(worker="idle") == []
    world.worker("full").hand_over_timers(["q"])
    assert [task.tenant for task in world.start(worker="idle")] == [A]


def test_a_worker_whose_backlog_has_run_out_stops_waiting_for_news(world, cluster, monkeypatch):
    monkeypatch.setattr(shard_waiter, "_BLOCK_S", {"wake": 1, "news": 9})
    world.fill(2, A)
    world.start()
    rung = threading.Event()
    waiter = shard_waiter.ShardWaiter(world.worker("w"), SimpleNamespace(ring=rung.set))

    def count_blocked():
        return sum(node.redis.info()["blocked_clients"] for node in cluster.nodes)

    try:
        waiter.follow(["q"])
        wait_for(lambda: count_blocked() >= SHARDS)
        assert len(world.start(2)) == 1
        world.send(B, eta=5)
        assert rung.wait(5)
    finally:
        waiter.stop()
        wait_for(lambda: count_blocked() == 0)


def test_strict_order_holds_for_what_a_tenant_sent_while_the_worker_was_full(world):
    world.send(A, queue="low")
    (running,) = world.start(1, "high low", strict=True)
    for queue in ("low", "high"):
        world.send(A, queue=queue)
    got = world.worker("w").fetch(9, 1, ["high", "low"], [world.ending(running)], strict=True)
    assert [task.queue for task in got.tasks] == ["high"]


def test_a_worker_that_stops_tells_a_shard_that_has_just_come_back(world, down):
    world.configure(resources={"llm": {"limit": 1}})
    for tenant in (A, B):
        world.send(tenant, **on(llm=None))
    (running,) = world.start(2)
    worker = world.worker("w")
    down.update(range(SHARDS))
    worker.fetch(9, 0, [], [world.ending(running)])
    down.clear()
    worker.sign_off(WorkerInfo("w", "host", 2, ["q"], ""))
    assert world.counts()["finished:succeeded"] == 1
    assert len(world.start(worker="next")) == 1


def test_a_surveys_late_reply_hides_no_timer(world, monkeypatch):
    assert world.start() == []
    fetch = calls.fetch

    def answer_late(*arguments, **options):
        reply = fetch(*arguments, **options)
        monkeypatch.setattr(calls, "fetch", fetch)
        world.send(A, eta=5)
        assert world.start() == []
        return reply

    monkeypatch.setattr(calls, "fetch", answer_late)
    world.worker("w").fetcher.survey(world.broker.of_tenant(A).number, ["q"], None)
    world.t = 5.1
    assert [task.tenant for task in world.start()] == [A]


def test_a_shard_that_returns_within_a_round_is_not_given_a_lease_twice(world, monkeypatch):
    worker, fetch, asked = world.worker("w"), calls.fetch, []
    for queue in ("q", "other"):
        world.send(A, queue=queue)
    trying = worker.shards.trying

    @contextlib.contextmanager
    def return_at_once(number):
        with trying(number) as shard:
            yield shard
        worker.shards.down.clear()

    def fail_once(*arguments, **options):
        if options["free"]:
            asked.append(options["number"])
            if len(asked) == 1:
                raise exceptions.TimeoutError
        return fetch(*arguments, **options)

    monkeypatch.setattr(calls, "fetch", fail_once)
    monkeypatch.setattr(worker.shards, "trying", return_at_once)
    assert worker.fetch(0, 1, ["q", "other"]).again_in_s == 0
    assert len(worker.fetch(1, 1, ["q", "other"]).tasks) == 1
    assert asked == [0, 1]
