"""Reads a `redis+cluster://` URL. No error quotes it, since it may hold a password."""

from __future__ import annotations

from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from redis.connection import parse_url

from fairqueue._broker.sharding import DEFAULT_SHARDS, MOST_SHARDS
from fairqueue._errors import PolicyError
from fairqueue._policy.explain import did_you_mean

SCHEMES = ("redis+cluster", "rediss+cluster")
Address = tuple[str, int]

_TIMEOUTS = {"socket_timeout": 4, "socket_connect_timeout": 2}
_KEYS = ("shards", "global_keyprefix", "health_check_interval", "client_name", *_TIMEOUTS)
_TLS_KEYS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname")
_FORM = "Write it as redis+cluster://HOST:PORT, with a ; between the URLs of several nodes"
_NOT_VALID = (
    f"store is not a valid URL. {_FORM}, numbers for the timeouts, and any / ? # ; or @ "
    "in the password percent-encoded"
)


class ClusterUrl(NamedTuple):
    scheme: str
    nodes: list[Address]
    shards: int
    global_prefix: str
    # For redis-py's connections.
    options: dict[str, Any]

    @property
    def has_tls(self) -> bool:
        return self.scheme == "rediss+cluster"


def _read_node(url: str, scheme: str) -> tuple[Address, dict[str, Any]]:
    try:
        parts = urlsplit(url)
        options = dict(parse_url(url.replace("+cluster", "", 1)))  # type: ignore[no-untyped-call]
    except ValueError:
        raise PolicyError(_NOT_VALID) from None
    if "@" in parts.path + parts.query + parts.fragment:  # A password has ended the host early.
        raise PolicyError(_NOT_VALID)
    if parts.scheme != scheme or "host" not in options:
        raise PolicyError(f"store does not name a node of a Cluster. {_FORM}")
    if parts.path not in ("", "/", "/0"):
        raise PolicyError("store names a database, and a Cluster has only one. Leave the path out")
    known = (*_KEYS, *_TLS_KEYS) if scheme == "rediss+cluster" else _KEYS
    for key, values in parse_qs(parts.query, keep_blank_values=True).items():
        if key in _TLS_KEYS and key not in known:
            raise PolicyError(f"store has {key}, which needs a URL that starts rediss+cluster://")
        if key not in known:
            raise PolicyError(f"store has no option {key!r}; {did_you_mean(key, known, 'options')}")
        options.setdefault(key, values[0])
    for key in ("db", "connection_class"):
        options.pop(key, None)
    return (options.pop("host"), options.pop("port", 6379)), options


def _read_shards(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 1 <= int(text[:9]) <= MOST_SHARDS):
        raise PolicyError(
            f"store: shards={text[:20]} is not a whole number from 1 to {MOST_SHARDS}"
        )
    return int(text)


def parse(url: str) -> ClusterUrl:
    scheme = "rediss+cluster" if url.startswith("rediss") else "redis+cluster"
    nodes, options = [], dict[str, Any](_TIMEOUTS)
    for one in url.strip().strip(";").split(";"):
        address, own = _read_node(one.strip(), scheme)
        nodes.append(address)
        options |= own
    if not all(isinstance(options[key], int | float) and options[key] > 0 for key in _TIMEOUTS):
        raise PolicyError("store: a timeout is a number of seconds above 0")
    shards = _read_shards(options.pop("shards", str(DEFAULT_SHARDS)))
    prefix = options.pop("global_keyprefix", "")
    if "{" in prefix:
        raise PolicyError("store: a global_keyprefix with a { would put all shards on one node")
    if "ssl_cert_reqs" in options:  # kombu writes it as CERT_REQUIRED.
        options["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
    return ClusterUrl(scheme, nodes, shards, prefix, options)
