"""A task's flow control: its resources, and the keys that order it or make it unique."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from fairqueue._broker.names import escape, escape_once
from fairqueue._broker.rules import ms
from fairqueue._broker.tasks import Flow
from fairqueue._celery.arguments import Reader, digest_reader, fixed_amount, key_reader
from fairqueue._errors import PolicyError
from fairqueue._policy import units
from fairqueue._policy.model import Policy

logger = logging.getLogger("fairqueue")
T = TypeVar("T")
KeyFrom = str | tuple[str, ...] | Callable[..., units.Key | None]
MOST_RESOURCES = 4
_DEBOUNCES_AT_MOST = 10


@dataclass(frozen=True)
class Use:
    """A task's need of a resource: of the copy for a key, and for an estimate of tokens."""

    name: str
    key_from: KeyFrom | None = None
    tokens: float | Callable[..., float] | None = None


Resources = str | Use | Sequence[str | Use]


class Need(NamedTuple):
    """A `Use` that has been checked."""

    resource: str
    key: Reader | None
    tokens: Reader | None


def uses_in(value: object) -> list[Use]:
    listed = value if isinstance(value, list | tuple) else [value]
    return [one if isinstance(one, Use) else Use(str(one)) for one in listed]


def check_use(policy: Policy, use: Use) -> None:
    if not policy._resource(use.name).tokens and use.tokens is not None:
        raise PolicyError(f'[resources.{use.name}] has no tokens; add a rate: tokens = "1000/min"')


def _parse_use(signature: inspect.Signature, use: Use) -> Need:
    key = None if use.key_from is None else key_reader(signature, use.key_from)
    if use.tokens is None or callable(use.tokens):
        return Need(use.name, key, use.tokens)
    amount = fixed_amount(signature, use.tokens, units.parse_tokens)
    return Need(use.name, key, lambda *_, **__: amount)


def parse_needs(signature: inspect.Signature, value: object, policy: Policy) -> tuple[Need, ...]:
    uses = uses_in(value)
    names = [use.name for use in uses]
    if len(uses) > MOST_RESOURCES:
        raise ValueError(f"a task has at most {MOST_RESOURCES} resources, not {len(uses)}")
    for use in uses:
        check_use(policy, use)
        if names.count(use.name) > 1:
            raise ValueError(f"{use.name!r} is named twice; a task takes one copy of a resource")
    return tuple(_parse_use(signature, use) for use in uses)


def flow_parsers(
    signature: inspect.Signature, given: Mapping[str, Any], policy: Policy
) -> dict[str, Callable[[Any], Any]]:
    """For each keyword, what checks its value against the others and gives it as it is kept."""

    def unique_by(value: object) -> Reader | None:
        if isinstance(value, bool):
            return digest_reader(signature) if value else None
        return key_reader(signature, value)

    def debounce(value: object) -> float:
        if not given.get("unique_by"):
            raise ValueError("it needs unique_by, which says what calls are the same")
        if (seconds := units.parse_duration(value)) < 0.001:
            raise ValueError(f"{value!r} is too short; leave it out to merge calls with no wait")
        return seconds

    def max_debounce(value: object) -> float:
        if given.get("debounce") is None:
            raise ValueError('it needs a debounce, such as "5s"')
        if (seconds := units.parse_duration(value)) < debounce(given["debounce"]):
            raise ValueError(f"{value!r} is less than the debounce of {given['debounce']!r}")
        return seconds

    return {
        "resource": lambda value: parse_needs(signature, value, policy),
        "ordered_by": lambda value: key_reader(signature, value),
        "unique_by": unique_by,
        "debounce": debounce,
        "max_debounce": max_debounce,
    }


@dataclass(frozen=True)
class FlowOptions:
    task_name: str = ""
    resource: tuple[Need, ...] = ()
    ordered_by: Reader | None = None
    unique_by: Reader | None = None
    debounce: float | None = None
    max_debounce: float | None = None

    def of_call(self, read: Callable[[Reader], object], *, is_forgiving: bool) -> Flow:
        """`read` applies a reader to the call's arguments.

        Work that cannot be refused `is_forgiving`: it goes on without what cannot be computed.
        """

        def value(keyword: str, reader: Reader, parse: Callable[[object], T]) -> T | None:
            try:
                return self._compute(keyword, lambda: read(reader), parse)
            except (TypeError, ValueError) as error:
                if not is_forgiving:
                    raise
                logger.warning("%s. It cannot be refused now, and runs without", error)
                return None

        def key(keyword: str, reader: Reader) -> str:
            text = value(keyword, reader, units.parse_key)
            return escape_once(text) if text else ""

        flow: Flow = {}
        for name, key_from, tokens in self.resource:
            if key_from:
                flow.setdefault("keys", {})[escape(name)] = key(f"key_from of {name!r}", key_from)
            if tokens:
                amount = value(f"tokens of {name!r}", tokens, units.parse_tokens)
                flow.setdefault("tokens", {})[escape(name)] = amount or 0
        if self.ordered_by:
            flow["order"] = key("ordered_by", self.ordered_by)
        if self.unique_by:
            flow["unique"] = key("unique_by", self.unique_by)
        return flow

    def _compute(self, keyword: str, read: Callable[[], object], parse: Callable[[object], T]) -> T:
        where = f"task {self.task_name}: {keyword}"
        try:
            found = read()
        except Exception as error:
            raise ValueError(f"{where} cannot be computed: {error!r}") from error
        try:
            return parse(found)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{where}: {error}") from None

    def for_merging(self) -> Flow:
        """What a call that may be merged has besides."""
        if not self.debounce:
            return {"merges": True}
        longest = self.max_debounce or min(units.MAX_DURATION_S, self.debounce * _DEBOUNCES_AT_MOST)
        return {"merges": True, "debounce": ms(self.debounce), "max_debounce": ms(longest)}

    def is_all_in(self, flow: Flow) -> bool:
        """Whether the producer knew of every key and amount."""
        return (
            (not self.ordered_by or "order" in flow)
            and (not self.unique_by or "unique" in flow)
            and all(
                (not need.key or escape(need.resource) in flow.get("keys", ()))
                and (not need.tokens or escape(need.resource) in flow.get("tokens", ()))
                for need in self.resource
            )
        )


def completed(stored: Flow, computed: Flow) -> Flow:
    """The stored flow, with what it lacks."""
    flow = computed | stored
    if "keys" in computed:
        flow["keys"] = computed["keys"] | stored.get("keys", {})
    if "tokens" in computed:
        flow["tokens"] = computed["tokens"] | stored.get("tokens", {})
    return flow
