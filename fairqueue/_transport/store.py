"""Reads the URL of a store: the Redis that keeps fair queues, apart from Celery's broker."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlsplit

import kombu
from redis import exceptions

from fairqueue._broker.client import Client, PoolServer, Server
from fairqueue._broker.cluster import Cluster
from fairqueue._errors import PolicyError
from fairqueue._policy.explain import did_you_mean
from fairqueue._transport.server import TIMEOUTS, KombuServer

_SCHEMES = ("redis", "rediss", "redis+socket", "sentinel")
_CLUSTER_SCHEMES = ("redis+cluster", "rediss+cluster")
_UNREADABLE = (
    "store is not a valid URL, such as redis://:password@host:6379/0. "
    "Percent-encode any / ? # ; or @ in its password"
)


class DescribedServer(Server, Protocol):
    def describe(self) -> str:
        """Its URL, with no password."""


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def _count(text: str) -> int:
    if int(text) < 0:
        raise ValueError
    return int(text)


def _flag(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def _certificate_need(text: str) -> str:
    needs = ("none", "optional", "required")
    return needs[needs.index(text.lower().removeprefix("cert_"))]


_EXPECTED: dict[Callable[[str], Any], str] = {
    _seconds: "a number of seconds above 0",
    _count: "a whole number",
    _flag: "true or false",
    _certificate_need: "required, optional or none",
}
_Keys = dict[str, Callable[[str], Any]]
_COMMON_KEYS: _Keys = {
    "global_keyprefix": str,
    "client_name": str,
    "socket_timeout": _seconds,
    "socket_connect_timeout": _seconds,
    "socket_keepalive": _flag,
    "health_check_interval": _count,
    "max_connections": _count,
}
_TLS_KEYS: _Keys = {
    **dict.fromkeys(("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"), str),
    "ssl_cert_reqs": _certificate_need,
    "ssl_check_hostname": _flag,
}
_SENTINEL_KEYS: _Keys = {
    **dict.fromkeys(("master_name", "sentinel_username", "sentinel_password"), str),
    "min_other_sentinels": _count,
}
_OWN_KEYS: dict[str, _Keys] = {
    "redis": {},
    "rediss": _TLS_KEYS,
    "redis+socket": {"virtual_host": _count},
    "sentinel": _SENTINEL_KEYS | _TLS_KEYS,
}


class _OneRedis(KombuServer):
    """Before its first command it makes sure that the server is no node of a Cluster.

    A node serves the few keys that it happens to own, until they are moved.
    """

    _is_checked = False

    def pool(self, timeout_s: float | None) -> Any:
        pool = super().pool(timeout_s)
        if not self._is_checked:
            if _is_cluster_node(pool):
                raise PolicyError(
                    f"The store at {self.connection.host} is a node of a Redis Cluster. Name it as "
                    "redis+cluster://HOST:PORT, or rediss+cluster:// for TLS, with no database"
                )
            self._is_checked = True
        return pool


def _is_cluster_node(pool: Any) -> bool:
    try:
        return "cluster_enabled:1" in str(Client(PoolServer(pool)).command("INFO", "cluster"))
    except exceptions.ResponseError as error:
        # A node refuses to select a database. Any other refusal is of INFO, by an ACL.
        return "cluster mode" in str(error)


def _scheme_of(url: object) -> str:
    if not isinstance(url, str):
        raise PolicyError(f"store is a URL, such as redis://host:6379/0, not {type(url).__name__}")
    found = re.match(r"([\w+.-]{1,30})://", url)
    if found and found[1] in (*_SCHEMES, *_CLUSTER_SCHEMES):
        return found[1]
    names = ", ".join(f"{scheme}://" for scheme in (*_SCHEMES, *_CLUSTER_SCHEMES))
    wrong = f"starts with {found[0]}" if found else "has no scheme" if url else "is empty"
    raise PolicyError(
        f"store must name a Redis, but it {wrong}. Start it with one of {names}. "
        "Any other broker goes in Celery's broker_url"
    )


def _check_place(place: str, scheme: str) -> None:
    # The parser's own message quotes the part that it could not read, which may be a password.
    try:
        parts = urlsplit(place)
        has_place = parts.path if scheme == "redis+socket" else parts.hostname and parts.port != 0
    except ValueError:
        raise PolicyError(_UNREADABLE) from None
    has_database = scheme == "redis+socket" or re.fullmatch(r"/?\d*", parts.path)
    if not (parts.scheme == scheme and has_place and has_database):
        raise PolicyError(_UNREADABLE)


def _read_options(query: str, scheme: str) -> dict[str, Any]:
    known, options = _COMMON_KEYS | _OWN_KEYS[scheme], {}
    for key, text in parse_qsl(query, keep_blank_values=True):
        if key not in known:
            hint = did_you_mean(key, sorted(known), "keys")
            if key == "shards":
                hint = "it is for a Cluster, whose URL starts with redis+cluster://"
            raise PolicyError(f"store: a {scheme}:// URL has no key {key!r}; {hint}")
        try:
            options[key] = known[key](text)
        except ValueError:
            raise PolicyError(f"store: {key} must be {_EXPECTED[known[key]]}") from None
    return options


def _connection_settings(url: str, scheme: str) -> dict[str, Any]:
    """The arguments of a `kombu.Connection`."""
    places, _, queries = zip(*(one.partition("?") for one in url.split(";")), strict=True)
    for place in places:
        _check_place(place, scheme)
    if places[1:] and scheme != "sentinel":
        raise PolicyError("store names one Redis. For failover, use sentinel:// or a Cluster")
    options = _read_options("&".join(queries), scheme)
    settings: dict[str, Any] = {"hostname": ";".join(places)}
    if "virtual_host" in options:
        settings["virtual_host"] = str(options.pop("virtual_host"))
    tls = {key: options.pop(key) for key in _TLS_KEYS if key in options}
    if tls or scheme == "rediss":
        settings["ssl"] = {"ssl_cert_reqs": "required"} | tls
    if scheme == "sentinel":
        if not options.get("master_name"):
            raise PolicyError("store: a sentinel:// URL must end with ?master_name=NAME")
        login = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
        timeouts = {key: options.get(key, usual) for key, usual in TIMEOUTS.items()}
        secure = {"ssl": True, **settings["ssl"]} if tls else {}
        options["sentinel_kwargs"] = login | timeouts | secure
    return settings | {"transport_options": TIMEOUTS | options}


def open_store(url: object) -> DescribedServer:
    """Checks the URL, and connects to nothing yet."""
    scheme = _scheme_of(url)
    # A # or a ? in a password would have its parts read, and quoted, as a host or a key.
    if re.search(r"#|\?[^;]*@", str(url)):
        raise PolicyError(_UNREADABLE)
    if scheme in _CLUSTER_SCHEMES:
        return Cluster(str(url))
    settings = _connection_settings(str(url), scheme)
    return _OneRedis(lambda: kombu.Connection(**settings))
