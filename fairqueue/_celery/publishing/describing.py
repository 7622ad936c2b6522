"""Decides a task's tenant, cost and deadline from the call, the decorator and the parent."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from fairqueue._celery import lineage
from fairqueue._celery.options import TaskCatalogue, TaskOptions, parse_deadline
from fairqueue._policy import units
from fairqueue._transport.tickets import Ticket

CALL_KEYWORDS = frozenset({"tenant", "cost", "deadline", "importance", "block"})


def deadline_ms(deadline: object, now_s: float) -> int:
    if deadline is None:
        return 0
    parsed = parse_deadline(deadline)
    in_s = parsed.timestamp() - time.time() if isinstance(parsed, datetime) else parsed
    return max(1, min(10**14 - 1, round((now_s + in_s) * 1000)))


def _from_arguments(
    ticket: Ticket, options: TaskOptions, call: Mapping[str, Any], args: Sequence[Any], kwargs: Any
) -> None:
    # Started work is never refused, not even for arguments that make a callable fail.
    lenient = contextlib.suppress(Exception) if ticket.started else contextlib.nullcontext()
    if not ticket.tenant:
        with lenient:
            is_result = bool(args) and args[0] is lineage.origin.get().result
            ticket.tenant = options.tenant_of(args, kwargs, first_is_result=is_result) or ""
    if call.get("cost") is None:
        with lenient:
            ticket.cost = options.cost_of(args, kwargs)


def make_ticket(
    catalogue: TaskCatalogue,
    task: Any,
    ticket: Ticket,
    call: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    now_s: float,
) -> lineage.Kind:
    """Fills in the ticket, and returns why the task is being sent."""
    options, origin, parent = catalogue.options(task), lineage.origin.get(), lineage.find_parent()
    kind, inherited = origin.kind, parent.terms if parent else {}
    if kind == "new" and parent and parent.task_id == ticket.task_id:
        kind = "retry"
    ticket.started, ticket.gate = kind != "new", catalogue.gate(task)

    is_pinned = ticket.started and inherited.get("pinned")
    ticket.tenant = (
        units.parse_tenant(call.get("tenant"))
        or units.parse_tenant(origin.tenant)
        or (inherited.get("tenant", "") if is_pinned or kind == "retry" else "")
    )
    _from_arguments(ticket, options, call, args, kwargs)
    ticket.tenant = ticket.tenant or inherited.get("tenant") or units.DEFAULT_TENANT
    if call.get("cost") is not None:
        ticket.cost = units.parse_cost(call["cost"])
    elif kind == "retry":
        ticket.cost = inherited.get("cost", ticket.cost)
    importance = call.get("importance")
    ticket.importance = (
        options.importance if importance is None else units.parse_importance(importance)
    )

    deadline = call.get("deadline")
    if deadline is None or kind != "retry":
        if kind in ("retry", "link", "replacement"):
            ticket.inherited_ms = inherited.get("deadline", 0)
        if deadline is None and kind != "retry" and ticket.name != lineage.CHORD_UNLOCK:
            deadline = options.deadline if origin.deadline is None else origin.deadline
    ticket.deadline_ms = deadline_ms(deadline, now_s)

    if is_pinned or origin.tenant is not None:
        ticket.carried["pinned"] = True
    item = origin.item
    if "item" in inherited and parent:
        # An item goes on through its retries, and through every step of what replaces it.
        is_step = kind in ("link", "body") and parent.task_id != inherited["item"]["id"]
        item = item or (inherited["item"] if is_step or kind in ("retry", "replacement") else None)
    if item:
        ticket.carried["item"] = item
    return kind
