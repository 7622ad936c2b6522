"""`fq.slot` from threads and from asyncio, on the real clock."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairqueue import Overloaded, PolicyError, Pushback, Use
from fairqueue._limits.outcomes import outcome_of
from tests.support.waiting import wait_for

pytestmark = pytest.mark.short


@pytest.fixture
def gate(world, make_fq):
    return lambda lease=30, **keys: make_fq(world.url, {"lease": lease, "resources": {"llm": keys}})


def figures(world):
    return tuple(world.redis.zcard(world.key(f"r:llm:{part}")) for part in ("holders", "waiting"))


def test_threads_reach_the_limit_and_never_pass_it(world, gate):
    fq, inside, seen, together = gate(limit=3), set(), [], threading.Barrier(3)

    def use(n):
        with fq.slot("llm", timeout=60):
            inside.add(n)
            together.wait(60)
            seen.append(len(inside))
            together.wait(60)
            inside.remove(n)

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(use, range(24)))
    assert max(seen) == 3
    assert figures(world) == (0, 0)


def test_callers_enter_in_arrival_order_and_the_waiting_room_is_bounded(world, gate):
    fq, order = gate(limit=1, max_waiting=4), []

    def use(n):
        with fq.slot("llm"):
            order.append(n)

    with ThreadPoolExecutor(4) as threads, fq.slot("llm"):
        for n in range(4):
            threads.submit(use, n)
            wait_for(lambda n=n: figures(world) == (1, n + 1))
        with pytest.raises(Overloaded, match="full waiting room"):
            use(4)
    assert order == [0, 1, 2, 3]


def test_a_timeout_is_overloaded_and_an_error_frees_the_slot(world, gate):
    fq = gate(limit=1)
    with pytest.raises(KeyError), fq.slot("llm", timeout=0):
        with pytest.raises(Overloaded, match=r"within 0\.05s"), fq.slot("llm", timeout="50ms"):
            pass
        assert figures(world) == (1, 0)
        raise KeyError
    assert figures(world) == (0, 0)
    with pytest.raises(PolicyError, match="did you mean 'llm'"):
        fq.slot("lm")


def test_a_held_slot_is_renewed(world, gate):
    def lapses_at():
        return world.redis.zrange(world.key("r:llm:holders"), 0, 0, withscores=True)[0][1]

    with gate(limit=1, lease=2).slot("llm"):
        first = lapses_at()
        wait_for(lambda: lapses_at() > first)


def test_a_holders_pushback_closes_the_gate(gate):
    fq = gate(limit=5)
    with pytest.raises(Pushback), fq.slot("llm"):
        raise Pushback(retry_after=600)
    with pytest.raises(Overloaded, match="a pushback"), fq.slot("llm", timeout=0):
        pass


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"limit": 1}, "had no free slot"), ({"rate": "1/h"}, "had no start"), ({}, "had no tokens")],
)
def test_a_timeout_names_the_key_and_what_it_lacked(gate, keys, words):
    fq = gate(tokens="100/h", **keys)
    with (
        fq.slot("llm", key="a", tokens=0 if keys else 50),
        pytest.raises(Overloaded, match=f"key 'a' of resource 'llm' {words}"),
        fq.slot("llm", key="a", timeout=0),
    ):
        pass


def test_a_slot_takes_a_name_and_not_a_use(gate):
    with pytest.raises(TypeError, match="takes a resource's name"):
        gate(limit=1).slot(Use("llm"))


def test_async_callers_share_the_limit(world, gate):
    fq, inside, seen = gate(limit=2), set(), []

    async def use(n):
        async with fq.slot("llm", timeout=60):
            inside.add(n)
            while len(inside) < 2 and not seen:
                await asyncio.sleep(0.001)
            seen.append(len(inside))
            await asyncio.sleep(0)
            inside.remove(n)

    async def main():
        await asyncio.gather(*map(use, range(20)))

    asyncio.run(main())
    assert (len(seen), max(seen), figures(world)) == (20, 2, (0, 0))


@pytest.mark.parametrize("state", [None, (1, 0), (1, 1)], ids=["asking", "holding", "waiting"])
def test_a_caller_that_is_cancelled_again_and_again_leaves_nothing(world, gate, state):
    fq = gate(limit=1)

    async def use():
        async with fq.slot("llm"):
            await asyncio.Event().wait()

    async def main():
        tasks = [asyncio.create_task(use()) for _ in range(sum(state or [3]))]
        await asyncio.sleep(0)
        while state and figures(world) != state:
            await asyncio.sleep(0.001)
        # As anyio's cancel scopes do, at every await.
        while [task for task in tasks if task.cancel()]:
            await asyncio.sleep(0)
        assert all(task.cancelled() for task in tasks)

    asyncio.run(main())
    assert figures(world) == (0, 0)
    assert not fq._keeper._here.get()[0]._callers


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (None, "succeeded"),
        (TimeoutError(), "timed_out"),
        (type("ReadTimeout", (Exception,), {})(), "timed_out"),
        (ValueError(), "failed"),
        (asyncio.CancelledError(), "ignored"),
    ],
)
def test_how_a_call_ended(error, outcome):
    assert outcome_of(error) == outcome
