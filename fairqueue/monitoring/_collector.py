"""The Prometheus collector. It keeps no figure between scrapes."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable

from prometheus_client import registry
from prometheus_client.core import Metric
from redis import RedisError

from fairqueue._broker.stats import Stats
from fairqueue._errors import LayoutError
from fairqueue.monitoring import _metrics, _shards
from fairqueue.monitoring._watch import Watch, Watched
from fairqueue.monitoring._words import without_passwords

logger = logging.getLogger("fairqueue")
# A policy may name every customer, and the series must stay bounded all the same.
_MOST_NAMED = 200


class Collector(registry.Collector):
    """Reads Redis at each scrape: `REGISTRY.register(Collector(fq))`.

    Each queue has series for its `tenants` worst tenants, and the first 200 that the policy names.
    """

    def __init__(self, fq: Watched, *, tenants: int = 10) -> None:
        if not hasattr(fq, "_task_queues"):
            raise TypeError(f"Collector takes a FairQueue, not {type(fq).__name__}")
        if not isinstance(tenants, int) or tenants < 1:
            raise ValueError(f"tenants: {tenants!r} is not a whole number, 1 or more")
        self._watch, self._most = Watch(fq), tenants
        self._was_up, self._was_down = True, list[int]()

    def describe(self) -> Iterable[Metric]:
        """The names alone, so that registering does not reach for Redis."""
        nothing = Stats(queues={}, resources={}, workers=[], dead=0, policies={})
        return [_metrics.up(False), *_metrics.families(nothing, {})]

    def collect(self) -> Iterable[Metric]:
        named = itertools.islice(self._watch.broker.policy().tenants, _MOST_NAMED)
        try:
            stats = self._watch.stats(self._most, named)
            stock = self._watch.stock_tasks(stats.queues)
        except (RedisError, OSError, LayoutError) as error:
            if self._was_up:
                said = without_passwords(str(error))
                logger.warning("Cannot read Redis, so fairqueue_up is 0: %s", said)
            self._was_up = False
            return [_metrics.up(False)]
        if not self._was_up:
            logger.warning("Redis can be read again")
        if stats.shards_down != self._was_down:
            outage = _shards.outage(stats.shards, stats.shards_down)
            logger.warning("%s", outage or "Every shard answers again")
        self._was_up, self._was_down = True, stats.shards_down
        return [_metrics.up(True), *_metrics.families(stats, stock)]
