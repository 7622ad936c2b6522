"""What keeps other sites from reading the console, framing it or sending its forms."""

from __future__ import annotations

import hmac
import re
import secrets
from urllib.parse import urlsplit

from werkzeug.exceptions import Forbidden
from werkzeug.wrappers import Request, Response

_COOKIE = "fairqueue_csrf"
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With "no-referrer", browsers would send `Origin: null` with the console's own forms.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def set_cookie(request: Request, response: Response, name: str, value: str | None) -> None:
    """With no path, a cookie is for the folder that the browser sees, which is the mount."""
    response.set_cookie(
        name,
        value or "",
        max_age=0 if value is None else None,
        path=None,
        secure=request.is_secure,
        httponly=True,
        samesite="Lax",
    )


def _sent_token(request: Request) -> str | None:
    token = request.cookies.get(_COOKIE, "")
    return token if re.fullmatch(r"[0-9a-f]{64}", token) else None


def token_for(request: Request) -> str:
    """It is random, and kept only by the browser, so that any process can check it."""
    return _sent_token(request) or secrets.token_hex(32)


def keep_token(request: Request, response: Response, token: str) -> None:
    if token != _sent_token(request):
        set_cookie(request, response, _COOKIE, token)


def _is_from_elsewhere(request: Request) -> bool:
    """A sibling host, or another port, can plant a cookie. It cannot forge these headers."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    if origin := request.headers.get("Origin"):
        own = (request.headers.get("Host"), request.headers.get("X-Forwarded-Host"))
        return urlsplit(origin).netloc not in filter(None, own)
    return False


def check_form(request: Request) -> None:
    if _is_from_elsewhere(request):
        raise Forbidden("This form was sent from another site, so nothing was changed.")
    token, sent = _sent_token(request), request.form.get("csrf", "")
    if not (token and hmac.compare_digest(token.encode(), sent.encode())):
        raise Forbidden(
            "This form is out of date, or the browser refuses cookies, so nothing was changed. "
            "Go back, reload the page, and try again."
        )
