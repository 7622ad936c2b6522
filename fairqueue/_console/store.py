"""The console's way to the store: quick to give up on Redis, and shared among viewers."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

from fairqueue._app import FairQueue
from fairqueue._broker.asking import shards_down, time_ms
from fairqueue._broker.client import Client
from fairqueue._broker.stats import QueueStats, Stats
from fairqueue._console.sharing import SharedReadings
from fairqueue._errors import PolicyError
from fairqueue._process import PerProcess
from fairqueue.monitoring._fair_shares import Share, fair_shares
from fairqueue.monitoring._shards import outage
from fairqueue.monitoring._watch import Watch
from fairqueue.monitoring._words import address

T = TypeVar("T")
ROWS = 25
# How long one request may search before it offers to keep looking.
SEARCH_S = 0.12
SHARED_S = 2.0
# A slow reading is shared for this many times as long as it took. A search that a page repeats by
# itself rests for longer, so that ten of them together take under 2% of Redis.
REST, SEARCH_REST = 40, 750
_TIMEOUT_S = 3.0


class Store:
    def __init__(self, fq: FairQueue) -> None:
        self.fq, self.watch = fq, Watch(fq)
        self.broker = self.watch.broker = fq._broker.through(Client(fq._server, _TIMEOUT_S))
        self._readings = PerProcess(SharedReadings)

    def address(self) -> str:
        try:
            return address(self.fq._server.describe())
        except PolicyError:
            raise
        except ValueError:
            # The parser's own message quotes the part that it could not read: maybe a password.
            raise PolicyError(
                "broker_url is not a valid URL. Percent-encode any / ? # or @ in its password."
            ) from None

    def now(self) -> float:
        """Redis's time. This fails soon if Redis is away, as the app's patient calls would not."""
        self.address()
        return time_ms(self.broker) / 1000

    def outage(self) -> str | None:
        """Which of a Cluster's shards are down, in words."""
        down = self.shared("shards", lambda: shards_down(self.broker))
        return outage(len(self.broker.shards), down)

    def shared(
        self, key: Hashable, read: Callable[[], T], seconds: float = 0, rest: int = REST
    ) -> T:
        """What `read` gives, or gave lately under this key. The caller must not change it."""
        return self._readings.get().get(key, read, seconds or SHARED_S, rest)

    def forget(self) -> None:
        self._readings.get().clear()

    def stats(self) -> Stats:
        """With each queue's notable tenants."""
        return self.shared("stats", lambda: self.watch.stats(ROWS))

    def stats_of(self, *tenants: str) -> Stats:
        return self.shared(("stats", tenants), lambda: self.watch.stats(1, tenants))

    def shares(self, queue: str, figures: QueueStats) -> list[Share]:
        # Each reading is kept beside the stats that it was made from, so the two always agree.
        key = ("shares", queue, id(figures))
        return self.shared(key, lambda: (figures, fair_shares(self.broker, queue, figures)))[1]
