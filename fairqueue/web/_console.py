"""`Console`, which mounts the pages in a host app and asks the host who may see them."""

from __future__ import annotations

import asyncio
import inspect
import io
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from fairqueue._app import FairQueue
from fairqueue._process import PerProcess

if TYPE_CHECKING:
    from fairqueue._console.visit import Viewer

Access = Literal["read", "change"] | None
Authorize = Callable[[Any], Access | Awaitable[Access]]
User = Callable[[Any], object]
# Gives the result of a host's function, which may be a coroutine function.
_Call = Callable[[Callable[[Any], Any]], Any]

_VIEWER = "fairqueue.viewer"


def require_extra() -> None:
    needed = ("a2wsgi", "jinja2", "waitress", "werkzeug")
    if missing := [name for name in needed if not find_spec(name)]:
        raise ImportError(
            f"The console needs {', '.join(missing)}, which the `console` extra brings: "
            "pip install 'fairqueue[console]'"
        )


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value


def _calling(argument: object, run: Callable[[Any], Any]) -> _Call:
    """`run` takes a coroutine to its end."""

    def call(function: Callable[[Any], Any]) -> Any:
        value = function(argument)
        return run(_awaited(value)) if inspect.isawaitable(value) else value

    return call


async def _called_off_the_loop(function: Callable[[Any], Any], scope: object) -> Any:
    """A plain function may block, so it runs on a thread. A coroutine runs on the host's loop."""
    value = await asyncio.to_thread(function, scope)
    return await value if inspect.isawaitable(value) else value


def _is_changing(access: object, method: str) -> bool:
    return access == "change" and method == "POST"


def _viewer(access: object, name: object, address: str | None) -> Viewer | None:
    from fairqueue._console.visit import Viewer

    if access is None or access is False:
        return None
    if access not in ("read", "change"):
        raise ValueError(f'authorize must return None, "read" or "change", not {access!r}')
    return Viewer(access == "change", str(name or f"someone at {address or 'no address'}"))


class Console:
    """The web console, to mount under any prefix through `wsgi`, `asgi` or Django's `urls`.

    For each request, `authorize` gets the host's own environ, scope or request. It returns `None`
    to refuse, "read" or "change". `user` gets the same, and gives a name for the log of changes.
    """

    def __init__(
        self,
        fq: FairQueue,
        *,
        authorize: Authorize,
        user: User | None = None,
        show_arguments: bool = False,
    ) -> None:
        if not isinstance(fq, FairQueue):
            raise TypeError(f"Console takes the app's FairQueue first, not {type(fq).__name__}")
        if not callable(authorize):
            raise TypeError(
                'authorize is a function of the request that returns None, "read" or "change", '
                f"not {authorize!r}"
            )
        if not (user is None or callable(user)):
            raise TypeError(f"user is a function of the request that returns a name, not {user!r}")
        require_extra()
        from fairqueue._console.site import Site

        self._authorize, self._user = authorize, user
        self._site = Site(fq, show_arguments=show_arguments)
        self.asgi = _ASGIApp(self)

    def wsgi(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        call = _calling(environ, asyncio.run)
        viewer = self._viewer(call, environ["REQUEST_METHOD"], environ.get("REMOTE_ADDR"))
        return self._site.answer(environ, viewer)(environ, start_response)

    @property
    def urls(self) -> list[Any]:
        """For `path("queues/", include(console.urls))`."""

        def view(request: Any, page: str, **_: object) -> Any:
            return self._answer_django(request, page)

        # The console checks its forms by itself, in the same way under every host.
        exempt = import_module("django.views.decorators.csrf").csrf_exempt(view)
        return [import_module("django.urls").re_path(r"^(?P<page>.*)\Z", exempt)]

    def _answer_django(self, request: Any, page: str) -> Any:
        body = request.body  # First, since Django cannot give it once a host has read a form.
        call = _calling(request, import_module("asgiref.sync").async_to_sync(_awaited))
        viewer = self._viewer(call, request.method, request.META.get("REMOTE_ADDR"))
        # A route that does not end in a slash matches its bare prefix, which the site redirects.
        is_bare = not (page or request.path.endswith("/"))
        prefix, path = (request.path, "") if is_bare else ("", f"/{page}")
        environ = request.META | {
            "SCRIPT_NAME": prefix.encode().decode("latin-1"),
            "PATH_INFO": path.encode().decode("latin-1"),
            "CONTENT_LENGTH": str(len(body)),
            "wsgi.input": io.BytesIO(body),
            "wsgi.url_scheme": request.scheme,
        }
        answer = self._site.answer(environ, viewer)
        response = import_module("django.http").HttpResponse(answer.data, status=answer.status_code)
        for name, value in answer.headers:
            if name == "Set-Cookie":
                response.cookies.load(value)
            else:
                response[name] = value
        # While Redis is away, each open page would otherwise mail the admins every few seconds.
        response._has_been_logged = answer.status_code == 503
        return response

    def _viewer(self, call: _Call, method: str, address: str | None) -> Viewer | None:
        access = call(self._authorize)
        name = call(self._user) if self._user and _is_changing(access, method) else None
        return _viewer(access, name, address)


class _ASGIApp:
    """An object and not a method, since servers tell ASGI 3 from 2 by `__call__`."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._on_threads = PerProcess(lambda: import_module("a2wsgi").WSGIMiddleware(self._wsgi))

    async def __call__(self, scope: MutableMapping[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            scope = {**scope, _VIEWER: await self._viewer(scope)}
        await self._on_threads.get()(scope, receive, send)

    async def _viewer(self, scope: MutableMapping[str, Any]) -> Viewer | None:
        authorize, user = self._console._authorize, self._console._user
        access = await _called_off_the_loop(authorize, scope)
        is_changing = _is_changing(access, scope["method"])
        name = await _called_off_the_loop(user, scope) if user and is_changing else None
        return _viewer(access, name, (scope.get("client") or [None])[0])

    def _wsgi(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        viewer = environ["asgi.scope"][_VIEWER]
        return self._console._site.answer(environ, viewer)(environ, start_response)
