"""Carries what a change did to the page that follows it, which another process may serve."""

from __future__ import annotations

import base64

from werkzeug.wrappers import Request, Response

from fairqueue._console import safety, words
from fairqueue._console.changing.change import Outcome

_COOKIE = "fairqueue_notice"
# Browsers and proxies take about 4 kB of headers.
_MOST_BYTES = 1000


def leave(request: Request, response: Response, outcome: Outcome) -> None:
    text = f"{outcome.is_done:d}{words.as_text(outcome.message)}".encode()[:_MOST_BYTES]
    safety.set_cookie(request, response, _COOKIE, base64.urlsafe_b64encode(text).decode())


def read(request: Request) -> Outcome | None:
    try:
        text = base64.urlsafe_b64decode(request.cookies.get(_COOKIE, "")).decode(errors="ignore")
    except ValueError:
        return None
    return Outcome(text[1:], is_done=text[0] == "1") if text else None


def clear(request: Request, response: Response) -> None:
    safety.set_cookie(request, response, _COOKIE, None)
