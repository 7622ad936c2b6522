"""Pydantic's errors, reworded to name the key and what would be right."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

_RESERVATIONS = {"reserved_for_plans": "{ pro = 2 }", "reserved_for_tenants": "{ acme = 2 }"}


def did_you_mean(name: str, known: Iterable[str], noun: str) -> str:
    names = list(known)
    if close := difflib.get_close_matches(name.lower().replace("-", "_"), names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"the {noun} are: {', '.join(names)}" if names else f"there are no {noun}"


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if get_args(annotation):
        for part in get_args(annotation):
            yield from _models_in(part)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


def _tables(model: type[BaseModel], path: str = "") -> Iterator[tuple[str, type[BaseModel]]]:
    yield path, model
    for name, field in model.model_fields.items():
        named = ".NAME" if field.default_factory else ""
        for inner in _models_in(field.annotation):
            yield from _tables(inner, f"{path}.{name}{named}".lstrip("."))


def _unknown_key(root: type[BaseModel], location: Sequence[str], given: object) -> str:
    *table, key = location
    tables = dict(_tables(root))
    if len(table) > 1 and f"{table[0]}.NAME" in tables:
        table[1] = "NAME"
    homes = [path for path, model in tables.items() if key in model.model_fields]
    if homes:
        places = (f"under [{path}]" if path else "at the top, before any table" for path in homes)
        return f"this key belongs {' or '.join(places)}"
    known = tables[".".join(table)].model_fields
    if key.lower() in ("member", "members"):
        return (
            "members have no settings of their own; a tenant's or a plan's member_max_queued and "
            "member_max_running bound each of them"
        )
    if key.lower().startswith("reserv") and not _RESERVATIONS.keys() & known:
        ways = " or ".join(f"{name} = {example}" for name, example in _RESERVATIONS.items())
        return f"slots are reserved under [queues.NAME] in the policy, with {ways}"
    hint = did_you_mean(key, known, "keys here")
    if isinstance(given, dict) and table[1:] == ["NAME"] and not hint.startswith("did"):
        hint = f'a name with a dot needs quotes: [{table[0]}."{location[1]}.{key}"]'
    return f"unknown key; {hint}"


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    lines = {}
    for detail in error.errors():
        # A union adds the name of each of its members to the location.
        location = [str(part) for part in detail["loc"]]
        for at in (0, 2):
            if location[at : at + 2] in (["breaker", "bool"], ["breaker", "BreakerPolicy"]):
                del location[at + 1]
        kind, given = detail["type"], detail["input"]
        if kind == "extra_forbidden":
            problem = _unknown_key(root, location, given)
        elif kind == "value_error":
            problem = str(detail["ctx"]["error"])
        elif kind == "literal_error":
            problem = f"{given!r} is not a choice; write {detail['ctx']['expected']}"
        elif kind.startswith("bool"):
            problem = f"{given!r} is not a switch; write true or false"
        elif kind == "string_type":
            problem = f"{given!r} is not a name; write it in quotes"
        elif kind == "dict_type" and location[-1] in _RESERVATIONS:
            example = f"{location[-1]} = {_RESERVATIONS[location[-1]]}"
            problem = f"{given!r} is not a table of names and their slots; write {example}"
        elif kind == "dict_type" or (kind == "model_type" and len(location) == 2):
            problem = f"{given!r} is not a table; write [{location[0]}.NAME] and its keys below"
        elif kind == "model_type":
            problem = f"{given!r} is not a table; write [{'.'.join(location)}] and its keys below"
        else:
            problem = f"{given!r}: {detail['msg'].lower()}"
        key = ".".join(location)
        lines[key] = f"{key}: {problem}" if key else problem
    return "\n".join(lines.values())
