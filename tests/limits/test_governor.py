"""An adaptive limit, from the samples in Redis to the gate."""

import threading

import pytest

from fairqueue._broker import limits
from fairqueue._broker.names import Copy
from fairqueue._limits import slots
from fairqueue._limits.governor import govern
from tests.support.virtual import scaled
from tests.support.waiting import wait_for


def wave(world, latency_of, outcome="succeeded"):
    """Runs as many tasks as the limit lets in, and returns how many that was."""
    if world.queue()["queued"] < 64:
        world.fill(100, resources="llm")
    started = world.start(64)
    world.t += latency_of(len(started))
    world.finish(*started, outcome=outcome)
    govern(world.broker, Copy("llm"))
    return len(started)


@pytest.mark.parametrize("kind", ["aimd", "vegas", "gradient2"])
def test_the_limit_settles_near_what_the_server_can_take(world, kind):
    slow = {"slow": 0.2} if kind == "aimd" else {}
    world.configure(resources={"llm": {"adaptive": kind, "max_limit": 64, **slow}})
    limits = [wave(world, lambda calls: 0.1 * max(1, calls / 8)) for _ in range(scaled(200, 90))]
    assert limits[0] == 1
    assert 4 <= sorted(limits[-40:])[20] <= 20


@pytest.mark.short
@pytest.mark.parametrize(("outcome", "after"), [("timed_out", 18), ("failed", 20)])
def test_a_drop_cuts_the_limit_and_the_tasks_own_error_does_not(world, outcome, after):
    world.configure(resources={"llm": {"adaptive": "aimd", "limit": 20, "min_limit": 5}})
    assert [wave(world, lambda _: 1, outcome) for _ in range(2)] == [20, after]


@pytest.mark.short
def test_a_slow_call_counts_while_it_still_runs_and_only_once(world):
    world.configure(resources={"llm": {"adaptive": "aimd", "limit": 20, "slow": 2}})
    world.send(resources="llm")
    (task,) = world.start()
    world.t = 2.1
    govern(world.broker, Copy("llm"))
    world.t = 30
    world.finish(task)
    govern(world.broker, Copy("llm"))
    assert wave(world, lambda _: 1) == 18


def test_of_two_governors_that_read_the_same_samples_only_one_writes(world):
    world.configure(resources={"llm": {"adaptive": "aimd", "limit": 20}})
    samples = limits.read_samples(world.broker, Copy("llm"))
    for limit in (7, 3):
        limits.write_limit(world.broker, Copy("llm"), samples, {}, limit)
    assert wave(world, lambda _: 1) == 7


def test_slot_holders_alone_move_the_limit(world, make_fq):
    fq = make_fq(world.url, {"resources": {"llm": {"adaptive": "aimd", "limit": 20}}})
    with pytest.raises(TimeoutError), fq.slot("llm"):
        raise TimeoutError
    wait_for(lambda: fq.stats().resources["llm"].limit == 18)


def test_a_holder_that_is_gone_before_the_thread_looks_moves_the_limit(world, make_fq, monkeypatch):
    has_gone, run = threading.Event(), slots._Callers._run
    monkeypatch.setattr(slots._Callers, "_run", lambda self: has_gone.wait(30) and run(self))
    fq = make_fq(world.url, {"resources": {"llm": {"adaptive": "aimd", "limit": 20}}})
    with pytest.raises(TimeoutError), fq.slot("llm"):
        raise TimeoutError
    has_gone.set()
    wait_for(lambda: fq.stats().resources["llm"].limit == 18, 10)
