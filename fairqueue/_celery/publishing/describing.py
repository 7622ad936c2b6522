"""Decides a task's owner, cost and deadline from the call, the decorator and the parent."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from fairqueue._broker.broker import Broker
from fairqueue._broker.tasks import Flow, Item, NewTask
from fairqueue._celery import lineage
from fairqueue._celery.lineage import Kind, Parent
from fairqueue._celery.options import TaskCatalogue, TaskOptions, parse_deadline
from fairqueue._celery.publishing.call import Call
from fairqueue._policy import units

_RAISING, _SUPPRESSING = contextlib.nullcontext(), contextlib.suppress(Exception)


def describe(
    catalogue: TaskCatalogue, call: Call, now_s: float, broker: Broker
) -> tuple[NewTask, Kind]:
    """The task, not yet routed or serialized, and why it is being sent."""
    definition = call.options.get("task_type") or catalogue.find(call.name)
    options, parent = catalogue.options(definition), lineage.find_parent()
    kind, inherited = _kind(call, parent), parent.metadata if parent else {}

    task = NewTask("", "", call.task_id, call.name, is_started=kind != "new")
    task.resources = catalogue.resources(definition)
    task.is_pinned = _is_pinned(kind, inherited) or lineage.origin.get().tenant is not None
    tenant = _tenant(call, options, kind, inherited)
    if not tenant and kind == "new":
        catalogue.check_without_tenant(call.name, options)
    task.tenant = tenant or units.DEFAULT_TENANT
    if call.member is not None or options.member_from or inherited or _has_canvas_member():
        _find_member(task, call, options, kind, inherited)
    task.billing = options.billing(is_retry=kind == "retry")
    task.cost = _cost(call, options, kind, inherited)
    task.importance = _importance(call, options)
    task.deadline_ms = deadline_ms(_own_deadline(call, options, kind), now_s)
    task.inherited_ms = _inherited_deadline_ms(call, kind, inherited)
    task.item = _item(kind, parent)
    if task.item and _changes_item_tenant(task, inherited) and broker.is_sharded:
        # The item's state is on its tenant's shard, where no other tenant's task can end it.
        task.tenant, task.member = inherited["tenant"], inherited.get("member")
    if flow := options.flow_of(call.args or (), call.kwargs or {}, is_forgiving=kind != "new"):
        task.flow = flow
        if kind == "retry":
            flow["is_retry"] = True
        elif flow.get("unique") and kind == "new" and _may_merge(call, task, definition):
            flow.update(options.flow.for_merging())
            _check_debounce(task, flow, now_s)
    return task, kind


def _changes_item_tenant(task: NewTask, inherited: Mapping[str, Any]) -> bool:
    return task.item == inherited.get("item") and task.tenant != inherited["tenant"]


def _may_merge(call: Call, task: NewTask, definition: Any) -> bool:
    # Protocol 1 has the id in the body, which would take it along into the other task.
    return call.stands_alone and not task.item and definition.app.conf.task_protocol != 1


def _check_debounce(task: NewTask, flow: Flow, now_s: float) -> None:
    if "debounce" in flow and now_s * 1000 < task.deadline_ms <= now_s * 1000 + flow["debounce"]:
        raise ValueError(
            f"task {task.name}: its deadline is within its debounce, so it would expire"
        )


def deadline_ms(deadline: object, now_s: float) -> int:
    if deadline is None:
        return 0
    parsed = parse_deadline(deadline)
    in_s = parsed.timestamp() - time.time() if isinstance(parsed, datetime) else parsed
    return max(1, min(10**14 - 1, round((now_s + in_s) * 1000)))


def _kind(call: Call, parent: Parent | None) -> Kind:
    kind = lineage.origin.get().kind
    return "retry" if kind == "new" and parent and parent.task_id == call.task_id else kind


def _is_pinned(kind: Kind, inherited: Mapping[str, Any]) -> bool:
    return kind != "new" and bool(inherited.get("pinned"))


def _forgiving(kind: Kind) -> contextlib.AbstractContextManager[None]:
    """Started work is never refused, not even for arguments that make a callable fail."""
    return _RAISING if kind == "new" else _SUPPRESSING


def _has_canvas_member() -> bool:
    return lineage.origin.get().member is not None


def _starts_with_result(call: Call) -> bool:
    return bool(call.args) and call.args[0] is lineage.origin.get().result  # type: ignore[index]


def _tenant(
    call: Call, options: TaskOptions, kind: Kind, inherited: Mapping[str, Any]
) -> str | None:
    origin = lineage.origin.get()
    tenant = units.parse_tenant(call.tenant) or units.parse_tenant(origin.tenant)
    if not tenant and (kind == "retry" or _is_pinned(kind, inherited)):
        tenant = inherited.get("tenant")
    if not tenant:
        with _forgiving(kind):
            arguments = call.args or (), call.kwargs or {}
            tenant = options.tenant_of(*arguments, first_is_result=_starts_with_result(call))
    return tenant or inherited.get("tenant")


def _find_member(
    task: NewTask, call: Call, options: TaskOptions, kind: Kind, inherited: Mapping[str, Any]
) -> None:
    """As the tenant is found. A member is inherited only within its own tenant."""
    of_parent = inherited.get("member") if inherited.get("tenant") == task.tenant else None
    of_canvas = units.parse_member(lineage.origin.get().member)
    is_pinned = bool(of_parent and kind != "new" and inherited.get("member_pinned"))
    member = units.parse_member(call.member) or of_canvas
    if not member and (kind == "retry" or is_pinned):
        member = of_parent
    if not member:
        with _forgiving(kind):
            arguments = call.args or (), call.kwargs or {}
            member = options.member_of(*arguments, first_is_result=_starts_with_result(call))
    task.member, task.is_member_pinned = member or of_parent, is_pinned or bool(of_canvas)


def _cost(call: Call, options: TaskOptions, kind: Kind, inherited: Mapping[str, Any]) -> float:
    if call.name == lineage.CHORD_UNLOCK:
        return 0  # It polls every second, for as long as its chord waits or runs.
    if call.cost is not None:
        return units.parse_cost(call.cost)
    if kind == "retry" and "cost" in inherited:
        return float(inherited["cost"])
    with _forgiving(kind):
        return options.cost_of(call.args or (), call.kwargs or {})
    return 1


def _importance(call: Call, options: TaskOptions) -> int:
    given = call.importance
    return options.importance if given is None else units.parse_importance(given)


def _own_deadline(call: Call, options: TaskOptions, kind: Kind) -> object:
    if call.deadline is not None or kind == "retry" or call.name == lineage.CHORD_UNLOCK:
        return call.deadline
    of_canvas = lineage.origin.get().deadline
    return options.deadline if of_canvas is None else of_canvas


def _inherited_deadline_ms(call: Call, kind: Kind, inherited: Mapping[str, Any]) -> int:
    """A retry keeps its deadline unless it is given a new one. Later steps cannot outlast it."""
    inherits = kind in ("link", "replacement") or (kind == "retry" and call.deadline is None)
    return inherited.get("deadline", 0) if inherits else 0


def _item(kind: Kind, parent: Parent | None) -> Item | None:
    """A fan-out's item goes on through its retries, and through every step of what replaces it."""
    item: Item | None = parent.metadata.get("item") if parent else None
    is_step = kind in ("link", "body") and parent and item and parent.task_id != item["id"]
    return lineage.origin.get().item or (
        item if is_step or kind in ("retry", "replacement") else None
    )
