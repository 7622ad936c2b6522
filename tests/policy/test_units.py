"""Values as people type them."""

from datetime import timedelta
from uuid import UUID

import pytest

from fairqueue._policy import units
from fairqueue._policy.units import Quota, Rate

READ = [
    *((units.parse_duration, text, 30) for text in (30, "30", "30 seconds", " 30 S ", "30\xa0Sec")),
    *((units.parse_duration, text, 5400) for text in ("1h30m", "1 hour, 30 minutes", "1.5H")),
    (units.parse_duration, "250ms", 0.25),
    (units.parse_duration, timedelta(days=1), 86400),
    *((units.parse_rate, text, Rate(100, 1)) for text in ("100/s", "100 / sec", "100 per SECOND")),
    *((units.parse_rate, text, Rate(10, 60)) for text in ("10/m", "10/MIN")),
    (units.parse_rate, "5/10s", Rate(5, 10)),
    (units.parse_rate, "1,000/day", Rate(1000, 86400)),
    (units.parse_rate, "0.25/s", Rate(1, 4)),
    (units.parse_quota, "1,000/day", Quota(1000, "day")),
    (units.parse_quota, "1_000_000 per Month", Quota(1e6, "month")),
    *((units.parse_number, text, 10_000) for text in ("10000", "10,000", "10 000", "1e4")),
    (units.parse_size, "512MB", 512e6),
    (units.parse_size, "1 gib", 2**30),
    *((units.parse_tenant, given, text) for given, text in ((0, "0"), ("", None), (None, None))),
    (units.parse_tenant, UUID(int=1), "00000000-0000-0000-0000-000000000001"),
]
REFUSED = {
    units.parse_duration: ["", "-1s", -1, True, "1,5s", "1h30", "1 month", float("nan"), "1e400s"],
    units.parse_rate: [100, "100", "0/s", "-1/s", "1/0s", "5/10", "1,5/s", "1/", "1e-12/day"],
    units.parse_quota: ["1000/m", "1000/week", "0/day", 1000],
    units.parse_number: ["1,5", "0,500", "ten", True, float("inf"), 1e14, [1]],
    units.parse_size: ["5 MiBs", "MB", "1e400"],
    units.parse_cost: [-1, float("nan"), "5", True],
    units.parse_tenant: [1.0, True, b"a", "é" * 129],
}


@pytest.mark.parametrize(("parse", "given", "value"), READ)
def test_it_is_read(parse, given, value):
    assert parse(given) == value
    if isinstance(value, Rate | Quota):
        assert parse(str(value)) == value


@pytest.mark.parametrize(
    ("parse", "given"), [(p, one) for p, bad in REFUSED.items() for one in bad]
)
def test_it_is_refused_and_never_guessed(parse, given):
    with pytest.raises((ValueError, TypeError), match=r"is not a|is too large|^a (cost|tenant id)"):
        parse(given)
