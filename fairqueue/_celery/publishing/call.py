"""One call to `send_task`, with fairqueue's keywords set apart from Celery's options."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from celery.utils.functional import maybe_list
from kombu.utils.uuid import uuid

from fairqueue._policy import units

logger = logging.getLogger("fairqueue")
LINKING_OPTIONS = ("chain", "chord", "link", "link_error")
_CALL_KEYWORDS = frozenset({"tenant", "member", "cost", "deadline", "importance", "block"})
# A worker reads these from the task itself, so a call cannot set them.
_FLOW_KEYWORDS = ("resource", "ordered_by", "unique_by", "debounce", "max_debounce")
_TASK_KEYWORDS = frozenset(
    {"tenant_from", "member_from", "retry_budget", "refund_on", "charge_retries", *_FLOW_KEYWORDS}
)
_KEYWORDS = _CALL_KEYWORDS | _TASK_KEYWORDS


@dataclass(slots=True)
class Call:
    name: str
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None
    # Celery's own options, which go on to it.
    options: dict[str, Any]
    # Keywords that belong on the task, and were given here.
    misplaced: list[str]
    has_own_id: bool
    tenant: object = None
    member: object = None
    cost: object = None
    deadline: object = None
    importance: object = None
    block: object = None

    @property
    def task_id(self) -> str:
        return str(self.options["task_id"])

    @property
    def stands_alone(self) -> bool:
        """Nothing but its caller waits for it under its id."""
        return not (self.has_own_id or any(map(self.options.get, (*LINKING_OPTIONS, "group_id"))))

    @property
    def block_s(self) -> float:
        return 0 if self.block is None else units.parse_duration(self.block)


def read_call(name: object, args: Any, kwargs: Any, options: dict[str, Any]) -> Call:
    if not (name and isinstance(name, str)):
        raise ValueError(f"a task is sent by its name, such as 'app.add', not {name!r}")
    has_own_id = bool(options.get("task_id"))
    options["task_id"] = options.get("task_id") or uuid()
    if _KEYWORDS.isdisjoint(options):
        return Call(name, args, kwargs, options, [], has_own_id)
    given = {keyword: options.pop(keyword) for keyword in _ours(options, _KEYWORDS)}
    misplaced = [key for key in _TASK_KEYWORDS.intersection(given) if given.pop(key) is not None]
    return Call(name, args, kwargs, options, misplaced, has_own_id, **given)


def _ours(options: Mapping[str, Any], keywords: frozenset[str]) -> frozenset[str]:
    """A stamp may have one of these names, and is then no business of ours."""
    return keywords.intersection(options).difference(options.get("stamped_headers") or ())


def check_keywords(name: str, misplaced: Iterable[str], *, is_started: bool) -> None:
    for keyword in misplaced:
        problem = f"{keyword} cannot be set on a call. Set it on the task: @fq.task({keyword}=...)"
        if not is_started:
            raise TypeError(f"{name}: {problem}")
        logger.warning("Task %r is sent without it, as its canvas has started: %s", name, problem)


def warn_of_late_keywords(name: str, properties: Mapping[str, Any]) -> None:
    """A route can add options, but by then the tenant and the rest have been decided."""
    if not _CALL_KEYWORDS.isdisjoint(properties):
        _warn_once(name, ", ".join(sorted(_CALL_KEYWORDS.intersection(properties))))


@functools.lru_cache(maxsize=1000)
def _warn_once(name: str, keywords: str) -> None:
    logger.warning(
        "Task %r: a route's %s has no effect. Set it on the task or on the call", name, keywords
    )


def prepare_linked(signatures: Any, *, is_started: bool) -> None:
    """Checks the signatures that a worker will send later, and readies them for JSON."""
    for signature in maybe_list(signatures) or ():
        options, inner = signature.get("options") or {}, signature.get("kwargs") or {}
        if not is_started:
            misplaced = [key for key in _ours(options, _TASK_KEYWORDS) if options[key] is not None]
            check_keywords(signature.get("task"), misplaced, is_started=False)
        for keyword in ("deadline", "block"):
            if isinstance(options.get(keyword), timedelta):
                options[keyword] = options[keyword].total_seconds()
        nested = [options.get(key) for key in LINKING_OPTIONS]
        if signature.get("subtask_type"):
            nested += [inner.get(key) for key in ("tasks", "header", "body")]
        for part in filter(None, nested):
            prepare_linked(part if isinstance(part, dict) else list(part), is_started=is_started)
