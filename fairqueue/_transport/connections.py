"""Points an app's connections at the fair transport, and lends them out from Celery's own pool."""

from __future__ import annotations

import contextlib
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kombu.exceptions import OperationalError
from kombu.utils.url import maybe_sanitize_url
from redis import RedisError

from fairqueue._broker.broker import Broker
from fairqueue._errors import PolicyError, Refused
from fairqueue._hooks import app as app_hooks
from fairqueue._hooks.hook import Method
from fairqueue._transport.channel import MARKER, SCHEMES, register
from fairqueue._transport.server import TIMEOUTS

T = TypeVar("T")


def _require_redis(url: str | list[str] | None, transport: object) -> None:
    first = url[0] if url and not isinstance(url, str) else url
    scheme = transport or str(first).partition("://")[0].partition("+")[0]
    if str(first).startswith(("redis+cluster://", "rediss+cluster://")):
        raise PolicyError(
            "A Redis Cluster cannot be Celery's broker. Give its URL as the store, with "
            "FairQueue(app, policy, store=URL), and set broker_url to RabbitMQ or a single Redis"
        )
    if scheme not in SCHEMES:
        found = f"broker_transport is {transport!r}" if transport else "broker_url is not set"
        if first and not transport:
            found = f"broker_url is {maybe_sanitize_url(first)!r}"
        raise PolicyError(
            f"fairqueue needs a Redis broker, but {found}. Use a URL that starts with redis://, "
            "rediss://, redis+socket:// or sentinel://, or keep this broker and add a Redis for "
            'the fair queues: FairQueue(app, policy, store="redis://...")'
        )


def outwaiting_scripts(connection: Any, send: Callable[[], T]) -> T:
    """Repeats `send` while another client's long script keeps Redis busy, up to `socket_timeout`.

    fairqueue's own commands wait by themselves. This is for kombu's, which connect and declare.
    """
    began_at = time.monotonic()
    while True:
        try:
            return send()
        except OperationalError as error:
            patience_s = connection.transport_options.get("socket_timeout") or 0
            if not str(error).startswith("BUSY ") or time.monotonic() > began_at + patience_s:
                raise
        time.sleep(0.05)


class _PooledProducer:
    """Borrows a connection from Celery's pool, with a producer that stays on that connection.

    Celery's pool of producers sets each one up again at every use, for a fifth of a publish.
    """

    def __init__(self, app: Any) -> None:
        self._app = app

    def __enter__(self) -> Any:
        connection = self._connection = self._app.connection_or_acquire().__enter__()
        producer = getattr(connection, "fairqueue_producer", None)
        # Another user of the pool may have reconnected meanwhile.
        if producer is None or producer.channel.closed:
            producer = self._app.amqp.Producer(connection, auto_declare=False)
        self._producer, connection.fairqueue_producer = producer, None
        return producer

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None or issubclass(kind, Refused):
                self._connection.fairqueue_producer = self._producer
            elif issubclass(kind, OperationalError | RedisError):
                self._connection.collect()  # Its next user starts afresh, and may fail over.
        finally:
            self._connection.release()


class Connections(ABC):
    """One app's ways to its store and to Celery's broker."""

    app: Any
    broker: Broker

    @abstractmethod
    def owns(self, connection: Any) -> bool:
        """Whether it leads to this app's broker."""

    @abstractmethod
    def producer(self, given: Any = None) -> contextlib.AbstractContextManager[Any]:
        """The producer that the caller gave, or else one on a connection from Celery's pool."""

    @abstractmethod
    def with_retries(
        self,
        attempt: Callable[[Broker], T],
        producer: Any = None,
        options: Mapping[str, Any] | None = None,
    ) -> T:
        """Calls the store, and retries, fails over and fails as a publish does.

        `producer` is one that the caller holds. `options` are those of a call, which may have
        `retry` and `retry_policy`.
        """

    def send_with_retries(
        self, send: Callable[[Any], object], producer: Any, options: Mapping[str, Any]
    ) -> None:
        """The same for Celery's broker. `send` is given a producer."""
        with self.producer(producer) as held:
            self._retrying(held, lambda: send(held), options)

    def _retrying(
        self, producer: Any, attempt: Callable[[], T], options: Mapping[str, Any] | None
    ) -> T:
        conf, options = self.app.conf, options or {}
        policy = {**conf.task_publish_retry_policy, **(options.get("retry_policy") or {})}
        if not (conf.task_publish_retry if options.get("retry") is None else options["retry"]):
            policy = {"max_retries": 0}
        # A connection that is not open yet reads from here how to retry, as in a publish.
        producer.connection.transport_options.update(policy)
        retrying = producer.connection.ensure(producer, attempt, **policy)
        result: T = outwaiting_scripts(producer.connection, retrying)
        return result


class MarkedConnections(Connections):
    """Where the broker is the store. Each connection has a marker that leads its channels to us."""

    def __init__(self, app: Any, broker: Broker) -> None:
        known = app_hooks.settings_so_far(app)
        url = os.environ.get("CELERY_BROKER_URL") or known.get("broker_url")
        if url and not known.get("task_always_eager"):
            _require_redis(url, known.get("broker_transport"))
        self.app, self.broker, self.marker = app, broker, register(broker)
        app_hooks.wrap_connection(app, self._marking)

    def _marking(self, stock_connection: Method) -> Method:
        def connection(url: Any, *arguments: Any, **options: Any) -> Any:
            conf = self.app.conf
            # Any other URL is the app's own business, such as a second broker that it writes to.
            if url in (conf.broker_write_url, conf.broker_read_url):
                if not conf.task_always_eager:
                    _require_redis(url, options.get("transport"))
                given = options.get("transport_options") or {}
                options["transport_options"] = {**TIMEOUTS, **given, MARKER: self.marker}
            return stock_connection(url, *arguments, **options)

        return connection

    def owns(self, connection: Any) -> bool:
        return bool(connection.transport_options.get(MARKER) == self.marker)

    def producer(self, given: Any = None) -> contextlib.AbstractContextManager[Any]:
        return _PooledProducer(self.app) if given is None else contextlib.nullcontext(given)

    def with_retries(
        self,
        attempt: Callable[[Broker], T],
        producer: Any = None,
        options: Mapping[str, Any] | None = None,
    ) -> T:
        with self.producer(producer) as held:
            return self._retrying(held, lambda: attempt(held.channel.broker), options)
