"""A worker's hold on some of a queue's reports, while it makes them."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections import deque
from collections.abc import Iterator

from redis import RedisError

from fairqueue._broker import reports
from fairqueue._broker.broker import Broker
from fairqueue._broker.reports import Report
from fairqueue._errors import LayoutError

# The broker lends reports for ten seconds at least.
_RENEW_EVERY_S = 1.0


class ReportLease:
    """Reports that the broker has lent to this process, and how far it has got with them.

    The thread that reports owns every field. The thread of `kept_alive` only counts the reports,
    and sets `is_lost`.
    """

    def __init__(self, broker: Broker, queue: str) -> None:
        self.id = secrets.token_hex(8)
        # Those that are not finished.
        self.reports: deque[Report] = deque()
        # Of the first report: how many of its steps are done, and how often it has failed.
        self.steps_done = self.failures = 0
        # It lapsed, and another worker has taken the reports over.
        self.is_lost = False
        self.broker, self._queue = broker, queue

    def finish_first(self) -> None:
        self.reports.popleft()
        self.steps_done = self.failures = 0

    def renew(self) -> None:
        """Also drops the finished reports, so that no worker makes them again if this one dies."""
        if not reports.renew(self.broker, self._queue, self.id, len(self.reports)):
            self.is_lost = True

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[None]:
        """Renews it from another thread, since one errback or one backend call may outlast it."""
        is_over = threading.Event()

        def keep() -> None:
            while not is_over.wait(_RENEW_EVERY_S):
                with contextlib.suppress(RedisError, OSError, LayoutError):
                    self.renew()

        threading.Thread(target=keep, name="fairqueue-renew-reports", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
