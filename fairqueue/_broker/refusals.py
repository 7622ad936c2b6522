"""The scripts' refusals as exceptions, and a producer's short memory of them."""

from __future__ import annotations

import contextlib
import random
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from redis import RedisError

from fairqueue import _errors as errors
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape, unescape
from fairqueue._process import PerProcess

_KINDS: dict[str, tuple[type[errors.Refused], str]] = {
    "rate": (
        errors.RateLimited,
        "tenant {tenant!r} is over its rate of {limit:.14g} per {window:g}s",
    ),
    "quota": (errors.QuotaExceeded, "tenant {tenant!r} has spent its quota of {limit:.14g}"),
    "tenant_full": (
        errors.QueueFull,
        "tenant {tenant!r} is at its bound of {limit:.0f} waiting tasks in queue {queue!r}",
    ),
    "member_full": (
        errors.QueueFull,
        "member {member!r} of tenant {tenant!r} is at its bound of {limit:.0f} waiting tasks in "
        "queue {queue!r}",
    ),
    "queue_full": (
        errors.QueueFull,
        "queue {queue!r} (max_queued {limit:.0f}) has no more room for tenant {tenant!r}",
    ),
    "queue_bytes": (
        errors.QueueFull,
        "queue {queue!r} (max_queued_bytes {limit:.0f}) has no more room for tenant {tenant!r}",
    ),
    "overloaded": (
        errors.Overloaded,
        "the tasks of tenant {tenant!r} keep waiting past the target_wait of queue {queue!r}",
    ),
    "broker_full": (errors.Overloaded, "Redis has reached maxmemory, and takes no new work"),
    "cost": (
        errors.CostTooHigh,
        "a cost of {asked:.14g} can never pass: the burst or quota of tenant {tenant!r} is "
        "{limit:.14g}",
    ),
    "message_size": (
        errors.CostTooHigh,
        "a message of {asked:,.0f} bytes is past the limit of {limit:,.0f}; store the data "
        "elsewhere, and pass a reference",
    ),
}
# The text for work that is larger than a bound, by the bound's name.
_TOO_LARGE = {
    "tenant": (
        "{asked:,.0f} tasks at once can never fit: the max_queued of tenant {tenant!r} is "
        "{limit:,.0f}; send them in smaller parts"
    ),
    "member": (
        "{asked:,.0f} tasks at once can never fit: the member_max_queued of tenant {tenant!r} is "
        "{limit:,.0f}; send them in smaller parts"
    ),
    "members": (
        "{asked:,.0f} tasks at once can never fit: the max_queued of tenant {tenant!r} is "
        "{limit:,.0f}, and its last tenth is kept for small members; send them in smaller parts"
    ),
    "queue": (
        "{asked:,.0f} tasks at once can never fit: the max_queued of queue {queue!r} is "
        "{limit:,.0f}, and its last tenth is kept for small tenants; send them in smaller parts"
    ),
    "queue_bytes": (
        "{asked:,.0f} bytes at once can never fit: the max_queued_bytes of queue {queue!r} is "
        "{limit:,.0f}, and its last tenth is kept for small tenants; send less at a time"
    ),
}
_NO_ROOM_FOR_MEMBER = (
    "tenant {tenant!r} (max_queued {limit:.0f}) has no more room for member {member!r} in queue "
    "{queue!r}"
)
# It keeps no state, so forked processes do not all draw the same numbers.
_jitter = random.SystemRandom()
_MAX_JITTER_S = 30.0
# A longer wait is easier to read as a date.
_LONG_WAIT_S = 600


def with_jitter(wait_s: float) -> float:
    """The wait and a random extra, so that refused callers do not all come back at once."""
    return wait_s + min(wait_s, _MAX_JITTER_S) * _jitter.random()


def too_many_tokens(resource: str, asked: float, most: float) -> str:
    return (
        f"{asked:,.14g} tokens can never pass: resource {resource!r} has {most:,.14g} for a "
        "whole period; send less at a time"
    )


class Verdict(NamedTuple):
    """A refusal with its true wait. For "cost" and "message_size", `amount` is what was asked."""

    reason: str
    queue: str
    tenant: str
    wait_s: float | None = None
    limit: float | None = None
    amount: float | None = None
    window_s: float | None = None
    # When the wait ends, as Unix time by Redis's clock.
    retry_at_s: float | None = None
    # The bound that the work can never fit, if that is the cause.
    bound: str | None = None
    # The member that holds too much, if that is the cause.
    member: str | None = None
    # If only a shard's part of the queue's bound is full: the tasks or bytes that were asked, and
    # whether the tenant is small. Redis has not counted this refusal. See `room.py`.
    lacks: tuple[int, bool] | None = None

    @classmethod
    def parse(cls, reply: list[bytes]) -> Verdict:
        wait_ms, limit, amount, window_ms, retry_at_ms = (
            float(word) if word else None for word in reply[3:8]
        )
        wait_s, window_s, retry_at_s = (
            ms and ms / 1000 for ms in (wait_ms, window_ms, retry_at_ms)
        )
        names = reply[0].decode(), unescape(reply[1]), unescape(reply[2])
        bound, member = reply[8].decode() or None, unescape(reply[9]) or None
        lacks = (int(reply[10]), bool(reply[11])) if reply[10:] else None
        return cls(*names, wait_s, limit, amount, window_s, retry_at_s, bound, member, lacks)

    def to_error(self) -> errors.Refused:
        if self.bound and self.bound.startswith("tokens "):
            resource = unescape(self.bound.removeprefix("tokens "))
            text = too_many_tokens(resource, self.amount or 0, self.limit or 0)
            return errors.CostTooHigh(text, tenant=self.tenant, limit=self.limit)
        kind, text = _KINDS[self.reason]
        if self.bound:
            text = _TOO_LARGE[self.bound]
            if not self.limit:
                text = text.partition("; send")[0]  # No smaller part would fit either.
        elif self.member and self.reason == "tenant_full":
            text = _NO_ROOM_FOR_MEMBER
        retry_after = None if self.wait_s is None else with_jitter(self.wait_s)
        message = text.format(**self._asdict(), window=self.window_s, asked=self.amount)
        retry_at = None if self.retry_at_s is None else errors.utc_time(self.retry_at_s)
        if retry_at and retry_after and retry_after > _LONG_WAIT_S:
            message += f"; retry after {retry_at:%Y-%m-%d %H:%M:%S} UTC"
        elif retry_after is not None:
            message += f"; retry in {retry_after:.1f}s"
        return kind(
            message,
            reason=self.reason,
            tenant=self.tenant,
            retry_after=retry_after,
            limit=self.limit,
            remaining=None if retry_after is None else self.amount,
            window=self.window_s,
            exact_wait=self.wait_s,
            retry_at=retry_at,
        )


@dataclass
class _No:
    verdict: Verdict
    cost: float
    at: float
    streak: int


@dataclass
class _Uncounted:
    """Refusals that Redis has not counted yet, by queue, tenant and reason."""

    counts: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    lock: threading.Lock = field(default_factory=threading.Lock)


class RecentRefusals:
    """Refuses a tenant that keeps hitting its rate or quota without asking Redis every time."""

    # Short, so that a raised limit takes effect within a second.
    _REMEMBER_S = 0.5
    _STREAK = 8

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._last: dict[str, _No] = {}
        self._uncounted = PerProcess(_Uncounted)

    def clear(self) -> None:
        self._last = {}

    def note(self, tenant: str, cost: float, verdict: Verdict | None) -> None:
        last = self._last.pop(tenant, None)
        if verdict and verdict.reason in ("rate", "quota"):
            if len(self._last) >= 1000:
                self._last = {}
            self._last[tenant] = _No(
                verdict, cost, self._broker.now(), last.streak + 1 if last else 1
            )

    def recall(self, queue: str, tenant: str, cost: float) -> Verdict | None:
        last = self._last.get(tenant)
        if not last or last.streak < self._STREAK or cost != last.cost:
            return None
        passed_s, wait_s = self._broker.now() - last.at, last.verdict.wait_s or 0
        if not 0 <= passed_s < min(wait_s, self._REMEMBER_S):
            return None
        verdict = last.verdict._replace(queue=queue, wait_s=wait_s - passed_s)
        self._count_later(verdict)
        return verdict

    def _count_later(self, verdict: Verdict) -> None:
        """Adds a refusal that Redis has not counted to its counters, soon and in bulk."""
        uncounted = self._uncounted.get()
        with uncounted.lock:
            if not uncounted.counts:
                # Not a daemon, so that a short-lived producer's counts arrive too.
                timer = threading.Timer(self._REMEMBER_S / 2, self.flush)
                timer.daemon = False
                timer.start()
            uncounted.counts[verdict.queue, verdict.tenant, verdict.reason] += 1

    def flush(self) -> None:
        uncounted = self._uncounted.get()
        with uncounted.lock:
            counts, uncounted.counts = list(uncounted.counts.items()), Counter()
        by_shard: dict[Broker, list[str]] = {}
        for (queue, tenant, reason), count in counts:
            words = by_shard.setdefault(self._broker.of_tenant(tenant), [])
            words += escape(queue), escape(tenant), reason, str(count)
        for shard, words in by_shard.items():
            for start in range(0, len(words), 400):
                with contextlib.suppress(RedisError, OSError):
                    shard.run("count_refusals", *words[start : start + 400])
