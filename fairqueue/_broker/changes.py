"""The log of who changed what, from the console or the command line."""

from __future__ import annotations

import json
from typing import NamedTuple

from fairqueue._broker.broker import Broker

KEPT = 1000
_MOST_OF_WHO, _MOST_OF_WHAT = 200, 1000


class Change(NamedTuple):
    at: float
    who: str
    what: str


def note(broker: Broker, who: str, what: str) -> None:
    broker.run("note_change", json.dumps([who[:_MOST_OF_WHO], what[:_MOST_OF_WHAT]]), KEPT)


def read(broker: Broker, most: int) -> list[Change]:
    """The newest first."""
    _, entries = broker.read(("LRANGE", broker.keys.changes, 0, max(1, most) - 1))
    rows = (entry.split(b" ", 1) for entry in entries)
    return [Change(int(at_ms) / 1000, *json.loads(text)) for at_ms, text in rows]
