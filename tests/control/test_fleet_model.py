"""Each controller against an upstream that slows past its capacity, with ample demand.

As in a fleet, samples collect for 100 ms. Then a new controller restores the state, takes the
batch, and gives the limit.
"""

import heapq
import json
import random
from itertools import pairwise
from statistics import mean

import pytest

from fairqueue._control import Sample, make_controller

KINDS = ["aimd", "vegas", "gradient2"]


def run(
    kind,
    seconds,
    *,
    limit=32,
    min_limit=1,
    noise=0.1,
    capacity=lambda now: 8,
    normal_s=lambda now: 0.05,
    state=None,
):
    """The limit at each batch, and how many calls ended."""
    rng = random.Random(f"{kind} {limit} {min_limit}")
    slow_s = 2 * normal_s(0) if kind == "aimd" else None
    options = {"limit": limit, "min_limit": min_limit, "max_limit": 64, "slow_s": slow_s}
    ends, reports, limits, ended, now = [], [], [], 0, 0.0
    for tick in range(1, seconds * 10 + 1):
        controller = make_controller(kind, **options)
        controller.restore(state or {})
        while reports and reports[0][0] <= now:
            controller.observe(heapq.heappop(reports)[1])
        state = json.loads(json.dumps(controller.state()))
        limits.append(controller.limit)
        while True:
            while len(ends) < limits[-1]:
                in_flight = len(ends) + 1
                latency_s = normal_s(now) * max(1, in_flight / capacity(now))
                latency_s *= rng.lognormvariate(0, noise)
                heapq.heappush(ends, now + latency_s)
                slow = slow_s and latency_s > slow_s
                outcome, seen_s = ("dropped", slow_s) if slow else ("success", latency_s)
                sample = Sample(outcome, seen_s, in_flight, now + seen_s)
                heapq.heappush(reports, (sample.at_s, sample))
            if ends[0] > tick / 10:
                break
            now, ended = heapq.heappop(ends), ended + 1
        now = tick / 10
    return limits, ended


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.2])
@pytest.mark.parametrize("limit", [8, 32])
@pytest.mark.parametrize("min_limit", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_settles_follows_and_recovers(kind, min_limit, limit, noise):
    limits, _ = run(
        kind,
        30,
        limit=limit,
        min_limit=min_limit,
        noise=noise,
        capacity=lambda now: 4 if 10 <= now < 20 else 8,
    )
    # The last 5 s of each phase, so each change is followed within 5 s.
    settled, halved, recovered = limits[50:100], limits[150:200], limits[250:300]
    assert 4 <= min(settled + recovered) <= max(settled + recovered) <= 20
    assert 4 <= mean(halved) <= 0.8 * min(mean(settled), mean(recovered))
    assert min(mean(settled), mean(recovered)) >= 8


@pytest.mark.parametrize("kind", ["vegas", "gradient2"])
def test_probes_recur_and_cost_little(kind):
    limits, ended = run(kind, 200)
    probes = sum(before > 1 == after for before, after in pairwise(limits))
    assert probes >= 3
    assert max(limits[50:]) <= 20
    assert ended >= 0.96 * 200 * 8 / 0.05


@pytest.mark.parametrize("kind", ["vegas", "gradient2"])
def test_a_baseline_learned_under_load_is_a_trap_that_the_next_probe_escapes(kind):
    # The state of a controller that took the latency of 32 calls at once for its baseline.
    misled = make_controller(kind, limit=32, min_limit=1, max_limit=64)
    while misled.probing:
        misled.observe(Sample("success", 0.2, 1, 0))
    limits, _ = run(kind, 45, state=misled.state())
    assert mean(limits[:290]) > 20
    assert 4 <= min(limits[400:]) <= max(limits[400:]) <= 20


@pytest.mark.parametrize("kind", ["vegas", "gradient2"])
def test_an_upstream_that_gets_slower_for_good_gets_its_limit_back(kind):
    limits, _ = run(kind, 50, normal_s=lambda now: 0.05 if now < 5 else 0.2)
    assert mean(limits[200:300]) < 7
    assert 8 <= mean(limits[450:]) <= 20
