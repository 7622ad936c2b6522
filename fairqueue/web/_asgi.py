"""The ASGI middleware."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from functools import partial
from typing import Any

from fairqueue._errors import Refused
from fairqueue._policy.units import Importance
from fairqueue.web._guard import Guard, check_guard
from fairqueue.web._limiter import Permit, RouteLimiter, overloaded
from fairqueue.web._reply import find_refusal, reply_to

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class ASGIMiddleware:
    """Answers a `Refused` with its status and headers, and applies `guard` if there is one.

    Websockets and lifespan events pass through untouched.
    """

    def __init__(self, app: Callable[..., Awaitable[None]], *, guard: Guard | None = None) -> None:
        self.app = app
        self._guard = check_guard(guard)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        exchange = _Exchange(scope, receive, send)
        try:
            if self._guard is not None:
                importance = self._guard._classify(_route_path(scope), scope)
                if importance != "critical" and not await exchange.admit(self._guard, importance):
                    return
            await self.app(scope, exchange.receive, exchange.send)
        except Exception as error:
            refusal = find_refusal(error)
            if refusal is None or exchange.started:
                raise
            await exchange.refuse(refusal)
        finally:
            exchange.leave()


def _route_path(scope: Scope) -> str:
    path: str = scope["path"]
    root = scope.get("root_path", "").rstrip("/")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


class _Exchange:
    """One request and its response."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._place: tuple[RouteLimiter, Permit] | None = None
        self._read_ahead: list[Message] = []
        self._refused = False
        self.started = False

    async def admit(self, guard: Guard, importance: Importance) -> bool:
        """Wait for a slot. False means that the client left first."""
        limiter, loop, woken = guard._limiter, asyncio.get_running_loop(), asyncio.Event()
        permit = limiter.enter(importance, partial(loop.call_soon_threadsafe, woken.set))
        self._place = limiter, permit
        if permit.state == "waiting":
            watcher = asyncio.create_task(self._watch_client())
            try:
                while (sleep_s := limiter.poll(permit)) is not None:
                    timer = loop.call_later(sleep_s, woken.set)
                    await woken.wait()
                    woken.clear()
                    timer.cancel()
            finally:
                watcher.cancel()
                await asyncio.wait([watcher])
            if not watcher.cancelled():
                watcher.result()
        if permit.state == "refused":
            raise overloaded()
        return permit.state == "running"

    async def _watch_client(self) -> None:
        """Give up the place when the client hangs up, without reading a long upload to see it."""
        if any(name == b"expect" for name, _ in self._scope["headers"]):
            return  # A read would tell the client to send its body.
        while (message := await self._receive())["type"] != "http.disconnect":
            self._read_ahead.append(message)
            if message.get("more_body") or len(self._read_ahead) > 1:
                return
        self.leave()

    async def receive(self) -> Message:
        return self._read_ahead.pop(0) if self._read_ahead else await self._receive()

    async def send(self, message: Message) -> None:
        if self._refused:
            return
        if message["type"] == "http.response.start":
            # A Starlette app that is wrapped or mounted sends a 500 of its own while it handles
            # the exception, and only then lets it through.
            if message["status"] == 500 and (refusal := find_refusal(sys.exc_info()[1])):
                await self.refuse(refusal)
                return
            self.started = True
            if self._place:
                limiter, permit = self._place
                limiter.answered(permit, message["status"])
        await self._send(message)

    async def refuse(self, refusal: Refused) -> None:
        if self._refused:
            return
        self._refused = True
        status, headers, body = reply_to(refusal)
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status.value, "headers": raw})
        body = b"" if self._scope["method"] == "HEAD" else body
        await self._send({"type": "http.response.body", "body": body})

    def leave(self) -> None:
        if self._place:
            limiter, permit = self._place
            limiter.leave(permit)
