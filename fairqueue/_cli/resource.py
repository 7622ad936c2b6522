"""`fairqueue resource show`, `set` and `reset`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import click

from fairqueue._broker import resource_figures, resources
from fairqueue._broker.asking import Survey, shards_down
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import Copy
from fairqueue._broker.stats import CopyStats, ResourceStats
from fairqueue._cli import tables
from fairqueue._cli.common import (
    Count,
    as_pairs,
    fair_queue,
    fair_queue_for_reading,
    flags_for,
    given_keys,
    json_option,
    note_change,
    print_json,
    warn,
)
from fairqueue._policy import units
from fairqueue._policy.fields import UNLIMITED
from fairqueue._policy.model import ResourceOverride, parse_resource_override
from fairqueue.monitoring import _shards
from fairqueue.monitoring._obstacles import _command, debt_of, name_of
from fairqueue.monitoring._words import counted

_SHOWN, _MOST_SHOWN = 10, 1000
_ADAPTIVE_KEYS = {"adaptive", "min_limit", "max_limit", "slow"}
_DURATIONS = {"max_pushback", "slow", "window", "cooldown"}


def _valid_key(text: str) -> str:
    # An empty shell variable must not widen a change to the whole resource.
    if (parsed := units.read_key(text)) is None:
        raise ValueError("a key cannot be empty; leave --key out for the whole resource")
    return parsed


_key_option = click.option(
    "--key", type=_valid_key, metavar="KEY", help="One key's copy, and not the whole resource."
)


def _value(value: object, setting: str = "") -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_value(it, key)}" for key, it in value.items())
    if setting in _DURATIONS and isinstance(value, int | float):
        size, unit = (1, "s") if value % 60 else (60, "m") if value % 3600 else (3600, "h")
        return f"{value / size:.14g}{unit}"
    if isinstance(value, bool | list):
        return json.dumps(value)
    return f"{value:.14g}" if isinstance(value, float) else str(value)


def _pairs(override: dict[str, Any], prefix: str = "") -> str:
    """As `resource set` takes them."""
    return " ".join(
        _pairs(it, f"{key}.") if isinstance(it, dict) else f"{prefix}{key}={_value(it, key)}"
        for key, it in override.items()
    )


def _settings(broker: Broker, copy: Copy) -> dict[str, tuple[Any, str]]:
    """Each setting's value, and where that is from."""
    policy = broker.policy()._resource(copy.resource)
    unused = set() if policy.adaptive else _ADAPTIVE_KEYS
    layers = {
        "policy": policy.model_dump(mode="json", exclude_none=True, exclude=unused),
        "override": resources.read_override(broker, Copy(copy.resource)),
        "key's override": resources.read_override(broker, copy) if copy.key else {},
    }
    return {key: (it, source) for source, layer in layers.items() for key, it in layer.items()}


def _periods(broker: Broker, copy: Copy) -> dict[str, float]:
    """Of its rates, as they were written."""
    rates = {
        key: it for key, (it, _) in _settings(broker, copy).items() if key in ("rate", "tokens")
    }
    return {key: units.parse_rate(it).period_s for key, it in rates.items() if it != UNLIMITED}


def _title(copy: Copy) -> str:
    name = name_of(copy)
    return name[0].upper() + name[1:]


def _print_debts(found: Mapping[Copy, CopyStats]) -> None:
    lines = [f"{_title(copy)} {debt}." for copy, it in found.items() if (debt := debt_of(it))]
    if lines:
        click.echo("\n".join(["", *lines]))


def _print_overrides(overrides: resources.Overrides) -> None:
    rows = [
        (copy.resource, copy.key or "-", _value(given))
        for copy, given in sorted(overrides.found.items(), key=lambda row: row[0].name)
    ]
    if rows:
        click.echo()
        tables.console().print(tables.table("RESOURCE KEY OVERRIDE", rows, words=(0, 1, 2)))
    if not overrides.is_all:
        click.echo("There may be more overrides: raise --keys, or name one with --key.")


def _listed(overrides: resources.Overrides) -> dict[str, Any]:
    found = [copy._asdict() | {"override": given} for copy, given in overrides.found.items()]
    return {"overrides": found, "more_overrides": not overrides.is_all}


def _print_all(broker: Broker, most: int, as_json: bool) -> None:
    found = resource_figures.of_resources(Survey(broker))
    overrides = resources.some_overrides(broker, most)
    overrides.found.update(
        (Copy(name), given)
        for name in found
        if (given := resources.read_override(broker, Copy(name)))
    )
    if as_json:
        figures = {name: resource.model_dump() for name, resource in found.items()}
        print_json({"resources": figures} | _listed(overrides))
        return
    table = tables.resources(found, {name: _periods(broker, Copy(name)) for name in found})
    tables.console().print(table if broker.policy().resources else "The policy has no resource.")
    _print_debts({Copy(name): figures for name, figures in found.items()})
    _print_overrides(overrides)


def _notable_keys(
    broker: Broker, name: str, most: int, overrides: resources.Overrides
) -> dict[str, CopyStats]:
    stopped = resource_figures.stopped_keys(broker, name, most)
    busiest = resource_figures.busiest_keys(broker, name, most)
    copies = list(dict.fromkeys([*stopped, *busiest, *overrides.found]))
    return {str(copy.key): it for copy, it in resource_figures.of_keys(broker, copies).items()}


def _print_one(broker: Broker, copy: Copy, most: int = 0, as_json: bool = False) -> None:
    """A resource comes with up to `most` keys of each notable kind."""
    settings, name = _settings(broker, copy), copy.resource
    overrides = resources.Overrides({}, is_all=True)
    keys: dict[str, CopyStats] = {}
    if copy.key:
        (figures,) = resource_figures.of_copies(broker, [copy])
    else:
        figures = resource_figures.of_resource(broker, name)
    if most and not copy.key:
        overrides = resources.some_overrides(broker, most, of_resource=name)
        keys = _notable_keys(broker, name, most, overrides)
    held = resource_figures.held_tenants(broker, copy, most) if figures.held_tenants else []
    if as_json:
        found = copy._asdict() | {
            "override": resources.read_override(broker, copy),
            "settings": {key: value for key, (value, _) in settings.items()},
            "figures": figures.model_dump(),
            "held_tenants": held,
        }
        if not copy.key:
            found |= {"keys": {key: it.model_dump() for key, it in keys.items()}}
            found |= _listed(overrides)
        print_json(found)
        return
    console = tables.console()
    click.echo(_title(copy))
    rows = ((key, _value(value, key), source) for key, (value, source) in settings.items())
    console.print(tables.table("SETTING VALUE FROM", rows, words=(0, 1, 2)), "", sep="\n")
    if isinstance(figures, ResourceStats):
        console.print(tables.resources({name: figures}, {name: _periods(broker, copy)}))
    else:
        keys = {str(copy.key): figures}
    if keys:
        if not copy.key:
            click.echo()
        paced = (key for key, it in keys.items() if it.rate or it.tokens)
        periods = {key: _periods(broker, Copy(name, key)) for key in paced}
        console.print(tables.copies("KEY", keys, periods))
    _print_debts({copy: figures} | {Copy(name, key): it for key, it in keys.items()})
    _print_overrides(overrides)
    if held:
        names = ", ".join(map(repr, held)) + (", ..." if figures.held_tenants > len(held) else "")
        click.echo(f"\nIt holds back {counted(figures.held_tenants, 'tenant')} alone: {names}")


@click.group()
def resource() -> None:
    """Show or override a resource or one of its keys, for the whole fleet."""


@resource.command()
@click.argument("name", required=False)
@_key_option
@click.option(
    "--keys",
    "most",
    type=Count(0),
    metavar="N",
    help="How many of the stopped, the busiest and the overridden keys to list, up to 1000.  "
    "[default: 10, or 1000 with --json]",
)
@json_option
def show(name: str | None, key: str | None, most: int | None, as_json: bool) -> None:
    """Show every resource and override, one resource with its keys, or one key."""
    if key and name is None:
        raise click.UsageError("Name the key's resource: fairqueue resource show NAME --key KEY")
    broker = fair_queue_for_reading()._broker
    most = min(_MOST_SHOWN, most if most is not None else _MOST_SHOWN if as_json else _SHOWN)
    if outage := _shards.outage(len(broker.shards), shards_down(broker)):
        warn(outage)
    if name is None:
        _print_all(broker, most, as_json)
    else:
        _print_one(broker, Copy(name, key), most, as_json)


def _with_breaker_table(keys: dict[str, Any], in_force: object) -> dict[str, Any]:
    """Turns breaker.cooldown=5s into a table, which keeps the breaker's other keys."""
    dotted = {key: it for key, it in keys.items() if key.startswith("breaker.")}
    if not dotted:
        return keys
    kept = {k: v for k, v in in_force.items() if k != "errors"} if type(in_force) is dict else {}
    table = kept | {key.removeprefix("breaker."): it for key, it in dotted.items()}
    others = {key: it for key, it in keys.items() if key not in dotted}
    return others | {"breaker": {key: it for key, it in table.items() if it is not None}}


@resource.command("set")
@click.argument("name")
@_key_option
@click.argument("pairs", metavar="[SETTING=VALUE]...", nargs=-1)
def set_keys(name: str, key: str | None, pairs: tuple[str, ...], **options: str | None) -> None:
    """Override settings, also for work that is already queued.

    Give each as limit=4 or as --limit 4. An empty value removes that setting's override.
    """
    given = given_keys(pairs, options, example="limit=4", noun="setting")
    if "key" in given:
        raise click.UsageError("key is not a setting. For one key's copy, write --key KEY limit=4.")
    broker, copy = fair_queue()._broker, Copy(name, key)
    keys = _with_breaker_table(given, _settings(broker, copy)["breaker"][0])
    parse_resource_override(keys)  # So that no setting is taken for an argument's name.
    fair_queue().set_resource(name, key, **keys)
    note_change(f"Set {as_pairs(given)} for {name_of(copy)}")
    _print_one(broker, copy)


set_keys.params += flags_for(ResourceOverride)


@resource.command()
@click.argument("name")
@_key_option
def reset(name: str, key: str | None) -> None:
    """Remove the override, and clear any pushback, slowed rate and open breaker.

    Without --key it clears those of every key too, but the keys' own overrides stay.
    """
    broker, copy = fair_queue()._broker, Copy(name, key)
    removed = resources.read_override(broker, copy)
    if name not in broker.policy().resources and removed:
        resources.reset(broker, copy)
        note_change(f"Reset {name_of(copy)}")
        click.echo(f"Removed the override of {name_of(copy)}, which the policy no longer has.")
        click.echo(f"It was: {_pairs(removed)}")
        return
    fair_queue().reset_resource(name, key)
    note_change(f"Reset {name_of(copy)}")
    if removed:
        again = _command("set", copy, f" {_pairs(removed)}")
        click.echo(f"Removed the override of {name_of(copy)}. To set it again: {again}\n")
    _print_one(broker, copy)
