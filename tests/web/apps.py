"""The same views under each framework, for real servers to load."""

import asyncio
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path

from fairqueue import CostTooHigh, Overloaded, QueueFull, RateLimited
from fairqueue.web import ASGIMiddleware, Guard, WSGIMiddleware

if sys.version_info < (3, 11):
    from exceptiongroup import ExceptionGroup

guard = Guard(
    limit=1,
    waiting_room=1,
    max_wait="60s",
    target_wait="60s",
    routes={"/view/bulk": "bulk", "/view/checkout": "interactive", "/view/stats": "critical"},
)
urlpatterns = []


def view(name):
    rate = RateLimited("acme is over", retry_after=1.5, limit=100, remaining=0, window=60)
    errors = {
        "rate": rate,
        "full": QueueFull(reason="tenant_full", retry_after=1),
        "overloaded": Overloaded(retry_after=3),
        "cost": CostTooHigh(),
        "group": ExceptionGroup("", [Overloaded(retry_after=1), ExceptionGroup("", [rate])]),
        "mixed": ExceptionGroup("", [rate, KeyError()]),
        "bug": KeyError(),
    }
    if name in errors:
        raise errors[name]
    return asdict(guard.stats())


def is_held():
    return Path(os.environ["HOLD_FILE"]).exists()


def stream():
    while is_held():
        yield b"."
        time.sleep(0.01)


async def async_stream():
    while is_held():
        yield b"."
        await asyncio.sleep(0.01)


def bare_fastapi():
    from fastapi import FastAPI, Request, Response
    from fastapi.responses import StreamingResponse

    app = FastAPI()
    app.get("/view/{name}")(view)
    app.get("/health")(lambda: "ok")
    app.get("/stream")(lambda: StreamingResponse(async_stream()))

    @app.post("/echo")
    async def echo(request: Request):
        return Response(await request.body())

    return app


def fastapi_added():
    app = bare_fastapi()

    @app.middleware("http")
    async def in_a_task_group(request, call_next):
        return await call_next(request)

    app.add_middleware(ASGIMiddleware, guard=guard)
    return app


def fastapi_wrapped():
    return ASGIMiddleware(bare_fastapi(), guard=guard)


def flask():
    from flask import Flask, request
    from werkzeug.middleware.proxy_fix import ProxyFix

    app = Flask(__name__)
    app.wsgi_app = WSGIMiddleware(ProxyFix(app.wsgi_app), guard=guard)
    app.get("/view/<name>")(view)
    app.get("/health", endpoint="health")(lambda: "ok")
    app.get("/stream", endpoint="stream")(lambda: app.response_class(stream()))
    app.post("/echo", endpoint="echo")(lambda: request.get_data())
    return app


def set_up_django(chunks):
    from django.conf import settings
    from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
    from django.urls import path

    settings.configure(
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["127.0.0.1"],
        SECRET_KEY="test",
        MIDDLEWARE=["django.middleware.common.CommonMiddleware", "fairqueue.web.DjangoMiddleware"],
    )
    urlpatterns[:] = [
        path("view/<name>", lambda request, name: JsonResponse(view(name))),
        path("health", lambda request: HttpResponse("ok")),
        path("stream", lambda request: StreamingHttpResponse(chunks())),
        path("echo", lambda request: HttpResponse(request.body)),
    ]


def django_wsgi():
    from django.core.wsgi import get_wsgi_application

    set_up_django(stream)
    return WSGIMiddleware(get_wsgi_application(), guard=guard)


def django_asgi():
    from django.core.asgi import get_asgi_application

    set_up_django(async_stream)
    return ASGIMiddleware(get_asgi_application(), guard=guard)
