import pytest

from fairqueue._control import CoDel


def flags(codel, waits_ms):
    """The flag after each wait, observed 10 ms apart."""
    seen = []
    for n, wait_ms in enumerate(waits_ms):
        codel.observe(wait_ms / 1000, n / 100)
        seen.append(codel.overloaded(n / 100))
    return seen


def test_a_wait_above_the_target_for_a_whole_interval_is_overload():
    assert flags(CoDel(), [6] * 12) == [False] * 10 + [True] * 2


def test_bursts_that_drain_are_not():
    assert not any(flags(CoDel(), ([500] * 9 + [5]) * 20))


def test_the_flag_outlasts_the_queue_by_one_interval():
    seen = flags(CoDel(), [6] * 11 + [0] * 12)
    assert all(seen[10:20])
    assert not any(seen[21:])


def test_only_overload_sheds_and_only_past_twice_the_target():
    codel = CoDel()
    assert not codel.should_shed(60, 0)
    flags(codel, [6] * 11)
    assert codel.should_shed(0.011, 0.1)
    assert not codel.should_shed(0.01, 0.1)


@pytest.mark.parametrize("options", [{"target_s": 0}, {"interval_s": float("nan")}])
def test_bad_options(options):
    with pytest.raises(ValueError, match="more than 0 seconds"):
        CoDel(**options)
