"""Numbers, durations, rates, quotas and sizes, read as people type them."""

from __future__ import annotations

import contextlib
import json
import math
import re
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Literal
from uuid import UUID

from fairqueue._durations import _NUMBER, _SECONDS, _digits, _seconds_in, _tidy

Duration = float | timedelta | str
Amount = float | Decimal
TenantId = str | int | UUID
Key = TenantId | tuple[TenantId | None, ...]
Period = Literal["hour", "day", "month"]

DEFAULT_TENANT = "default"
MAX_TENANT_BYTES = 256
# Milliseconds since the epoch must keep to the 14 digits that Lua's cjson preserves.
MAX_DURATION_S = 100 * 365 * 86400
MAX_AMOUNT = 1e13

_PERIODS: dict[str, Period] = {
    **dict.fromkeys(("h", "hr", "hour"), "hour"),
    **dict.fromkeys(("d", "day"), "day"),
    **dict.fromkeys(("mo", "mon", "month"), "month"),
}
_BYTES = {"": 1, "b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}

_PER = re.compile(rf"({_NUMBER}) ?(?:/|per ) ?(.+)")


@dataclass(frozen=True)
class Rate:
    count: float
    period_s: float

    def __str__(self) -> str:
        unit = {1: "s", 60: "min", 3600: "h", 86400: "day"}.get(self.period_s)  # type: ignore[call-overload]
        return f"{self.count:.14g}/{unit or f'{self.period_s:.14g}s'}"


@dataclass(frozen=True)
class Quota:
    count: float
    period: Period

    def __str__(self) -> str:
        return f"{self.count:.14g}/{self.period}"


def _without_decimal(value: object) -> object:
    if not isinstance(value, Decimal):
        return value
    return math.nan if value.is_nan() else float(value)


def parse_number(
    value: object, wanted: str = "a number; write one such as 4, 0.5 or 10_000"
) -> float:
    """A finite number, which may be in quotes and have thousands separators."""
    if isinstance(value, str) and re.fullmatch(f"[+-]?{_NUMBER}", _tidy(value)):
        value = _digits(_tidy(value))
    value = _without_decimal(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < math.inf:
        raise ValueError(f"{value!r} is not {wanted}")
    if abs(value) > MAX_AMOUNT:
        raise ValueError(f"{value!r} is too large; the most is {MAX_AMOUNT:g}")
    return value


def parse_duration(value: object) -> float:
    """Seconds, from a number of them, a `timedelta`, or text such as "1h30m"."""
    seconds: float | None = None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = _seconds_in(_tidy(value))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    if seconds is None or not 0 <= seconds <= MAX_DURATION_S:
        raise ValueError(
            f"{value!r} is not a duration; write seconds (0 or more, under 100 years), "
            'or text such as "250ms", "30s" or "1h30m"'
        )
    return float(seconds)


def parse_rate(value: object) -> Rate:
    if isinstance(value, Rate):
        return value
    if isinstance(value, str) and (match := _PER.fullmatch(_tidy(value))):
        count, period = _digits(match[1]), match[2]
        period_s = _SECONDS.get(period) or (period[-1].isalpha() and _seconds_in(period))
        if 0 < count < 1 and period_s:
            # As written, "0.5/s" would have a burst too small for any task of cost 1.
            count, period_s = 1.0, period_s / count
        if 0 < count <= MAX_AMOUNT and period_s and 0.001 <= period_s <= MAX_DURATION_S:
            return Rate(count, period_s)
        if _PERIODS.get(period) == "month":
            raise ValueError(f"{value!r} is not a rate, since months differ; make it a quota")
    raise ValueError(
        f'{value!r} is not a rate; write a count above 0 and a period, such as "100/s", '
        '"60/min" or "5/10s"'
    )


def parse_quota(value: object) -> Quota:
    if isinstance(value, Quota):
        return value
    match = _PER.fullmatch(_tidy(value)) if isinstance(value, str) else None
    if match and match[2] in _PERIODS and 0 < _digits(match[1]) <= MAX_AMOUNT:
        return Quota(_digits(match[1]), _PERIODS[match[2]])
    raise ValueError(
        f'{value!r} is not a quota; write a count above 0 per hour, day or month: "1000/day"'
    )


def parse_size(value: object) -> float:
    """Bytes, from a number of them or text such as "512MB" or "1 GiB"."""
    if not isinstance(value, str):
        return parse_number(value)
    match = re.fullmatch(rf"({_NUMBER}) ?([a-z]*)", _tidy(value))
    if not match or match[2] not in _BYTES:
        raise ValueError(f'{value!r} is not a size; write bytes, or text such as "512MB" or "1GiB"')
    return round(parse_number(_digits(match[1]) * _BYTES[match[2]]))


def _parse_amount(value: object, noun: str) -> float:
    value = _without_decimal(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{noun} is a number, not {type(value).__name__}: {value!r}")
    if not 0 <= value <= MAX_AMOUNT:
        raise ValueError(f"{noun} is a number from 0 to {MAX_AMOUNT:g}, not {value!r}")
    return value


def parse_cost(value: object) -> float:
    return _parse_amount(value, "a cost")


def parse_tokens(value: object) -> float:
    return _parse_amount(value, "an amount of tokens")


def _parse_id(value: object, noun: str) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        text = str.__str__(value)  # The value of a str enum, not its name.
    elif isinstance(value, int) and not isinstance(value, bool):
        text = str(int(value))
    elif isinstance(value, UUID):
        text = str(value)
    else:
        raise TypeError(f"{noun} is a str, int or UUID, not {type(value).__name__}")
    if len(text) * 4 > MAX_TENANT_BYTES:
        size = len(text.encode(errors="surrogatepass"))
        if size > MAX_TENANT_BYTES:
            raise ValueError(f"{noun} has at most {MAX_TENANT_BYTES} bytes, not {size}")
    return text or None


def parse_tenant(value: object) -> str | None:
    """A tenant id as its text, or None if the value names no tenant."""
    return _parse_id(value, "a tenant id")


def parse_member(value: object) -> str | None:
    return _parse_id(value, "a member id")


def parse_key(value: object) -> str | None:
    """A key as its text, or None for no key. Several parts make a JSON list of their texts."""
    if not isinstance(value, tuple | list):
        return _parse_id(value, "a key")
    parts = [_parse_id(part, "each part of a key") for part in value[:MAX_TENANT_BYTES]]
    if len(parts) == 1 or not any(parts):
        return next(iter(parts), None)
    return _parse_id(json.dumps(parts, ensure_ascii=False, separators=(",", ":")), "a key")


def read_key(text: str) -> str | None:
    """A key as it is typed in a command, where a JSON list stands for a tuple."""
    if text.startswith("["):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            return parse_key(json.loads(text))
    return parse_key(text)


Importance = Literal["bulk", "normal", "interactive", "critical"]
IMPORTANCES: tuple[Importance, ...] = ("bulk", "normal", "interactive", "critical")


def parse_importance(value: object) -> int:
    """The rank of an importance: the lowest is shed first."""
    if value not in IMPORTANCES:
        raise ValueError(f"importance is one of {', '.join(IMPORTANCES)}, not {value!r}")
    return IMPORTANCES.index(value)
