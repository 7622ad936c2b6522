"""A tenant's rate and quota: refusing, deferring, dry runs, hints and the remembered no."""

from collections import Counter
from datetime import datetime, timezone
from itertools import pairwise
from typing import get_args

import pytest

from fairqueue import CostTooHigh, QuotaExceeded, RateLimited
from fairqueue._broker import usage
from fairqueue._broker.refusals import RecentRefusals
from fairqueue._policy.model import Algorithm
from tests.support.virtual import EPOCH, Pool, play, scaled
from tests.support.waiting import wait_for

pytestmark = pytest.mark.short


def test_cost_is_spent_from_the_bucket_across_queues(world):
    world.configure(defaults={"rate": "2/s", "burst": 10})
    assert [world.send(cost=4, queue=queue) for queue in "qr"] == [None, None]
    error = world.send(cost=4).to_error()
    assert isinstance(error, RateLimited)
    assert 1 <= error.retry_after <= 2
    assert (error.limit, error.remaining, error.window) == (2, 2, 1)
    assert world.send("other", cost=10) is None


def test_a_cost_above_the_burst_names_both(world):
    world.configure(defaults={"rate": "2/s", "burst": 10})
    error = world.send(cost=11).to_error()
    assert isinstance(error, CostTooHigh) and error.retry_after is None
    assert "cost of 11" in str(error) and "is 10" in str(error)


def test_a_rate_below_one_admits_a_task_of_cost_one(world):
    world.configure(defaults={"rate": "0.5/s"})
    assert world.send() is None
    assert world.send().wait_s == 2


def test_the_first_minute_of_sixty_a_minute_admits_a_hundred_and_nineteen(world):
    world.configure(defaults={"rate": "60/min"})
    world.fill(60)
    world.t = 59.99
    world.fill(59)
    assert world.send()


@pytest.mark.parametrize("algorithm", get_args(Algorithm))
def test_a_group_above_the_burst_needs_a_full_bucket_and_leaves_debt(world, algorithm):
    world.configure(defaults={"rate": "10/10s", "algorithm": algorithm})
    group = [world.new_task() for _ in range(30)]
    world.send()
    verdict = world.publish(group, whole=True)
    assert verdict.reason == "rate"
    world.t += verdict.wait_s
    assert world.publish(group, whole=True) is None
    assert 21 <= world.send().wait_s <= 31


def test_work_refused_by_the_rate_or_the_quota_spends_from_neither(world):
    world.configure(defaults={"rate": "2/day", "quota": "1/hour"})
    assert [(v := world.send()) and v.reason for _ in range(3)] == [None, "quota", "quota"]
    world.t = 3600
    assert world.send() is None
    world.t = 7200
    assert world.send().reason == "rate"
    world.configure(defaults={"quota": "1/hour"})
    assert world.send() is None


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=timezone.utc).timestamp() - EPOCH


@pytest.mark.parametrize(
    ("period", "starts", "ends"),
    [
        ("hour", "2027-03-28 01:00", "2027-03-28 02:00"),
        ("day", "2028-02-29", "2028-03-01"),
        *(("month", f"2027-{m:02}-01", f"2027-{m + 1:02}-01") for m in range(1, 12)),
        ("month", "2027-12-01", "2028-01-01"),
        *(("month", f"{year}-02-01", f"{year}-03-01") for year in (2000, 2028, 2100)),
    ],
)
def test_a_quota_follows_the_calendar(world, period, starts, ends):
    world.configure(defaults={"quota": f"1/{period}"})
    world.t, length = at(starts), at(ends) - at(starts)
    assert world.send() is None
    verdict = world.send()
    assert isinstance(verdict.to_error(), QuotaExceeded)
    assert (verdict.wait_s, verdict.window_s) == (length, length)
    world.t = at(ends) - 0.5
    assert world.send().wait_s == 0.5
    world.t = at(ends)
    assert world.send() is None


def test_a_dry_run_counts_as_if_enforcing_and_refuses_nothing(world):
    world.configure(dry_run=True, defaults={"rate": "2/s", "quota": "3/day"})
    assert [world.send() for _ in range(5)] == [None] * 5
    world.t = 1
    assert [world.send() for _ in range(2)] == [None] * 2
    assert world.counts() == {"accepted": 7, "dry_run:rate": 3, "dry_run:quota": 1}


def test_hints_are_spread_from_the_true_wait_to_twice_that(world):
    world.configure(defaults={"rate": "1/10s"})
    world.send()
    verdict = world.send()
    hints = sorted(verdict.to_error().retry_after for _ in range(300))
    assert 10 <= hints[0] < 11 and 19 < hints[-1] <= 20
    assert max(Counter(map(int, hints)).values()) < 70


def test_a_long_wait_gets_little_jitter_and_is_also_given_exactly(world):
    resets_at, wait_s = datetime(2027, 2, 1, tzinfo=timezone.utc), 544_320  # 6.3 days.
    world.configure(defaults={"quota": "1/month"})
    world.t = resets_at.timestamp() - EPOCH - wait_s
    world.send()
    verdict = world.send()
    errors = [verdict.to_error() for _ in range(300)]
    extras = sorted(int(error.headers()["Retry-After"]) - wait_s for error in errors)
    assert 0 <= extras[0] < 5 and 25 < extras[-1] <= 30
    assert {error.headers()["RateLimit"] for error in errors} == {f'"quota";r=0;t={wait_s}'}
    assert {error.retry_at for error in errors} == {resets_at}


@pytest.mark.parametrize("limit", [{"rate": "3/7s", "burst": 1}, {"quota": "1/hour"}])
def test_work_passes_at_retry_at_and_not_before(world, limit):
    world.configure(defaults=limit)
    world.t = 0.123456
    world.send()
    retry_at = world.send().to_error().retry_at
    world.t = retry_at.timestamp() - EPOCH - 0.002
    assert world.send().to_error().retry_at == retry_at
    world.t = retry_at.timestamp() - EPOCH
    assert world.send() is None


def test_a_remembered_no_spares_redis_is_counted_and_soon_forgotten(world):
    world.configure(defaults={"rate": "1/h"})
    world.send()
    memory, asked = RecentRefusals(world.broker), 0
    for _ in range(100):
        if not memory.recall("q", "a", 1):
            memory.note("a", 1, world.send())
            asked += 1
    assert asked < 10
    assert not memory.recall("q", "b", 1) and not memory.recall("q", "a", 0)
    world.t = 1
    assert not memory.recall("q", "a", 1)
    memory.flush()
    wait_for(lambda: world.counts()["refused:rate"] == 100)


def defer(world, rate, **keys):
    world.configure(
        defaults={"rate": rate, "on_limit": "defer", **keys},
        tenants={"free": {"rate": "unlimited"}},
    )


@pytest.mark.parametrize("algorithm", ["token_bucket", "gcra"])
def test_deferred_starts_are_evenly_spaced_over_workers_and_retries(world, algorithm):
    defer(world, "10/s", burst=1, algorithm=algorithm)
    for n in range(30):
        assert world.send("a", 0.25, started=n % 2) is None
    pools = [Pool(world, 2) for _ in range(3)]
    play(world, pools, 2.05)
    starts = sorted(task.at for pool in pools for task in pool.starts)
    assert [b - a for a, b in pairwise(starts)] == pytest.approx([0.1] * 20, abs=0.0011)


@pytest.mark.parametrize("algorithm", get_args(Algorithm))
def test_every_algorithm_defers_to_its_rate(world, algorithm):
    defer(world, "5/s", algorithm=algorithm)
    world.fill(40, "a", 0.01)
    pool = Pool(world, 8)
    play(world, pool, 4.5)
    assert 19 <= len(pool.starts) <= 27


def test_a_deferred_quota_waits_for_the_next_window_and_is_not_late(world):
    defer(world, "unlimited", quota="2/hour")
    world.fill(3)
    world.finish(*world.start(3))
    assert (world.fetched.again_in_s, world.queue()["held"]) == (None, 1)
    world.t = 3599
    assert (world.start(), world.sweep().oldest["q"][0]) == ([], 0)
    world.t += world.fetched.again_in_s
    assert len(world.drain()) == 1
    world.assert_clean()


def test_thousands_of_deferred_tenants_neither_delay_a_free_one_nor_spin(world):
    defer(world, "1/h")
    size = scaled(5000, 100)
    for first in range(0, size, 50):
        world.publish([world.new_task(f"t{first + n // 2}") for n in range(100)], whole=True)
    world.finish(*world.start(size + 1))
    assert world.queue()["held"] == size
    world.send("free")
    assert [task.tenant for task in world.fetch(4)] == ["free"]
    assert world.fetched.again_in_s == 3600
    assert world.fetch(4) == []


@pytest.mark.parametrize("queue", ["q", "other"])
def test_a_costly_deferred_task_is_not_starved_by_cheap_ones(world, queue):
    defer(world, "10/s")
    world.fill(12, "a", 0.01)
    events = [(n / 10, lambda: world.send("a", 0.01)) for n in range(50)]
    events.append((0.5, lambda: world.send("a", 0.01, id="costly", cost=10, queue=queue)))
    pools = [Pool(world, 4), Pool(world, 1, "other")]
    play(world, pools, 5, events)
    starts = {task.id: task.at for pool in pools for task in pool.starts}
    assert starts["costly"] < 2
    assert 48 <= len(starts) <= 51


def test_a_queue_with_no_free_worker_does_not_hold_up_the_tenants_others(world):
    defer(world, "10/s", burst=1)
    world.fill(2, queue="abandoned")
    world.start(2, "abandoned")
    world.fill(50, "a", 0.01)
    pool = Pool(world, 4)
    play(world, pool, 3)
    assert len(pool.starts) >= 18


@pytest.mark.parametrize("own", [{}, {"alert_age": 3}])
@pytest.mark.parametrize("member", [None, "m"])
def test_deferred_work_is_held_though_no_slot_is_free_to_try_it(world, own, member):
    world.configure(defaults={"quota": "10/month", "on_limit": "defer", **own})
    over = [f"over{number}" for number in range(20)]
    for tenant in over:
        world.send(tenant, cost=10)
    world.drain()
    for tenant in over:
        world.send(tenant, cost=10, member=member)
    world.t += 1
    world.send("within", cost=10)

    world.sweep()

    assert world.queue()["held"] == len(over)
    usage.refund(world.broker, "over3", 10)
    assert {task.tenant for task in world.drain()} == {"within", "over3"}
