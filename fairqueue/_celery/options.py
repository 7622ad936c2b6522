"""The fairqueue keywords on a task, checked once, and applied to each call's arguments."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NoReturn

from fairqueue._broker.names import resource_set
from fairqueue._errors import PolicyError
from fairqueue._hooks.app import model_converter
from fairqueue._policy import units
from fairqueue._policy.explain import did_you_mean
from fairqueue._policy.model import Policy

logger = logging.getLogger("fairqueue")
KEYWORDS = ("tenant_from", "tenant", "cost", "deadline", "resource", "importance", "retry_budget")
Deadline = units.Duration | datetime
Args = Sequence[Any]
Kwargs = Mapping[str, Any]


def parse_deadline(value: object) -> float | datetime:
    """Seconds from the call, or a moment."""
    if not isinstance(value, datetime):
        return units.parse_duration(value)
    if value.utcoffset() is None:
        raise ValueError("a datetime deadline needs a time zone: datetime.now(timezone.utc)")
    return value


def _parse_budget(value: object) -> float:
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    ratio = (
        units.parse_number(str(value).strip()[:-1]) / 100
        if is_percent
        else units.parse_number(value)
    )
    if ratio < 0:
        raise ValueError(f'a share of successes is 0 or more, such as 0.1 or "10%", not {value!r}')
    return ratio


class _Withheld:
    """Stands in for the previous link's result, which must not become the tenant."""

    def _refuse(self, *_: object) -> NoReturn:
        raise LookupError("the result of the previous task cannot name a tenant")

    __str__ = __repr__ = __format__ = __bool__ = __hash__ = __eq__ = _refuse


def _argument_reader(signature: inspect.Signature, name: str) -> Callable[..., object]:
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


@dataclass(frozen=True)
class TaskOptions:
    tenant_from: Callable[..., object] | None = None
    tenant: str | None = None
    cost: float | Callable[..., object] = 1
    deadline: float | datetime | None = None
    resource: str | None = None
    importance: int = 1
    retry_budget: float | None = None
    # With `pydantic=True`: turns a call's (args, kwargs) into those that the task gets.
    to_models: Callable[[Args, Kwargs], tuple[Args, Kwargs]] | None = None

    def tenant_of(self, args: Args, kwargs: Kwargs, *, first_is_result: bool = False) -> str | None:
        if self.tenant_from is None:
            return self.tenant
        read = self.tenant_from

        def without_result(_: object, /, *rest: Any, **keywords: Any) -> object:
            return read(_Withheld(), *rest, **keywords)

        function = without_result if first_is_result else read
        return units.parse_tenant(self._call(function, args, kwargs))

    def cost_of(self, args: Args, kwargs: Kwargs) -> float:
        if not callable(self.cost):
            return self.cost
        return units.parse_cost(self._call(self.cost, args, kwargs))

    def _call(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        if self.to_models is None:
            return function(*args, **kwargs)
        try:
            models = self.to_models(args, kwargs)
            return function(*models[0], **models[1])
        except Exception:
            # It may be written for the arguments as they are sent: `order["account"]`.
            with contextlib.suppress(Exception):
                return function(*args, **kwargs)
            raise


def parse_options(
    task_name: str, signature: inspect.Signature, given: Mapping[str, Any], policy: Policy
) -> TaskOptions:
    def tenant_from(value: object) -> Callable[..., object]:
        if given.get("tenant") is not None:
            raise ValueError("give tenant_from or tenant, not both")
        if isinstance(value, str):
            return _argument_reader(signature, value)
        if not callable(value):
            raise TypeError(f"give an argument's name or a callable, not {value!r}")
        return value

    def tenant(value: object) -> str | None:
        if callable(value) or (isinstance(value, str) and value in signature.parameters):
            raise ValueError(
                f"this is a fixed id; to read it from the arguments, use tenant_from={value!r}"
            )
        return units.parse_tenant(value)

    def resource(value: object) -> object:
        return policy._resource(str(value)) and str(value)

    parsers: dict[str, Callable[[object], Any]] = {
        "tenant_from": tenant_from,
        "tenant": tenant,
        "cost": lambda value: value if callable(value) else units.parse_cost(value),
        "deadline": parse_deadline,
        "resource": resource,
        "importance": units.parse_importance,
        "retry_budget": _parse_budget,
    }
    parsed = {}
    for keyword, parse in parsers.items():
        try:
            if given.get(keyword) is not None:
                parsed[keyword] = parse(given[keyword])
        except (TypeError, ValueError) as error:
            raise PolicyError(f"task {task_name}: {keyword}: {error}") from None
    return TaskOptions(**parsed)


def _to_models(task: Any, signature: inspect.Signature) -> Any:
    if (convert := model_converter(task)) is None:
        return None

    def to_models(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        # Celery's wrapper passes keywords on by position. They go back to how they were given.
        new_args, new_kwargs = convert(*args, **kwargs)
        by_name = signature.bind(*new_args, **new_kwargs).arguments
        named = {k: new_kwargs[k] if k in new_kwargs else by_name[k] for k in kwargs}
        return new_args[: len(args)], named

    return to_models


def _is_from_decorator(task: Any, keyword: str) -> bool:
    return {keyword, "__wrapped__"}.issubset(vars(type(task)))


def _keyword_on(task: Any, keyword: str) -> object:
    """A task class may have a method or a property of this name for its own purposes."""
    value = inspect.getattr_static(type(task), keyword, None)
    if isinstance(value, staticmethod):
        return value.__func__
    if _is_from_decorator(task, keyword) or not hasattr(value, "__get__"):
        return value
    return getattr(task, keyword) if keyword == "tenant_from" else None


class TaskCatalogue:
    """The options of an app's tasks, by name."""

    _NONE = TaskOptions()

    def __init__(self, app: Any, policy: Callable[[], Policy]) -> None:
        self._app, self._policy = app, policy
        self._known: dict[type, TaskOptions] = {}

    def find(self, name: str) -> Any:
        app = self._app
        return app.tasks.get(name) if app.finalized or app.autofinalize else None

    def named_resources(self, defined: Collection[str]) -> dict[str, str]:
        """The resource that each task names, whether or not the policy has it.

        A class's attribute counts only if it is among `defined`, since it may mean something else.
        """
        app, named = self._app, {}
        for name, task in dict(app.tasks if app.finalized or app.autofinalize else {}).items():
            value = _keyword_on(task, "resource")
            if value is not None and (
                _is_from_decorator(task, "resource") or str(value) in defined
            ):
                named[name] = str(value)
        return named

    def options(self, task: Any) -> TaskOptions:
        if task is None:
            return self._NONE
        if (options := self._known.get(task.__class__)) is None:
            task = self.find(task.name) or task  # Never a proxy.
            options = self._known[task.__class__] = self._read(task)
        return options

    def _read(self, task: Any) -> TaskOptions:
        given = {key: value for key in KEYWORDS if (value := _keyword_on(task, key)) is not None}
        if not given:
            return self._NONE
        signature, policy = inspect.signature(task.run), self._policy()
        for keyword in [key for key in given if not _is_from_decorator(task, key)]:
            try:
                parse_options(task.name, signature, {keyword: given[keyword]}, policy)
            except PolicyError as error:
                # The class may have had an attribute of this name before it met fairqueue.
                logger.warning("%s. It is taken to be the class's own, and is ignored", error)
                del given[keyword]
        options = parse_options(task.name, signature, given, policy)
        has_callable = callable(given.get("tenant_from")) or callable(given.get("cost"))
        return replace(options, to_models=_to_models(task, signature)) if has_callable else options

    def resources(self, task: Any) -> str:
        resource = self.options(task).resource
        if task is not None and task.rate_limit and self._policy().fleet_rate_limits:
            return resource_set(resource, task.name)
        return resource_set(resource) if resource else ""
