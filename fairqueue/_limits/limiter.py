"""`fq.limiter`: the broker's rate algorithms, for any code."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

from redis import RedisError

from fairqueue._broker import limits
from fairqueue._broker.broker import Broker
from fairqueue._broker.fitness import UnfitServerError
from fairqueue._broker.limits import Meter, Reading
from fairqueue._broker.refusals import with_jitter
from fairqueue._errors import CostTooHigh, RateLimited
from fairqueue._policy import units

logger = logging.getLogger("fairqueue")
OnError = Literal["open", "closed", "local"]
# After a failure Redis is left alone this long, so that a slow one costs one timeout, not many.
_REST_S = 1.0
_REMEMBER_S = 0.5
_MAX_KEYS = 10_000


@dataclass(frozen=True)
class Decision:
    """Truthy when allowed. `retry_after` is 0 then, and else the wait with jitter, in seconds."""

    allowed: bool
    remaining: float
    retry_after: float

    def __bool__(self) -> bool:
        return self.allowed


@dataclass
class Reservation:
    """Cost that is spent already, and may be used after `delay` seconds."""

    delay: float
    _refund: Callable[[], object] | None = field(repr=False)

    def cancel(self) -> None:
        """Gives the cost back, once."""
        refund, self._refund = self._refund, None
        if refund:
            refund()

    async def acancel(self) -> None:
        await asyncio.to_thread(self.cancel)


class _LocalBuckets:
    """This process's share of the limit, for while Redis is down."""

    def __init__(self, meter: Meter, replicas: int) -> None:
        self._per_s = meter.rate.count / meter.rate.period_s / replicas
        self._burst = meter.burst / replicas
        self._buckets: dict[str, tuple[float, float]] = {}
        self._lock = threading.Lock()

    def spend(self, key: str, cost: float, patience_s: float | None, now_s: float) -> Reading:
        with self._lock:
            tokens, at_s = self._buckets.pop(key, (self._burst, now_s))
            tokens = min(self._burst, tokens + max(0, now_s - at_s) * self._per_s)
            wait_s = max(0, min(cost, self._burst) - tokens - 1e-9) / self._per_s
            spends = patience_s is None or wait_s <= patience_s
            if len(self._buckets) >= _MAX_KEYS:
                del self._buckets[next(iter(self._buckets))]
            tokens -= cost if spends else 0
            self._buckets[key] = tokens, now_s
        return Reading(spends, wait_s, max(0, tokens))


class Limiter:
    """One limit for each key, shared by every process that uses the same name."""

    def __init__(
        self,
        broker: Broker,
        meter: Meter,
        on_error: OnError,
        replicas: int,
        is_eager: Callable[[], bool],
    ) -> None:
        self._is_eager = is_eager
        self._broker, self._meter, self._on_error = broker, meter, on_error
        self._local = _LocalBuckets(meter, replicas)
        # By shard, so that one which is down leaves the others' keys limited.
        self._rests_until: dict[int, float] = {}
        self._client = broker.client
        # By key: the cost that was refused, when, and Redis's answer.
        self._refused: dict[str, tuple[float, float, Reading]] = {}

    def allow(self, key: units.TenantId = "", cost: units.Amount = 1) -> Decision:
        """Spends the cost if it can pass now."""
        cost = units.parse_cost(cost)
        text, now_s = self._check(key, cost), self._broker.now()
        if self._client is not self._broker.client:  # Another Redis has refused nothing.
            self._client, self._refused = self._broker.client, {}
        refused_cost, at_s, last = self._refused.get(text) or (None, 0, None)
        if last and cost == refused_cost and 0 <= now_s - at_s < min(last.wait_s, _REMEMBER_S):
            return Decision(False, last.remaining, with_jitter(last.wait_s - (now_s - at_s)))
        reading = self._spend(text, cost, 0)
        if len(self._refused) >= _MAX_KEYS:
            self._refused = {}
        if not reading.spent:
            self._refused[text] = cost, now_s, reading
        retry_after = 0 if reading.spent else with_jitter(reading.wait_s)
        return Decision(reading.spent, reading.remaining, retry_after)

    def reserve(
        self,
        key: units.TenantId = "",
        cost: units.Amount = 1,
        *,
        timeout: units.Duration | None = None,
    ) -> Reservation:
        """Spends the cost now, for use after a delay. Raises `RateLimited` past `timeout`."""
        cost = units.parse_cost(cost)
        text = self._check(key, cost)
        reading = self._spend(
            text, cost, None if timeout is None else units.parse_duration(timeout)
        )
        if not reading.spent:
            raise RateLimited(
                f"limiter {self._meter.name!r} has no room for {text!r} for {reading.wait_s:.3g}s",
                retry_after=with_jitter(reading.wait_s),
                exact_wait=reading.wait_s,
                limit=self._meter.rate.count,
                remaining=reading.remaining,
                window=self._meter.rate.period_s,
            )
        return Reservation(reading.wait_s, lambda: self._spend(text, -cost, None))

    def wait(
        self,
        key: units.TenantId = "",
        cost: units.Amount = 1,
        *,
        timeout: units.Duration | None = None,
    ) -> None:
        """Sleeps until the cost may pass. Raises `RateLimited` at once if that passes `timeout`."""
        reservation = self.reserve(key, cost, timeout=timeout)
        try:
            time.sleep(reservation.delay)
        except BaseException:
            reservation.cancel()
            raise

    async def aallow(self, key: units.TenantId = "", cost: units.Amount = 1) -> Decision:
        return await asyncio.to_thread(self.allow, key, cost)

    async def areserve(
        self,
        key: units.TenantId = "",
        cost: units.Amount = 1,
        *,
        timeout: units.Duration | None = None,
    ) -> Reservation:
        # Whichever comes last, the reservation or the caller's cancellation, gives the cost back.
        made: Future[Reservation] = Future()
        loop = asyncio.get_running_loop()

        def reserve() -> Reservation:
            reservation = self.reserve(key, cost, timeout=timeout)
            if made.set_running_or_notify_cancel():
                made.set_result(reservation)
            else:
                reservation.cancel()
            return reservation

        try:
            return await asyncio.to_thread(reserve)
        except asyncio.CancelledError:
            if not made.cancel():
                loop.run_in_executor(None, lambda: made.result().cancel())
            raise

    async def await_turn(
        self,
        key: units.TenantId = "",
        cost: units.Amount = 1,
        *,
        timeout: units.Duration | None = None,
    ) -> None:
        """The async form of `wait`."""
        reservation = await self.areserve(key, cost, timeout=timeout)
        try:
            await asyncio.sleep(reservation.delay)
        except asyncio.CancelledError:
            await asyncio.shield(reservation.acancel())
            raise

    def _check(self, key: units.TenantId, cost: float) -> str:
        if cost > self._meter.burst:
            raise CostTooHigh(
                f"a cost of {cost:g} can never pass: the burst of limiter {self._meter.name!r} "
                f"is {self._meter.burst:g}",
                limit=self._meter.burst,
            )
        return units.parse_tenant(key) or ""

    def _spend(self, key: str, cost: float, patience_s: float | None) -> Reading:
        self._refused.pop(key, None)
        if self._is_eager():
            return Reading(True, 0, self._meter.burst)
        shard = limits.home_of_key(self._broker, self._meter, key).number
        if time.monotonic() >= self._rests_until.get(shard, 0):
            try:
                return limits.spend(self._broker, self._meter, key, cost, patience_s)
            except UnfitServerError:
                raise  # No outage: it would last, and `on_error` would hide it for good.
            except (RedisError, OSError) as error:
                self._rests_until[shard] = time.monotonic() + _REST_S
                logger.warning(
                    "Limiter %r falls back to %r: %s", self._meter.name, self._on_error, error
                )
        if self._on_error == "local":
            return self._local.spend(key, cost, patience_s, self._broker.now())
        return Reading(True, 0, 0) if self._on_error == "open" else Reading(False, _REST_S, 0)
