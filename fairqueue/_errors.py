"""The exceptions that fairqueue raises, and the one that tasks raise to it."""

from __future__ import annotations

import logging
import math
import time
from datetime import datetime, timedelta, timezone
from email.utils import parsedate_to_datetime
from typing import Any

from celery.exceptions import Ignore

from fairqueue._durations import _seconds_in, _tidy

logger = logging.getLogger("fairqueue")
_LONGEST_RETRY_AFTER = 100
# A deep debt on a slow rate can end later than a `datetime` can hold.
_LATEST_S = datetime(9999, 1, 1, tzinfo=timezone.utc).timestamp()


def utc_time(unix_s: float) -> datetime:
    return datetime.fromtimestamp(min(_LATEST_S, unix_s), timezone.utc)


def rate_limit_fields(
    name: str, limit: float, window_s: float, remaining: float, wait_s: float
) -> dict[str, str]:
    """The IETF draft's two headers for one limit."""
    # The fields hold whole numbers, so a window such as 250 ms is scaled up to a second.
    whole_s = math.ceil(window_s)
    return {
        "RateLimit-Policy": f'"{name}";q={math.floor(limit * whole_s / window_s)};w={whole_s}',
        "RateLimit": f'"{name}";r={max(0, math.floor(remaining))};t={math.ceil(wait_s)}',
    }


class PolicyError(ValueError):
    """The policy, a task's options or the broker setting cannot work as written."""


class LayoutError(RuntimeError):
    """Redis holds data that a newer release of fairqueue wrote."""


class Refused(Exception):
    """Work was turned away. Nothing was enqueued, and nothing was charged.

    `retry_after` and `window` are seconds. `limit` and `remaining` are in the unit of whatever
    refused: cost for a rate or a quota, tasks or bytes for a bound.

    `retry_after` includes jitter. `exact_wait` is the same wait without it, and `retry_at` is the
    moment at which that wait ends.
    """

    _default_reason = "refused"
    _status = 429

    def __init__(
        self,
        message: str = "",
        *,
        reason: str | None = None,
        tenant: str | None = None,
        retry_after: float | None = None,
        limit: float | None = None,
        remaining: float | None = None,
        window: float | None = None,
        exact_wait: float | None = None,
        retry_at: datetime | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason or self._default_reason
        self.tenant = tenant
        self.retry_after = retry_after
        self.limit = limit
        self.remaining = remaining
        self.window = window
        self._exact_wait_s = exact_wait
        wait_s = retry_after if exact_wait is None else exact_wait
        if retry_at is None and wait_s is not None:
            retry_at = utc_time(time.time() + wait_s)
        self.retry_at = retry_at

    @property
    def http_status(self) -> int:
        """429 when the caller is over its own limit, 503 when the system is, 413 for never."""
        return self._status

    def headers(self) -> dict[str, str]:
        """`Retry-After`, and for a rate or a quota the IETF draft's `RateLimit` fields."""
        if self.retry_after is None:
            return {}
        headers = {"Retry-After": str(max(1, math.ceil(self.retry_after)))}
        if self.limit is not None and self.window is not None:
            wait_s = self.retry_after if self._exact_wait_s is None else self._exact_wait_s
            left = self.remaining or 0
            headers |= rate_limit_fields(self.reason, self.limit, self.window, left, max(1, wait_s))
        return headers


class RateLimited(Refused):
    """The tenant is over its `rate`."""

    _default_reason = "rate"


class QuotaExceeded(Refused):
    """The tenant has spent its `quota` for this hour, day or month."""

    _default_reason = "quota"


class QueueFull(Refused):
    """A bound is reached: the tenant's or the member's (429), or the queue's (503)."""

    _default_reason = "queue_full"

    @property
    def http_status(self) -> int:
        return 429 if self.reason in ("tenant_full", "member_full") else 503


class Overloaded(Refused):
    """The system is shedding work, has no slot to give in time, or is out of memory."""

    _default_reason = "overloaded"
    _status = 503


class CostTooHigh(Refused):
    """The work can never pass: it costs more than the limit, or its message is too large."""

    _default_reason = "cost"
    _status = 413


def _seconds_until(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
        at_s = moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    except (ValueError, OverflowError, IndexError):
        return None
    return max(0, at_s - time.time())


def _read_retry_after(header: str | bytes) -> tuple[float | None, bool]:
    """Its seconds, and whether it is a date. A remote server writes it, so nothing here raises."""
    text = _tidy(header.decode("latin-1") if isinstance(header, bytes) else header)
    if len(text) <= _LONGEST_RETRY_AFTER:
        if (seconds := _seconds_until(text)) is not None:
            return seconds, True
        try:
            seconds = float(text)
        except ValueError:
            # It needs a unit, since "120,120" is a header that was sent twice.
            seconds = _seconds_in(text) if text[-1:].isalpha() else None
        if seconds is not None and 0 <= seconds < math.inf:
            return seconds, False
    logger.warning(
        "A Pushback's retry_after of %r is no duration or HTTP date, so it pauses for the default",
        header[:_LONGEST_RETRY_AFTER],
    )
    return None, False


# An `Ignore` makes Celery store no state, call no errback and spend no retry.
class Pushback(Ignore):  # type: ignore[misc]
    """Raised by a task or a slot holder whose downstream asked it to slow down.

    The whole fleet leaves the task's key of the `resource`, or of all its resources, alone for
    `retry_after` seconds, and the task goes back to its queue.
    """

    _is_from_date = False

    def __init__(
        self, retry_after: float | timedelta | str | None = None, resource: str | None = None
    ) -> None:
        if isinstance(retry_after, str | bytes):
            seconds, self._is_from_date = _read_retry_after(retry_after)
        elif isinstance(retry_after, timedelta):
            seconds = max(0, retry_after.total_seconds())
        else:
            seconds = None if retry_after is None else float(retry_after)
        if seconds is not None and not 0 <= seconds < math.inf:
            raise ValueError(f"retry_after must be 0 or more seconds, not {seconds}")
        if not isinstance(resource, str | None):
            raise TypeError(f"resource is a resource's name, not {resource!r}")
        super().__init__(seconds)
        self.retry_after, self.resource = seconds, resource

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.retry_after, self.resource), {"_is_from_date": self._is_from_date}
