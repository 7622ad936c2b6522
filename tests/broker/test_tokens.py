"""A resource's second rate, and settling for the true amounts."""

import random
from collections import Counter

import pytest

from fairqueue._broker import leasing, limits, resources
from fairqueue._broker.names import Copy
from fairqueue._policy.model import ResourceOverride
from tests.support.virtual import Pool, on, play, scaled

short = pytest.mark.short


def needing(tokens, key=None):
    needs = on(llm=key)
    needs["flow"]["tokens"] = {"llm": tokens}
    return needs


@short
def test_tokens_are_evenly_paced_for_each_key(world):
    world.configure(resources={"llm": {"tokens": "6000/min"}})
    for key in (None, "own"):
        for tokens in (100, 300, 50, 100):
            world.send("a", 0.01, **needing(tokens, key))
    pool = Pool(world, 4)
    play(world, pool, 10)
    assert [task.at for task in pool.starts] == pytest.approx(
        [0, 0, 1, 1, 4, 4, 4.5, 4.5], abs=0.01
    )


def test_a_large_amount_is_not_starved_by_small_ones(world):
    world.configure(resources={"llm": {"tokens": "6000/min"}})
    world.fill(100, "small", 0.01, **needing(10))
    pool = Pool(world, 4)
    play(world, pool, 2, [(1, lambda: world.send("large", 0.01, **needing(6000)))])
    assert [task.at for task in pool.starts if task.tenant == "large"] == [
        pytest.approx(1.1, abs=0.1)
    ]


@pytest.mark.parametrize("more", [{}, {"limit": 8, "rate": "30/s"}], ids=["alone", "with others"])
def test_tenants_share_the_settled_tokens_by_weight(world, more):
    """One sends small calls and claims half of what they use. The other's are large."""
    world.configure(resources={"llm": {"tokens": "1000/s", **more}}, tenants={"b": {"weight": 3}})
    draw, seconds, used = random.Random(1), scaled(40, 12), Counter()
    true = {}
    for tenant, size, claims in [("a", 50, 0.5), ("b", 150, 1.5)] * 8 * seconds:
        amount = size * draw.uniform(0.5, 1.5)
        task = world.new_task(tenant, 0.2, **needing(amount * claims))
        true[task.task_id] = task, amount
    world.publish((task for task, _ in true.values()), whole=True)

    def settle(task):
        used[task.tenant] += true[task.id][1]
        leasing.settle(world.broker, task.lease, None, {"llm": true[task.id][1]})
        return ()

    play(world, Pool(world, 8, ends=settle), seconds)
    assert used["b"] / used.total() == pytest.approx(0.75, abs=0.02)
    assert 0.95 <= used.total() / 1000 / seconds <= 1.01


@short
@pytest.mark.parametrize(("true", "next_at"), [(500, 5), (20, 0.2)])
def test_tokens_are_settled_once_up_or_down(world, true, next_at):
    world.configure(resources={"llm": {"tokens": "100/s"}})
    world.fill(2, **needing(100))
    (first,) = world.start(2)
    for amount in (true, 1):
        leasing.settle(world.broker, first.lease, None, {"llm": amount})
    assert world.start_when_possible().at == pytest.approx(next_at)


def test_a_cost_is_settled_once_and_may_leave_a_debt(world):
    world.configure(tenants={"a": {"quota": "100/day"}})
    world.send(cost=60)
    (task,) = world.start()
    for cost in (10, 0):
        leasing.settle(world.broker, task.lease, cost, {})
    assert world.send(cost=91).amount == 90
    # The next try of the same task replaces that amount, and not the estimate again.
    world.finish(task, outcome="pushback", detail=0)
    leasing.settle(world.broker, world.start()[0].lease, 150, {})
    assert world.send(cost=1).reason == "quota"


def test_a_settled_cost_is_what_a_queue_that_charges_by_cost_shares(world):
    world.configure(queues={"q": {"charge": "cost"}})
    for tenant in "ab":
        world.fill(40, tenant, 0.1)

    def settle(task):
        leasing.settle(world.broker, task.lease, 3 if task.tenant == "a" else 1, {})
        return ()

    play(world, pool := Pool(world, 1, ends=settle), 4)
    assert Counter(task.tenant for task in pool.starts)["a"] == pytest.approx(10, abs=1)


@short
@pytest.mark.parametrize("count", [1, 300])
def test_an_amount_that_can_never_pass_is_refused_with_all_of_its_group(world, count):
    world.configure(resources={"llm": {"tokens": "100/s"}})
    resources.set_override(world.broker, Copy("llm", "big"), ResourceOverride(tokens="900/s"))
    tasks = [world.new_task(**needing(100 if n else 101)) for n in range(count)]
    error = world.publish(tasks[::-1], whole=True).to_error()
    assert (error.http_status, error.limit) == (413, 100)
    assert "101 tokens can never pass: resource 'llm' has 100" in str(error)
    assert world.queue()["queued"] + world.queue()["staged"] == 0
    assert world.send(**needing(101, "big")) is None
    assert world.send(started=True, **needing(101)) is None


def test_callers_spend_the_same_tokens(world):
    world.configure(resources={"llm": {"tokens": "100/s"}})
    copy, caller = Copy("llm", "k"), limits.caller_name("p", 0, 50)
    assert limits.enter(world.broker, copy, limits.caller_name("p", 1, 101)) == ("never", 100)
    assert limits.enter(world.broker, copy, caller)[0] == "in"
    limits.settle_caller(world.broker, copy, caller, 150)
    limits.leave(world.broker, copy, caller, "succeeded")
    world.send(**needing(1, "k"))
    assert world.start_when_possible().at == pytest.approx(2)


@pytest.mark.parametrize("has_other_work", [False, True])
@pytest.mark.parametrize("rate", [{"rate": "10/s"}, {"tokens": "100/s"}], ids=["starts", "tokens"])
def test_a_queue_whose_workers_are_busy_does_not_stall_a_rate(world, rate, has_other_work):
    world.configure(resources={"llm": rate})
    world.fill(110, "quick", 0.1, **needing(10))
    world.fill(20, "slow", 0.9, queue="r", **needing(10))
    if has_other_work:
        world.fill(20, "plain", 0.9, queue="r")
    pools = [Pool(world, 4), Pool(world, 1, "r")]
    play(world, pools, 10)
    served = Counter(task.tenant for pool in pools for task in pool.starts)
    assert served["quick"] >= (55 if has_other_work else 80)
    assert served["slow"] >= (2 if has_other_work else 9)
    assert served["quick"] + served["slow"] <= 102


def test_an_estimate_that_cannot_be_refused_spends_one_period_at_most(world):
    world.configure(resources={"llm": {"tokens": "100/s"}})
    world.send(started=True, **needing(1e9))
    world.drain()
    world.send("b", **needing(1))
    assert world.start_when_possible().at == pytest.approx(1)


def test_a_reset_cuts_a_debt_to_one_period(world):
    world.configure(resources={"llm": {"tokens": "100/s"}})
    world.fill(2, **needing(1))
    leasing.settle(world.broker, world.start()[0].lease, None, {"llm": 1e9})
    resources.reset(world.broker, Copy("llm"))
    assert world.start_when_possible().at == pytest.approx(1)
