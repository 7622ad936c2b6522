"""One request, as the pages and the changes see it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from werkzeug.exceptions import BadRequest
from werkzeug.wrappers import Request

from fairqueue._console.store import Store
from fairqueue._policy import units


class Viewer(NamedTuple):
    may_change: bool
    # For the log of changes.
    name: str


class View(NamedTuple):
    """A template, and what it shows."""

    template: str
    values: dict[str, Any]
    # False for what is costly to read again, or does not change.
    is_live: bool = True
    status: int = 200


class Redirect(NamedTuple):
    to: str


def url(page: str, /, **query: object) -> str:
    """A link from any page to another.

    Every page is one step below the mount, so links are relative and hold under any prefix. Names
    go in the query, since servers and browsers rewrite slashes and dots in a path.
    """
    given = {key: str(value) for key, value in query.items() if value not in (None, "")}
    return f"./{page}" + (f"?{urlencode(given, errors='surrogatepass')}" if given else "")


def parse_query(text: str) -> dict[str, str]:
    try:
        return dict(parse_qsl(text, errors="surrogatepass", max_num_fields=50))
    except ValueError:
        raise BadRequest("This address is damaged: its query cannot be read as UTF-8.") from None


@dataclass
class Visit:
    store: Store
    request: Request
    viewer: Viewer
    show_arguments: bool
    page: str
    # It has no empty value.
    query: dict[str, str]
    # Redis's time, in Unix seconds.
    now: float = 0
    # For a Cluster: how many shards it has, and words for any that are down.
    shards: int = 0
    outage: str | None = None
    # Why the form that was just sent was refused.
    errors: list[str] = field(default_factory=list)

    @property
    def is_refresh(self) -> bool:
        """The page asked by itself, and not its reader."""
        return "X-Refresh" in self.request.headers

    @property
    def bad_keys(self) -> set[str]:
        """An error about one setting starts with its name."""
        return {line.partition(":")[0] for line in self.errors}

    def here(self, **changes: object) -> str:
        return url(self.page, **self.query | changes)

    def required(self, name: str) -> str:
        if name not in self.query:
            raise BadRequest(f"This address lacks its {name}.")
        return self.query[name]

    def tenant(self, name: str = "tenant") -> str | None:
        return units.parse_tenant(self.query.get(name))

    @cached_property
    def start(self) -> int:
        """How many rows come before this page, in a list that is paged by position."""
        text = self.query.get("start", "0")
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise BadRequest(f"start is the number of rows to pass over, not {text!r}.")
        return int(text)
