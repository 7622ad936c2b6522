"""Finding the refusal in an exception, and the HTTP response for it."""

from __future__ import annotations

import json
import math
from http import HTTPStatus
from typing import Any, NamedTuple

from fairqueue._errors import Refused


class Reply(NamedTuple):
    status: HTTPStatus
    headers: dict[str, str]
    body: bytes


def find_refusal(error: Any) -> Refused | None:
    """The refusal that `error` is, or the longest in a group that holds nothing else.

    A group with any other member is a fault, which a 429 would hide.
    """
    if isinstance(error, Refused):
        return error
    # By name, since on Python 3.10 the class comes from a backport that may be absent.
    if not any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        return None
    refusals = [refusal for refusal in map(find_refusal, error.exceptions) if refusal is not None]
    if len(refusals) < len(error.exceptions):
        return None
    return max(refusals, key=lambda r: math.inf if r.retry_after is None else r.retry_after)


def reply_to(refusal: Refused) -> Reply:
    # The message and the tenant stay out, since they may name things the client should not see.
    status = HTTPStatus(refusal.http_status)
    wait_s = None if refusal.retry_after is None else round(refusal.retry_after, 3)
    fields = {"detail": status.phrase, "reason": refusal.reason, "retry_after": wait_s}
    body = json.dumps(fields).encode()
    headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
    return Reply(status, headers | refusal.headers(), body)
