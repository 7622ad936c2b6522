"""Reads the text of a duration, for the policy's units and for `Pushback`."""

from __future__ import annotations

import re

_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec msecs milli millis millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}

# A separator must group by three, so that the decimal comma in "1,5" is an error and never 15.
_NUMBER = r"(?:[1-9]\d{0,2}(?:[,_' ]\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_PART = re.compile(rf"({_NUMBER}) ?([a-z]+)(?:,? )?")


def _tidy(text: str) -> str:
    return " ".join(text.lower().split())


def _digits(text: str) -> float:
    return float(re.sub(r"[,_' ]", "", text))


def _seconds_in(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return _digits(text)
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        return None
    return sum(_digits(amount) * _SECONDS[unit] for amount, unit in parts)
