"""`fairqueue tenant set`, `reset` and `show`."""

from __future__ import annotations

from typing import Any

import click

from fairqueue._app import FairQueue
from fairqueue._broker import admin, inspector, policies
from fairqueue._cli import tables
from fairqueue._cli.common import (
    as_pairs,
    fair_queue,
    fair_queue_for_reading,
    flags_for,
    given_keys,
    json_option,
    note_change,
    print_json,
    valid_tenant,
)
from fairqueue._policy.model import TenantPolicy, parse_override


def _describe(
    fq: FairQueue, tenant_id: str, override: admin.Override, last_plans: dict[str, TenantPolicy]
) -> dict[str, Any]:
    settings = fq._broker.policy()._tenant(tenant_id, override.layer, last_plans)
    return {
        "tenant": tenant_id,
        "paused": override.paused,
        "override": override.layer.model_dump(mode="json", exclude_none=True),
        "settings": settings.model_dump(mode="json", exclude_none=True),
    }


def _value(key: str, value: object) -> str:
    unit = "s" if key == "alert_age" else ""
    return f"{value:.14g}{unit}" if isinstance(value, float) else str(value)


def _print_one(fq: FairQueue, tenant_id: str, as_json: bool = False) -> None:
    override = admin.read_override(fq._broker, tenant_id)
    found = _describe(fq, tenant_id, override, policies.last_plans(fq._broker.of_tenant(tenant_id)))
    if as_json:
        print_json(found)
        return
    rows = (
        (key, _value(key, value), "override" if key in found["override"] else "policy")
        for key, value in found["settings"].items()
    )
    click.echo(f"Tenant {tenant_id!r}{' is paused' if found['paused'] else ''}")
    tables.console().print(tables.table("KEY VALUE FROM", rows, words=(0, 1, 2)))


def _print_all(fq: FairQueue, as_json: bool) -> None:
    last_plans = policies.last_plans(fq._broker)
    found = [_describe(fq, *row, last_plans) for row in inspector.overrides(fq._broker).items()]
    if as_json:
        print_json(found)
    elif not found:
        click.echo("No tenant has an override or is paused.")
    else:
        rows = (
            (
                one["tenant"],
                " ".join(f"{key}={_value(key, value)}" for key, value in one["override"].items()),
                "paused" if one["paused"] else "",
            )
            for one in found
        )
        tables.console().print(tables.table("TENANT OVERRIDE STATE", rows, words=(0, 1)))


@click.group()
def tenant() -> None:
    """Show or override a tenant's settings, for the whole fleet."""


@tenant.command("set")
@click.argument("tenant_id", metavar="TENANT", type=valid_tenant)
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
def set_keys(tenant_id: str, pairs: tuple[str, ...], **options: str | None) -> None:
    """Override keys, also for work that is already queued.

    Give each as weight=4 or as --weight 4. An empty value removes that key's override.
    """
    keys, fq = given_keys(pairs, options, example="weight=4"), fair_queue()
    parse_override(fq._broker.policy(), keys)  # So that no key is taken for an argument's name.
    fq.set_tenant(tenant_id, **keys)
    note_change(f"Set {as_pairs(keys)} for tenant {tenant_id!r}")
    _print_one(fq, tenant_id)


set_keys.params += flags_for(TenantPolicy)


@tenant.command()
@click.argument("tenant_id", metavar="TENANT", type=valid_tenant)
def reset(tenant_id: str) -> None:
    """Return a tenant to what the policy says. A pause stays."""
    fq = fair_queue()
    fq.reset_tenant(tenant_id)
    note_change(f"Reset tenant {tenant_id!r}")
    _print_one(fq, tenant_id)


@tenant.command()
@click.argument("tenant_id", metavar="[TENANT]", type=valid_tenant, required=False)
@json_option
def show(tenant_id: str | None, as_json: bool) -> None:
    """Show a tenant's settings, or list every override and pause."""
    if tenant_id is None:
        _print_all(fair_queue_for_reading(), as_json)
    else:
        _print_one(fair_queue_for_reading(), tenant_id, as_json)
