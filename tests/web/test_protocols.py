"""Paths through ASGI and WSGI that a real server takes only by chance."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from wsgiref.util import FileWrapper

import pytest
from fastapi import FastAPI
from flask import Flask

from fairqueue import RateLimited, Refused
from fairqueue.web import ASGIMiddleware, Guard, WSGIMiddleware


@pytest.fixture
def guard():
    guard = Guard(limit=1, waiting_room=20, max_wait="60s", target_wait="60s")
    yield guard
    assert (guard.stats().in_flight, guard.stats().waiting) == (0, 0)


def refuse():
    raise RateLimited(retry_after=1)


async def call_asgi(app, **scope):
    sent = []

    async def send(message):
        sent.append(message)

    base = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    await app(base | scope, asyncio.Event().wait, send)
    return sent


async def hang(scope, receive, send):
    if scope["path"] == "/":
        await asyncio.Event().wait()
    await send({"type": "http.response.start", "status": 200})


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("steps", range(5))
def test_cancellation_at_any_step_frees_the_slot_and_the_place(guard, order, steps):
    async def main():
        app = ASGIMiddleware(hang, guard=guard)
        tasks = [asyncio.create_task(call_asgi(app)) for _ in range(2)]
        await asyncio.sleep(0)
        assert (guard.stats().in_flight, guard.stats().waiting) == (1, 1)
        for index in order:
            tasks[index].cancel()
            for _ in range(steps):
                await asyncio.sleep(0)
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())


def test_with_the_slot_stuck_a_waiter_times_out_and_other_traffic_passes():
    async def main():
        app = ASGIMiddleware(hang, guard=Guard(limit=1, max_wait="10ms"))
        stuck = asyncio.create_task(call_asgi(app))
        await asyncio.sleep(0)
        scopes = [
            {"path": "/x"},
            {"path": "/x", "type": "websocket"},
            {"path": "/x", "type": "lifespan"},
            {"path": "/api/health", "root_path": "/api"},
        ]
        statuses = [(await call_asgi(app, **scope))[0]["status"] for scope in scopes]
        stuck.cancel()
        return statuses

    assert asyncio.run(main()) == [503, 200, 200, 200]


def test_a_refusal_after_the_response_began_is_raised(guard):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        refuse()

    with pytest.raises(RateLimited):
        asyncio.run(call_asgi(ASGIMiddleware(app, guard=guard)))


def test_a_mounted_app_is_covered():
    app, inner = FastAPI(), FastAPI()
    inner.get("/x")(refuse)
    app.mount("/inner", inner)
    app.add_middleware(ASGIMiddleware)
    start, _ = asyncio.run(call_asgi(app, path="/inner/x"))
    assert start["status"] == 429


def call_wsgi(app, guard):
    heads, written = [], []

    def start_response(status, headers):
        heads.append(status)
        return written.append

    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "wsgi.file_wrapper": FileWrapper}
    return WSGIMiddleware(app, guard=guard)(environ, start_response), heads, written


def test_a_lazy_body_may_be_refused_until_its_first_chunk(guard):
    def app(environ, start_response):
        start_response("200 OK", [])
        yield refuse()

    assert call_wsgi(app, guard)[1] == ["429 Too Many Requests"]


@pytest.mark.parametrize("ending", ["closed unread", "read, never closed", "raises"])
def test_a_stream_holds_its_slot_until_it_ends_in_any_way(guard, ending):
    closed = []

    class Body:
        def __iter__(self):
            yield b"a"
            yield refuse() if ending == "raises" else b"b"

        def close(self):
            closed.append(True)
            if ending == "closed unread":
                raise OSError

    body, _, _ = call_wsgi(lambda environ, start: start("200 OK", []) and Body(), guard)
    assert guard.stats().in_flight == 1
    if ending == "read, never closed":
        assert list(body) == [b"a", b"b"]
    else:
        with pytest.raises((OSError, RateLimited)):
            list(body) if ending == "raises" else body.close()
    assert guard.stats().in_flight == 0
    body.close()
    assert closed == [True]


def test_files_and_write_reach_the_server_as_they_are(guard):
    file = FileWrapper(io.BytesIO(b"b"))

    def app(environ, start_response):
        start_response("200 OK", [])(b"a")
        return file

    assert call_wsgi(app, guard) == (file, ["200 OK"], [b"a"])


def test_threads_never_exceed_the_limit(guard):
    inside, peaks = [], []

    def app(environ, start_response):
        start_response("200 OK", [])
        inside.append(1)
        yield b""
        peaks.append(len(inside))
        inside.pop()

    def request(_):
        body, _, _ = call_wsgi(app, guard)
        asyncio.run(asyncio.sleep(0))  # Gives up the GIL while the slot is held.
        return list(body)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(request, range(200)))
    assert peaks == [1] * 200


def test_flask_keeps_a_handler_of_its_own():
    app = Flask(__name__)
    app.get("/")(refuse)
    app.register_error_handler(Refused, lambda refusal: ("later", 202))
    app.wsgi_app = WSGIMiddleware(app.wsgi_app)
    assert app.test_client().get("/").status_code == 202
