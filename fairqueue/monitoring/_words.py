"""Names and figures as text that is safe to print."""

from __future__ import annotations

import re
from collections.abc import Iterable

from kombu.exceptions import OperationalError
from redis import exceptions

from fairqueue._broker.client import CLUSTER_AS_BROKER, UNREACHABLE, is_from_a_cluster

_PASSWORDS = re.compile(
    r"""
    # In a login, up to the last @ before the next URL or a password in the query.
    (://[^:/\s]*:) (?: (?! :// | [?&]\w*(?:password|passwd|pwd)= ) \S )* (?=@)
    # As a parameter, up to the next one, or to the quote that ends the URL.
    | ((?:password|passwd|pwd)=) \S*? (?= ;\w+(?:=|://) | (?:['"][)\]},.]*)? (?:[&\s]|$) )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_MOST_NAMED = 5
_STEPS = ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s"))


def printable(text: str) -> str:
    """The text with each control character spelt out, so that a terminal only shows it."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def without_passwords(text: str) -> str:
    return _PASSWORDS.sub(lambda found: f"{found[1] or found[2]}**", text)


def address(url: str) -> str:
    """A broker's URL with no login and no query, either of which may hold a secret."""
    return re.sub(r"(?<=://)[^;]*@|\?[^;]*|/+$", "", url)


def redis_trouble(where: str, error: Exception, setting: str = "broker_url or store") -> str:
    """What went wrong with the Redis that `where` names, and what to do. `setting` has its URL."""
    said = str(error).rstrip(".")
    if isinstance(error, exceptions.AuthenticationError):
        said = str(error.__cause__ or error).rstrip(".")  # Redis's own words.
        return f"{where} refused the login: {said}. Check the user and password in {setting}."
    if setting == "broker_url" and is_from_a_cluster(error):
        return f"{where} {CLUSTER_AS_BROKER}."
    if isinstance(error, (*UNREACHABLE, OperationalError)):
        return f"Cannot reach {where}: {said}. Start it, or correct the app's {setting}."
    return f"{where} answered with an error: {said}."


def span(seconds: float) -> str:
    """A duration in at most six characters."""
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    whole = round(seconds)
    size, unit, part, small = next(step for step in _STEPS if whole >= step[0])
    rest = whole % size // part
    return f"{whole // size}{unit}" + (f"{rest:02}{small}" if rest else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(parts: Iterable[str]) -> str:
    parts = list(parts)
    more = f" and {len(parts) - _MOST_NAMED:,} more" if parts[_MOST_NAMED:] else ""
    return ", ".join(parts[:_MOST_NAMED]) + more
