"""One task that this worker holds, from its fetch until the broker has heard of its end."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery import exceptions

from fairqueue._broker.leasing import Ending, Outcome
from fairqueue._broker.tasks import StoredTask
from fairqueue._errors import Pushback
from fairqueue._limits.outcomes import detail_of, log_pushback, outcome_of
from fairqueue._policy.model import Policy

_TAG_PREFIX = "fq:"
_OUTCOMES: tuple[tuple[type[BaseException], Outcome], ...] = (
    (Pushback, "pushback"),
    (exceptions.Ignore, "ignored"),
    (exceptions.Retry, "retried"),
    (exceptions.Terminated, "revoked"),
    (exceptions.TimeLimitExceeded, "timed_out"),
    (exceptions.WorkerLostError, "failed"),
    (SystemExit, "failed"),
)


def error_in(info: Any) -> BaseException | None:
    error = getattr(info, "exception", None)
    return error.exc if isinstance(error, ExceptionWithTraceback) else error


def delivery_tag_of(lease_id: str) -> str:
    return _TAG_PREFIX + lease_id


def ending_of(error: BaseException, stored: StoredTask, policy: Policy) -> tuple[Outcome, str]:
    """The outcome and the detail for a task that raised, and that Celery has not requeued."""
    outcome = next((name for kind, name in _OUTCOMES if isinstance(error, kind)), None)
    resources = [copy.resource for copy in stored.copies]
    if isinstance(error, Pushback):
        log_pushback(f"{stored.name}[{stored.task_id}]", error, resources, policy)
    return outcome or outcome_of(error), detail_of(error, resources, policy)


def lease_id_in(delivery_tag: str) -> str | None:
    """None for the tag of a message that came from a stock list or a broadcast."""
    return delivery_tag.removeprefix(_TAG_PREFIX) if delivery_tag.startswith(_TAG_PREFIX) else None


def lease_of(request: Any) -> Lease | None:
    channel = getattr(getattr(request, "message", None), "channel", None)
    return channel if isinstance(channel, Lease) else None


class Lease:
    """A fetched task. It is also its message's channel, so Celery's acks and rejects come here.

    The consumer's thread sets its fields until the task starts, and the pool's callbacks after
    that. The heartbeat and the oversight read it. Any thread may end it, and the first end counts.
    """

    # kombu's `Message` reads this from its channel.
    no_ack_consumers = None

    def __init__(
        self, lease_id: str, stored: StoredTask, policy: Policy, on_end: Callable[[Lease], None]
    ) -> None:
        self.id, self.stored, self._policy = lease_id, stored, policy
        self.metadata: dict[str, Any] = {}
        # The message's `eta` or `expires`, if Celery's consumer was not shown them.
        self.hidden_times: dict[str, Any] = {}
        self.acks_late = False
        # Celery may keep it from the pool for a while, for a rate limit or a custom `Strategy`.
        self.may_be_held_back = False
        # Celery has stopped it for a reason of the worker's: a shutdown or a lost connection.
        self.is_cancelled = False
        # On the monotonic clock, or 0.
        self.started_at = self.ended_at = 0.0
        self.ending: Ending | None = None
        # How long the task itself ran, without its way to the pool and back, if that is known.
        self.own_time_s = math.inf
        # How much of its run is in the worker's figures.
        self.counted_us = 0
        # The outcome if Celery acknowledges it without ever giving it to the pool.
        self.if_dropped: Outcome = "revoked"
        self._on_end = on_end
        # Whether Celery has acknowledged or rejected it, and if rejected, whether with `requeue`.
        self._is_settled = self._wants_requeue = False

    @property
    def delivery_tag(self) -> str:
        return delivery_tag_of(self.id)

    def running_us(self) -> int:
        until = self.ended_at or time.monotonic()
        return max(1, round((until - self.started_at) * 1e6)) if self.started_at else 0

    def end(self, outcome: Outcome, detail: str | int = "") -> None:
        if self.ending is None:
            self.ended_at = time.monotonic()
            self.ending = Ending(self.id, outcome, self.running_us(), detail)
            self._on_end(self)

    def ack(self, *_: object, **__: object) -> None:
        self._is_settled = True
        if not self.started_at:
            self.end(self.if_dropped)

    def reject(self, _logger: object = None, _errors: object = None, requeue: bool = False) -> None:
        self._is_settled, self._wants_requeue = True, requeue
        if not self.started_at:
            self.end("requeued" if requeue else "failed")

    basic_ack = ack

    def basic_reject(self, _tag: str, requeue: bool = False) -> None:
        self.reject(requeue=requeue)

    def end_unfinished(self, *, was_told_to_stop: bool) -> None:
        """Ends a task that the pool never said a word of, and that no longer runs."""
        is_orderly = self.acks_late and (was_told_to_stop or self.is_cancelled)
        self.end("interrupted" if is_orderly and not self._is_settled else "lapsed")

    def end_after_run(self, error: BaseException | None) -> None:
        """Ends it by what the task raised, and by what Celery then did with the message."""
        if self._wants_requeue and isinstance(error, exceptions.Reject):
            self.end("requeued")
        elif self._wants_requeue or (self.acks_late and not self._is_settled):
            self.end("interrupted" if self.is_cancelled else "lost")
        elif error is None:
            self.end("succeeded")
        else:
            self.end(*ending_of(error, self.stored, self._policy))
