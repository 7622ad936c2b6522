"""Where a channel puts the task that is being sent: straight into the broker, or into a bundle."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from kombu.exceptions import OperationalError
from kombu.utils.functional import retry_over_time
from redis import RedisError

from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE
from fairqueue._broker.parcels import Arrival
from fairqueue._broker.publishing import Publication
from fairqueue._broker.refusals import RecentRefusals, Verdict
from fairqueue._transport.tickets import Ticket

_RETRY_KEYS = ("max_retries", "interval_start", "interval_step", "interval_max")


class Outbox:
    """One app's way of publishing."""

    def __init__(self, app: Any, broker: Broker) -> None:
        self.app = app
        self.broker = broker
        self.refusals = RecentRefusals(broker)

    def with_retries(self, attempt: Callable[[], Any]) -> Any:
        """Retries and fails as Celery's own publishing does."""
        conf = self.app.conf
        policy = conf.task_publish_retry_policy if conf.task_publish_retry else {"max_retries": 0}
        options = {key: policy[key] for key in _RETRY_KEYS if key in policy}
        try:
            if options.get("max_retries") == 0:
                return attempt()
            return retry_over_time(attempt, UNREACHABLE, **options)
        except (RedisError, OSError) as error:
            raise OperationalError(str(error)) from error


class Bundle:
    """Tasks that are held back until all are known, and then admitted whole or refused whole."""

    def __init__(self, outbox: Outbox, publication: Publication) -> None:
        self.outbox = outbox
        self.publication = publication
        self.block_s = 0.0
        # What bypasses the broker (stock queues, broadcasts, events) also waits for the verdict.
        self.afterwards: list[Callable[[Any], object]] = []

    def commit(self) -> Verdict | None:
        verdict = self._admit() if self.publication.total else None
        if self.afterwards and not verdict:
            with self.outbox.app.producer_or_acquire() as producer:
                for send in self.afterwards:
                    self.outbox.with_retries(lambda: send(producer.channel))  # noqa: B023
        return verdict

    def _admit(self) -> Verdict | None:
        gives_up_at, pause_s = time.monotonic() + self.block_s, 0.01
        while True:
            left_s = gives_up_at - time.monotonic()
            verdict: Verdict | None = self.outbox.with_retries(
                lambda: self.publication.commit(count_refusal=left_s <= 0)  # noqa: B023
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


@dataclass(slots=True)
class Sending:
    """One call of `send_task`. kombu may offer its message more than once."""

    outbox: Outbox
    ticket: Ticket
    bundle: Bundle | None = None
    _publication: Publication | None = None

    def put(self, arrivals: list[Arrival]) -> None:
        if self.bundle:
            self.bundle.publication.add(arrivals)
            return
        ticket = self.ticket
        if self._publication is None:
            self._publication = Publication(self.outbox.broker, started=ticket.started)
            self._publication.add(arrivals)
        refusals = self.outbox.refusals
        verdict = not ticket.started and refusals.recall(
            arrivals[0].queue, ticket.tenant, ticket.cost
        )
        if not verdict:
            verdict = self._publication.commit()
            refusals.note(ticket.tenant, ticket.cost, verdict)
        if verdict:
            raise verdict.to_error()


sending: ContextVar[Sending | None] = ContextVar("fairqueue_sending", default=None)
