"""One task that this worker holds, from its fetch until the broker has heard of its end."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery import exceptions

from fairqueue._broker.leasing import Ending, Outcome
from fairqueue._broker.rules import ms
from fairqueue._broker.tasks import StoredTask
from fairqueue._limits.slots import outcome_of, pause_of

_OUTCOMES: tuple[tuple[type[BaseException], Outcome], ...] = (
    (exceptions.Retry, "retried"),
    (exceptions.Terminated, "revoked"),
    (exceptions.TimeLimitExceeded, "timed_out"),
    (exceptions.WorkerLostError, "failed"),
    (SystemExit, "failed"),
)


def error_in(info: Any) -> BaseException | None:
    error = getattr(info, "exception", None)
    return error.exc if isinstance(error, ExceptionWithTraceback) else error


class Lease:
    """It stands in for kombu's channel too, so that Celery's acks and rejects come here."""

    no_ack_consumers = None

    def __init__(self, lease_id: str, stored: StoredTask, on_end: Callable[[Lease], None]) -> None:
        self.id, self.stored = lease_id, stored
        self.metadata: dict[str, Any] = {}
        self.acks_late = False
        # Celery holds it for a rate limit or the like, so it takes no slot yet.
        self.is_parked = False
        self.started_at = 0.0
        self.ending: Ending | None = None
        self.ended_at = 0.0
        # The outcome if Celery acknowledges it without ever giving it to the pool.
        self.if_dropped: Outcome = "revoked"
        self._on_end = on_end
        self._is_settled = self._wants_requeue = False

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

    def end_after_run(self, error: BaseException | None) -> None:
        """Ends it by what the task raised, and by what Celery then did with the message."""
        if self._wants_requeue:
            self.end("requeued" if isinstance(error, exceptions.Reject) else "lost")
        elif self.acks_late and not self._is_settled:
            self.end("lost")
        elif error is None:
            self.end("succeeded")
        elif (outcome := outcome_of(error)) == "pushback":
            self.end(outcome, ms(pause_of(error)))
        elif isinstance(error, exceptions.Ignore):
            self.end("ignored")
        else:
            self.end(next((name for kind, name in _OUTCOMES if isinstance(error, kind)), outcome))
