"""The WSGI middleware."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

from fairqueue.web._flask import teach_flask
from fairqueue.web._guard import Guard, check_guard
from fairqueue.web._limiter import overloaded
from fairqueue.web._reply import find_refusal, reply_to

Environ = dict[str, Any]
StartResponse = Callable[..., Callable[[bytes], object]]


class WSGIMiddleware:
    """Answers a `Refused` with its status and headers, and applies `guard` if there is one.

    Given a Flask app or its `wsgi_app`, it also registers an error handler there.
    """

    def __init__(self, app: Callable[..., Iterable[bytes]], *, guard: Guard | None = None) -> None:
        self.app = app
        self._guard = check_guard(guard)
        teach_flask(app)

    def __call__(self, environ: Environ, start_response: StartResponse) -> Iterable[bytes]:
        head = _Head(start_response)
        try:
            with ExitStack() as cleanup:
                answered = self._admit(environ, cleanup)
                body = self.app(environ, head.start_response)
                chunks = None if _is_ready(body, environ) else _begin(body, cleanup)
                head.send()
                answered(head.status)
                return body if chunks is None else _Body(chunks, cleanup.pop_all())
        except Exception as error:
            refusal = find_refusal(error)
            if refusal is None or head.sent:
                raise
            status, headers, content = reply_to(refusal)
            start_response(f"{status.value} {status.phrase}", list(headers.items()))
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [content]

    def _admit(self, environ: Environ, cleanup: ExitStack) -> Callable[[int], None]:
        """Wait for a slot, which `cleanup` frees. The result takes the response's status."""
        if self._guard is None:
            return lambda status: None
        path = environ.get("PATH_INFO", "").encode("latin-1", "replace").decode(errors="replace")
        importance = self._guard._classify(path, environ)
        if importance == "critical":
            return lambda status: None
        limiter, woken = self._guard._limiter, threading.Event()
        permit = limiter.enter(importance, woken.set)
        cleanup.callback(limiter.leave, permit)
        while permit.state == "waiting" and (sleep_s := limiter.poll(permit)) is not None:
            woken.wait(sleep_s)
        if permit.state == "refused":
            raise overloaded()
        return lambda status: limiter.answered(permit, status)


def _is_ready(body: Iterable[bytes], environ: Environ) -> bool:
    """Whether the app's work is over. The server then needs the body itself, for `sendfile`."""
    return type(body) in (list, tuple, environ.get("wsgi.file_wrapper"))


def _begin(body: Iterable[bytes], cleanup: ExitStack) -> Iterator[bytes]:
    """Run a lazy body up to its first chunk, before which it may still be refused."""
    if hasattr(body, "close"):
        cleanup.callback(body.close)
    rest = iter(body)
    return chain(list(islice(rest, 1)), rest)


class _Head:
    """Holds back the status and headers, since some servers cannot replace them once given."""

    def __init__(self, start_response: StartResponse) -> None:
        self._start_response = start_response
        self._held: tuple[str, list[tuple[str, str]]] | None = None
        self._write: Callable[[bytes], object]
        self.sent = False

    @property
    def status(self) -> int:
        return int(self._held[0][:3]) if self._held else 500

    def start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], object]:
        if self.sent:
            return self._start_response(status, headers, exc_info)
        self._held = status, headers
        return lambda data: self.send()(data)

    def send(self) -> Callable[[bytes], object]:
        if not self.sent:
            if self._held is None:
                raise RuntimeError("the WSGI app gave a body without calling start_response")
            self.sent = True
            self._write = self._start_response(*self._held)
        return self._write


class _Body:
    """Not a generator, whose `finally` is skipped if it is closed before its first step."""

    def __init__(self, chunks: Iterator[bytes], cleanup: ExitStack) -> None:
        self._chunks = chunks
        self._cleanup = cleanup

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        try:
            return next(self._chunks)
        except BaseException:
            # Outer middleware often forgets to pass `close` on, which must not cost a slot.
            self.close()
            raise

    def close(self) -> None:
        self._cleanup.close()
