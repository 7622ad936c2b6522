"""Points an app and its FairQueue at an in-process Redis, and back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import fakeredis
import kombu
import redis
from kombu import pools

from fairqueue._app import FairQueue
from fairqueue._broker.broker import Broker, Clock
from fairqueue._broker.client import Client
from fairqueue._broker.refusals import RecentRefusals
from fairqueue._fake.results import MemoryBackend
from fairqueue._hooks.app import wrap_connection
from fairqueue._limits.slots import SlotKeeper
from fairqueue._transport.channel import MARKER, FairChannel, Transport
from fairqueue._transport.server import KombuServer


class _NoMemory(RecentRefusals):
    """Remembered refusals are counted later, from a thread that could outlive the test."""

    def recall(self, queue: str, tenant: str, cost: float) -> None:
        return None


def _transport_on(server: fakeredis.FakeServer) -> type:
    fake: Any = fakeredis.FakeRedis(server=server).connection_pool

    def init(connection: Any, **_: object) -> None:
        fake.connection_class.__init__(connection, **fake.connection_kwargs)

    bases = (fake.connection_class, redis.Connection)
    connection_class = type("FakeConnection", bases, {"__init__": init})
    channel = type("FakeChannel", (FairChannel,), {"connection_class": connection_class})
    return type("FakeTransport", (Transport,), {"Channel": channel})


@contextlib.contextmanager
def _connections(app: Any, marker: str) -> Iterator[None]:
    transport = _transport_on(fakeredis.FakeServer())

    def connection(*_: object, transport_options: Any = None, **__: object) -> Any:
        options = {**(transport_options or {}), MARKER: marker}
        return kombu.Connection("in-process", transport=transport, transport_options=options)

    # `app.control` keeps the pool that it first used.
    control = vars(app).pop("control", None)
    real = wrap_connection(app, lambda _: connection)
    try:
        yield
    finally:
        for group in (pools.producers, pools.connections):
            with contextlib.suppress(KeyError):
                del group[app.connection_for_write()]
        wrap_connection(app, lambda _: real)
        vars(app).pop("control", None)
        if control:
            app.control = control


def _results(app: Any) -> Any:
    """An app with no result backend keeps none, as in production."""
    if not (app.backend_cls or app.conf.result_backend):
        return contextlib.nullcontext()
    fake, real = MemoryBackend(app), type(app).backend
    backend = property(lambda one: fake if one is app else real.fget(one))
    return mock.patch.object(type(app), "backend", backend)


@contextlib.contextmanager
def pointed_at_fake(fq: FairQueue, clock: Clock) -> Iterator[None]:
    app, broker = fq._app, fq._broker
    with contextlib.ExitStack() as stack:
        if app.conf.task_always_eager:
            # Under a namespace, such as Django's CELERY_, the prefixed setting wins.
            prefix = app.conf.prefix
            keys = ["task_always_eager", *([f"{prefix}TASK_ALWAYS_EAGER"] if prefix else [])]
            app.conf.update(dict.fromkeys(keys, False))
            stack.callback(app.conf.update, dict.fromkeys(keys, True))
        # With a store, the broker's connections stay stock, and so have no marker.
        stack.enter_context(_connections(app, getattr(fq._connections, "marker", "")))
        stack.enter_context(_results(app))
        server = KombuServer(app.connection_for_write)
        # The app's own server keeps the first connection that it makes, which must not be ours.
        stack.enter_context(mock.patch.dict(vars(fq._lists), vars(server), clear=True))
        publishing = getattr(fq._connections, "publishing_broker", broker)
        for owner, name, fake in (
            (fq, "_server", fq._lists),
            (publishing, "client", Client(server)),
            (fq._quick_broker, "client", Client(server)),
            (fq._quick_broker, "clock", clock),
            (broker, "client", Client(server)),
            (broker, "clock", clock),
            (fq._publisher, "refusals", _NoMemory(broker)),
            # Its thread may outlive the test, so it gets a broker that is never restored.
            (fq, "_keeper", SlotKeeper(Broker(Client(server), broker.policy, clock))),
        ):
            stack.enter_context(mock.patch.object(owner, name, fake))
        yield
