"""Resources by key: limits, pushback, breakers and overrides that stay with their key or tenant."""

import itertools
import random
from collections import Counter

import pytest

from fairqueue._broker import admin, leasing, limits, resources
from fairqueue._broker.names import Copy
from fairqueue._policy.model import ResourceOverride, TenantPolicy
from tests.support.virtual import Pool, Visitors, on, play, scaled

short = pytest.mark.short


def keys_of(tasks):
    return Counter(task.stored.copies[0].key for task in tasks)


def state(world, resource, key=None):
    return resources.read_copies(world.broker, [Copy(resource, key)])[0].state


@short
def test_each_key_has_its_own_limit_and_leaves_nothing_behind(world):
    world.configure(resources={"host": {"limit": 2, "breaker": True}})
    for key in ("a", "b", None, "odd =+!: key*"):
        world.fill(5, **on(host=key))
    started = world.start(20)
    assert keys_of(started) == {"a": 2, "b": 2, None: 2, "odd =+!: key*": 2}
    world.finish(*started)
    assert len(world.drain()) == 12
    assert world.redis.keys("*host=*") == []
    world.assert_clean()


@pytest.mark.parametrize("is_blocked_already", [False, True])
def test_a_free_key_is_found_in_one_call_behind_any_backlog(world, is_blocked_already):
    world.configure(resources={"host": {"limit": 2}})
    world.fill(2, **on(host="slow"))
    running = world.start(2) if is_blocked_already else []
    world.fill(scaled(3000, 200), **on(host="slow"))
    world.send(**on(host="free"))
    assert keys_of(running + world.fetch(4)) == {"slow": 2, "free": 1}


def test_very_many_keys_behind_one_closed_resource_hold_no_other_tenant_up(world):
    world.configure(resources={"host": {"limit": 1}, "llm": {"limit": 1}})
    tasks = (world.new_task("wide", **on(host=n, llm=None)) for n in range(scaled(2000, 200)))
    world.publish(tasks, whole=True)
    world.fill(4, "other")
    started = [task for _ in range(3) for task in world.fetch(2)]
    assert Counter(task.tenant for task in started) == {"wide": 1, "other": 4}


@short
def test_a_waiting_task_holds_none_of_its_resources(world):
    world.configure(resources={"a": {"limit": 1}, "b": {"limit": 1}})
    world.send(**on(b=None))
    (holder,) = world.start()
    world.send(id="both", **on(a=None, b=None))
    world.fill(5, **on(a=None))
    assert len(world.drain()) == 5
    world.finish(holder)
    assert [task.id for task in world.drain()] == ["both"]
    world.assert_clean()


@pytest.mark.parametrize("seed", range(scaled(6, 1)))
def test_overlapping_needs_never_deadlock_starve_or_pass_a_limit(world, seed):
    """Endless narrow tasks keep every copy full, and the wide ones still all run."""
    draw, names = random.Random(seed), "abcd"
    limit = {name: draw.choice([1, 1, 2]) for name in names}
    policy = {name: {"limit": limit[name]} for name in names}
    policy["d"]["rate"] = "4/s"
    world.configure(resources=policy)
    seconds, copies = scaled(60, 15), list(itertools.product(names, (None, "k")))
    tasks = [
        world.new_task(f"narrow{name}", draw.uniform(0.6, 1.4), **on(**{name: key}))
        for _ in range(2 * seconds)
        for name, key in copies
    ]
    wide = [
        world.new_task(
            draw.choice(["narrowa", "x", "y"]),
            draw.uniform(0.1, 0.5),
            queue=draw.choice("qr"),
            **on(**{n: draw.choice([None, "k"]) for n in draw.sample(names, draw.randint(2, 4))}),
        )
        for _ in range(scaled(8, 2))
    ]
    world.publish(tasks + wide, whole=True)
    pools = [Pool(world, 8, "q r"), Pool(world, 8, "r q")]

    def check():
        running = (task for pool in pools for task in pool.running.values())
        held = Counter(copy for task in running for copy in task.stored.copies)
        assert all(count <= limit[copy.resource] for copy, count in held.items())

    play(world, pools, seconds, after_each=check)
    starts = [task for pool in pools for task in pool.starts]
    assert {task.task_id for task in wide} <= {task.id for task in starts}
    used = Counter(copy for task in starts for copy in task.stored.copies)
    assert all(used[Copy(*copy)] >= seconds * limit[copy[0]] / 3 for copy in copies)


def test_tenants_share_one_key_by_weight_whatever_their_other_keys(world):
    world.configure(
        resources={"host": {"limit": 9}, "llm": {"limit": 2}}, tenants={"heavy": {"weight": 3}}
    )
    count = scaled(150, 50)
    world.publish([world.new_task("light", 0.4, **on(host=n, llm="k")) for n in range(count)])
    world.fill(4 * count, "heavy", 0.1, **on(llm="k"))
    pool = Pool(world, 6)
    play(world, pool, seconds := scaled(20, 6))
    used = pool.seconds_by_tenant(0, seconds)
    assert used["heavy"] / used.total() == pytest.approx(0.75, abs=scaled(0.03, 0.08))


def test_new_tenant_ids_do_not_starve_a_steady_tenant_of_a_key(world):
    world.configure(resources={"llm": {"limit": 1}}, tenants={"steady": {"weight": 5}})
    world.fill(200, "steady", 0.1, **on(llm="k"))
    pool = Pool(world, 4)
    visitors = Visitors(world, pool, 5, lambda: 0.1, **on(llm="k"))
    play(world, pool, scaled(20, 5), after_each=visitors.replace_leavers)
    assert 0.4 <= sum(task.tenant == "steady" for task in pool.starts) / len(pool.starts) <= 0.65


def test_long_tasks_cannot_take_all_of_a_keys_slots(world):
    world.configure(resources={"llm": {"limit": 4}})
    world.fill(300, "brief", 0.05, **on(llm="k"))
    pool = Pool(world, 8)
    play(world, pool, 2, [(0.5, lambda: world.fill(9, "long", 600, **on(llm="k")))])
    assert Counter(task.tenant for task in pool.running.values()) == {"long": 2, "brief": 2}


def test_a_paused_tenant_keeps_nobody_from_a_key(world):
    world.configure(resources={"llm": {"limit": 1}})
    world.send(**on(llm="k"))
    running = world.start()
    world.fill(3, "paused", **on(llm="k"))
    world.fill(3, "z", **on(llm="k"))
    admin.pause_tenant(world.broker, "paused", True)
    world.finish(*running)
    assert [task.tenant for task in world.drain()] == ["z"] * 3
    admin.pause_tenant(world.broker, "paused", False)
    assert len(world.drain()) == 3
    world.assert_clean()


def test_a_new_weight_applies_at_a_key_within_a_second(world):
    world.configure(resources={"llm": {"limit": 1}}, tenants={"a": {"weight": 0.001}})
    for tenant in "ab":
        world.fill(60, tenant, 0.1, **on(llm="k"))
    pool = Pool(world, 2)
    play(world, pool, 2)
    admin.set_override(world.broker, "a", TenantPolicy(weight=1))
    play(world, pool, 4)
    assert pool.seconds_by_tenant(3, 4)["a"] == pytest.approx(0.5, abs=0.11)


@short
def test_a_pushback_holds_and_slows_only_its_own_key(world):
    world.configure(resources={"llm": {"rate": "4/s"}})
    world.fill(3, **on(llm="own"))
    for _ in range(7):
        world.finish(world.start_when_possible(), outcome="pushback", detail=1000)
    assert (state(world, "llm", "own")["per_second"], state(world, "llm")) == (0.04, {})
    queue = world.queue()
    assert (queue["held"], world.sweep().oldest["q"]) == (queue["queued"], (0, ""))
    began = world.t
    world.fill(4, "b", **on(llm=None))
    assert [world.start_when_possible().at for _ in range(4)][-1] - began < 0.76


def test_work_behind_the_shared_copys_pushback_still_gets_late(world):
    world.configure(resources={"llm": {"limit": 1}})
    world.fill(2, **on(llm=None))
    world.finish(*world.start(), outcome="pushback", detail=60_000)
    world.pass_time(10)
    assert (world.queue()["held"], world.sweep().oldest["q"]) == (0, (10, "a"))


def test_a_pushback_that_names_a_resource_spares_the_others(world):
    world.configure(resources={"host": {"limit": 1}, "llm": {"limit": 1}})
    for detail, paused in (("5000 !llm", [False, True]), ("5000", [True, True])):
        world.send(**on(host=detail, llm=detail))
        world.finish(*world.start(), outcome="pushback", detail=detail)
        assert ["pushed_until" in state(world, name, detail) for name in ("host", "llm")] == paused


def test_a_task_that_keeps_pushing_back_waits_twice_as_long_up_to_the_cap(world):
    world.configure(resources={"llm": {"limit": 1, "max_pushback": 10}})
    world.send(**on(llm="k"))
    starts = []
    for _ in range(6):
        starts.append(world.start_when_possible())
        world.finish(starts[-1], outcome="pushback", detail=2000)
    assert [b.at - a.at for a, b in itertools.pairwise(starts)] == [2, 4, 8, 10, 10]
    assert {task.stored.due_ms for task in starts} == {starts[0].stored.due_ms}


@pytest.mark.parametrize("needs", [{}, on(llm=None), on(llm="k")], ids=["none", "shared", "key"])
@pytest.mark.parametrize("limit", ["max_wait", "deadline"])
def test_a_task_that_keeps_pushing_back_expires(world, needs, limit):
    world.configure(
        resources={"llm": {"limit": 1}},
        queues={"q": {"max_wait": 9}} if limit == "max_wait" else {},
    )
    world.send(id="pusher", by=9 if limit == "deadline" else None, **needs)
    while world.t < 12:
        world.finish(*world.start(), outcome="pushback", detail=2000)
        world.pass_time(1)
    assert world.reports() == [("expired", "pusher")]


@pytest.mark.parametrize("pushers", [1, 200])
@pytest.mark.parametrize("resource", [{"limit": 2}, {"rate": "4/s"}], ids=["limit", "rate"])
def test_a_tenant_that_always_pushes_back_costs_another_little(world, pushers, resource):
    world.configure(resources={"llm": resource})
    world.fill(pushers, "pusher", 0.01, **on(llm=None))
    world.fill(4 * (seconds := scaled(120, 40)), "other", 0.5, **on(llm=None))
    pool = Pool(world, 4, ends=lambda task: ("pushback", 2000) if task.tenant == "pusher" else ())
    play(world, pool, seconds)
    assert sum(task.tenant == "other" for task in pool.starts) >= 4 * seconds * scaled(0.85, 0.7)


@short
@pytest.mark.parametrize("key", [None, "k"])
def test_a_pushback_is_capped_and_a_reset_clears_it(world, key):
    world.configure(resources={"llm": {"rate": "10/s"}})
    world.fill(2, **on(llm=key))
    for reset_key in {key, None}:
        world.send(id="first", priority=0, **on(llm=key))
        world.finish(world.start_when_possible(), outcome="pushback", detail=1_800_000_000_000)
        assert (world.start(), world.fetched.again_in_s) == ([], 3600)
        world.t += 1
        resources.reset(world.broker, Copy("llm", reset_key))
        assert "per_second" not in state(world, "llm", key)
        assert world.take_wake_up()
        world.finish(*(started := world.start()))
        assert len(started) == 1


def failing(*tenants):
    return lambda task: ("failed",) if task.tenant in tenants else ()


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("good_comes_at", [0, 1])
def test_one_tenants_errors_hold_back_that_tenant_alone(world, key, good_comes_at):
    world.configure(resources={"llm": {"limit": 4, "breaker": True}})
    world.fill(scaled(500, 100), "bad", 0.001, **on(llm=key))
    pool = Pool(world, 4, ends=failing("bad"))
    play(world, pool, 25, [(good_comes_at, lambda: world.fill(100, "good", 0.2, **on(llm=key)))])
    served = Counter(task.tenant for task in pool.starts)
    assert served["good"] == 100
    assert served["bad"] < 40
    assert world.tenant("bad")["listed_held"] == world.queue()["queued"] > 0
    pool.ends = failing()
    play(world, pool, 40)
    assert world.queue()["queued"] == 0


@pytest.mark.parametrize("key", [None, "k"])
def test_an_outage_opens_the_breaker_for_all_and_probes_rotate(world, key):
    world.configure(
        resources={"llm": {"limit": 3, "breaker": {"cooldown": 2}}}, tenants={"a": {"weight": 9}}
    )
    for tenant in "abc":
        world.fill(30, tenant, 0.1, **on(llm=key))
    pool = Pool(world, 4, ends=failing(*"abc"))
    play(world, pool, 14)
    probes = [task.tenant for task in pool.starts if task.at > 1]
    assert (len(probes), sorted(probes[:3]), probes[:3]) == (6, [*"abc"], probes[3:])
    pool.ends = failing()
    play(world, pool, 25)
    assert world.queue()["queued"] == 0


def test_a_probe_that_outlasts_the_cooldown_closes_its_tenants_breaker(world):
    world.configure(resources={"llm": {"limit": 4, "breaker": {"cooldown": 2, "min_calls": 2}}})
    world.send("good", **on(llm=None))
    world.drain()
    world.fill(2, **on(llm=None))
    world.finish(*world.start(2), outcome="failed")
    world.fill(20, "a", 3, **on(llm=None))
    play(world, pool := Pool(world, 4), 6)
    assert [task.at for task in pool.starts] == pytest.approx([2, 4, 5, 5, 5], abs=0.02)


def test_an_error_that_the_breaker_does_not_list_is_not_counted(world):
    world.configure(resources={name: {"breaker": {"min_calls": 2}} for name in ("api", "db")})
    world.fill(2, **on(api=None, db=None))
    world.finish(*world.start(2), outcome="failed", detail=" -db")
    assert ["ramp" in state(world, name) for name in ("api", "db")] == [True, False]


@short
def test_overrides_apply_at_once_and_a_keys_own_comes_last(world):
    world.configure(resources={"host": {"limit": 1}})
    for key in "abc":
        world.fill(9, **on(host=key))
    assert len(world.start(30)) == 3
    resources.set_override(world.broker, Copy("host", "a"), ResourceOverride(limit=4))
    assert keys_of(world.start(30)) == {"a": 3}
    resources.set_override(world.broker, Copy("host"), ResourceOverride(limit=2))
    assert keys_of(world.start(30)) == {"b": 1, "c": 1}
    resources.set_override(world.broker, Copy("host", "b"), ResourceOverride(limit="unlimited"))
    assert keys_of(world.start(30)) == {"b": 7}
    resources.reset(world.broker, Copy("host"))
    resources.set_override(world.broker, Copy("host", "b"), ResourceOverride(), unset=["limit"])
    assert resources.overrides(world.broker) == {Copy("host", "a"): {"limit": 4}}


def test_a_new_policy_reaches_every_waiting_key_in_one_round(world):
    world.configure(resources={"host": {"limit": 1}})
    count = scaled(200, 20)
    world.publish([world.new_task(**on(host=n % count)) for n in range(2 * count)])
    assert len(world.start(2 * count)) == count
    world.configure(resources={"host": {"limit": 2}})
    leasing.recheck(world.broker, ["q"])
    world.sweep(insist=False)
    assert len(world.start(count)) == count


def test_work_that_waits_for_a_removed_resource_is_let_go(world):
    world.configure(resources={"host": {"limit": 1}})
    world.fill(3, **on(host="k"))
    world.start(3)
    world.configure()
    world.sweep()
    assert len(world.start(3)) == 2


def test_a_dead_workers_and_a_dead_callers_keys_are_freed(world):
    world.configure(lease=4, acks_late=True, resources={"host": {"limit": 1}})
    world.pass_time(5)
    assert limits.enter(world.broker, Copy("host", "called"), "dead.0")[0] == "in"
    for key in ("called", "leased"):
        world.send(**on(host=key))
    assert keys_of(world.start(2, worker="dead")) == {"leased": 1}
    world.pass_time(3.9)
    assert world.start(2) == []
    world.pass_time(3)
    assert keys_of(world.drain()) == {"called": 1, "leased": 1}
    world.assert_clean()


def test_a_keys_rate_outlasts_an_idle_moment_and_then_expires(world):
    world.configure(resources={"host": {"rate": "1/s"}})
    world.send(**on(host="k"))
    world.drain()
    assert world.redis.pttl(*world.redis.keys("*host=*")) > 0
    world.send(**on(host="k"))
    assert world.start_when_possible().at == pytest.approx(1)
