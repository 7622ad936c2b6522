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
        self.gate, self.stats = guard._gate, guard.stats
        self.gate._clock = lambda: self.now

    def enter(self, importance="normal"):
        ticket = self.gate.enter(importance, lambda: self.woken.append(ticket))
        return ticket

    def finish(self, ticket, status=200):
        self.gate.answered(ticket, status)
        self.gate.leave(ticket)

    def wait(self, ticket, seconds):
        for _ in range(round(seconds * 1000)):
            self.now += 0.001
            self.gate.poll(ticket)


def states(*tickets):
    return [ticket.state for ticket in tickets]


def test_waiters_start_by_importance_and_then_in_order():
    rig = Rig(limit=1, waiting_room=3)
    running, first, second, urgent = (
        rig.enter(i) for i in ["bulk", *["normal"] * 2, "interactive"]
    )
    assert rig.enter("bulk").state == "refused"
    for ticket in (running, urgent, first):
        rig.finish(ticket)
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
        for ticket in [rig.enter() for _ in range(9)]:
            rig.wait(ticket, 0.01)
            rig.finish(ticket)
    assert rig.stats().admitted == 180


def test_nobody_waits_past_max_wait():
    rig = Rig(limit=1, max_wait="2s")
    _, waiter = rig.enter(), rig.enter("interactive")
    while (sleep_s := rig.gate.poll(waiter)) is not None:
        rig.now += sleep_s
    assert (waiter.state, rig.now) == ("refused", pytest.approx(2))
    assert rig.stats().refused["timeout"] == 1


def test_leaving_twice_frees_one_slot():
    rig = Rig(limit=1, waiting_room=3)
    running, gone, first, second = (rig.enter() for _ in range(4))
    for ticket in (gone, gone, running, running, rig.enter("bulk")):
        rig.gate.leave(ticket)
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
    rig.gate.answered(rig.enter(), 200)
    tickets = [rig.enter() for _ in range(15)]
    assert rig.stats().limit == 1
    for ticket in tickets[:11]:
        assert ticket.state == "running"
        rig.wait(ticket, 0.05)
        rig.finish(ticket)
    assert (rig.stats().limit, rig.stats().admitted) == (8, 16)


@pytest.mark.parametrize("adaptive", ["aimd", "vegas", "gradient2"])
def test_at_three_times_capacity_interactive_work_is_served_and_the_rest_fills_in(adaptive):
    """The process serves 160 requests a second: 8 at once, in 50 ms."""
    rig = Rig(limit=32, adaptive=adaptive, slow="100ms" if adaptive == "aimd" else None)
    rng, ends, limits, tickets = random.Random(1), [], [], []

    def run(started):
        for ticket in started:
            if ticket.state == "running":
                end = rig.now + 0.05 * max(1, ticket.in_flight / 8) * rng.uniform(0.9, 1.1)
                heapq.heappush(ends, (end, rng.random(), ticket))
        rig.woken.clear()

    for n in range(480 * 15):
        while ends and ends[0][0] <= n / 480:
            rig.now, _, ticket = heapq.heappop(ends)
            rig.finish(ticket)
            run(rig.woken)
        rig.now = n / 480
        tickets.append(rig.enter(rng.choices(["bulk", "normal", "interactive"], [4, 5, 1])[0]))
        run([*rig.woken, tickets[-1]])
        limits.append(rig.stats().limit)

    def served(importance):
        own = [t.state != "refused" for t in tickets[480 * 5 :] if t.importance == importance]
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
