"""A dead task, opened for a person to read."""

from __future__ import annotations

import base64
from datetime import datetime, timezone
from typing import Any

from fairqueue._broker.admin import DeadTask
from fairqueue.monitoring import _arguments


def summary(task: DeadTask) -> dict[str, Any]:
    died_at, stored = datetime.fromtimestamp(task.died_at, timezone.utc), task.stored
    return {
        "id": task.dead_id,
        "task": stored.name,
        "queue": stored.queue,
        "tenant": stored.tenant,
        "member": stored.member,
        "reason": task.reason,
        "losses": stored.tries,
        "died_at": died_at.strftime("%Y-%m-%dT%H:%M:%SZ"),
    }


def contents(app: Any, task: DeadTask) -> tuple[dict[str, Any], bytes | None]:
    return _arguments.contents(app, task.stored, may_unpickle=True)


def as_json(app: Any, task: DeadTask) -> dict[str, Any]:
    fields, raw = contents(app, task)
    if raw is not None:
        fields["bytes_base64"] = base64.b64encode(raw).decode()
    return summary(task) | fields
