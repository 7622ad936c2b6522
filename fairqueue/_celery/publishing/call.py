"""One call to `send_task`, with fairqueue's keywords set apart from Celery's options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kombu.utils.uuid import uuid

from fairqueue._policy import units

_CALL_KEYWORDS = frozenset({"tenant", "cost", "deadline", "importance", "block"})
# A worker reads these from the task itself, so a call cannot set them.
_TASK_KEYWORDS = frozenset({"tenant_from", "resource", "retry_budget"})
_KEYWORDS = _CALL_KEYWORDS | _TASK_KEYWORDS


@dataclass(slots=True)
class Call:
    name: str
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None
    # Celery's own options, which go on to it.
    options: dict[str, Any]
    tenant: object = None
    cost: object = None
    deadline: object = None
    importance: object = None
    block: object = None

    @property
    def task_id(self) -> str:
        return str(self.options["task_id"])

    @property
    def block_s(self) -> float:
        return 0 if self.block is None else units.parse_duration(self.block)


def read_call(name: object, args: Any, kwargs: Any, options: dict[str, Any]) -> Call:
    if not (name and isinstance(name, str)):
        raise ValueError(f"a task is sent by its name, such as 'app.add', not {name!r}")
    options["task_id"] = options.get("task_id") or uuid()
    # A stamp may have one of these names, and is then no business of ours.
    ours = _KEYWORDS.intersection(options).difference(options.get("stamped_headers") or ())
    given = {keyword: options.pop(keyword) for keyword in ours}
    for keyword in _TASK_KEYWORDS & ours:
        if given.pop(keyword) is not None:
            raise TypeError(
                f"{keyword} cannot be set on a call. Set it on the task: @fq.task({keyword}=...)"
            )
    return Call(name, args, kwargs, options, **given)
