"""20 calls a second for 180 s. The upstream takes 1 s, but 30 s from second 30 to second 90."""

import heapq
import math

from fairqueue._control import Sample, make_controller


def run(*, limit=math.inf, timeout_s=math.inf, controller=None, slow_s=math.inf):
    """The calls in flight and the limit, at each whole second."""
    events = [(n / 20, "arrive", None) for n in range(180 * 20)]
    in_flight, flights, limits = 0, {}, {}
    while events:
        now, event, sample = heapq.heappop(events)
        if event == "end":
            in_flight -= 1
        elif event == "report":
            controller.observe(sample)
            limit = controller.limit
        elif in_flight < limit:
            in_flight += 1
            latency_s = min(30 if 30 <= now < 90 else 1, timeout_s)
            heapq.heappush(events, (now + latency_s, "end", None))
            if controller:
                outcome, seen_s = ("dropped", slow_s) if latency_s > slow_s else ("success", 1)
                sample = Sample(outcome, seen_s, in_flight, now + seen_s)
                heapq.heappush(events, (sample.at_s, "report", sample))
        flights[int(now)], limits[int(now)] = in_flight, limit
    return flights, limits


def test_with_no_limit_the_work_in_flight_reaches_600():
    flights, _ = run()
    assert 595 <= max(flights.values()) <= 601


def test_a_timeout_alone_holds_it_near_300():
    flights, _ = run(timeout_s=15)
    assert 295 <= max(flights.values()) <= 301


def test_a_fixed_limit_holds_it_at_50():
    flights, _ = run(limit=50, timeout_s=15)
    assert max(flights.values()) == 50


def test_aimd_falls_to_its_floor_within_seconds_and_climbs_back():
    aimd = make_controller("aimd", limit=20, min_limit=5, max_limit=200, slow_s=2)
    flights, limits = run(limit=20, timeout_s=15, controller=aimd, slow_s=2)
    assert 20 < limits[29] <= 43
    assert limits[35] <= 6
    assert {limits[second] for second in range(50, 90)} == {5}
    assert max(flights[second] for second in range(50, 90)) == 5
    assert limits[125] > 20
    assert flights[170] >= 19
