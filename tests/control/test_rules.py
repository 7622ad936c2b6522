"""The worked values of each controller, and the rules that they share."""

import json
import random

import pytest

from fairqueue._control import Sample, make_controller

KINDS = ["aimd", "vegas", "gradient2"]


class Driver:
    """Feeds a controller calls that run one after another, with its whole limit in use."""

    def __init__(self, kind, limit, *, min_limit=1, max_limit=200, slow_s=None, baseline_s=0.04):
        self.controller = make_controller(
            kind, limit=limit, min_limit=min_limit, max_limit=max_limit, slow_s=slow_s
        )
        self.now = 0.0
        while self.controller.probing:
            self.call(baseline_s)

    def call(self, latency_s, outcome="success", *, times=1, in_flight=None):
        for _ in range(times):
            self.now += latency_s
            in_use = in_flight or self.controller.limit
            self.controller.observe(Sample(outcome, latency_s, in_use, self.now))
        return self.controller.limit


def test_aimd_adds_one_and_cuts_a_tenth_down_to_its_floor():
    aimd = Driver("aimd", 20, min_limit=5, slow_s=2)
    assert aimd.call(1, "dropped") == 18
    assert [aimd.call(1), aimd.call(1)] == [19, 20]
    assert aimd.call(2.5) == 18
    assert aimd.call(1, "dropped", times=30) == 5


@pytest.mark.parametrize(
    ("limit", "latency_s", "expected"),
    [(10, 0.042, 11), (10, 0.045, 11), (10, 0.12, 7), (52, 0.12, 36), (50, 0.045, 35)],
)
def test_vegas_moves_once_for_a_window_of_twenty(limit, latency_s, expected):
    vegas = Driver("vegas", limit)
    assert vegas.call(latency_s, times=19) == limit
    assert vegas.call(latency_s) == expected


def test_vegas_holds_at_a_queue_of_three_and_cuts_on_a_drop():
    vegas = Driver("vegas", 10)
    assert vegas.call(0.04 / 0.7, times=60) == 10
    assert vegas.call(0.04, "dropped") == 7


@pytest.mark.parametrize(("latency_s", "expected"), [(0.04, 102), (0.4, 92), (4, 92), (0.01, 102)])
def test_gradient2_from_a_hundred(latency_s, expected):
    assert Driver("gradient2", 100).call(latency_s) == expected


def test_gradient2_falls_to_four_by_latency_and_further_by_drops():
    gradient2 = Driver("gradient2", 20, baseline_s=0.001)
    assert gradient2.call(0.05, times=200) == 4
    assert gradient2.call(0.05, "dropped", times=20) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_no_growth_while_less_than_half_is_in_use(kind):
    driver = Driver(kind, 20)
    assert driver.call(0.04, times=100, in_flight=9) == 20
    assert driver.call(0.04, times=100, in_flight=10) == 21


@pytest.mark.parametrize("kind", ["vegas", "gradient2"])
def test_latency_cuts_only_while_half_is_in_use(kind):
    driver = Driver(kind, 20)
    assert driver.call(0.2, times=40, in_flight=9) == 20
    assert driver.call(0.2, times=20, in_flight=10) < 20


@pytest.mark.parametrize("kind", ["vegas", "gradient2"])
def test_a_later_probe_lowers_the_limit_only_under_load(kind):
    driver = Driver(kind, 20)
    driver.now += 60
    assert {driver.call(0.1, in_flight=1) for _ in range(12)} == {20}
    assert driver.controller.state()["baseline_s"] == pytest.approx(0.1)
    driver.now += 600
    assert [driver.call(0.1, in_flight=n) for n in (1, 2)] == [20, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_ignored_calls_and_impossible_latencies_change_nothing(kind):
    driver = Driver(kind, 20, slow_s=1)
    before = driver.controller.state()
    driver.call(5, "ignored", times=50)
    for latency_s in (-1, float("nan")):
        driver.controller.observe(Sample("success", latency_s, 20, driver.now))
    assert driver.controller.state() == before


@pytest.mark.parametrize(("kind", "expected"), [("aimd", 18), ("vegas", 14), ("gradient2", 18)])
def test_calls_that_fail_together_cut_once(kind, expected):
    driver = Driver(kind, 20)
    for n in range(20):
        driver.controller.observe(Sample("dropped", 1, 20, driver.now + 1 + n / 1000))
    assert driver.controller.limit == expected


@pytest.mark.parametrize("kind", ["vegas", "gradient2"])
def test_a_probe_takes_no_sample_from_a_loaded_call(kind):
    controller = make_controller(kind, limit=32, min_limit=2, max_limit=64)
    for n in range(100):
        controller.observe(Sample("success", 0.2, 32, n))
    assert controller.limit == 2


@pytest.mark.parametrize("kind", KINDS)
def test_any_samples_keep_the_bounds_and_survive_a_trip_through_json(kind):
    rng = random.Random(1)
    bounds = {"limit": 5, "min_limit": 2, "max_limit": 9, "slow_s": 3}
    kept = make_controller(kind, **bounds)
    state, seen = kept.state(), set()
    for n in range(4000):
        outcome = "dropped" if n % 2000 > 1800 else rng.choice(["success"] * 9 + ["ignored"])
        latency_s = rng.choice([0, 0.05, 0.05, 0.05, 0.06])
        sample = Sample(outcome, latency_s, rng.randint(1, 12), n / 20)
        stored = make_controller(kind, **bounds)
        stored.restore(json.loads(json.dumps(state, allow_nan=False)))
        for controller in (kept, stored):
            controller.observe(sample)
        state = stored.state()
        assert state == kept.state()
        seen.add(stored.limit)
    assert (min(seen), max(seen)) == (2, 9)


@pytest.mark.parametrize("kind", KINDS)
def test_restore_keeps_to_the_present_bounds_and_kind(kind):
    state = Driver(kind, 50).controller.state()
    for low, high, expected in [(1, 10, 10), (60, 70, 60)]:
        controller = make_controller(kind, limit=low, min_limit=low, max_limit=high)
        controller.restore(state)
        assert controller.limit == expected
    other = Driver("vegas" if kind == "aimd" else "aimd", 7).controller
    other.restore(state)
    other.restore({})
    assert other.limit == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "bbr"}, "aimd, vegas, gradient2"),
        ({"min_limit": 0}, "min_limit is a whole number"),
        ({"limit": 2.5}, "limit is a whole number"),
        ({"limit": 11}, r"limit \(11\) must lie"),
        ({"min_limit": 20}, r"min_limit \(20\)"),
        ({"slow_s": 0}, "slow must be"),
    ],
)
def test_bad_options_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        make_controller(**{"kind": "aimd", "limit": 5, "min_limit": 1, "max_limit": 10} | change)
