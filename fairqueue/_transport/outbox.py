"""An app's way into the broker, and the bundle in which tasks wait to be admitted together."""

from __future__ import annotations

import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any

from kombu.exceptions import OperationalError
from kombu.utils.functional import retry_over_time
from redis import RedisError

from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE
from fairqueue._broker.publishing import Batch
from fairqueue._broker.refusals import RecentRefusals, Verdict
from fairqueue._transport.channel import MARKER
from fairqueue._transport.server import KombuServer

_RETRY_KEYS = ("max_retries", "interval_start", "interval_step", "interval_max")


class Outbox:
    """One app's way of publishing."""

    def __init__(self, app: Any, broker: Broker, server: KombuServer, marker: str) -> None:
        self.app, self.broker, self.server = app, broker, server
        self.refusals = RecentRefusals(broker)
        self._marker = marker
        self._turns: dict[int, threading.Semaphore] = {}

    def owns(self, connection: Any) -> bool:
        """Whether it leads to this app's broker."""
        return bool(connection.transport_options.get(MARKER) == self._marker)

    def with_retries(self, attempt: Callable[[], Any], policy: Any = None) -> Any:
        """Retries and fails as Celery's own publishing does, by this policy or the app's."""
        try:
            try:
                return self._in_turn(attempt)
            except UNREACHABLE:
                conf = self.app.conf
                if policy is None:
                    policy = conf.task_publish_retry and conf.task_publish_retry_policy
                if policy is False or policy.get("max_retries") == 0:
                    raise
            options = {key: policy[key] for key in _RETRY_KEYS if key in policy}
            if options.get("max_retries"):
                options["max_retries"] -= 1
            return retry_over_time(self._in_turn, UNREACHABLE, [attempt], **options)
        except (RedisError, OSError) as error:
            raise OperationalError(str(error)) from error

    def _in_turn(self, attempt: Callable[[], Any]) -> Any:
        """Holds a thousand greenlets to `broker_pool_limit` connections, as kombu's pool would."""
        pid = os.getpid()
        if pid not in self._turns:
            self._turns.setdefault(
                pid, threading.Semaphore(self.app.conf.broker_pool_limit or 2**30)
            )
        with self._turns[pid]:
            return attempt()


class Bundle:
    """Tasks that are held back until all are known, and then admitted whole or refused whole."""

    def __init__(self, outbox: Outbox, batch: Batch) -> None:
        self.outbox = outbox
        self.batch = batch
        self.block_s = 0.0
        # What bypasses the broker (stock queues, broadcasts, events) also waits for the verdict.
        self.afterwards: list[Callable[[Any], object]] = []

    def commit(self) -> Verdict | None:
        verdict = self._admit() if self.batch.total else None
        if self.afterwards and not verdict:
            with self.outbox.app.producer_or_acquire() as producer:
                for send in self.afterwards:
                    send(producer)
        return verdict

    def _admit(self) -> Verdict | None:
        gives_up_at, pause_s = time.monotonic() + self.block_s, 0.01
        while True:
            left_s = gives_up_at - time.monotonic()
            verdict: Verdict | None = self.outbox.with_retries(
                lambda: self.batch.commit(count_refusal=left_s <= 0)  # noqa: B023
            )
            if not verdict or left_s <= 0:
                return verdict
            # A rate's wait is exact. Room can come at any time.
            is_exact = verdict.reason in ("rate", "quota")
            if verdict.wait_s is None or (is_exact and verdict.wait_s > left_s):
                gives_up_at = 0
            elif is_exact:
                time.sleep(min(verdict.wait_s, 1))
            else:
                time.sleep(min(left_s, pause_s * random.uniform(0.5, 1)))
                pause_s = min(pause_s * 2, 0.2)
