"""Flask turns a view's exception into a 500 before WSGI middleware can see it."""

from __future__ import annotations

from typing import Any

from fairqueue._errors import Refused
from fairqueue.web._reply import find_refusal, reply_to


def teach_flask(wrapped: Any) -> None:
    """If `wrapped` leads to a Flask app, give that app a handler for refusals."""
    app = _find_flask(wrapped)
    if app is None:
        return
    if Refused not in app.error_handler_spec[None][None]:
        app.register_error_handler(Refused, _respond)
    # A handler for exception groups would take all of them from the app's own handlers.
    handle = app.handle_user_exception
    app.handle_user_exception = lambda error: handle(find_refusal(error) or error)


def _find_flask(wrapped: Any) -> Any:
    # Middleware such as ProxyFix keeps what it wraps in `app`. The bound guards against a cycle.
    for _ in range(20):
        wrapped = getattr(wrapped, "__self__", wrapped)
        if hasattr(wrapped, "wsgi_app") and hasattr(wrapped, "register_error_handler"):
            return wrapped
        wrapped = getattr(wrapped, "app", None)
    return None


def _respond(refusal: Refused) -> tuple[bytes, int, dict[str, str]]:
    status, headers, body = reply_to(refusal)
    return body, status.value, headers
