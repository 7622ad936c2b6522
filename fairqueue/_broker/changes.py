"""The log of who changed what, from the console or the command line."""

from __future__ import annotations

import heapq
import json
from typing import NamedTuple

from fairqueue._broker.asking import Survey
from fairqueue._broker.broker import Broker

KEPT = 1000
_MOST_OF_WHO, _MOST_OF_WHAT = 200, 1000


class Change(NamedTuple):
    at: float
    who: str
    what: str


def note(broker: Broker, who: str, what: str) -> None:
    """On a Cluster it goes to the first shard that answers."""
    text = json.dumps([who[:_MOST_OF_WHO], what[:_MOST_OF_WHAT]])
    Survey(broker).any(lambda shard: shard.run("note_change", text, KEPT))


def read(broker: Broker, most: int) -> list[Change]:
    """The newest first."""
    most = min(max(1, most), KEPT)

    def newest(shard: Broker) -> list[Change]:
        _, entries = shard.read(("LRANGE", shard.keys.changes, 0, most - 1))
        rows = (entry.split(b" ", 1) for entry in entries)
        return [Change(int(at_ms) / 1000, *json.loads(text)) for at_ms, text in rows]

    return list(heapq.merge(*Survey(broker).each(newest), key=lambda change: -change.at))[:most]
