"""Revokes, overrides, pauses, purges, and moving to and from stock lists."""

import json
import random

import pytest

from fairqueue._broker import admin, leasing, moving, runs, scripts
from fairqueue._broker.groups import RunOptions
from fairqueue._broker.rules import layer_to_json
from fairqueue._policy.model import TenantPolicy
from tests.support.virtual import scaled

pytestmark = pytest.mark.short


def test_a_revoked_task_never_starts_whether_queued_or_scheduled(world):
    world.send(id="queued")
    world.send(id="scheduled", eta=7 * 86400)
    world.send(id="kept")
    admin.revoke(world.broker, ["queued", "scheduled", "never sent"])
    world.t = 7 * 86400
    assert [task.id for task in world.drain()] == ["kept"]
    assert world.reports() == [("revoked", "queued"), ("revoked", "scheduled")]
    world.assert_clean()


def test_a_revoke_does_not_reach_a_much_later_task_with_the_same_id(world):
    admin.revoke(world.broker, ["nightly"])
    world.t = 86400
    world.send(id="nightly")
    assert len(world.start()) == 1


@pytest.mark.parametrize("eta", [None, 3600])
def test_the_retry_of_a_revoked_task_is_reported_after_its_first_try_has_ended(world, eta):
    world.send(id="same")
    (first,) = world.start()
    admin.revoke(world.broker, ["same"])
    world.send(id="same", eta=eta, started=True)
    assert (world.start(), world.reports()) == ([], [])
    world.finish(first, outcome="retried")
    world.t = 1
    assert (world.start(), world.reports()) == ([], [("revoked", "same")])
    world.assert_clean()


def override(world, tenant, **keys):
    admin.set_override(world.broker, tenant, TenantPolicy(**keys))


def test_an_override_wins_over_the_policy_until_it_is_reset(world):
    world.configure(tenants={"a": {"max_queued": 1}})
    world.send()
    override(world, "a", max_queued="unlimited", rate="5/10s", quota="9/day")
    assert world.send() is None
    stored = admin.read_override(world.broker, "a").layer
    assert stored == TenantPolicy(max_queued="unlimited", rate="5/10s", quota="9/day")
    admin.reset_override(world.broker, "a")
    assert world.send().reason == "tenant_full"


@pytest.mark.parametrize(
    ("held_by", "raised"),
    [
        ({"max_running": 1}, {"max_running": 2}),
        ({"rate": "1/h", "on_limit": "defer"}, {"rate": "unlimited"}),
    ],
)
def test_a_raised_limit_frees_waiting_work_at_once(world, held_by, raised):
    world.configure(defaults=held_by)
    world.send()
    world.send()
    assert len(world.start(2)) == 1
    world.take_wake_up()
    override(world, "a", **raised)
    assert world.take_wake_up()
    assert len(world.start(2)) == 1


def test_a_new_policy_frees_deferred_work(world):
    world.configure(defaults={"rate": "1/h", "on_limit": "defer"})
    world.fill(3)
    world.start(3)
    world.configure()
    leasing.recheck(world.broker, ["q"])
    world.sweep(insist=False)
    assert len(world.start(3)) == 2


def test_a_paused_tenant_is_held_and_its_pause_is_not_lateness(world):
    world.send("a")
    admin.pause_tenant(world.broker, "a", True)
    admin.reset_override(world.broker, "a")
    world.send("a", queue="r")
    world.send("b")
    assert [task.tenant for task in world.drain("q r")] == ["b"]
    world.t = 600
    assert (world.queue()["held"], world.sweep().oldest["q"]) == (1, (0, ""))
    admin.pause_tenant(world.broker, "a", False)
    world.t = 601
    assert world.sweep().oldest["q"] == (1, "a")
    assert len(world.drain("q r")) == 2
    world.assert_clean("q r")


def test_a_paused_queue_accepts_and_starts_nothing(world):
    admin.pause_queue(world.broker, "q", True)
    assert world.send() is None
    assert world.start() == []
    world.take_wake_up()
    admin.pause_queue(world.broker, "q", False)
    assert world.take_wake_up()
    assert len(world.start()) == 1


def test_a_purge_revokes_one_tenant_and_then_all(world):
    size = scaled(500, 120)
    for tenant in ("a", "ab"):
        world.fill(size, tenant)
        world.fill(60, tenant, eta=60, priority=3)
    (running,) = world.start()
    assert admin.purge(world.broker, "q", "ab") == size + 60
    assert admin.count_waiting(world.broker, "q") == size + 59
    assert admin.purge(world.broker, "q") == size + 59
    assert len(set(world.reports())) == 2 * size + 119
    world.finish(running)
    world.assert_clean()


@pytest.mark.parametrize("tenant", ["a", None])
def test_a_purge_reaches_a_fan_out_whose_let_in_items_are_all_running(world, tenant):
    items = [world.new_task(item=runs.item_of("run", n)) for n in range(302)]
    world.publish(items, run=RunOptions("run", width=2))
    running = world.start(2)
    assert admin.purge(world.broker, "q", "other") == 0
    assert admin.purge(world.broker, "q", tenant) == 300
    world.finish(*running)
    assert runs.read_state(world.broker, "run")["done"]
    world.assert_clean()


@pytest.mark.parametrize(("tenant", "count"), [("a", 50), ("b", 397)])
def test_a_purge_finds_its_tenant_anywhere_in_a_fan_out(world, tenant, count):
    owners = "abb" + "b" * 397
    items = [world.new_task(name, item=f"run/{n}") for n, name in enumerate(owners)]
    world.publish(items, run=RunOptions("run", width=3))
    world.start(3)
    world.fill(50, "a")
    assert admin.purge(world.broker, "q", tenant) == count
    assert admin.count_waiting(world.broker, "q") == 450 - count - 3
    assert runs.read_state(world.broker, "run").get("cancelled", False) == (tenant == "b")


def test_eject_and_take_in_keep_every_task_and_its_order(world):
    queued = [world.new_task("a") for _ in range(100)]
    world.publish(
        [*queued, world.new_task(id="later", eta=60), world.new_task(id="no")], whole=True
    )
    admin.revoke(world.broker, ["no"])
    assert moving.eject(world.broker, "q", lambda p: ("stock", p.task_id.encode())) == 101
    assert world.queue()["queued"] + world.queue()["scheduled"] == 0
    world.configure(defaults={"max_queued": 1, "rate": "1/h"})
    while moving.take_in(world.broker, "stock", lambda raw: world.new_task(id=raw.decode())):
        pass
    started = world.start(200)
    assert [task.id for task in started] == [task.task_id for task in queued] + ["later"]
    world.finish(*started)
    world.assert_clean()


def test_two_workers_that_take_in_the_same_messages_take_each_once(world):
    world.redis.lpush("stock", "one", "two")
    raced = []

    def convert(raw):
        if not raced:
            raced.append(True)
            moving.take_in(world.broker, "stock", convert)
        return world.new_task(id=raw.decode())

    moving.take_in(world.broker, "stock", convert)
    assert [task.id for task in world.drain()] == ["one", "two"]


CHOICES = {
    "weight": [0.5, 3],
    "max_queued": [0, 7, "unlimited"],
    "max_running": [2, "unlimited"],
    "rate": ["5/s", "60/min", "unlimited"],
    "burst": [4, 9],
    "algorithm": ["gcra", "sliding_log"],
    "quota": ["10/day", "unlimited"],
    "on_limit": ["defer", "reject"],
}


def test_python_and_lua_merge_the_layers_alike(world):
    draw = random.Random(1)
    probe = (
        scripts.joined(scripts.needed_by("call.main"))
        + """
        local function settings_of(ctx, args)
          return cjson.encode(require('call.rules').of_tenant(ctx, args[1]))
        end
        return require('call.main').run(function() return settings_of end, KEYS[1], ARGV)"""
    )

    def layer(*plans):
        choices = CHOICES | ({"plan": plans} if plans else {})
        return {key: draw.choice(values) for key, values in choices.items() if draw.random() < 0.4}

    for _ in range(scaled(60, 10)):
        names = draw.sample(["a", "default"], draw.randint(0, 2))
        world.configure(
            defaults=layer("free", "pro"),
            plans={"free": layer(), "pro": layer()},
            tenants={name: layer("free", "pro") for name in names},
        )
        for name in ("a", "default"):
            top = TenantPolicy(**layer("free", "pro", "removed"))
            admin.reset_override(world.broker, name)
            admin.set_override(world.broker, name, top)
            digest = world.broker.current_rules().digest
            merged = json.loads(world.redis.eval(probe, 1, world.key("meta"), name, "", "", digest))
            assert merged == layer_to_json(world.policy._tenant(name, top))
