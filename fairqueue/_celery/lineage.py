"""Why a task is being sent, and by which task: Celery itself does not say.

A chain's next link, an errback, a chord's body and a replacement look like any other call by the
time they reach `send_task`. So the places where Celery starts them leave a note here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from fairqueue._broker.tasks import Item
from fairqueue._hooks.app import running_requests
from fairqueue._transport.envelope import CHORD_UNLOCK as CHORD_UNLOCK
from fairqueue._transport.envelope import METADATA, metadata_in

Kind = Literal["new", "link", "errback", "body", "replacement", "retry"]
NO_RESULT = object()


class Parent(NamedTuple):
    task_id: str | None
    name: str | None
    metadata: dict[str, Any]
    chord_id: str | None = None


@dataclass(frozen=True, slots=True)
class Origin:
    kind: Kind = "new"
    # Set where no task is running: in a worker's main process, or for a task that never ran.
    parent: Parent | None = None
    # What the previous task returned, which Celery puts first among the arguments.
    result: object = NO_RESULT
    # Given to a whole canvas. The tenant and the member then follow every later step.
    tenant: object = None
    member: object = None
    deadline: object = None
    item: Item | None = None


NEW = Origin()
origin: ContextVar[Origin] = ContextVar("fairqueue_origin", default=NEW)


@contextlib.contextmanager
def noting(**changes: Any) -> Iterator[None]:
    token = origin.set(replace(origin.get(), **changes))
    try:
        yield
    finally:
        origin.reset(token)


def metadata_of(request: Any) -> dict[str, Any]:
    stored = (getattr(request, "properties", None) or {}).get(METADATA)
    return stored or metadata_in(getattr(request, "headers", None) or {})


def find_parent() -> Parent | None:
    parent = None
    # A task that was applied in place has no metadata, and takes those of the task around it.
    for task, request in running_requests():
        parent = (
            parent or Parent(request.id, task.name, {}, request.chord and request.group)
        )._replace(metadata=metadata_of(request))
        if parent.metadata:
            break
    return parent or origin.get().parent
