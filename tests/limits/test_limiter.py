"""`fq.limiter`: its verbs, and what it does without Redis."""

import asyncio
import signal
import time
from types import SimpleNamespace
from typing import get_args

import pytest

from fairqueue import CostTooHigh, PolicyError, RateLimited
from fairqueue._policy.model import Algorithm
from tests.support.waiting import wait_for

pytestmark = pytest.mark.short


@pytest.fixture
def fq(world, make_fq, monkeypatch):
    def sleep(seconds):
        world.t += seconds

    monkeypatch.setattr("fairqueue._app._LIMITER_TIMEOUT_S", 60)
    monkeypatch.setattr(
        "fairqueue._limits.limiter.time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic)
    )
    return make_fq(world.url, clock=world.broker.clock)


@pytest.mark.parametrize("algorithm", ["token_bucket", "gcra"])
def test_allow_wait_and_reserve(world, fq, algorithm):
    limiter = fq.limiter("api", rate="2/s", burst=3, algorithm=algorithm)
    decisions = [limiter.allow("k") for _ in range(5)]
    assert [(bool(d), d.remaining) for d in decisions] == [(1, 2), (1, 1), (1, 0), (0, 0), (0, 0)]
    assert decisions[0].retry_after == 0 and 0.5 <= decisions[-1].retry_after <= 1
    assert [limiter.wait("k") or world.t for _ in range(3)] == [0.5, 1, 1.5]
    reservation = limiter.reserve("k")
    assert reservation.delay == 0.5
    reservation.cancel()
    reservation.cancel()
    with pytest.raises(RateLimited):
        limiter.wait("k", timeout="400ms")
    assert (world.t, limiter.reserve("k").delay) == (1.5, 0.5)
    world.t = 2.6
    assert limiter.allow("k").remaining == 0.2


@pytest.mark.parametrize("algorithm", get_args(Algorithm))
def test_reservations_keep_to_the_rate_and_a_cancel_gives_back(fq, algorithm):
    limiter = fq.limiter("api", rate="2/10s", algorithm=algorithm)
    limiter.reserve("now", 2).cancel()
    assert limiter.allow("now", 2)
    reservations = [limiter.reserve() for _ in range(8)]
    delays = [reservation.delay for reservation in reservations]
    assert delays == sorted(delays) and delays[:2] == [0, 0] and 30 <= delays[-1] <= 70
    reservations[-1].cancel()
    assert limiter.reserve().delay == delays[-1]


def test_the_async_forms_and_a_cancelled_wait(world, fq):
    limiter = fq.limiter("api", rate="1/h")

    async def main():
        await limiter.await_turn()
        assert not await limiter.aallow()
        spent = world.redis.get(key := world.redis.keys("*:rate:*")[0])
        waiting = asyncio.create_task(limiter.await_turn())
        while world.redis.get(key) == spent:
            await asyncio.sleep(0)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        with pytest.raises(RateLimited):
            await limiter.await_turn(timeout=1)
        return spent, key

    spent, key = asyncio.run(main())
    assert world.redis.get(key) == spent

    async def reserve():
        await (await limiter.areserve()).acancel()
        return (await limiter.areserve()).delay

    assert asyncio.run(reserve()) == pytest.approx(3600)


def test_a_no_is_remembered_for_less_than_a_second(world, fq):
    limiter = fq.limiter("api", rate="1/h")
    assert limiter.allow() and not limiter.allow()
    world.redis.flushall()
    assert not limiter.allow()
    assert world.redis.keys() == []
    world.t = 0.9
    assert limiter.allow()


def test_names_and_keys_never_run_together(fq):
    assert fq.limiter("a:b", rate="1/h").allow("c")
    assert fq.limiter("a", rate="1/h").allow("b:c")
    assert fq.limiter("a", rate="1/h").allow(42) and not fq.limiter("a", rate="1/h").allow("42")


def test_bad_input_names_its_cause(fq):
    with pytest.raises(CostTooHigh, match=r"cost of 4.*is 3"):
        fq.limiter("api", rate="2/s", burst=3).allow(cost=4)
    with pytest.raises(ValueError, match="a cost is a number from 0"):
        fq.limiter("api", rate="2/s").allow(cost=-1)
    with pytest.raises(PolicyError, match="rate: 'fast' is not a rate"):
        fq.limiter("api", rate="fast")


@pytest.mark.parametrize("failure", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
@pytest.mark.usefixtures("impatient_limiters")
def test_on_error_decides_while_redis_is_away(server, make_fq, caplog, failure):
    fq = make_fq(server.url, clock=lambda: 1.8e9)
    warm = fq.limiter("warm", rate="99/h", on_error="closed")
    keys = iter(range(10**6))
    wait_for(lambda: warm.allow(next(keys)))
    server.process.send_signal(failure)
    allowed = {}
    for mode in ("open", "closed", "local"):
        limiter = fq.limiter(mode, rate="12/h", on_error=mode, replicas=4)
        allowed[mode] = sum(bool(limiter.allow()) for _ in range(20))
    assert allowed == {"open": 20, "closed": 0, "local": 3}
    assert "Limiter 'local' falls back to 'local'" in caplog.text
    if failure == signal.SIGSTOP:
        server.process.send_signal(signal.SIGCONT)
        wait_for(lambda: warm.allow(next(keys)))
