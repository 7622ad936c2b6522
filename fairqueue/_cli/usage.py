"""`fairqueue usage`. Each format is a generator of lines, so none holds more than one tenant."""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from typing import Literal

import click

from fairqueue._broker import admin, policies
from fairqueue._broker import usage as stored
from fairqueue._broker.usage import Usage, UsageTotals
from fairqueue._cli.common import Failure, fair_queue_for_reading, json_option, valid_tenant, warn
from fairqueue._cli.spreadsheet import text_field
from fairqueue._policy.model import Policy, TenantPolicy
from fairqueue.monitoring._words import counted, printable

_FIGURES = tuple(UsageTotals.model_fields)
# Widths are fixed and the name comes last, since a row is printed before the next is known.
_ROW = "{:>11} {:>14} {:>14} {:>9} {:>11}  {}"
_NONE_IS_KEPT = "No usage is kept, since the policy has keep_usage = 0. Set it to a number of days."

_Tenants = Iterable[tuple[str, UsageTotals]]


def _month(text: str) -> date | Literal["last"]:
    if text.lower() == "last":
        return "last"  # Redis's clock says which that is.
    if not re.fullmatch(r"[1-9][0-9]{3}-(0?[1-9]|1[0-2])", text):
        raise ValueError(f"{text!r} is not a year and a month, such as 2026-12, or 'last'.")
    return date(int(text[:4]), int(text[5:]), 1)


def _days_to_show(policy: Policy, today: date, month: date) -> tuple[date, date]:
    """The month's first and last day that can have figures. It tells the user of any lost."""
    if month > today:
        raise Failure(f"{month:%Y-%m} has not begun: today is {today} in UTC.")
    first, last = stored.kept_days_of(policy, today, month)
    if not policy.keep_usage:
        warn(_NONE_IS_KEPT)
        return month, last
    why = f"keep_usage is {counted(policy.keep_usage, 'day')}, which reaches back to {first}"
    if first > last:
        raise Failure(f"The usage of {month:%Y-%m} is no longer kept: {why}.")
    if first > month:
        warn(f"This is only part of {month:%Y-%m}: {why}.")
    return first, last


def _number(value: float, form: str) -> str:
    """With no exponent, and no zeros at the end. `form` has at least one decimal place."""
    return format(value, form).rstrip("0").removesuffix(".")


def _amount(value: float) -> str:
    return _number(value, ",.3f")


def _table_heading(last_column: str) -> str:
    return _ROW.format(*map(str.upper, _FIGURES), last_column)


def _table_row(totals: UsageTotals, name: object) -> str:
    return _ROW.format(*(_amount(getattr(totals, figure)) for figure in _FIGURES), name)


def _csv_row(totals: UsageTotals, tenant: str, *days: date) -> str:
    figures = (_number(getattr(totals, figure), ".9f") for figure in _FIGURES)
    return ",".join((text_field(tenant), *map(str, days), *figures))


def _tenants_as_table(tenants: _Tenants, first: date, last: date) -> Iterator[str]:
    count, sums = 0, Counter[str]()
    for count, (tenant, totals) in enumerate(tenants, 1):
        if count == 1:
            yield f"Usage from {first} to {last}, in UTC"
            yield _table_heading("TENANT")
        sums.update(dict(totals))
        yield _table_row(totals, tenant)
    if count:
        yield ""
        yield _table_row(UsageTotals(**sums), f"in all, for {counted(count, 'tenant')}")
    else:
        yield f"No tenant used anything from {first} to {last}."


def _tenants_as_csv(tenants: _Tenants, first: date, last: date) -> Iterator[str]:
    yield ",".join(("tenant", "since", "until", *_FIGURES))
    for tenant, totals in tenants:
        yield _csv_row(totals, tenant, first, last)


def _tenants_as_json(tenants: _Tenants, first: date, last: date) -> Iterator[str]:
    yield f'{{"since": "{first}", "until": "{last}", "tenants": ['
    # Each row waits for the next, since the last takes no comma.
    row = None
    for tenant, totals in tenants:
        if row:
            yield f"{row},"
        row = json.dumps({"tenant": tenant, **dict(totals)})
    if row:
        yield row
    yield "]}"


def _allowance(found: Usage, settings: TenantPolicy) -> Iterator[str]:
    yield f"Tenant {found.tenant!r}"
    if quota := found.quota:
        yield (
            f"Quota now: {_amount(quota.used)} of {_amount(quota.limit)} used, and "
            f"{_amount(quota.remaining)} left until {quota.resets_at:%Y-%m-%d %H:%M} UTC"
        )
    else:
        yield "Quota: unlimited"
    if rate := found.rate:
        yield f"Rate now: {_amount(rate.remaining)} left, at {settings.rate}"
    else:
        yield "Rate: unlimited"


def _days_as_table(found: Usage) -> Iterator[str]:
    yield ""
    if not found.days:
        yield f"It used nothing from {found.since} to {found.until}."
        return
    yield f"Usage from {found.since} to {found.until}, in UTC"
    yield _table_heading("DAY")
    for day, totals in found.days.items():
        yield _table_row(totals, day)
    yield _table_row(found, "in all")


def _days_as_csv(found: Usage) -> Iterator[str]:
    yield ",".join(("tenant", "day", *_FIGURES))
    for day, totals in found.days.items():
        yield _csv_row(totals, found.tenant, day)


def _days_as_json(found: Usage) -> str:
    # pydantic cannot write an id that has a lone surrogate.
    return json.dumps({"tenant": found.tenant} | found.model_dump(mode="json", exclude={"tenant"}))


def _print(lines: Iterable[str], *, is_data: bool) -> None:
    """Data is UTF-8 in any locale, and keeps its control characters unless a terminal gets it."""
    # Not `click.echo`, which flushes each line, and cuts what looks like a colour out of an id.
    is_exact = is_data and not sys.stdout.isatty()
    encoding = "utf-8" if is_exact else sys.stdout.encoding
    sys.stdout.flush()
    try:
        for line in lines:
            text = line if is_exact else printable(line)
            sys.stdout.buffer.write(f"{text}\n".encode(encoding, "backslashreplace"))
    finally:
        # Here click ends quietly on a closed pipe. At exit, Python would complain of it.
        sys.stdout.buffer.flush()


@click.command()
@click.argument("tenant", type=valid_tenant, required=False)
@click.option("--month", type=_month, metavar="YYYY-MM|last", help="In UTC.  [default: this month]")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def usage(
    tenant: str | None, month: date | Literal["last"] | None, as_csv: bool, as_json: bool
) -> None:
    """Show what each tenant used in a month, or one tenant's quota, rate and days."""
    if as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    broker = fair_queue_for_reading()._broker
    policy = broker.policy()
    # One tenant still has its quota and its rate to show.
    if not policy.keep_usage and (tenant is None or as_csv):
        raise Failure(_NONE_IS_KEPT)
    today = stored.today_of(broker)
    if month == "last":
        month = (today.replace(day=1) - timedelta(days=1)).replace(day=1)
    first, last = _days_to_show(policy, today, month or today.replace(day=1))
    lines: Iterable[str]
    if tenant is None:
        write = _tenants_as_csv if as_csv else _tenants_as_json if as_json else _tenants_as_table
        lines = write(stored.of_month(broker, first), first, last)
    else:
        # With no day kept there is only the allowance to read, and the user has been warned.
        period = (first, last) if policy.keep_usage else (None, None)
        found = stored.read(broker, tenant, *period).model_copy(
            update={"since": first, "until": last}
        )
        if as_csv:
            lines = _days_as_csv(found)
        elif as_json:
            lines = [_days_as_json(found)]
        else:
            override = admin.read_override(broker, tenant).layer
            settings = policy._tenant(
                tenant, override, policies.last_plans(broker.of_tenant(tenant))
            )
            days = _days_as_table(found) if policy.keep_usage else ()
            lines = [*_allowance(found, settings), *days]
    _print(lines, is_data=as_csv or as_json)
