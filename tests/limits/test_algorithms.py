"""The five algorithms, as a tenant's rate and through `fq.limiter`."""

import random
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import get_args

import pytest

from fairqueue._policy.model import Algorithm
from tests.support.virtual import scaled

pytestmark = pytest.mark.short
BUCKETS = ("token_bucket", "gcra")
every_algorithm = pytest.mark.parametrize("algorithm", get_args(Algorithm))


@pytest.fixture(params=["tenant", "limiter"])
def limit(request, world, make_fq, monkeypatch):
    """Sets a limit. Gives `ask(cost, key)`, which returns the true wait: 0 if it passed."""
    monkeypatch.setattr("fairqueue._limits.limiter.with_jitter", lambda wait_s: wait_s)
    monkeypatch.setattr("fairqueue._app._LIMITER_TIMEOUT_S", 60)

    def set_limit(algorithm, rate, burst=None):
        keys = {"algorithm": algorithm, "rate": rate, "burst": burst}
        if request.param == "limiter":
            limiter = make_fq(world.url, clock=world.broker.clock).limiter("api", **keys)
            return lambda cost=1, key="a": limiter.allow(key, cost).retry_after
        world.configure(defaults=keys)
        return lambda cost=1, key="a": ((no := world.send(key, cost=cost)) and no.wait_s) or 0

    return set_limit


# Each step is: the time, how many ask, how many of them pass.
WORKED = [
    *((name, "2/s", 3, [(0, 4, 3), (0.6, 2, 1)]) for name in BUCKETS),
    *((name, "2/s", 10, [(0, 15, 10), (3, 8, 6)]) for name in BUCKETS),
    *((name, "5/s", 5, [(0, 6, 5), (0.199, 1, 0), (0.2, 2, 1)]) for name in BUCKETS),
    ("fixed_window", "100/min", None, [(59.9, 101, 100), (60.1, 101, 100)]),
    ("sliding_log", "3/min", None, [(10, 1, 1), (25, 1, 1), (50, 1, 1), (65, 1, 0), (72, 2, 1)]),
    ("sliding_counter", "10/min", None, [(30, 8, 8), (74, 3, 3), (75, 2, 1)]),
    ("sliding_counter", "10/min", None, [(30, 10, 10), (75, 3, 2), (105, 6, 5)]),
    ("sliding_counter", "10/min", None, [(59, 10, 10), (121, 11, 10)]),
]


@pytest.mark.parametrize(("algorithm", "rate", "burst", "steps"), WORKED)
def test_worked_values(world, limit, algorithm, rate, burst, steps):
    ask = limit(algorithm, rate, burst)
    for world.t, asking, passing in steps:
        assert [ask() == 0 for _ in range(asking)] == [n < passing for n in range(asking)]


@pytest.mark.parametrize("algorithm", BUCKETS)
def test_a_buckets_wait_is_the_missing_tokens_over_the_rate(world, limit, algorithm):
    ask = limit(algorithm, "2/s", 3)
    assert [ask() for _ in range(4)] == [0, 0, 0, 0.5]
    world.t = 0.6
    assert [ask(), ask()] == [0, pytest.approx((1 - 0.2) / 2)]


@every_algorithm
def test_a_refusal_spends_nothing_and_keys_are_apart(limit, algorithm):
    ask = limit(algorithm, "10/min")
    assert [ask(cost) == 0 for cost in (7, 4, 4, 2.5, 0.5, 1, 0)] == [1, 0, 0, 1, 1, 0, 1]
    assert ask(10, "b") == 0


@every_algorithm
def test_the_wait_is_exact_and_no_span_admits_too_much(world, limit, algorithm):
    ask, draw, admitted = limit(algorithm, "10/10s"), random.Random(5), []
    for _ in range(scaled(60, 25)):
        world.t += draw.choice([0, 0, 0.3, 1.7, 4])
        cost = draw.choice([1, 1, 2.5, 10])
        if wait_s := ask(cost):
            world.t += wait_s - 0.002
            assert wait_s < 0.002 or ask(cost)
            world.t += 0.004
            assert ask(cost) == 0
        admitted.append((world.t, cost))
    most = {"sliding_log": 10}.get(algorithm, 20)
    for start, _ in admitted:
        assert sum(cost for at, cost in admitted if start <= at < start + 9.999) <= most


@every_algorithm
def test_a_hundred_callers_against_fifty_admit_exactly_fifty(limit, algorithm):
    threads = scaled(100, 10)
    ask, together = limit(algorithm, "50/min"), Barrier(threads)

    def race(_):
        together.wait()
        return ask() == 0

    with ThreadPoolExecutor(threads) as callers:
        assert sum(callers.map(race, range(100))) == 50


@every_algorithm
def test_an_idle_key_expires_soon_on_the_clock_of_redis(world, limit, algorithm):
    world.broker.clock = None
    assert limit(algorithm, "10/min")(10) == 0
    (key,) = world.redis.keys("*:rate:*")
    assert 30 < world.redis.ttl(key) <= 181
