"""Django turns a view's exception into a 500 before WSGI or ASGI middleware can see it."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from fairqueue.web._reply import find_refusal, reply_to


class DjangoMiddleware:
    """Listed in `MIDDLEWARE`, it answers a view's `Refused`, under WSGI and ASGI alike."""

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self._get_response = get_response
        # Imported here, so that `fairqueue.web` needs no Django.
        self._response_class = import_module("django.http").HttpResponse
        sync = import_module("asgiref.sync")
        if sync.iscoroutinefunction(get_response):
            sync.markcoroutinefunction(self)

    def __call__(self, request: Any) -> Any:
        return self._get_response(request)

    def process_exception(self, request: Any, exception: Exception) -> Any:
        refusal = find_refusal(exception)
        if refusal is None:
            return None
        status, headers, body = reply_to(refusal)
        response = self._response_class(body, status=status.value, headers=headers)
        # Django logs a 5xx as an error, and by default mails the admins: once per shed request.
        response._has_been_logged = status >= 500
        return response
