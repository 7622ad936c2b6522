"""What `.delay()` does, with a real broker and no worker."""

import enum
import functools
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from celery import Celery, Task, chord, group, shared_task, signals
from kombu import Connection

from fairqueue import CostTooHigh, FairQueue, PolicyError, QueueFull, RateLimited
from fairqueue._broker.publishing import MAX_MESSAGE_BYTES
from tests.support.waiting import wait_for

pytestmark = pytest.mark.short


def tenants(fleet):
    return {name: tenant.queued for name, tenant in fleet.queue().tenants.items() if tenant.queued}


def test_tokens_are_spent_by_cost(fleet):
    tasks = fleet.setup({"defaults": {"rate": "2/s", "burst": 10}}, options={"work": {"cost": 4}})
    fleet.fq._broker.clock = lambda: 1_800_000_000
    tasks.work.delay("acme")
    tasks.work.delay("acme")
    with pytest.raises(RateLimited) as refused:
        tasks.work.delay("acme")
    assert 1 <= refused.value.retry_after <= 2
    assert (refused.value.tenant, refused.value.remaining) == ("acme", 2)
    with pytest.raises(CostTooHigh, match=r"11.*10"):
        tasks.work.apply_async(("other",), cost=11)


def test_a_batch_past_max_queued_fails_at_once_even_with_block(fleet):
    tasks = fleet.setup({"defaults": {"max_queued": 200}})
    items = [tasks.work.s("acme") for _ in range(250)]
    for send in (
        lambda: group(items).apply_async(block="1h"),
        lambda: chord(items, tasks.echo.s()).delay(),
        lambda: fleet.fq.fan_out(items),
    ):
        with pytest.raises(CostTooHigh, match="250 tasks at once can never fit") as refused:
            send()
        assert (refused.value.http_status, refused.value.limit) == (413, 200)
    assert tenants(fleet) == {}


class Plan(str, enum.Enum):
    PRO = "pro"


@pytest.mark.parametrize(
    ("given", "stored"),
    [(42, "42"), (0, "0"), (None, "default"), ("", "default"), (Plan.PRO, "pro"),
     (uuid.UUID(int=1), str(uuid.UUID(int=1))), ('a b\n{"é":%20}*', 'a b\n{"é":%20}*')],
)  # fmt: skip
def test_a_tenant_is_stored_as_its_text(fleet, given, stored):
    fleet.setup().work.delay(account=given)
    assert tenants(fleet) == {stored: 1}


@pytest.mark.parametrize(
    ("options", "error"),
    [({"tenant": 1.5}, TypeError), ({"tenant": True}, TypeError),
     ({"tenant": "é" * 129}, ValueError),
     ({"cost": -1}, ValueError), ({"cost": "1"}, TypeError), ({"cost": float("nan")}, ValueError),
     ({"deadline": "soon"}, ValueError), ({"deadline": datetime(2030, 1, 1)}, ValueError),
     ({"importance": "high"}, ValueError), ({"block": "ever"}, ValueError)],
)  # fmt: skip
def test_a_bad_keyword_is_an_error_at_the_call(fleet, options, error):
    with pytest.raises(error):
        fleet.setup().echo.apply_async(**options)
    assert fleet.queue().totals.accepted == 0


def test_the_call_wins_over_the_decorator(fleet):
    fleet.setup()

    @fleet.fq.task(tenant="fixed", shared=False)
    def pinned(): ...

    @fleet.fq.task(
        bind=True, tenant_from=lambda order, n: order["by"], cost=lambda order, n: n, shared=False
    )
    def ship(self, order, n): ...

    @fleet.fq.task(tenant_from="account", shared=False)
    def export(rows, *, account="house"): ...

    pinned.delay()
    pinned.apply_async(tenant="caller")
    ship.delay({"by": 7}, n=3)
    export.delay(1)
    assert tenants(fleet) == {"fixed": 1, "caller": 1, "7": 1, "house": 1}


def test_shared_tasks_and_base_classes_take_the_same_keywords(fleet):
    fleet.setup({"defaults": {"rate": "1/h", "burst": 5}})

    class Billed(Task):
        tenant_from = "account"

        def cost(self):
            raise AssertionError("this method is the app's own")

    @shared_task(tenant_from=lambda account: account, cost=5)
    def shared_export(account): ...

    @fleet.app.task(base=Billed, shared=False)
    def billed(account): ...

    shared_export.delay("a")
    billed.delay("b")
    with pytest.raises(RateLimited):
        shared_export.delay("a")
    assert tenants(fleet) == {"a": 1, "b": 1}


def test_a_stamp_named_like_a_keyword_stays_a_stamp(fleet):
    signature = fleet.setup().work.s("acme")
    signature.stamp(tenant=["a label"])
    signature.delay()
    assert tenants(fleet) == {"acme": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tenant_from": "acount"}, "did you mean 'account'"),
     ({"tenant": "account"}, "use tenant_from='account'"),
     ({"tenant": "a", "tenant_from": "account"}, "not both"),
     ({"tenant_from": "self", "bind": True}, "names no argument"),
     ({"resource": "gpu"}, r"no \[resources.gpu\]"),
     ({"deadline": "later"}, "not a duration"),
     ({"retry_budget": "lots"}, "not a number")],
)  # fmt: skip
def test_a_wrong_decorator_fails_where_it_is_written(options, message):
    with pytest.raises(PolicyError, match=f"task export.*{message}"):

        @FairQueue(Celery(broker="redis://", set_as_current=False)).task(**options)
        def export(self, account): ...


@pytest.mark.parametrize("size", [1, 3, 250])
@pytest.mark.hook("group.apply_async", "chord.apply_async")
def test_refused_means_nothing_happened(fleet, size):
    policy = {"defaults": {"max_queued": size - 1, "rate": "1/h", "burst": 999, "quota": "999/day"}}
    tasks = fleet.setup(policy | {"queues": {"old": {"enabled": False}}})
    members = [tasks.work.s("acme") for _ in range(size)]
    stock = tasks.echo.s().set(queue="old")
    for publish in [members[0].delay] if size == 1 else [chord([stock, *members], tasks.total.s())]:
        with pytest.raises(QueueFull if size == 1 else CostTooHigh) as _kept:
            publish()
    # The kept error keeps the results alive, so it is not their finalizers that unsubscribe.
    wait_for(lambda: not fleet.redis.pubsub_channels())
    own = ("rule", "queues", "busy", "q:celery:refused", "usage")
    bookkeeping = ("_kombu", "{fq}:meta", *(f"{{fq}}:2:{name}" for name in own))
    left = {
        key.decode() for key in fleet.redis.scan_iter() if not key.decode().startswith(bookkeeping)
    }
    assert left == {"{fq}:2:q:celery", "{fq}:2:q:celery:counts"}
    assert fleet.redis.hkeys("{fq}:2:q:celery") == [b"*"]


def test_a_group_dearer_than_the_burst_needs_a_full_bucket_and_leaves_debt(fleet):
    tasks = fleet.setup({"defaults": {"rate": "1/h", "burst": 3}})
    group(tasks.work.s("acme") for _ in range(5)).delay()
    with pytest.raises(RateLimited) as refused:
        tasks.work.delay("acme")
    assert refused.value.retry_after > 2.9 * 3600


@pytest.mark.real_redis
def test_a_refusal_opens_no_connection_and_sends_no_signal(fleet):
    tasks, sent = fleet.setup({"tenants": {"full": {"max_queued": 0}}}), []
    tasks.work.delay("acme")
    before = fleet.redis.info()["total_connections_received"]
    listener = signals.after_task_publish.connect(lambda **_: sent.append(1), weak=False)
    try:
        for _ in range(20):
            with pytest.raises(QueueFull):
                tasks.work.delay("full")
    finally:
        signals.after_task_publish.disconnect(listener)
    assert (fleet.redis.info()["total_connections_received"] - before, sent) == (1, [])


def test_a_message_past_the_size_limit_is_refused(fleet):
    with pytest.raises(CostTooHigh, match="16,777,216") as refused:
        fleet.setup().echo.delay("x" * MAX_MESSAGE_BYTES)
    assert (refused.value.http_status, refused.value.retry_after) == (413, None)


def test_a_task_sent_on_another_connection_goes_there(fleet):
    tasks = fleet.setup()
    with Connection(fleet.url.replace("/0", "/1")) as other, fleet.app.connection() as own:
        tasks.work.apply_async(("acme",), connection=other)
        tasks.work.apply_async(("acme",), connection=own)
        assert other.default_channel.client.llen("celery") == 1
    assert tenants(fleet) == {"acme": 1}


def test_a_patch_of_the_app_class_still_sees_each_task(fleet, monkeypatch):
    tasks, stock, seen = fleet.setup(), Celery.send_task, []
    monkeypatch.setattr(Celery, "send_task", lambda *a, **k: seen.append(a[1]) or stock(*a, **k))
    tasks.work.delay("acme")
    assert (seen, tenants(fleet)) == (["work"], {"acme": 1})


@pytest.mark.real_redis
def test_many_threads_share_broker_pool_limit_connections(fleet):
    tasks = fleet.setup(backend=False, broker_pool_limit=2)
    tasks.work.delay("acme")
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(tasks.work.delay, ["acme"] * 400))
    # As on stock, each of kombu's connections keeps one socket for itself and sends on another.
    assert fleet.redis.info()["connected_clients"] <= 2 * 2 + 1


def test_a_task_classs_own_members_are_not_keywords(fleet):
    fleet.setup()

    class Priced(Task):
        name, tenant = "priced", "acme"
        resource = functools.cached_property(lambda self: object())

        def cost(self, order): ...

        def run(self): ...

    fleet.app.register_task(Priced()).delay()
    assert tenants(fleet) == {"acme": 1}


def test_groups_and_routed_tasks_in_many_threads_do_not_deadlock(fleet):
    tasks = fleet.setup(backend=False, broker_pool_limit=1)
    tasks.echo.delay()
    routed = tasks.echo.s().set(exchange="celery", routing_key="celery")
    sends = [routed, group(routed.clone(), routed.clone())] * 40
    threads = [threading.Thread(target=send.clone().delay, daemon=True) for send in sends]
    for thread in threads:
        thread.start()
    wait_for(lambda: fleet.queue().queued == 121)
