"""Points an app's connections at the fair transport."""

from __future__ import annotations

import os
from typing import Any

from kombu.utils.url import maybe_sanitize_url

from fairqueue import _private
from fairqueue._broker.broker import Broker
from fairqueue._errors import PolicyError
from fairqueue._transport.channel import MARKER, SCHEMES, register

# Without these a Redis that has frozen, or a host that is gone, would hang `.delay()`.
_TIMEOUTS = {"socket_timeout": 4, "socket_connect_timeout": 2}


def _require_redis(url: str | list[str] | None, transport: object) -> None:
    first = url[0] if url and not isinstance(url, str) else url
    scheme = transport or str(first).partition("://")[0].partition("+")[0]
    if scheme not in SCHEMES:
        found = f"broker_transport is {transport!r}" if transport else "broker_url is not set"
        if first and not transport:
            found = f"broker_url is {maybe_sanitize_url(first)!r}"
        raise PolicyError(
            f"fairqueue needs a Redis broker, but {found}. Use a URL that starts with redis://, "
            "rediss://, redis+socket:// or sentinel://"
        )


def attach(app: Any, broker: Broker) -> str:
    """Returns the marker that the app's connections now carry."""
    known = _private.settings_so_far(app)
    url = os.environ.get("CELERY_BROKER_URL") or known.get("broker_url")
    if url and not known.get("task_always_eager"):
        _require_redis(url, known.get("broker_transport"))
    marker, stock_connection = register(broker), app.amqp.Connection

    def connection(url: Any, *arguments: Any, **options: Any) -> Any:
        conf = app.conf
        # Any other URL is the app's own business, such as a second broker that it also writes to.
        if url in (conf.broker_write_url, conf.broker_read_url):
            if not conf.task_always_eager:
                _require_redis(url, options.get("transport"))
            given = options.get("transport_options") or {}
            options["transport_options"] = {**_TIMEOUTS, **given, MARKER: marker}
        return stock_connection(url, *arguments, **options)

    app.amqp.Connection = connection
    _private.forget_pools(app)
    return marker
