"""A Celery message as it is stored: one line of JSON, and then the body's own bytes.

The line is [content type, headers, properties, names of absent headers], each without what is
usual. The usual values are part of the stored format, and must never change.
"""

from __future__ import annotations

import base64
import json
from datetime import datetime, timezone
from typing import Any

from kombu.utils import json as kombu_json
from kombu.utils.uuid import uuid

from fairqueue._broker.tasks import NO_ITEM, StoredTask

# A message in kombu's form: body, content-type, content-encoding, headers and properties.
Message = dict[str, Any]
# The property that carries a task's tenant, cost and deadline to its worker. Celery copies
# headers into retries, and leaves properties alone.
TERMS = "fairqueue"

_JSON = ["application/json", "utf-8"]
_USUAL_HEADERS: dict[str, Any] = {
    "lang": "py",
    "shadow": None,
    "eta": None,
    "expires": None,
    "group": None,
    "group_index": None,
    "retries": 0,
    "timelimit": [None, None],
    "parent_id": None,
    "kwargsrepr": "{}",
    "ignore_result": False,
    "replaced_task_nesting": 0,
    "stamped_headers": None,
    "stamps": {},
}
_UNUSUAL = object()
_encode = kombu_json.JSONEncoder(separators=(",", ":")).encode


def _usual_headers(task_id: str, name: str) -> dict[str, Any]:
    return {"task": name, "id": task_id, "root_id": task_id, **_USUAL_HEADERS}


def _usual_properties(task_id: str, queue: str) -> dict[str, Any]:
    route = {"exchange": "", "routing_key": queue}
    return {"correlation_id": task_id, "delivery_mode": 2, "delivery_info": route, "priority": 0}


def _without(values: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if usual.get(key, _UNUSUAL) != value}


def pack(message: Message, task_id: str, name: str, queue: str) -> bytes:
    headers, usual = message["headers"], _usual_headers(task_id, name)
    kind = [message["content-type"], message["content-encoding"]]
    line = [
        0 if kind == _JSON else kind,
        _without(headers, usual),
        _without(message["properties"], _usual_properties(task_id, queue)),
    ]
    if absent := usual.keys() - headers.keys():
        line.append(sorted(absent))
    body = message["body"]
    return b"%b\n%b" % (_encode(line).encode(), body.encode() if isinstance(body, str) else body)


def pack_unreadable(raw: bytes) -> bytes:
    """Bytes that are no message, kept as they are. `unpack` refuses them."""
    return b"\n" + raw


def unpack(stored: StoredTask) -> Message:
    """The message, with its terms. Raises ValueError or TypeError if the payload is no message."""
    line, _, body = stored.payload.partition(b"\n")
    loads = kombu_json.loads if b'"__type__"' in line else json.loads
    kind, own_headers, own_properties, *absent = loads(line.decode())
    headers = _usual_headers(stored.task_id, stored.name)
    # Fresh copies, since a task may change what it is given.
    headers["timelimit"], headers["stamps"] = [None, None], {}
    headers.update(own_headers)
    for key in absent[0] if absent else ():
        del headers[key]
    properties = _usual_properties(stored.task_id, stored.queue) | own_properties
    terms = properties.setdefault(TERMS, {})
    terms.update(tenant=stored.tenant, cost=stored.cost)
    if stored.deadline_ms:
        terms.setdefault("deadline", stored.deadline_ms)
    if stored.item == NO_ITEM:
        terms.pop("item", None)
    if stored.redelivered:
        headers["redelivered"] = properties["delivery_info"]["redelivered"] = True
    content_type, content_encoding = kind or _JSON
    return {
        "body": body,
        "content-type": content_type,
        "content-encoding": content_encoding,
        "headers": headers,
        "properties": properties,
    }


def from_stock(raw: bytes) -> Message:
    """A message from a stock list. Raises ValueError, TypeError or KeyError if it is none."""
    fields = kombu_json.loads(raw)
    properties, body = dict(fields["properties"]), fields["body"]
    properties.pop("delivery_tag", None)
    if properties.pop("body_encoding", None) == "base64":
        body = base64.b64decode(body)
    return {
        "body": body,
        "content-type": fields.get("content-type"),
        "content-encoding": fields.get("content-encoding"),
        "headers": dict(fields.get("headers") or {}),
        "properties": properties,
    }


def to_stock(stored: StoredTask) -> bytes:
    """The message as a stock list holds it, with its deadline as Celery's `expires`."""
    try:
        message = unpack(stored)
    except (ValueError, TypeError):
        return stored.payload.removeprefix(b"\n")
    message["body"] = base64.b64encode(message["body"]).decode()
    message["properties"].update(body_encoding="base64", delivery_tag=uuid())
    message["properties"][TERMS].pop("item", None)
    if stored.deadline_ms and "task" in message["headers"]:
        deadline = datetime.fromtimestamp(stored.deadline_ms / 1000, timezone.utc)
        message["headers"]["expires"] = deadline.isoformat()
    return str(kombu_json.dumps(message)).encode()
