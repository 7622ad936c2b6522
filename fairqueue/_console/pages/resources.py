"""The list of resources, one resource with its keys, and one key."""

from __future__ import annotations

from typing import Any

from werkzeug.exceptions import NotFound

from fairqueue._broker import resource_figures
from fairqueue._broker import resources as overrides
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import Copy
from fairqueue._console.pages.settings import given, settings
from fairqueue._console.store import ROWS
from fairqueue._console.visit import Redirect, View, Visit, url
from fairqueue._console.words import sentence
from fairqueue._errors import PolicyError
from fairqueue._policy import units
from fairqueue._policy.model import ResourceOverride
from fairqueue.monitoring._obstacles import debt_of

_NOTABLE_KEYS = 10


def resources(visit: Visit) -> View:
    found = visit.store.stats().resources
    page = dict(list(found.items())[visit.start : visit.start + ROWS])
    return View("resources.html", {"resources": page, "total": len(found)})


def _keys(broker: Broker, name: str, start: int) -> dict[str, Any]:
    """A page of the busy keys. The first also has some that are stopped or overridden."""
    copies = resource_figures.busy_keys(broker, name, start, ROWS)
    overridden = overrides.some_overrides(broker, _NOTABLE_KEYS, name, most_pages=5).found
    if not start:
        copies += [*resource_figures.stopped_keys(broker, name, _NOTABLE_KEYS), *overridden]
    figures = resource_figures.of_keys(broker, sorted(set(copies)))
    return {
        "keys": {copy.key: it for copy, it in figures.items()},
        "overridden": {copy.key for copy in overridden},
    }


def _read_copy(broker: Broker, copy: Copy, start: int) -> dict[str, Any]:
    policy = broker.policy()._resource(copy.resource)
    layers = {
        "policy": given(policy),
        "override": overrides.read_override(broker, Copy(copy.resource)),
    }
    if copy.key:
        layers["key's override"] = overrides.read_override(broker, copy)
        (figures,), keys = resource_figures.of_copies(broker, [copy]), dict[str, Any]()
    else:
        figures = resource_figures.of_resource(broker, copy.resource)
        keys = _keys(broker, copy.resource, start)
    return keys | {
        "copy": copy,
        "now": figures,
        "policy": policy,
        "debt": debt_of(figures),
        "held": resource_figures.held_tenants(broker, copy, ROWS) if figures.held_tenants else [],
        "settings": settings(ResourceOverride, layers),
    }


def resource(visit: Visit) -> View | Redirect:
    store, name = visit.store, visit.required("name")
    try:
        store.broker.policy()._resource(name)
    except PolicyError as error:
        raise NotFound(sentence(str(error))) from None
    if typed := visit.query.get("q"):
        return Redirect(url("resource", name=name, key=units.read_key(typed)))
    copy = Copy(name, units.parse_key(visit.query.get("key")))
    values = store.shared((copy, visit.start), lambda: _read_copy(store.broker, copy, visit.start))
    return View("resource.html", values)
