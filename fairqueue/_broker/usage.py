"""What tenants have used, by UTC day. `lua/records/usage.lua` has the stored form."""

from __future__ import annotations

import heapq
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta, timezone
from typing import Any

from pydantic import BaseModel, ConfigDict, PrivateAttr

from fairqueue._broker import senders
from fairqueue._broker.asking import ask_all, time_ms
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape_once, unescape
from fairqueue._errors import rate_limit_fields, utc_time
from fairqueue._policy.model import Policy
from fairqueue._policy.units import Quota, Rate

logger = logging.getLogger("fairqueue")
_EPOCH, _DAY = date(1970, 1, 1), timedelta(1)
_TENANTS_A_PAGE, _TENANTS_A_CALL = 500, 25


class _Figures(BaseModel):
    model_config = ConfigDict(frozen=True)


class UsageTotals(_Figures):
    # Those accepted, without retries.
    tasks: int = 0
    # Net of settling and refunds.
    cost: float = 0
    worker_seconds: float = 0
    failed: int = 0
    refused: int = 0


class QuotaUsage(_Figures):
    limit: float
    used: float
    remaining: float
    resets_at: datetime


class RateUsage(_Figures):
    limit: float
    remaining: float


class Usage(UsageTotals):
    """A tenant's totals from `since` to `until`, both included, and what it has left now."""

    tenant: str
    since: date
    until: date
    quota: QuotaUsage | None
    rate: RateUsage | None
    # Only the days on which it used anything, in order.
    days: dict[date, UsageTotals]
    _headers: dict[str, str] = PrivateAttr(default_factory=dict)

    def headers(self) -> dict[str, str]:
        """The IETF draft's `RateLimit` fields, for its rate and its quota."""
        return dict(self._headers)


def first_of_next_month(day: date) -> date:
    return (day.replace(day=28) + 4 * _DAY).replace(day=1)


def _day_of(given: date, name: str, *, is_end: bool) -> date:
    if not isinstance(given, date):
        raise TypeError(f"{name} is a date or a datetime, not {given!r}")
    if not isinstance(given, datetime):
        return given
    if given.utcoffset() is None:
        raise ValueError(f"a datetime for {name} needs a time zone: datetime.now(timezone.utc)")
    # A moment that ends a period is not in it.
    return (given.astimezone(timezone.utc) - timedelta(microseconds=is_end)).date()


def period_of(today: date, since: date | None, until: date | None) -> tuple[date, date]:
    """The first and the last day. It is this month by default."""
    last = today if until is None else _day_of(until, "until", is_end=True)
    first = last.replace(day=1) if since is None else _day_of(since, "since", is_end=False)
    if first > last and until is not None:
        raise ValueError(f"since ({since}) is after until ({until})")
    return first, last


def today_of(broker: Broker) -> date:
    return utc_time(time_ms(broker) / 1000).date()


def first_kept_day(policy: Policy, today: date) -> date:
    return today - policy.keep_usage * _DAY if policy.keep_usage else today + _DAY


def _kept_period(
    policy: Policy, today: date, since: date | None, until: date | None
) -> tuple[date, date]:
    """People bill from a period that they name, so its lost days must not pass for idle ones."""
    (first, last), kept_from = period_of(today, since, until), first_kept_day(policy, today)
    is_named = since is not None or until is not None
    if not policy.keep_usage:
        if is_named:
            logger.warning("The usage since %s reads as 0: the policy has keep_usage = 0", first)
        return first, last
    # Not an error, or a page that asks since an account began would fail once that is old enough.
    if is_named and first < kept_from:
        logger.warning(
            "The usage of %s is no longer kept: with keep_usage = %s, the first kept day is %s",
            *(first, policy.keep_usage, kept_from),
        )
    return max(first, kept_from), last


def kept_days_of(policy: Policy, today: date, day: date) -> tuple[date, date]:
    """The first and the last, of that day's month so far. With none, the first is the later."""
    first = max(day.replace(day=1), first_kept_day(policy, today))
    return first, min(first_of_next_month(day) - _DAY, today)


def _months(first: date, last: date) -> Iterator[int]:
    """Each by the number of its first day."""
    while first <= last:
        yield (first.replace(day=1) - _EPOCH).days
        first = first_of_next_month(first)


def _by_day(
    month: int, stored: Sequence[bytes], first: date, last: date
) -> dict[date, Counter[str]]:
    days: dict[date, Counter[str]] = defaultdict(Counter)
    for field, value in zip(stored[::2], stored[1::2], strict=True):
        day = _EPOCH + (month + int(field[:-1])) * _DAY
        if first <= day <= last:
            days[day][chr(field[-1])] = float(value)  # type: ignore[assignment]
    return days


def _totals(days: Iterable[Counter[str]]) -> UsageTotals:
    sums: Counter[str] = Counter()
    for day in days:
        sums.update(day)
    return UsageTotals(
        tasks=sums["t"],
        cost=round(sums["t"] + sums["c"], 9) + 0,
        worker_seconds=sums["w"] / 1e6,
        failed=sums["f"],
        refused=sums["r"],
    )


def _usage(
    tenant: str, period: tuple[date, date], days: dict[date, Counter[str]], meters: dict[str, Any]
) -> Usage:
    """`meters` is as `lua/scripts/allowance.lua` gives them."""
    rate, quota = meters.get("rate"), meters.get("quota")
    usage = Usage(
        **dict(_totals(days.values())),
        tenant=tenant,
        since=period[0],
        until=period[1],
        quota=quota
        and QuotaUsage(
            limit=quota["limit"],
            used=round(quota["limit"] - quota["left"], 6),
            remaining=max(0, round(quota["left"], 6)),
            resets_at=utc_time((meters["now"] + quota["full_in"]) / 1000),
        ),
        rate=rate and RateUsage(limit=rate["limit"], remaining=max(0, round(rate["left"], 6))),
        days={day: _totals([days[day]]) for day in sorted(days)},
    )
    fields = [
        rate_limit_fields(name, it["limit"], it["window"] / 1000, it["left"], it["full_in"] / 1000)
        for name, it in (("rate", rate), ("quota", quota))
        if it
    ]
    usage._headers = {key: ", ".join(one[key] for one in fields) for one in fields for key in one}
    return usage


def read(broker: Broker, tenant: str, since: date | None, until: date | None) -> Usage:
    broker = broker.of_tenant(tenant)
    meters = json.loads(broker.run("allowance", name := escape_once(tenant)))
    today = utc_time(meters["now"] / 1000).date()
    period = _kept_period(broker.policy(), today, since, until)
    first, last = max(period[0], first_kept_day(broker.policy(), today)), min(period[1], today)
    months = list(_months(first, last))
    _, *stored = broker.read(*(("HGETALL", broker.keys.usage(month, name)) for month in months))
    days = {}
    for month, fields in zip(months, stored, strict=True):
        days.update(_by_day(month, fields, first, last))
    return _usage(tenant, period, days, meters)


def of_unused(policy: Policy, tenant: str, since: date | None, until: date | None) -> Usage:
    """What a tenant that has used nothing has, without asking Redis."""
    now, settings = datetime.now(timezone.utc), policy._tenant(tenant)
    meters: dict[str, Any] = {"now": now.timestamp() * 1000}
    if isinstance(rate := settings.rate, Rate):
        meters["rate"] = _full(rate.count, rate.period_s, 0)
    if isinstance(quota := settings.quota, Quota):
        starts, ends = _period_around(now, quota)
        meters["quota"] = _full(quota.count, ends - starts, ends - now.timestamp())
    return _usage(tenant, _kept_period(policy, now.date(), since, until), {}, meters)


def _full(limit: float, window_s: float, full_in_s: float) -> dict[str, float]:
    return {"limit": limit, "left": limit, "window": window_s * 1000, "full_in": full_in_s * 1000}


def _period_around(now: datetime, quota: Quota) -> tuple[float, float]:
    if quota.period == "month":
        first, following = now.date().replace(day=1), first_of_next_month(now.date())
        return (first - _EPOCH).total_seconds(), (following - _EPOCH).total_seconds()
    length_s = 3600 if quota.period == "hour" else 86400
    starts = now.timestamp() // length_s * length_s
    return starts, starts + length_s


def _tenants_of(broker: Broker, month: int) -> Iterator[list[str]]:
    """Their escaped ids, in order and a few at a time."""
    key, start = broker.keys.usage(month), "-"
    while page := broker.read(("ZRANGEBYLEX", key, start, "+", "LIMIT", 0, _TENANTS_A_PAGE))[1]:
        for at in range(0, len(page), _TENANTS_A_CALL):
            yield [name.decode() for name in page[at : at + _TENANTS_A_CALL]]
        start = f"({page[-1].decode()}"


def _of_shard(shard: Broker, first: date, last: date) -> Iterator[tuple[str, UsageTotals]]:
    """By escaped id, in order."""
    for month in _months(first, last):
        for names in _tenants_of(shard, month):
            _, *stored = shard.read(*(("HGETALL", shard.keys.usage(month, one)) for one in names))
            for name, fields in zip(names, stored, strict=True):
                if days := _by_day(month, fields, first, last):
                    yield name, _totals(days.values())


def of_month(broker: Broker, day: date) -> Iterator[tuple[str, UsageTotals]]:
    """Each tenant's totals for the kept days of that day's month, in constant memory.

    People bill from it, so a shard that is down is an error, and before the first row.
    """
    now_ms = max(ask_all(broker, time_ms))
    first, last = kept_days_of(broker.policy(), utc_time(now_ms / 1000).date(), day)
    rows = heapq.merge(*(_of_shard(shard, first, last) for shard in broker.shards))
    return ((unescape(name), totals) for name, totals in rows)


def refund(broker: Broker, tenant: str, cost: float) -> None:
    sender = senders.take()
    broker.of_tenant(tenant).run("refund", sender.name, sender.seq, escape_once(tenant), cost)
    senders.give_back(sender)
