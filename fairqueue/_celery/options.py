"""The fairqueue keywords on a task, checked once, and applied to each call's arguments."""

from __future__ import annotations

import difflib
import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, NoReturn, get_args

from fairqueue._broker.names import resource_set
from fairqueue._broker.tasks import Billing, Flow
from fairqueue._celery.arguments import (
    Args,
    Kwargs,
    Reader,
    ToModels,
    argument_reader,
    fixed_amount,
    read_with,
)
from fairqueue._celery.flow import FlowOptions, check_use, flow_parsers, uses_in
from fairqueue._errors import PolicyError
from fairqueue._hooks.app import model_converter
from fairqueue._policy import units
from fairqueue._policy.model import Policy

logger = logging.getLogger("fairqueue")
KEYWORDS = (
    "tenant_from", "tenant", "cost", "deadline", "importance", "retry_budget",
    "member_from", "refund_on", "charge_retries",
    "resource", "ordered_by", "unique_by", "debounce", "max_debounce",
)  # fmt: skip
# These have a meaning only beside the others.
_NEEDED_BESIDE = {"debounce": ("unique_by", "deadline"), "max_debounce": ("unique_by", "debounce")}
# A decorator could have these for its own ends before they were ours. `fq.task` checks them itself.
_MAY_BE_OWN = (
    "ordered_by", "unique_by", "debounce", "max_debounce",
    "member_from", "refund_on", "charge_retries",
)  # fmt: skip
_NO_FLOW = FlowOptions()
Deadline = units.Duration | datetime
Refundable = Literal["failed", "expired", "revoked", "dead"]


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


def _parse_refund_on(value: object) -> str:
    """The outcomes, joined by spaces."""
    outcomes = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    for outcome in outcomes:
        if outcome not in get_args(Refundable):
            raise ValueError(f"{outcome!r} is not one of {', '.join(get_args(Refundable))}")
    return " ".join(sorted(set(map(str, outcomes))))


def _parse_flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"give True or False, not {value!r}")
    return value


class _Withheld:
    """Stands in for the previous link's result, which must not become the tenant or the member."""

    def _refuse(self, *_: object) -> NoReturn:
        raise LookupError("the result of the previous task cannot name a tenant")

    __str__ = __repr__ = __format__ = __bool__ = __hash__ = __eq__ = _refuse


@dataclass(frozen=True)
class TaskOptions:
    tenant_from: Callable[..., object] | None = None
    # The name that `tenant_from` was given as, if it was one.
    tenant_argument: str | None = None
    tenant: str | None = None
    cost: float | Callable[..., object] = 1
    deadline: float | datetime | None = None
    importance: int = 1
    retry_budget: float | None = None
    member_from: Callable[..., object] | None = None
    refund_on: str = ""
    charge_retries: bool = True
    flow: FlowOptions = _NO_FLOW
    to_models: ToModels | None = None

    def tenant_of(self, args: Args, kwargs: Kwargs, *, first_is_result: bool = False) -> str | None:
        if self.tenant_from is None:
            return self.tenant
        return units.parse_tenant(self._owner(self.tenant_from, args, kwargs, first_is_result))

    def member_of(self, args: Args, kwargs: Kwargs, *, first_is_result: bool = False) -> str | None:
        if self.member_from is None:
            return None
        return units.parse_member(self._owner(self.member_from, args, kwargs, first_is_result))

    def billing(self, *, is_retry: bool) -> Billing:
        billing: Billing = {"refund_on": self.refund_on} if self.refund_on else {}
        if is_retry:
            billing["is_retry"] = True
            if not self.charge_retries:
                billing["is_free"] = True
        return billing

    def _owner(self, read: Reader, args: Args, kwargs: Kwargs, first_is_result: bool) -> object:
        def without_result(_: object, /, *rest: Any, **keywords: Any) -> object:
            return read(_Withheld(), *rest, **keywords)

        return self._call(without_result if first_is_result else read, args, kwargs)

    def cost_of(self, args: Args, kwargs: Kwargs) -> float:
        if not callable(self.cost):
            return self.cost
        return units.parse_cost(self._call(self.cost, args, kwargs))

    def flow_of(self, args: Args, kwargs: Kwargs, *, is_forgiving: bool) -> Flow:
        if self.flow is _NO_FLOW:
            return {}
        return self.flow.of_call(
            lambda reader: self._call(reader, args, kwargs), is_forgiving=is_forgiving
        )

    def _call(self, function: Reader, args: Args, kwargs: Kwargs) -> object:
        return read_with(function, self.to_models, args, kwargs)


def parse_options(
    task_name: str, signature: inspect.Signature, given: Mapping[str, Any], policy: Policy
) -> TaskOptions:
    def owner_from(value: object) -> Callable[..., object]:
        if isinstance(value, str):
            return argument_reader(signature, value)
        if not callable(value):
            raise TypeError(f"give an argument's name or a callable, not {value!r}")
        return value

    def tenant_from(value: object) -> Callable[..., object]:
        if given.get("tenant") is not None:
            raise ValueError("give tenant_from or tenant, not both")
        return owner_from(value)

    def tenant(value: object) -> str | None:
        if callable(value) or (isinstance(value, str) and value in signature.parameters):
            raise ValueError(
                f"this is a fixed id; to read it from the arguments, use tenant_from={value!r}"
            )
        return units.parse_tenant(value)

    def cost(value: object) -> object:
        return value if callable(value) else fixed_amount(signature, value, units.parse_cost)

    of_flow = flow_parsers(signature, given, policy)
    parsers: dict[str, Callable[[object], Any]] = {
        "tenant_from": tenant_from,
        "tenant": tenant,
        "cost": cost,
        "deadline": parse_deadline,
        "importance": units.parse_importance,
        "retry_budget": _parse_budget,
        "member_from": owner_from,
        "refund_on": _parse_refund_on,
        "charge_retries": _parse_flag,
        **of_flow,
    }
    parsed = {}
    for keyword, parse in parsers.items():
        try:
            if given.get(keyword) is not None:
                parsed[keyword] = parse(given[keyword])
        except (TypeError, ValueError) as error:
            raise PolicyError(f"task {task_name}: {keyword}: {error}") from None
    deadline = parsed.get("deadline")
    if isinstance(deadline, float) and "debounce" in parsed and deadline <= parsed["debounce"]:
        raise PolicyError(
            f"task {task_name}: deadline: {deadline:g}s is within its debounce, so it would "
            "always expire"
        )
    if isinstance(given.get("tenant_from"), str):
        parsed["tenant_argument"] = given["tenant_from"]
    flow = {keyword: parsed.pop(keyword) for keyword in of_flow if keyword in parsed}
    return TaskOptions(**parsed, flow=FlowOptions(task_name, **flow) if flow else _NO_FLOW)


def warn_of_near_misses(task_name: str, given: Mapping[str, Any]) -> None:
    """Celery takes any option, so a misspelt keyword would do nothing, and in silence."""
    for option in given:
        if option in KEYWORDS or hasattr(given.get("base"), option):
            continue
        if option in ("key_from", "tokens") and given.get("resource"):
            likely = f"resource=Use(NAME, {option}=...)"
        elif close := difflib.get_close_matches(option, KEYWORDS, n=1, cutoff=0.8):
            likely = f"{close[0]}="
        else:
            continue
        logger.warning(
            "task %s: %s= means nothing to fairqueue; did you mean %s?", task_name, option, likely
        )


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
    return getattr(task, keyword) if keyword in ("tenant_from", "member_from") else None


class TaskCatalogue:
    """The options of an app's tasks, by name."""

    _NONE = TaskOptions()

    def __init__(self, app: Any, policy: Callable[[], Policy]) -> None:
        self._app, self._policy = app, policy
        self._known: dict[type, TaskOptions] = {}

    def find(self, name: str) -> Any:
        app = self._app
        return app.tasks.get(name) if app.finalized or app.autofinalize else None

    def check_without_tenant(self, name: str, options: TaskOptions) -> None:
        """For new work that names no tenant. Celery's own tasks never have one to give."""
        if self._policy().require_tenant and not name.startswith("celery."):
            if argument := options.tenant_argument:
                advice = f"Its argument {argument!r} gave no tenant: give that an id"
            elif options.tenant_from:
                advice = "Its tenant_from callable gave no tenant: have that return an id"
            else:
                advice = "Give the task tenant_from or tenant"
            raise TypeError(
                f"task {name} has no tenant, and the policy has require_tenant. {advice}, or pass "
                "apply_async(tenant=...)"
            )

    def resource_problems(self, defined: Collection[str], policy: Policy) -> list[str]:
        """A line for each use of a resource that would not work under the policy.

        A class's attribute counts only if it is among `defined`, since it may mean something else.
        """
        app, problems = self._app, []
        for name, task in sorted(
            dict(app.tasks if app.finalized or app.autofinalize else {}).items()
        ):
            value = _keyword_on(task, "resource")
            for use in () if value is None else uses_in(value):
                if _is_from_decorator(task, "resource") or use.name in defined:
                    try:
                        check_use(policy, use)
                    except ValueError as error:
                        problems.append(f"task {name}: resource: {error}")
        return problems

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
        for keyword in [
            key for key in given if key in _MAY_BE_OWN or not _is_from_decorator(task, key)
        ]:
            try:
                checked = (keyword, *_NEEDED_BESIDE.get(keyword, ()))
                parse_options(task.name, signature, {k: given.get(k) for k in checked}, policy)
            except PolicyError as error:
                # The class may have had an attribute of this name before it met fairqueue.
                logger.warning("%s. It is taken to be the class's own, and is ignored", error)
                del given[keyword]
        options = parse_options(task.name, signature, given, policy)
        has_callable = options.flow is not _NO_FLOW or any(map(callable, given.values()))
        return replace(options, to_models=_to_models(task, signature)) if has_callable else options

    def resources(self, task: Any) -> str:
        names = [need.resource for need in self.options(task).flow.resource]
        if task is not None and task.rate_limit and self._policy().fleet_rate_limits:
            return resource_set(names, task.name)
        return resource_set(names) if names else ""
