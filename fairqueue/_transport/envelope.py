"""A Celery message as it is stored: one line of JSON, and then the body's own bytes.

The line is [content type, headers, properties, names of absent headers, argsrepr, kwargsrepr], each
without what is usual, and the last three may be left out. The content type is 0 for JSON, and 1 for
JSON whose usual ending has been cut off. The usual values are part of the stored format, and must
never change.

A revoked task may keep only the line up to the reprs.
"""

from __future__ import annotations

import base64
import json
import time
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from celery import signals
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import compression, serialization
from kombu.utils import json as kombu_json
from kombu.utils.uuid import uuid

from fairqueue._broker.tasks import NO_ITEM, NewTask, StoredTask

# A message in kombu's form: body, content-type, content-encoding, headers and properties.
Message = dict[str, Any]
# The property that carries a task's tenant, cost and deadline to its worker. Celery copies
# headers into retries, and leaves properties alone. But RabbitMQ carries no unknown property, so
# through a broker that is not the store it is a header, which is dropped when the task is stored.
METADATA = "fairqueue"
CHORD_UNLOCK = "celery.chord_unlock"
# The latest time that a task can have.
LATEST_MS = 10**14 - 1

_JSON = ["application/json", "utf-8"]
_USUAL_ENDING = b', {"callbacks": null, "errbacks": null, "chain": null, "chord": null}]'
_NO_ARGUMENTS = b"[[], {}"
_REPRS = ("argsrepr", "kwargsrepr")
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
_quote = json.encoder.encode_basestring_ascii


def _usual_headers(task_id: str, name: str) -> dict[str, Any]:
    return {"task": name, "id": task_id, "root_id": task_id, **_USUAL_HEADERS}


def _usual_properties(task_id: str, queue: str) -> dict[str, Any]:
    route = {"exchange": "", "routing_key": queue}
    return {"correlation_id": task_id, "delivery_mode": 2, "delivery_info": route, "priority": 0}


def _without(values: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if usual.get(key, _UNUSUAL) != value}


def decode_body(message: Message, accept: Any) -> Any:
    body = message["body"]
    if method := message["headers"].get("compression"):
        body = compression.decompress(body, method)
    return serialization.loads(
        body, message["content-type"], message["content-encoding"], accept=accept
    )


def _on_clock(moment: str | datetime | None, now_s: float) -> int:
    """A time by this machine's calendar, as milliseconds on the broker's (maybe virtual) clock."""
    if not moment:
        return 0
    at_s = maybe_make_aware(maybe_iso8601(moment), timezone.utc).timestamp()
    return max(1, min(LATEST_MS, round((at_s - time.time() + now_s) * 1000)))


def read_times(task: NewTask, fields: Mapping[str, Any], now_s: float) -> None:
    """Gives the task the `eta` and `expires` from its headers, or in protocol 1 from its body."""
    task.eta_ms = _on_clock(fields.get("eta"), now_s)
    task.expires_ms = _on_clock(fields.get("expires"), now_s)


def read_canvas(task: NewTask, body: Any) -> None:
    """Learns from the body, before it is serialized, whether a revoke may drop that.

    A receiver of `task_revoked` is given the arguments, and may need them to free a lock.
    """
    is_listened_for = bool(signals.task_revoked.receivers)
    if isinstance(body, list | tuple) and task.name != CHORD_UNLOCK and not is_listened_for:
        linked = body[2] or {}
        task.needs_body = bool(linked.get("chain") or linked.get("chord"))


def _worker_metadata(task: NewTask) -> dict[str, Any]:
    """What a worker must know that the broker's record of the task does not say."""
    metadata: dict[str, Any] = {"pinned": True} if task.is_pinned else {}
    if task.is_member_pinned:
        metadata["member_pinned"] = True
    if task.item:
        metadata["item"] = task.item
    if task.expires_ms:
        metadata["deadline"] = task.earliest_deadline_ms
    return metadata


def stock_metadata(task: NewTask) -> dict[str, Any]:
    """For a message that goes to a stock list, so that its children keep the tenant."""
    own = {"tenant": task.tenant, "cost": task.cost, "deadline": task.earliest_deadline_ms}
    return _worker_metadata(task) | own | ({"member": task.member} if task.member else {})


def metadata_in(headers: Mapping[str, Any]) -> dict[str, Any]:
    """What `stock_metadata` gave, if the message has that as a header."""
    found = headers.get(METADATA)
    return found if isinstance(found, dict) and isinstance(found.get("tenant"), str) else {}


def pack(message: Message, task: NewTask) -> None:
    """Gives the task its payload."""
    headers, usual = message["headers"], _usual_headers(task.task_id, task.name)
    properties = _without(message["properties"], _usual_properties(task.task_id, task.queue))
    properties.pop(METADATA, None)
    if metadata := _worker_metadata(task):
        properties[METADATA] = metadata
    kind: int | list[str] = [message["content-type"], message["content-encoding"]]
    body = message["body"].encode() if isinstance(message["body"], str) else message["body"]
    if kind == _JSON:
        kind, body = int(body.endswith(_USUAL_ENDING)), body.removesuffix(_USUAL_ENDING)
    own, ending = _without(headers, usual), ""
    own.pop(METADATA, None)
    for key in _REPRS:
        ending += f",{_quote(own.pop(key))}" if isinstance(own.get(key), str) else ",0"
    front = _encode([kind, own, properties, sorted(usual.keys() - headers.keys())])[:-1].encode()
    task.payload = b"%b%b]\n%b" % (front, ending.removesuffix(",0").encode(), body)
    task.kept = 0 if task.needs_body else len(front)


def pack_unreadable(raw: bytes) -> bytes:
    """Bytes that are no message, kept as they are. `unpack` refuses them."""
    return b"\n" + raw


def unpack(stored: StoredTask) -> Message:
    """The message, with its metadata. Raises ValueError or TypeError if there is none."""
    line, has_body, body = stored.payload.partition(b"\n")
    loads = kombu_json.loads if b'"__type__"' in line else json.loads
    kind, own_headers, own_properties, *rest = loads(line.decode() + ("" if has_body else "]"))
    headers = _usual_headers(stored.task_id, stored.name)
    # Fresh copies, since a task may change what it is given.
    headers["timelimit"], headers["stamps"] = [None, None], {}
    headers.update(own_headers)
    for key in rest[0] if rest else ():
        del headers[key]
    headers.update((key, text) for key, text in zip(_REPRS, rest[1:], strict=False) if text != 0)
    if not has_body:
        kind, body = 1, _NO_ARGUMENTS
        headers.pop("compression", None)
    if kind == 1:
        kind, body = 0, body + _USUAL_ENDING
    properties = _usual_properties(stored.task_id, stored.queue) | own_properties
    metadata = properties.setdefault(METADATA, {})
    metadata.update(tenant=stored.tenant, cost=stored.cost)
    if stored.member:
        metadata["member"] = stored.member
    if stored.deadline_ms:
        metadata.setdefault("deadline", stored.deadline_ms)
    if stored.item == NO_ITEM:
        metadata.pop("item", None)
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
    message["properties"][METADATA].pop("item", None)
    if stored.deadline_ms and "task" in message["headers"]:
        deadline = datetime.fromtimestamp(stored.deadline_ms / 1000, timezone.utc)
        message["headers"]["expires"] = deadline.isoformat()
    return str(kombu_json.dumps(message)).encode()
