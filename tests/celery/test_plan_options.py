"""Members, refunds and `require_tenant` as a user writes them, on the fake broker."""

from datetime import date, datetime
from decimal import Decimal

import pytest
from celery import Celery, chain, chord, group

from fairqueue import FairQueue, Policy, PolicyError, QuotaExceeded, Use
from fairqueue.testing import FakeBroker

pytestmark = pytest.mark.short


@pytest.fixture
def app():
    return Celery(broker="redis://127.0.0.1:1", backend="cache+memory://", set_as_current=False)


@pytest.fixture
def fq(app):
    return FairQueue(app, {"require_tenant": True, "defaults": {"quota": "100/month"}})


@pytest.fixture
def broker(fq):
    with FakeBroker(fq) as fake:
        yield fake


@pytest.fixture
def seen():
    return []


@pytest.fixture
def tasks(fq, seen):
    class Tasks:
        @staticmethod
        @fq.task(shared=False)
        def plain(*_):
            seen.append((fq.current.tenant, fq.current.member))
            return "result"

        @staticmethod
        @fq.task(shared=False, tenant_from="org", member_from="user")
        def owned(user, org="acme", child=None):
            seen.append((fq.current.tenant, fq.current.member))
            if child is not None:
                Tasks.plain.apply_async(**child)
            return "result"

    return Tasks


@pytest.mark.parametrize(
    ("send", "owners"),
    [
        (lambda t: t.owned.delay(7), ["acme/7"]),
        (lambda t: t.owned.delay(None), ["acme/None"]),
        (lambda t: t.owned.apply_async(("ann",), member="bo"), ["acme/bo"]),
        (lambda t: t.owned.delay("ann", child={}), ["acme/ann"] * 2),
        (lambda t: t.owned.delay("ann", child={"tenant": "other"}), ["acme/ann", "other/None"]),
        (lambda t: chain(t.owned.s("ann"), t.plain.s()).delay(), ["acme/ann"] * 2),
        (lambda t: chain(t.owned.s("ann"), t.owned.s()).delay(), ["acme/ann"] * 2),
        (
            lambda t: chain(t.owned.s("x"), t.owned.si("y")).apply_async(member="bo"),
            ["acme/bo"] * 2,
        ),
        (lambda t: group(t.owned.s("x"), t.owned.s("y")).apply_async(member="bo"), ["acme/bo"] * 2),
        (lambda t: chord([t.owned.s("ann")], t.plain.s()).delay(), ["acme/ann"] * 2),
    ],
)
def test_a_member_is_found_and_inherited_like_the_tenant(broker, tasks, seen, send, owners):
    send(tasks)
    broker.drain()
    assert [f"{tenant}/{member}" for tenant, member in seen] == owners


def test_a_fan_outs_then_has_its_first_items_member(fq, broker, tasks, seen):
    fq.fan_out([tasks.owned.s("ann")], then=tasks.plain.s())
    broker.drain()
    assert seen == [("acme", "ann")] * 2


def test_eager_mode_knows_the_member_and_has_used_nothing(app, fq, tasks, seen):
    app.conf.task_always_eager = True
    tasks.owned.delay("ann")
    fq.refund("acme", 1)
    assert seen == [("acme", "ann")]
    assert (fq.usage("acme").quota.remaining, fq.usage("acme").tasks) == (100, 0)


@pytest.mark.parametrize("member", ["x" * 257, 1.5])
def test_a_wrong_member_is_an_error_before_anything_is_written(fq, broker, tasks, member):
    with pytest.raises((TypeError, ValueError), match="a member id"):
        tasks.owned.delay(member)
    assert fq.usage("acme").tasks == 0


def test_require_tenant_refuses_new_work_with_none(app, fq, broker, tasks):
    for send in (
        tasks.plain.delay,
        lambda: tasks.owned.delay("ann", None),
        lambda: app.send_task("elsewhere"),
        group(tasks.owned.s("ann"), tasks.plain.s()).delay,
    ):
        with pytest.raises(TypeError, match="has no tenant, and the policy has require_tenant"):
            send()
    assert broker.run() == []
    tasks.plain.apply_async(tenant="default")
    app.send_task("celery.backend_cleanup")
    assert len(broker.run()) == 2


@pytest.mark.parametrize(
    ("options", "cost"),
    [({}, 30), ({"charge_retries": False}, 10), ({"refund_on": "failed"}, 0)],
    ids=str,
)
def test_a_task_that_fails_after_two_retries(fq, broker, options, cost):
    @fq.task(
        shared=False, tenant="acme", cost=10, autoretry_for=(OSError,), max_retries=2, **options
    )
    def export():
        raise OSError

    export.delay()
    assert len(broker.drain()) == 3
    usage = fq.usage("acme")
    assert (usage.tasks, usage.failed, usage.cost, usage.quota.used) == (1, 1, cost, cost)


def test_polling_for_a_chord_costs_its_tenant_nothing(fq, broker, tasks, seen, monkeypatch):
    backend = tasks.plain.backend  # It becomes like a database, which cannot count a header.
    monkeypatch.setattr(backend, "implements_incr", False)
    monkeypatch.delattr(backend, "apply_chord")
    header = [tasks.plain.s(), tasks.plain.s().set(countdown=30)]
    chord(header, tasks.plain.s()).apply_async(tenant="acme")
    assert len(broker.drain()) > 20
    usage = fq.usage("acme")
    assert (len(seen), usage.tasks, usage.cost, usage.quota.used) == (3, 4, 3, 3)


def test_a_refund_lets_a_refused_caller_in_at_once(fq, broker, tasks):
    tasks.owned.apply_async(("ann",), cost=100)
    for _ in range(20):
        with pytest.raises(QuotaExceeded):
            tasks.owned.delay("ann")
    fq.refund("acme", 1)
    tasks.owned.delay("ann")
    assert fq.usage("acme").refused == 20


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda fq: fq.refund("acme", -1), "a cost"),
        (lambda fq: fq.refund("acme", Decimal("-0.5")), "a cost is a number from 0"),
        (lambda fq: fq.refund("acme", Decimal("sNaN")), "a cost is a number from 0"),
        (lambda fq: fq.refund("acme", Decimal("1e999")), "a cost is a number from 0"),
        (lambda fq: fq.refund("", 1), "names no tenant"),
        (lambda fq: fq.usage("acme", "2030-01-01"), "since is a date"),
        (lambda fq: fq.usage("acme", datetime(2030, 1, 1)), "needs a time zone"),
        (lambda fq: fq.usage("acme", date(2030, 1, 2), date(2030, 1, 1)), "is after until"),
        (lambda fq: fq.task(refund_on=["fail"])(lambda: None), "'fail' is not one of failed"),
        (lambda fq: fq.task(charge_retries="no")(lambda: None), "True or False"),
        (lambda fq: fq.task(member_from="usr")(lambda user: None), "did you mean 'user'"),
    ],
)
def test_bad_input_names_its_cause(fq, broker, call, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        call(fq)


@pytest.mark.parametrize(
    ("queue", "problem"),
    [
        ({"reserved_for_plans": {"gol": 1}}, r"there is no \[plans.gol\]; did you mean 'gold'"),
        ({"reserved_for_tenants": {"small": 3}}, "could never use 3 slots"),
        ({"reserved_for_tenants": {"": 1}}, "an id cannot be empty"),
        ({"headroom": -1}, "headroom: -1 is too small"),
        ({"headroom": 1, "enabled": False}, "a stock list cannot keep slots"),
        ({"headroom": 2, "patient": True, "concurrency": 2}, "everyone else needs one"),
    ],
)
def test_kept_slots_that_cannot_work_are_refused(queue, problem):
    with pytest.raises(PolicyError, match=problem):
        Policy(plans={"gold": {}}, tenants={"small": {"max_running": 2}}, queues={"q": queue})


@pytest.mark.parametrize(
    ("given", "days"), [(62, 62), ("90 days", 90), ("36h", 2), ("24h", 1), (0, 0)]
)
def test_keep_usage_is_in_days(given, days):
    assert Policy(keep_usage=given).keep_usage == days


@pytest.mark.parametrize("given", ["3m", "23h", 0.5, "3 months", "1y", "never", True, -1, 4000])
def test_a_wrong_keep_usage_is_told_to_give_days(given):
    with pytest.raises(PolicyError, match=r'"90d" \(a bare number is days\)') as caught:
        Policy(keep_usage=given)
    assert "seconds" not in str(caught.value)
    assert ('"m" is minutes' in str(caught.value)) == (given == "3m")


@pytest.mark.parametrize("options", [{"cost": "pages"}, {"resource": Use("llm", tokens="pages")}])
def test_an_arguments_name_as_an_amount_is_shown_the_callable(app, options):
    def convert(account: str, *, pages: int = 1) -> None: ...

    fq = FairQueue(app, {"resources": {"llm": {"tokens": "100/min"}}})
    with pytest.raises(PolicyError, match=r"a callable: lambda account, \*, pages=1: pages$"):
        fq.task(**options)(convert)


@pytest.mark.parametrize("account", [None, ""])
@pytest.mark.parametrize(
    ("tenant_from", "advice"),
    [
        ("a", "Its argument 'a' gave no tenant"),
        (lambda a: a, "Its tenant_from callable gave no tenant"),
        (None, "Give the task tenant_from or tenant"),
    ],
)
def test_require_tenant_says_what_gave_none(fq, broker, account, tenant_from, advice):
    @fq.task(shared=False, tenant_from=tenant_from)
    def task(a): ...

    with pytest.raises(TypeError, match=advice):
        task.delay(account)


def test_a_cost_may_be_a_decimal_wherever_it_is_given(fq, broker):
    def job(price=None, true_cost=None):
        fq.current.settle(cost=true_cost)

    def define(name, cost):
        return fq.task(name=name, shared=False, tenant="acme", cost=cost)(job)

    fq.set_tenant("acme", weight=Decimal("1.5"))
    (fixed := define("fixed", Decimal("1.5"))).delay()
    define("read", lambda price: price).delay(Decimal("2.25"))
    chain(fixed.si().set(cost=Decimal(4)), fixed.si().set(cost=Decimal(8))).delay()
    fixed.delay(true_cost=Decimal(16))
    broker.drain()
    fq.refund("acme", Decimal("0.5"))
    assert fq.usage("acme").cost == fq.usage("acme").quota.used == 31.25
    limiter = fq.limiter("calls", rate="3/day")
    limiter.reserve(cost=Decimal("2.5")).cancel()
    assert [bool(limiter.allow(cost=Decimal("2.5"))) for _ in range(2)] == [True, False]
