"""A stored task's arguments, for a person to read."""

from __future__ import annotations

from typing import Any

from kombu.serialization import prepare_accept_content

from fairqueue._broker.tasks import StoredTask
from fairqueue._transport import envelope

# Decoding these builds plain data, and runs no code that the message names.
_HARMLESS = {"application/json", "application/x-msgpack"}


def is_plain_data(content_type: str) -> bool:
    return content_type in _HARMLESS


def accepts_only_data(app: Any) -> bool:
    return _HARMLESS.issuperset(prepare_accept_content(app.conf.accept_content or ["json"]))


def contents(
    app: Any, stored: StoredTask, *, may_unpickle: bool = False
) -> tuple[dict[str, Any], bytes | None]:
    """What can be read of the message, and its bytes if that is not all of it."""
    fields: dict[str, Any] = {}
    raw = stored.payload.removeprefix(b"\n")
    try:
        message = envelope.unpack(stored)
        fields["content_type"], raw = message["content-type"], message["body"]
        if not (may_unpickle or is_plain_data(fields["content_type"])):
            return fields | {"error": "decoding this content type could run code"}, raw
        # To kombu None means anything, and this process must not unpickle more than a worker.
        body = envelope.decode_body(
            message, prepare_accept_content(app.conf.accept_content or ["json"])
        )
        args, kwargs = (body["args"], body["kwargs"]) if isinstance(body, dict) else body[:2]
        return fields | {"args": repr(args), "kwargs": repr(kwargs)}, None
    except Exception as error:
        said = f"{type(error).__name__}: {error}" if fields else "this is not a Celery message"
        return fields | {"error": said}, raw
