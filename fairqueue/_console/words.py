"""Values as the pages write them."""

from __future__ import annotations

import re
from datetime import datetime, timezone

from markupsafe import Markup, escape

from fairqueue._broker.stats import QueueStats
from fairqueue.monitoring._words import printable, without_passwords

_DURATIONS = {
    *("alert_age", "cooldown", "lease", "max_pushback", "max_wait", "slow"),
    *("target_wait", "window"),
}
_LONGEST_TEXT = 10_000


def as_text(value: object) -> object:
    """Everything that a template prints passes through here, before it is escaped."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return "" if value is None else value
    # A password that the cut divides would not be known as one, so more than is shown is searched.
    text = without_passwords(value[: 2 * _LONGEST_TEXT])
    if len(value) > _LONGEST_TEXT:
        text = f"{text[:_LONGEST_TEXT]} … ({len(value):,} characters in all)"
    return printable(text)


def has_password(name: object) -> bool:
    """Such a name gets no link, since the link would hold it whole."""
    return isinstance(name, str) and without_passwords(name) != name


def with_edges(name: str) -> str:
    """A page drops the spaces at a name's ends, and " acme" would pass for "acme"."""
    return re.sub(r"^ | $", "␣", name)


def prose(message: str) -> Markup:
    """A message of the command line's, with its lines kept and its commands set as code."""
    lines = (escape(as_text(line.strip())) for line in message.split("\n"))
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", "<br>".join(lines)))


def sentence(text: str) -> str:
    """An error's message, with a capital unless it starts with the name of a key."""
    start = text if re.match(r"[\w.]+:|\w+_", text) else text[:1].upper() + text[1:]
    return start if start.endswith((".", "?")) else f"{start}."


def number(value: float) -> str:
    if abs(value) >= 100 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.3g}"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def ordinal(count: int) -> str:
    last = 0 if count % 100 in (11, 12, 13) else count % 10
    return f"{count:,}" + {1: "st", 2: "nd", 3: "rd"}.get(last, "th")


def tone(queue: QueueStats) -> str:
    """The colour of a queue's trouble: "bad" where the alerts would page someone."""
    return "warn" if queue.late in (None, "one_tenant") else "bad"


def moment(at: datetime | float) -> datetime:
    if isinstance(at, datetime):
        return at.astimezone(timezone.utc)
    return datetime.fromtimestamp(at, timezone.utc)


def setting(value: object, key: str = "") -> str:
    """A value of the policy, as it can be typed."""
    if isinstance(value, dict):
        return ", ".join(f"{name} = {setting(it, name)}" for name, it in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, int | float):
        text = "" if value is None else str(value)
        return re.sub(r"^\d+(?=/\w+$)", lambda count: f"{int(count[0]):,}", text)
    if key in _DURATIONS:
        size, unit = (1, "s") if value % 60 else (60, "m") if value % 3600 else (3600, "h")
        return f"{value / size:.14g}{unit}"
    return f"{value:,.14g}" + ("d" if key == "keep_usage" and value else "")
