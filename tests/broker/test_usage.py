"""Usage, settling and refunds, across the ends of days and months."""

from datetime import date, datetime, timezone
from functools import partial

import pytest

from fairqueue._broker import admin, leasing, moving, runs, usage
from fairqueue._broker.groups import Group, RunOptions
from tests.support.virtual import EPOCH

pytestmark = pytest.mark.short
DAY = 86400
FEBRUARY = datetime(2027, 2, 1, tzinfo=timezone.utc).timestamp() - EPOCH
ALL = {"refund_on": "dead expired failed revoked"}
QUOTA = {"quota": "100/month"}
PLANS = {"unlimited": {}, "reject": QUOTA, "defer": QUOTA | {"on_limit": "defer"}}


@pytest.fixture(autouse=True)
def _quota(world):
    world.configure(True, max_deliveries=1, defaults={"quota": "100/month", "rate": "1000/day"})


def read(world, tenant="a", since=date(2027, 1, 1), until=None):
    return usage.read(world.broker, tenant, since, until)


def spent(world):
    """Its cost, its quota used, and what its rate lacks."""
    found = read(world)
    return found.cost, found.quota.used, round(1000 - found.rate.remaining)


def settle(world, task, cost):
    leasing.settle(world.broker, task.lease, cost, {})


def test_each_figure_is_counted_on_its_day_for_unlimited_plans_too(world):
    world.configure(defaults={"max_queued": 5})
    world.t = FEBRUARY - 1
    for cost in (1, 1, 0.1, 0.2, 0):
        world.send(cost=cost)
    assert world.send().reason == "tenant_full"
    tasks = world.start(3)
    world.t += 0.5
    world.renew(*tasks)
    world.t += 2
    for task, outcome in zip(tasks, ("succeeded", "failed", "timed_out"), strict=True):
        world.finish(task, outcome=outcome)
    world.send(queue="r", cost=7)
    found = read(world)
    assert {str(day): tuple(dict(it).values()) for day, it in found.days.items()} == {
        "2027-01-31": (5, 2.3, 1.5, 0, 1),
        "2027-02-01": (1, 7, 6, 2, 0),
    }
    assert (found.tasks, found.cost, found.quota, found.rate) == (6, 9.3, None, None)
    assert (read(world, since=None).tasks, read(world, until=date(2027, 1, 31)).tasks) == (1, 5)
    midnight = datetime(2027, 2, 1, tzinfo=timezone.utc)
    assert (read(world, until=midnight).tasks, read(world, since=midnight).tasks) == (5, 1)
    assert (read(world, "b").days, found.headers()) == ({}, {})


def test_what_is_left_and_its_headers(world):
    world.send(cost=40)
    found = read(world)
    assert (found.quota.limit, found.quota.remaining, found.rate.remaining) == (100, 60, 960)
    assert found.quota.resets_at == datetime(2027, 2, 1, tzinfo=timezone.utc)
    assert found.headers() == {
        "RateLimit-Policy": '"rate";q=1000;w=86400, "quota";q=100;w=2678400',
        "RateLimit": f'"rate";r=960;t=3456, "quota";r=60;t={FEBRUARY:.0f}',
    }


@pytest.mark.parametrize("size", [3, 150])
def test_a_group_counts_whole_or_as_one_refusal(world, size):
    group = [world.new_task(cost=0.5, member=f"m{n % 3}") for n in range(size)]
    assert world.publish([*group, world.new_task("b", cost=101)], whole=True)
    assert (read(world).tasks, read(world).cost, read(world, "b").refused) == (0, 0, 1)
    assert world.publish(group, whole=True) is None
    assert (read(world).tasks, *spent(world)[:2]) == (size, size / 2, size / 2)


def test_a_group_that_is_given_up_gives_nothing_to_the_next_period(world):
    world.t, group, task = FEBRUARY - 5, Group("whole", "q"), world.new_task(cost=50)
    group.add(task, task.pack())
    assert group.prepare(world.broker) is None
    group.close()
    world.t += 10
    world.send(cost=70)
    world.pass_time(60)
    assert world.queue()["staged"] == 0
    assert spent(world)[:2] == (70, 70)


def end_by(world, outcome):
    if outcome in ("expired", "revoked", "purged"):
        world.t += 6 if outcome == "expired" else 0
        admin.purge(world.broker, "q") if outcome == "purged" else None
        admin.revoke(world.broker, ["job", "job"]) if outcome == "revoked" else world.sweep()
    else:
        (task,) = world.start()
        for _ in range(2):
            world.finish(task, outcome={"dead": "lost"}.get(outcome, outcome))


@pytest.mark.parametrize("refund_on", ["failed", "expired", "revoked", "dead"])
@pytest.mark.parametrize(
    ("outcome", "kind"),
    [(kind, kind) for kind in ("succeeded", "failed", "expired", "revoked", "dead")]
    + [("timed_out", "failed"), ("purged", "revoked")],
)
def test_refund_on_gives_back_once_and_only_for_its_outcomes(world, refund_on, outcome, kind):
    world.send(cost=5, queue="other")
    world.send(id="job", cost=10, by=5, billing={"refund_on": refund_on})
    end_by(world, outcome)
    assert spent(world) == ((5, 5, 15) if kind == refund_on else (15, 15, 15))
    assert read(world).failed == (kind in ("failed", "dead"))
    world.drain("other")
    world.assert_clean("q other")


@pytest.mark.parametrize("is_heard_of_late", [False, True])
@pytest.mark.parametrize(("outcome", "left"), [("failed", 0), ("succeeded", 37)])
def test_a_refund_covers_every_try_as_it_was_settled(world, is_heard_of_late, outcome, left):
    world.send(id="job", cost=10, billing=ALL)
    (first,) = world.start()
    settle(world, first, 25)
    world.send(id="job", cost=10, billing=ALL | {"is_retry": True}, started=True)
    if not is_heard_of_late:
        world.finish(first, outcome="retried")
    (second,) = world.start()
    settle(world, second, 12)
    assert (read(world).tasks, *spent(world)) == (1, 37, 37, 37)
    world.finish(second, outcome=outcome)
    world.finish(first, outcome="retried")
    assert spent(world) == (left, left, 37)
    world.assert_clean()


def test_a_try_that_is_lost_after_sending_its_retry_refunds_nothing(world):
    world.send(id="job", cost=10, billing=ALL)
    (first,) = world.start()
    world.send(id="job", cost=10, billing=ALL | {"is_retry": True}, started=True)
    world.finish(*world.start())
    world.finish(first, outcome="lost")
    assert spent(world) == (20, 20, 20)


@pytest.mark.parametrize("on_limit", ["reject", "defer"])
def test_a_free_retry_spends_only_the_rate(world, on_limit):
    world.configure(defaults={"quota": "100/month", "rate": "1000/day", "on_limit": on_limit})
    world.send(cost=100)
    world.send(cost=10, billing={"is_retry": True, "is_free": True}, started=True)
    settle(world, world.start(2)[1], 30)
    assert (read(world).tasks, *spent(world)) == (1, 100, 100, 130)


@pytest.mark.parametrize("way", ["queued", "countdown", "fan-out", "requeued", "debounced"])
@pytest.mark.parametrize("refunds", [False, True])
def test_settling_and_refunds_go_to_the_period_that_was_charged(world, way, refunds):
    world.t, fields = FEBRUARY - 2, {"cost": 10, "billing": ALL if refunds else None}
    if way == "fan-out":
        items = [world.new_task("b", item=runs.item_of("run", 0))]
        items.append(world.new_task(item=runs.item_of("run", 1), **fields))
        world.publish(items, run=RunOptions("run", width=1))
    elif way == "debounced":
        flow = {"unique": "k", "merges": True, "debounce": 1500, "max_debounce": 9000}
        world.send(**fields | {"cost": 4}, flow=dict(flow))
        world.t += 1
        world.send(**fields, flow=flow)
    else:
        world.send(eta=FEBRUARY + 1 if way == "countdown" else None, **fields)
    world.t = FEBRUARY + 5
    if way in ("fan-out", "requeued"):
        world.finish(*world.start(), outcome="succeeded" if way == "fan-out" else way)
    world.send(cost=50, queue="other")
    (task,) = world.start()
    settle(world, task, 3)
    world.finish(task, outcome="failed")
    found = read(world)
    assert [day.cost for day in found.days.values()] == [0 if refunds else 3, 50]
    assert found.quota.used == 50


def test_a_deferred_task_is_charged_once_when_it_starts_and_a_refund_lets_the_next_in(world):
    world.configure(True, defaults={"quota": "100/month", "on_limit": "defer"})
    world.send(cost=80, billing=ALL)
    world.send(cost=80, queue="r")
    world.send(cost=80, queue="r", billing=ALL, id="unpaid")
    admin.revoke(world.broker, ["unpaid"])
    assert (read(world).tasks, read(world).cost) == (3, 0)
    world.finish(*world.start(), outcome="lost")
    (task,) = world.start()
    assert (read(world).cost, read(world).quota.used, world.start(1, "r")) == (80, 80, [])
    world.take_wake_up("r")
    world.finish(task, outcome="failed")
    assert world.take_wake_up("r")
    assert len(world.start(1, "r")) == 1


@pytest.mark.parametrize("outcome", ["succeeded", "failed"])
@pytest.mark.parametrize(
    ("before", "after", "from_quota"),
    [
        ("defer", "unlimited", 0),
        ("defer", "reject", 50),
        ("reject", "defer", 50),
        ("unlimited", "reject", 0),
    ],
)
def test_a_fan_out_is_charged_once_though_its_plan_changes(
    world, before, after, from_quota, outcome
):
    world.configure(defaults=PLANS[before])
    items = [world.new_task(item=runs.item_of("run", n), cost=10, billing=ALL) for n in range(5)]
    world.publish(items, run=RunOptions("run", width=1))
    world.configure(defaults=PLANS[after])
    world.send(cost=20, queue="other")
    world.drain("other")
    for _ in items:
        world.finish(*world.start(), outcome=outcome)
    found, is_kept = read(world), outcome == "succeeded"
    assert found.cost == 20 + 50 * is_kept
    assert after == "unlimited" or found.quota.used == 20 + from_quota * is_kept
    assert not world.redis.keys(world.key("g:*"))


@pytest.mark.parametrize(("before", "after"), [("defer", "reject"), ("reject", "defer")])
def test_a_merged_call_is_charged_once_though_its_plan_changes(world, before, after):
    for plan, cost in ((before, 10), (after, 30)):
        world.configure(defaults=PLANS[plan])
        world.send(cost=cost, flow={"unique": "k", "merges": True})
    assert len(world.drain()) == 1
    assert (read(world).cost, read(world).quota.used) == (30, 30)


def test_a_refund_is_dated_today_and_quota_use_stops_at_zero(world):
    world.send(cost=30)
    world.t += DAY
    usage.refund(world.broker, "a", 20)
    assert ([day.cost for day in read(world).days.values()], read(world).quota.used) == (
        [30, -20],
        10,
    )
    usage.refund(world.broker, "a", 20)
    assert read(world).quota.remaining == 100


def test_a_refund_whose_reply_was_lost_counts_once(world):
    world.send(cost=30)
    for _ in range(2):
        world.broker.run("refund", "sender", 1, "a", 10)
    assert spent(world) == (20, 20, 30)


def test_what_never_spent_quota_gives_none_back(world):
    world.send(cost=30, queue="other")
    world.redis.lpush("stock", "job")
    moving.take_in(world.broker, "stock", lambda _: world.new_task(id="job", cost=10, billing=ALL))
    assert spent(world)[:2] == (40, 30)
    end_by(world, "dead")
    admin.remove_dead(world.broker, "job", retry=True)
    (task,) = world.start()
    settle(world, task, 2)
    world.finish(task, outcome="failed")
    assert (read(world).tasks, *spent(world)[:2]) == (2, 30, 30)


def test_usage_is_kept_for_keep_usage_and_then_leaves_nothing(world):
    world.configure(keep_usage="20d")
    world.publish([world.new_task(f"t{number}") for number in range(120)], whole=True)
    months = partial(usage.of_month, world.broker, date(2027, 1, 1))
    world.t = 20 * DAY
    world.sweep("r")
    assert (read(world, "t0", date(2027, 1, 15)).tasks, len(dict(months()))) == (1, 120)
    world.t += DAY
    assert (read(world, "t0", date(2027, 1, 16)).tasks, dict(months())) == (0, {})
    world.t = FEBRUARY + 20 * DAY
    world.sweep("r")
    assert world.redis.keys("*usage*") == []


def test_keep_usage_of_0_writes_nothing_and_still_refunds_quota(world):
    world.configure(keep_usage=0, defaults={"quota": "100/month"})
    world.fill(2, cost=10, billing=ALL)
    world.finish(*world.start(), outcome="failed")
    assert (read(world).quota.used, world.redis.keys("*usage*")) == (10, [])


@pytest.mark.parametrize(
    "period",
    [
        {"since": date(2027, 1, 15)},
        {"since": date(2026, 12, 1), "until": date(2026, 12, 31)},
        {"since": None, "until": date(2027, 1, 20)},
    ],
)
def test_a_named_period_with_a_lost_day_says_so(world, period, caplog):
    world.configure(keep_usage=5, defaults={"quota": "100/month"})
    world.fill(1, cost=10)
    world.t = 6 * DAY
    assert read(world, **period).since == date(2027, 1, 16)
    assert "the first kept day is 2027-01-16" in caplog.text
    this_month = read(world, since=None)
    assert this_month == read(world, since=date(2027, 1, 16)) and this_month.quota.used == 10


def test_a_named_period_is_warned_of_if_no_usage_is_kept(world, caplog):
    world.configure(keep_usage=0, defaults={"quota": "100/month"})
    assert read(world, since=None).quota.limit == 100 and not caplog.text
    assert read(world).quota.limit == 100 and "keep_usage = 0" in caplog.text


@pytest.mark.parametrize(
    ("quotas", "used"),
    [
        (["100/month", "1000/month"], 10),
        (["unlimited", "100/month"], 0),
        (["100/day", "1000/month"], 0),
        (["100/month", "unlimited", "100/month"], 10),
    ],
)
def test_a_new_quota_has_only_the_use_that_was_counted_by_its_period(world, quotas, used):
    for quota in quotas[:-1]:
        world.configure(defaults={"quota": quota})
        world.fill(1, cost=10)
    world.configure(defaults={"quota": quotas[-1]})
    assert (read(world).quota.used, read(world).cost) == (used, 10 * (len(quotas) - 1))
