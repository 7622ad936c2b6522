"""Redis's clock is set ahead, set back, or set ahead and then put right."""

import pytest

from fairqueue._broker import leasing, limits
from fairqueue._broker.leasing import QueueList, WorkerInfo
from fairqueue._broker.names import Copy
from tests.support.virtual import Pool, play

pytestmark = pytest.mark.short
LEASE_S = 4
STEPS = pytest.mark.parametrize("steps", [[-3600], [3600, -3600], [86400 * 400, -86400 * 400]])


def step_through(world, steps, meanwhile):
    """`meanwhile` runs before each step, so its records are from the future at the end."""
    for seconds in steps:
        meanwhile()
        world.t += seconds


@STEPS
def test_a_dead_workers_task_returns_within_a_lease(world, steps):
    world.configure(acks_late=True, lease=LEASE_S, resources={"r": {"limit": 1}})
    world.send(id="lost", resources="r")
    (task,) = world.start(worker="dies")
    step_through(world, steps, lambda: world.pass_time(1, renewing=[task]))
    world.pass_time(LEASE_S)
    assert [task.id for task in world.drain()] == ["lost"]
    world.assert_clean()


@pytest.mark.parametrize("seconds", [-3600, 3600])
def test_a_live_worker_keeps_its_lease(world, seconds):
    world.configure(acks_late=True, lease=LEASE_S)
    world.send()
    (task,) = world.start()
    world.pass_time(2 * LEASE_S, renewing=[task])
    world.t += seconds
    task = task._replace(at=task.at + seconds)
    world.pass_time(2 * LEASE_S, renewing=[task])
    assert (world.start(), world.renew(task)) == ([], [])


@STEPS
@pytest.mark.parametrize(
    "algorithm", ["token_bucket", "gcra", "fixed_window", "sliding_counter", "sliding_log"]
)
def test_a_rate_is_normal_at_once(world, steps, algorithm):
    world.configure(defaults={"rate": "2/s", "algorithm": algorithm})
    step_through(world, steps, lambda: [world.send() for _ in range(3)])
    assert [world.send() is None for _ in range(3)] == [True, True, False]


@STEPS
@pytest.mark.parametrize(
    ("policy", "resources"),
    [
        ({"defaults": {"rate": "2/s", "burst": 1, "on_limit": "defer"}}, ""),
        ({"resources": {"r": {"rate": "2/s"}}}, "r"),
    ],
)
def test_work_that_waits_for_a_rate_goes_on(world, steps, policy, resources):
    world.configure(lease=LEASE_S, **policy)
    for _ in range(30):
        world.send("a", 0.01, resources=resources)

    def run_a_little():
        world.drain()
        world.sweep(insist=False)

    step_through(world, steps, run_a_little)
    world.sweep(insist=False)
    pool = Pool(world, 2)
    play(world, pool, world.t + LEASE_S)
    assert len(pool.starts) == pytest.approx(2 * LEASE_S, abs=2)


@STEPS
def test_a_dead_callers_slot_is_free_within_a_lease(world, steps):
    world.configure(lease=LEASE_S, resources={"r": {"limit": 1}})
    assert limits.enter(world.broker, Copy("r"), "dead.0")[0] == "in"
    step_through(world, steps, lambda: limits.renew_callers(world.broker, Copy("r"), ["dead.0"]))
    world.pass_time(LEASE_S)
    assert limits.enter(world.broker, Copy("r"), "alive.0")[0] == "in"


QUEUES = QueueList.of("qrstu", strict=False)


def sweep_as_subscriber(world):
    leasing.sweep(world.broker, WorkerInfo("w", "host", 1, QUEUES.names, ""), 15, queue_list=QUEUES)


def test_a_worker_on_many_queues_goes_on_taking_them_in_turn(world):
    for queue in "qr":
        world.fill(20, queue=queue)
    served = ""
    for seconds in (1, 1, -3600, 1, 1, 1, 1, 1):
        world.t += seconds
        sweep_as_subscriber(world)
        served += world.start(1, QUEUES)[0].stored.queue
    assert served[-4:].count("q") == 2


@pytest.mark.parametrize("loss", ["clock", "flush"])
def test_an_idle_worker_whose_list_of_queues_is_gone_is_woken(world, loss):
    assert world.start(1, QUEUES) == []
    if loss == "flush":
        world.redis.flushall()
    world.t += 3600
    world.sweep("other")
    world.send()
    sweep_as_subscriber(world)
    assert leasing.wait_for_work(world.broker, QUEUES, 1)
    assert len(world.start(1, QUEUES)) == 1


def test_a_quota_is_not_given_again_when_the_clock_is_set_back(world):
    world.configure(defaults={"quota": "1/day"})
    world.send()
    world.t -= 3600
    assert world.send().reason == "quota"
