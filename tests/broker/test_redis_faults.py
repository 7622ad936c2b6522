"""A Redis that is newer, flushed, full, or evicting."""

import pytest

from fairqueue import Overloaded
from fairqueue._broker import admin, leasing, resources, runs
from fairqueue._broker.groups import RunOptions
from fairqueue._broker.leasing import Keeping
from fairqueue._broker.names import Copy
from fairqueue._errors import LayoutError
from fairqueue._policy.model import ResourceOverride
from tests.support.servers import flush_scripts
from tests.support.virtual import World, scaled


@pytest.mark.short
def test_a_newer_layout_stops_every_call_and_changes_nothing(world):
    world.send()
    world.redis.hset(world.key("meta"), "layout", 3)
    before = world.redis.hgetall(world.key("q:q"))
    for call in (world.send, world.start, world.sweep, lambda: admin.queue_names(world.broker)):
        with pytest.raises(LayoutError, match=r"layout 3.*Upgrade"):
            call()
    assert world.redis.hgetall(world.key("q:q")) == before


@pytest.mark.short
def test_flushed_scripts_are_loaded_again(world):
    for _ in range(3):
        flush_scripts(world.redis)
        assert world.send() is None
    flush_scripts(world.redis)
    assert len(world.drain()) == 3


@pytest.mark.short
@pytest.mark.real_redis
def test_a_full_redis_refuses_new_work_and_still_drains(server):
    world = World(server.url)
    world.configure(True, defaults={"rate": "1000/s"}, resources={"r": {"limit": 2}})
    world.fill(20, resources="r")
    world.fill(5, by=1)
    world.send(eta=1)
    world.redis.config_set("maxmemory", 1)
    flush_scripts(world.redis)
    world.redis.delete(*world.redis.keys("*:rules:*"))
    assert isinstance(world.send().to_error(), Overloaded)
    assert world.publish([world.new_task() for _ in range(250)], whole=True).reason == "broker_full"
    assert world.send(started=True) is None
    world.t = 2
    world.start(worker="dies")
    world.pass_time(31, renewing=world.start())
    assert len(world.drain()) == 21
    world.pass_time(31)
    assert len(world.drain()) == 1
    assert world.counts()["refused:broker_full"] == 2
    world.assert_clean()
    world.redis.config_set("maxmemory", 0)
    assert world.send() is None


@pytest.mark.short
@pytest.mark.real_redis
def test_a_full_redis_that_evicts_every_key_with_an_expiry_still_drains(server):
    world = World(server.url)
    world.configure(defaults={"rate": "1000/s"}, resources={"r": {"limit": 2}})
    world.fill(20, resources="r")
    world.publish([world.new_task(item=f"run/{n}") for n in range(5)], run=RunOptions("run", 2))
    world.redis.config_set("maxmemory-policy", "volatile-lru")
    world.redis.config_set("maxmemory", 1)
    # This worker has other rules than the producer, and must store them first.
    worker = World(server.url)
    worker.configure(acks_late=True, resources={"r": {"limit": 2}})
    assert len(worker.drain()) == 25
    worker.assert_clean()


def load_every_kind_of_key(world):
    """Returns the tasks that are running."""
    world.configure(
        acks_late=True,
        lease=8,
        tenants={
            "slow": {"rate": "1/s", "on_limit": "defer", "quota": "99/day"},
            "team": {"member_max_running": 1, "alert_age": 5},
        },
        queues={"q": {"headroom": 1, "reserved_for_tenants": {"waiting": 1}}},
        defaults={"max_running": 2},
        resources={"r": {"limit": 1}},
    )
    leasing.keep_slots(world.broker, "w", Keeping(99, ["q"]), 3)
    world.sweep()
    world.send("done")
    world.finish(*world.start(), outcome="undecodable")
    resources.set_override(world.broker, Copy("r", "k"), ResourceOverride(limit=2))
    world.send("held", resources="r", flow={"keys": {"r": "k"}})
    world.finish(*world.start(), outcome="pushback", detail=3000)
    world.fill(3, "ordered", flow={"order": "k"})
    for tenant in ("a", "slow"):
        world.fill(3, tenant, by=1000)
    world.fill(3, "gated", resources="r")
    world.send("later", eta=5)
    world.send("expiring", by=0.5, eta=0.2)
    items = [world.new_task("fan", item=runs.item_of("run", n)) for n in range(3)]
    world.publish(items, run=RunOptions("run", width=1))
    admin.revoke(world.broker, ["unknown"])
    admin.pause_tenant(world.broker, "absent", True)
    world.send("debtor")
    world.send("team", member="gone")
    world.fill(2, "team", member="x", by=1000, billing={"refund_on": "failed"})
    running = world.start(20)
    world.t = 0.3
    world.send("waiting")
    world.send("team", member="y")
    done = [task for task in running if task.tenant == "debtor" or task.stored.member == "gone"]
    world.finish(*done)
    world.sweep()
    return [task for task in running if task not in done]


# Work waits in these, or can be found only through them.
HOLDS_TASKS = (
    "tasks",
    "payloads",
    "q:q:lane:",
    "q:q:scheduled",
    "leases",
    "batch:run",
    "g:",
    "strand",
    "q:q:members:team",
)
KINDS = [
    "meta", "rules:*", "rule-times", "rules-by-policy", "queues", "busy", "tasks", "q:q",
    "q:q:ready:", "q:q:oldest", "q:q:expiry", "q:q:timers", "q:q:debtors", "q:q:scheduled",
    "q:q:lane:a:*", "q:q:lane:gated:*", "q:q:counts", "q:q:wake", "q:q:reports", "leases:*",
    "lease-times", "strands", "strand:*", "locks", "resource-*", "r:r", "r:r:holders",
    "r:r:account*", "r:r:waiters", "r:r:waiters:*", "r:r:keys", "r:r:stopped", "r:r=k",
    "r:r=k:sleepers", "r:r=k:sleepers:*", "r:r=k:account*", "groups", "g:*[^s]", "g:*:tasks",
    "g:*:owners", "batch:run", "batch:run:items", "batch:run:live", "rate:*", "quota:*",
    "deferred:*", "senders", "revoked", "overrides", "paused", "dead", "dead-times", "reporting",
    "workers", "q:q:members:team", "q:q:members:*:ranks", "q:q:members:*:expiry",
    "q:q:members:*:debtors", "q:q:lane:team:members", "q:q:lane:team:h:member", "q:q:lane:team/*",
    "q:q:own-oldest", "q:q:late-at", "q:q:claim:*", "q:q:slots", "q:q:slot-times", "ledgers",
    "usage:*", "usage-months", "q:q:history", "q:q:long-history",
]  # fmt: skip


def test_the_list_of_kinds_is_complete(world):
    load_every_kind_of_key(world)
    matched = [set(world.redis.keys(world.key(kind))) for kind in KINDS]
    assert [kind for kind, keys in zip(KINDS, matched, strict=True) if not keys] == []
    assert {
        key for key in set(world.redis.keys()).difference(*matched) if b":lane:" not in key
    } == set()


@pytest.mark.parametrize("worker_lives", scaled([True, False], [False]))
@pytest.mark.parametrize("kind", scaled([*KINDS, "*"], ["q:q", "q:q:ready:", "leases:*"]))
def test_a_missing_key_never_stops_the_scheduler(world, kind, worker_lives):
    running = load_every_kind_of_key(world)
    world.redis.delete(*world.redis.keys(world.key(kind)))
    if worker_lives:
        world.finish(*running)
    ran = list(running) if worker_lives else []
    for tenant in ("a", "slow", "gated", "new"):
        assert world.send(tenant, id=f"new-{tenant}", resources="r" * (tenant == "gated")) is None
    assert world.send("ordered", id="new-ordered", flow={"order": "k"}) is None
    for member in "xy":
        assert world.send("team", id=f"new-{member}", member=member) is None
    # Two leases pass before a lost one is written off, and then sweeps mend a few tenants each.
    for _ in range(20):
        world.pass_time(2)
        ran += world.drain()
    new_ids = {f"new-{tenant}" for tenant in ("a", "slow", "gated", "new", "ordered", *"xy")}
    assert new_ids <= {task.id for task in ran}
    if kind not in ("*", "q:q") and not kind.startswith(HOLDS_TASKS):
        assert len({task.id for task in ran}) == 28
    # A fan-out that lost a running item waits for it until it is cancelled.
    runs.advance(world.broker, "run", "cancel")
    world.t += 600
    world.pass_time(10)
    assert world.sweep().oldest["q"] == (0, "")
    queue = world.queue()
    assert (queue["queued"], queue["running"], queue["scheduled"]) == (0, 0, 0)


def test_a_lost_index_is_rebuilt_without_waiting_for_later_rounds(world):
    world.publish([world.new_task(f"t{n}") for n in range(scaled(200, 20))], whole=True)
    world.redis.delete(world.key("q:q:ready:"))
    world.sweep()
    assert len(world.start(200)) == scaled(200, 20)


def test_pauses_and_revokes_outlast_the_loss_of_the_meta_key(world):
    admin.pause_tenant(world.broker, "paused", True)
    admin.revoke(world.broker, ["revoked"])
    world.redis.delete(world.key("meta"), *world.redis.keys("*:rules:*"))
    world.sweep()
    world.send("paused")
    world.send(id="revoked")
    assert world.start() == []
