"""The guard's decisions, on a virtual clock."""

import heapq
import random
from statistics import median

import pytest

from fairqueue.web import ASGIMiddleware, Guard


class Rig:
    def __init__(self, **options):
        self.now, self.woken = 0.0, []
        guard = Guard(**options)
        self.limiter, self.stats = guard._limiter, guard.stats
        self.limiter._clock = lambda: self.now

    def enter(self, importance="normal"):
        permit = self.limiter.enter(importance, lambda: self.woken.append(permit))
        return permit

    def finish(self, permit, status=200):
        self.limiter.answered(permit, status)
        self.limiter.leave(permit)

    def wait(self, permit, seconds):
        for _ in range(round(seconds * 1000)):
            self.now += 0.001
            self.limiter.poll(permit)


def states(*permits):
    return [permit.state for permit in permits]


def test_waiters_start_by_importance_and_then_in_order():
    rig = Rig(limit=1, waiting_room=3)
    running, first, second, urgent = (
        rig.enter(i) for i in ["bulk", *["normal"] * 2, "interactive"]
    )
    assert rig.enter("bulk").state == "refused"
    for permit in (running, urgent, first):
        rig.finish(permit)
    assert rig.woken == [urgent, first, second]
    assert rig.stats().admitted == 4


def test_a_full_room_gives_up_normal_waiters_to_interactive_ones():
    rig = Rig(limit=1, waiting_room=1)
    _, normal, late = rig.enter(), rig.enter(), rig.enter()
    urgent, too_many = rig.enter("interactive"), rig.enter("interactive")
    assert states(normal, late, urgent, too_many) == ["refused", "refused", "waiting", "refused"]
    assert rig.stats().refused["room_full"] == 3


def test_a_standing_queue_sheds_normal_work_and_serves_the_newest_first():
    rig = Rig(limit=1, waiting_room=10)
    running, normal, older = rig.enter(), rig.enter(), rig.enter("interactive")
    rig.wait(normal, 0.1)
    assert normal.state == "waiting"
    rig.wait(normal, 0.01)
    late, newer = rig.enter(), rig.enter("interactive")
    assert rig.stats().overloaded
    rig.finish(running)
    assert states(normal, late, older, newer) == ["refused", "refused", "waiting", "running"]
    assert rig.stats().refused["standing_queue"] == 2

    rig.finish(newer)
    rig.now += 0.11
    assert states(older, rig.enter(), rig.enter("bulk")) == ["running", "waiting", "refused"]


def test_bursts_that_drain_shed_nothing():
    rig = Rig(limit=1, waiting_room=10)
    for _ in range(20):
        for permit in [rig.enter() for _ in range(9)]:
            rig.wait(permit, 0.01)
            rig.finish(permit)
    assert rig.stats().admitted == 180


def test_nobody_waits_past_max_wait():
    rig = Rig(limit=1, max_wait="2s")
    _, waiter = rig.enter(), rig.enter("interactive")
    while (sleep_s := rig.limiter.poll(waiter)) is not None:
        rig.now += sleep_s
    assert (waiter.state, rig.now) == ("refused", pytest.approx(2))
    assert rig.stats().refused["timeout"] == 1


def test_leaving_twice_frees_one_slot():
    rig = Rig(limit=1, waiting_room=3)
    running, gone, first, second = (rig.enter() for _ in range(4))
    for permit in (gone, gone, running, running, rig.enter("bulk")):
        rig.limiter.leave(permit)
    assert states(first, second) == ["running", "waiting"]
    assert rig.stats().in_flight == 1


def test_a_slow_request_cuts_the_limit_once_while_it_still_runs():
    rig = Rig(limit=20, adaptive="aimd", slow="2s")
    slow = rig.enter()
    rig.now = 2.1
    rig.enter()
    assert rig.stats().limit == 18
    rig.now = 3
    rig.finish(slow)
    assert rig.stats().limit == 18


@pytest.mark.parametrize(("status", "limit"), [(200, 3), (429, 2), (500, 2), (503, 2), (504, 1)])
def test_the_status_gives_the_outcome(status, limit):
    rig = Rig(limit=2, min_limit=1, adaptive="aimd", slow="2s")
    rig.finish(rig.enter(), status)
    assert rig.stats().limit == limit


def test_a_probe_sheds_nobody_and_open_streams_cannot_stall_it():
    rig = Rig(limit=8, min_limit=1, adaptive="vegas", waiting_room=20)
    rig.limiter.answered(rig.enter(), 200)
    permits = [rig.enter() for _ in range(15)]
    assert rig.stats().limit == 1
    for permit in permits[:11]:
        assert permit.state == "running"
        rig.wait(permit, 0.05)
        rig.finish(permit)
    assert (rig.stats().limit, rig.stats().admitted) == (8, 16)


@pytest.mark.parametrize("at_once", [1, 4])
@pytest.mark.parametrize("pause_s", [0, 10])
@pytest.mark.parametrize("adaptive", ["vegas", "gradient2"])
def test_a_few_slow_requests_under_light_load_leave_the_limit_alone(adaptive, pause_s, at_once):
    rig, rng, limits = Rig(limit=32, adaptive=adaptive), random.Random(1), []
    for _ in range(5000):
        permits = [rig.enter() for _ in range(at_once)]
        rig.now += 1 if rng.random() < 0.01 else 0.01
        for permit in permits:
            rig.finish(permit)
        rig.now += pause_s
        limits.append(rig.stats().limit)
    # The first twelve requests measure the unloaded latency, at min_limit.
    assert set(limits[12:]) == {32}


@pytest.mark.parametrize("adaptive", ["aimd", "vegas", "gradient2"])
def test_at_three_times_capacity_interactive_work_is_served_and_the_rest_fills_in(adaptive):
    """The process serves 160 requests a second: 8 at once, in 50 ms."""
    rig = Rig(limit=32, adaptive=adaptive, slow="100ms" if adaptive == "aimd" else None)
    rng, ends, limits, permits = random.Random(1), [], [], []

    def run(started):
        for permit in started:
            if permit.state == "running":
                end = rig.now + 0.05 * max(1, permit.in_flight / 8) * rng.uniform(0.9, 1.1)
                heapq.heappush(ends, (end, rng.random(), permit))
        rig.woken.clear()

    for n in range(480 * 15):
        while ends and ends[0][0] <= n / 480:
            rig.now, _, permit = heapq.heappop(ends)
            rig.finish(permit)
            run(rig.woken)
        rig.now = n / 480
        permits.append(rig.enter(rng.choices(["bulk", "normal", "interactive"], [4, 5, 1])[0]))
        run([*rig.woken, permits[-1]])
        limits.append(rig.stats().limit)

    def served(importance):
        own = [t.state != "refused" for t in permits[480 * 5 :] if t.importance == importance]
        return sum(own) / len(own)

    assert 8 <= median(limits) <= 20
    assert served("interactive") >= 0.99
    assert served("normal") > served("bulk")
    assert rig.stats().admitted >= 0.9 * 160 * 15


@pytest.mark.parametrize(
    ("path", "plan", "expected"),
    [
        ("/api/export/7", None, "bulk"),
        ("/api/exports", None, "interactive"),
        ("/api", None, "interactive"),
        ("/apiary", None, "normal"),
        ("/api/export", "interactive", "interactive"),
        ("/healthz/", "bulk", "critical"),
        ("/health/records", None, "normal"),
    ],
)
def test_importance_comes_from_health_checks_the_callable_and_the_longest_route(
    path, plan, expected
):
    routes = {"/api/": "interactive", "/api/export": "bulk"}
    guard = Guard(limit=1, routes=routes, importance=lambda request: request["plan"])
    assert guard._classify(path, {"plan": plan}) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 0}, "limit is a whole number"),
        ({"waiting_room": -1}, "waiting_room is a whole number"),
        ({"max_wait": "soon"}, "max_wait: 'soon' is not a duration"),
        ({"target_wait": 0}, "target_wait must be more than 0"),
        ({"max_limit": 9}, "no effect without adaptive"),
        ({"adaptive": "aimd"}, "needs slow"),
        ({"adaptive": True}, "aimd, vegas, gradient2"),
        ({"adaptive": "vegas", "max_limit": 2}, r"max_limit \(2\)"),
        ({"routes": {"/a": "high"}}, "importance is one of"),
        ({"routes": {"/a/*": "bulk"}}, "no pattern"),
        ({"importance": "bulk"}, "use routes"),
        ({"health_checks": "/up"}, "list of paths"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Guard(**{"limit": 8} | options)


def test_a_guard_must_be_a_guard():
    with pytest.raises(TypeError, match=r"Guard\(limit=32\)"):
        ASGIMiddleware(print, guard=32)
