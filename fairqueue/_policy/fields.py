"""The types of the policy's values: how each is parsed, bounded, written and described."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, WithJsonSchema

from fairqueue._policy import units

Unlimited = Literal["unlimited"]
UNLIMITED: Unlimited = "unlimited"
Never = Literal["never"]
NEVER: Never = "never"
# The scheduler divides nanoseconds by the weight, and keeps whole numbers.
MIN_WEIGHT, MAX_WEIGHT = 0.001, 10_000

_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})
_TEXT = WithJsonSchema({"type": "string"})
_AS_IS = PlainSerializer(lambda value: value)


def _word(value: object) -> object:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def _or_unlimited(parse: Callable[[object], Any]) -> PlainValidator:
    return PlainValidator(lambda value: UNLIMITED if _word(value) == UNLIMITED else parse(value))


def _between(
    parse: Callable[[object], float], least: float, most: float = units.MAX_AMOUNT, unit: str = ""
) -> Callable[[object], float]:
    def check(value: object) -> float:
        number = parse(value)
        if number < least:
            raise ValueError(f"{value!r} is too small; the least is {least:g}{unit}")
        if number > most:
            raise ValueError(f"{value!r} is too large; the most is {most:g}{unit}")
        return number

    return check


def _whole(value: object) -> int:
    number = units.parse_number(value, "a whole number; write one such as 4 or 10_000")
    if number != int(number):
        raise ValueError(f"{value!r} is not a whole number")
    return int(number)


def _exception_names(value: object) -> tuple[str, ...]:
    names = []
    for one in value if isinstance(value, list | tuple) else [value]:
        if isinstance(one, type) and issubclass(one, BaseException):
            names.append(f"{one.__module__}.{one.__qualname__}")
        elif isinstance(one, str) and re.fullmatch(r"[\w.<>]+", one.strip()):
            names.append(one.strip())
        else:
            raise ValueError(f'{one!r} is not an exception class or its name: "httpx.ReadError"')
    if not names:
        raise ValueError("with no class the breaker would never open; leave it out to count all")
    return tuple(names)


def _days(value: object) -> int:
    """A bare number is days here, since nobody keeps figures for 62 seconds."""
    hint = 'write days or weeks, such as "90d" (a bare number is days), or 0 to keep none'
    try:
        days = units.parse_number(value)
    except ValueError:
        try:
            days = units.parse_duration(value) / 86400
        except ValueError:
            raise ValueError(f"{value!r} is not a number of days; {hint}") from None
    if 0 < days < 1:
        unit = ' ("m" is minutes)' if str(value).strip().lower().endswith("m") else ""
        raise ValueError(f"{value!r} is less than a day{unit}; {hint}")
    if not 0 <= days <= 3660:
        raise ValueError(f"{value!r} is not between 0 and 3,660 days; {hint}")
    return math.ceil(days)


def _seconds_or_never(value: object) -> float | Never:
    try:
        return NEVER if _word(value) == NEVER else _seconds(value)
    except ValueError as error:
        raise ValueError(f'{error}. For work that is never late, write "never"') from None


def _queue_alert_age(value: object) -> float:
    if value is False or _word(value) in (NEVER, UNLIMITED):
        raise ValueError(
            f'{value!r} is not a duration, such as "1h", which a queue needs. Only [defaults], '
            'plans and tenants take alert_age = "never"'
        )
    return _seconds(value)


_seconds = _between(units.parse_duration, 0.001, unit="s")
_count = _between(_whole, 1)
_bound = _between(_whole, 0)

Choice = BeforeValidator(_word)
Count = Annotated[int, PlainValidator(_count), _NUMBER_OR_TEXT]
CountOrUnlimited = Annotated[int | Unlimited, _or_unlimited(_count), _AS_IS, _NUMBER_OR_TEXT]
Bound = Annotated[int, PlainValidator(_bound), _NUMBER_OR_TEXT]
BoundOrUnlimited = Annotated[int | Unlimited, _or_unlimited(_bound), _AS_IS, _NUMBER_OR_TEXT]
Size = Annotated[float, PlainValidator(_between(units.parse_size, 1)), _NUMBER_OR_TEXT]
Amount = Annotated[float, PlainValidator(_between(units.parse_number, 0.001)), _NUMBER_OR_TEXT]
Ratio = Annotated[float, PlainValidator(_between(units.parse_number, 0.01, 1)), _NUMBER_OR_TEXT]
Weight = Annotated[
    float, PlainValidator(_between(units.parse_number, MIN_WEIGHT, MAX_WEIGHT)), _NUMBER_OR_TEXT
]
Seconds = Annotated[float, PlainValidator(_seconds), _NUMBER_OR_TEXT]
SecondsOrNever = Annotated[
    float | Never, PlainValidator(_seconds_or_never), _AS_IS, _NUMBER_OR_TEXT
]
QueueAlertAge = Annotated[float, PlainValidator(_queue_alert_age), _NUMBER_OR_TEXT]
Days = Annotated[int, PlainValidator(_days), _NUMBER_OR_TEXT]
LeaseSeconds = Annotated[
    float, PlainValidator(_between(units.parse_duration, 0.5, 86400, "s")), _NUMBER_OR_TEXT
]
ExceptionNames = Annotated[
    tuple[str, ...],
    PlainValidator(_exception_names),
    PlainSerializer(list),
    WithJsonSchema({"type": "array", "items": {"type": "string"}}),
]
RateText = Annotated[units.Rate, PlainValidator(units.parse_rate), PlainSerializer(str), _TEXT]
RateOrUnlimited = Annotated[
    units.Rate | Unlimited, _or_unlimited(units.parse_rate), PlainSerializer(str), _TEXT
]
QuotaOrUnlimited = Annotated[
    units.Quota | Unlimited, _or_unlimited(units.parse_quota), PlainSerializer(str), _TEXT
]
