"""Reads what a task's keywords name from the arguments of a call."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kombu.utils import json as kombu_json

from fairqueue._policy.explain import did_you_mean

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
# It takes the task's own arguments.
Reader = Callable[..., object]
# With `pydantic=True`: turns a call's (args, kwargs) into those that the task gets.
ToModels = Callable[[Args, Kwargs], tuple[Args, Kwargs]]


def arguments_in(body: Any) -> tuple[Args, Kwargs]:
    """From a message's decoded body, in either protocol."""
    if isinstance(body, dict):
        return body.get("args") or (), body.get("kwargs") or {}
    return body[0], body[1]


def argument_reader(signature: inspect.Signature, name: str) -> Reader:
    parameters = signature.parameters
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    if name not in named and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        raise ValueError(f"{name!r} names no argument; {did_you_mean(name, named, 'arguments')}")
    positional = [n for n, p in named.items() if p.kind is not p.KEYWORD_ONLY]
    index = positional.index(name) if name in positional else None
    default = named[name].default if name in named else None

    def read(*args: object, **kwargs: object) -> object:
        if index is not None and index < len(args):
            return args[index]
        return kwargs.get(name, None if default is inspect.Parameter.empty else default)

    return read


def key_reader(signature: inspect.Signature, value: object) -> Reader:
    """From an argument's name, a tuple of names, or a callable."""
    if isinstance(value, str):
        return argument_reader(signature, value)
    if callable(value):
        return value
    if not (value and isinstance(value, tuple | list) and all(isinstance(n, str) for n in value)):
        raise TypeError(f"give an argument's name, a tuple of names or a callable, not {value!r}")
    readers = [argument_reader(signature, name) for name in value]
    return lambda *args, **kwargs: tuple(read(*args, **kwargs) for read in readers)


def fixed_amount(
    signature: inspect.Signature, value: object, parse: Callable[[object], float]
) -> float:
    """For a keyword that takes a number or a callable, but not an argument's name as others do."""
    try:
        return parse(value)
    except TypeError as error:
        hint = "to read it from the arguments, give a callable"
        if isinstance(value, str) and value in signature.parameters:
            bare = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
            hint += f": lambda {str(inspect.Signature(bare))[1:-1]}: {value}"
        raise TypeError(f"{error}; {hint}") from None


def digest_reader(signature: inspect.Signature) -> Reader:
    """Gives equal text for calls with equal arguments, however they were passed.

    A retry's have been through JSON, which makes lists of tuples and text of a dict's keys.
    """

    def read(*args: object, **kwargs: object) -> str:
        bound = signature.bind(*args, **kwargs)
        given = {
            name: value
            for name, value in bound.arguments.items()
            if _listed(value) != _listed(signature.parameters[name].default)
        }
        text = json.dumps(json.loads(kombu_json.dumps(given, default=_as_json)), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    return read


def _listed(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _as_json(value: Any) -> object:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return kombu_json.JSONEncoder().default(value)


def read_with(read: Reader, to_models: ToModels | None, args: Args, kwargs: Kwargs) -> object:
    if to_models is None:
        return read(*args, **kwargs)
    try:
        models = to_models(args, kwargs)
        return read(*models[0], **models[1])
    except Exception:
        # It may be written for the arguments as they are sent: `order["account"]`.
        with contextlib.suppress(Exception):
            return read(*args, **kwargs)
        raise
