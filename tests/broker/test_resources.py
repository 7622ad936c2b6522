"""Resources as tasks meet them: limit, rate, sharing, rotation, pushback and the breaker."""

import json
import random
from collections import Counter
from itertools import pairwise

import pytest

from fairqueue._broker import limits
from fairqueue._broker.names import Copy, resource_set
from fairqueue._broker.rules import TaskFacts
from tests.support.virtual import Pool, play, scaled

short = pytest.mark.short


def state(world):
    return json.loads(world.redis.get(world.key("r:llm")))


@short
def test_the_limit_spans_queues_and_blocks_no_other_work(world):
    world.configure(resources={"llm": {"limit": 3}})
    for queue in "qr":
        world.fill(5, resources="llm", queue=queue)
    world.fill(2)
    started = world.start(12, "q r")
    assert Counter(task.stored.resources for task in started) == {"llm": 3, "": 2}
    assert world.fetched.again_in_s is None
    world.finish(*started)
    assert len(world.drain("q r")) == 7
    world.assert_clean("q r")


@short
def test_a_rate_spaces_the_starts_evenly(world):
    world.configure(resources={"llm": {"rate": "120/min"}})
    world.fill(30, "a", 0.01, resources="llm")
    pool = Pool(world, 4)
    play(world, pool, 5.2)
    assert [task.at for task in pool.starts] == pytest.approx([n / 2 for n in range(11)], abs=0.02)


def test_a_fleet_rate_limit_and_a_resource_both_hold(world):
    world.configure(resources={"llm": {"limit": 1}})
    world.broker.facts = TaskFacts(starts_per_second=(("task", 1),))
    world.fill(5, resources=resource_set(["llm"], "task"))
    (first,) = world.start(3)
    world.t = 2
    assert world.start(3) == []
    world.finish(first)
    world.finish(*world.start(3))
    assert (world.start(3), world.fetched.again_in_s) == ([], pytest.approx(1, abs=0.06))


@pytest.mark.parametrize("busy_elsewhere", ["", "light", "heavy", "light heavy", "third"])
@pytest.mark.parametrize("resource", [{"limit": 2}, {"rate": "4/s"}], ids=["limit", "rate"])
def test_tenants_share_a_scarce_resource_by_weight(world, resource, busy_elsewhere):
    world.configure(resources={"llm": resource}, tenants={"heavy": {"weight": 3}})
    seconds = scaled(30, 8)
    draw, tasks = random.Random(1), []
    for _ in range(5 * seconds):
        tasks += [world.new_task(tenant, 0.5, resources="llm") for tenant in ("light", "heavy")]
        tasks += [world.new_task(t, draw.uniform(0.2, 0.5)) for t in busy_elsewhere.split() * 3]
    world.publish(tasks, whole=True)
    pool = Pool(world, 6)
    play(world, pool, seconds)
    served = Counter(task.tenant for task in pool.starts if task.stored.resources)
    assert served["heavy"] / served.total() == pytest.approx(0.75, abs=scaled(0.04, 0.08))
    assert served.total() >= 4 * seconds * scaled(0.85, 0.7)


@short
def test_a_freed_slot_rotates_among_queues(world):
    world.configure(resources={"llm": {"limit": 1}})
    world.fill(40, "a", 0.5, resources="llm")
    world.fill(40, "a", 0.5, resources="llm", queue="patient")
    urgent, patient = Pool(world, 4), Pool(world, 1, "patient")
    play(world, [urgent, patient], 9.9)
    assert len(urgent.starts) + len(patient.starts) == 20
    assert len(patient.starts) >= 9


@short
def test_tasks_and_callers_take_turns(world):
    world.configure(resources={"llm": {"limit": 1}})
    world.fill(5, resources="llm")
    (task,) = world.start(2)
    for n in range(3):
        assert limits.enter(world.broker, Copy("llm"), f"p.{n}")[0] == "wait"
    order = []
    for _ in range(7):
        if task:
            world.finish(task)
        else:
            limits.leave(world.broker, Copy("llm"), order[-1], "succeeded")
        task = next(iter(world.start(2)), None)
        order.append("task" if task else limits.next_grant(world.broker, "p", 1))
    assert order == ["task", "p.0", "task", "p.1", "task", "p.2", "task"]


def test_an_offer_to_a_queue_with_no_worker_lapses(world):
    world.configure(resources={"llm": {"limit": 1}})
    world.fill(2, resources="llm")
    world.send(resources="llm", queue="abandoned")
    (task,) = world.start()
    world.start(1, "abandoned")
    world.finish(task)
    assert world.start() == []
    world.t += world.fetched.again_in_s
    assert (world.t, len(world.start())) == (1, 1)


def test_a_queue_whose_work_has_gone_gives_up_its_offer(world):
    world.configure(resources={"llm": {"limit": 1}})
    world.fill(2, resources="llm")
    world.send(resources="llm", queue="r", by=1)
    (task,) = world.start()
    world.start(1, "r")
    world.pass_time(2, queues="r")
    world.finish(task)
    world.start(1, "r")
    assert len(world.start()) == 1


@short
def test_a_dead_caller_loses_its_slot_within_a_lease(world):
    world.configure(lease=4, resources={"llm": {"limit": 1}})
    world.pass_time(5)
    assert limits.enter(world.broker, Copy("llm"), "dead.0") == ("in", 1)
    world.send(resources="llm")
    world.pass_time(3.9)
    assert world.start() == []
    world.pass_time(0.2)
    assert len(world.start()) == 1


def test_rare_callers_reap_a_dead_holder_with_no_worker_about(world):
    world.configure(resources={"llm": {"limit": 1}})
    limits.enter(world.broker, Copy("llm"), "dead.0")
    answers = []
    for n in range(2):
        world.t += 60
        answers.append(limits.enter(world.broker, Copy("llm"), f"p.{n}")[0])
        limits.leave(world.broker, Copy("llm"), f"p.{n}", "unstarted")
    assert answers == ["wait", "in"]


def test_a_dead_waiter_loses_its_place(world):
    world.configure(resources={"llm": {"limit": 1, "max_waiting": 1}})
    answers = [limits.enter(world.broker, Copy("llm"), f"p.{n}")[0] for n in range(3)]
    world.t = 6
    assert [*answers, limits.enter(world.broker, Copy("llm"), "p.3")[0]] == [
        "in",
        "wait",
        "full",
        "wait",
    ]


def call(world, outcome, detail=""):
    """Runs one task as soon as it can start."""
    task = world.start_when_possible()
    world.t += 0.01
    world.finish(task, outcome=outcome, detail=detail)
    return task


@short
def test_pushback_halves_the_rate_and_successes_raise_it(world):
    world.configure(resources={"llm": {"rate": "40/s"}})
    world.fill(9, resources="llm")
    rates = []
    for outcome in ("pushback", "succeeded", "succeeded", "pushback"):
        call(world, outcome, 0)
        rates.append(state(world)["per_second"])
    assert rates == [20, 20.5, 21, 10.5]


def test_pushback_pauses_the_fleet_once_and_keeps_the_order(world):
    world.configure(resources={"llm": {"rate": "1000/s", "limit": 3}})
    world.fill(4, resources="llm")
    started = []
    for world.t in (0, 0.01, 0.02):
        started += world.start()
    world.t = 1
    world.finish(*started, outcome="pushback", detail=5000)
    assert state(world)["per_second"] == 500
    assert limits.enter(world.broker, Copy("llm"), "p.0")[0] == "wait"
    limits.leave(world.broker, Copy("llm"), "p.0", "unstarted")
    assert (world.start(), world.fetched.again_in_s) == ([], 5)
    again = [call(world, "succeeded") for _ in started]
    assert [task.id for task in again] == [task.id for task in started]


def test_pushback_with_no_resource_delays_only_that_task(world):
    world.fill(2)
    first = call(world, "pushback", 5000)
    assert call(world, "succeeded").id != first.id
    assert call(world, "succeeded").at == pytest.approx(5.01)


@short
def test_the_breaker_opens_probes_and_lets_traffic_back_in_steps(world):
    world.configure(resources={"llm": {"limit": 8, "breaker": {"min_calls": 4, "cooldown": 5}}})
    world.fill(40, resources="llm")
    for outcome in ("succeeded", "succeeded", "failed", "timed_out"):
        call(world, outcome)
    assert (world.start(8), world.fetched.again_in_s) == ([], 5)
    probes = [call(world, "failed").at for _ in range(3)]
    assert [b - a for a, b in pairwise(probes)] == pytest.approx([5.01, 5.01], abs=0.002)
    world.t += 5
    waves = []
    for _ in range(4):
        waves.append(world.start(20))
        world.finish(*waves[-1])
    assert list(map(len, waves)) == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("min_calls", "outcomes", "gap_s"),
    [(1, "f", 0), (10, "f" * 9, 0), (4, "sssf" * 5, 0), (4, "f" * 8, 40), (2, "i" * 5, 0)],
    ids=["one failure", "too few", "low ratio", "too far apart", "ignored"],
)
def test_the_breaker_stays_closed(world, min_calls, outcomes, gap_s):
    world.configure(resources={"llm": {"breaker": {"min_calls": min_calls}}})
    world.fill(len(outcomes) + 2, resources="llm")
    for letter in outcomes:
        world.t += gap_s
        call(world, {"s": "succeeded", "f": "failed", "i": "ignored"}[letter])
    assert len(world.start(2)) == 2


def test_retries_are_a_share_of_recent_successes_above_a_floor(world):
    def allowed():
        return sum(limits.spend_retry(world.broker, "task", 0.1) for _ in range(15))

    assert allowed() == limits.RETRY_FLOOR
    for _ in range(100):
        limits.count_success(world.broker, "task")
    assert allowed() == 10 - limits.RETRY_FLOOR
    world.t = 590
    assert allowed() == limits.RETRY_FLOOR
