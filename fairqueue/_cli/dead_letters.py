"""A dead task, opened for a person to read."""

from __future__ import annotations

import base64
from datetime import datetime, timezone
from typing import Any

from kombu.serialization import prepare_accept_content

from fairqueue._broker.admin import DeadTask
from fairqueue._transport import envelope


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
    """What can be read of the message, and its bytes if that is not all of it."""
    fields: dict[str, Any] = {}
    raw = task.stored.payload.removeprefix(b"\n")
    try:
        message = envelope.unpack(task.stored)
        fields["content_type"], raw = message["content-type"], message["body"]
        # To kombu None means anything, and this process must not unpickle more than a worker.
        body = envelope.decode_body(
            message, prepare_accept_content(app.conf.accept_content or ["json"])
        )
        args, kwargs = (body["args"], body["kwargs"]) if isinstance(body, dict) else body[:2]
        return fields | {"args": repr(args), "kwargs": repr(kwargs)}, None
    except Exception as error:
        said = f"{type(error).__name__}: {error}" if fields else "this is not a Celery message"
        return fields | {"error": said}, raw


def as_json(app: Any, task: DeadTask) -> dict[str, Any]:
    fields, raw = contents(app, task)
    if raw is not None:
        fields["bytes_base64"] = base64.b64encode(raw).decode()
    return summary(task) | fields
