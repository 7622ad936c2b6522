"""A Redis or Valkey Cluster as the store. `CLUSTER SLOTS` says which node has a shard.

redis-py's cluster client is not used. It repeats a command whose reply was lost, and it cannot
start while the first of the primaries is frozen.
"""

from __future__ import annotations

import contextlib
import math
import random
import re
import threading
import time
from typing import Any, NoReturn

import redis
from redis import exceptions
from redis.crc import key_slot

from fairqueue._broker import cluster_url
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE, Client, PoolServer, exchange, take_connection
from fairqueue._broker.cluster_url import Address
from fairqueue._broker.names import Keys
from fairqueue._broker.sharding import tag_of
from fairqueue._errors import PolicyError
from fairqueue._process import PerProcess

_UNBOUNDED = 2**31
_LOOK_UP_TIMEOUT_S, _LOOK_UP_EVERY_S = 1.0, 0.1
# A node that has let a call time out fails others at once for at least this long, or its shards
# would each cost a timeout. A limiter's timeout is too short to say anything of a node.
_SILENT_S, _TELLING_TIMEOUT_S = 2.0, 1.0
# How long a client that is not patient waits for a shard that is on its way to another node.
_BRIEF_WAIT_S, _PAUSE_S = 0.25, 0.02
_MOVING = re.compile(r"(MOVED|ASK|TRYAGAIN) ")
# Its `shard` is the last that this thread could not reach.
_last_failure = threading.local()


def ping_what_failed(broker: Broker) -> None:
    """Raises while the shard that last failed this thread is still out of reach."""
    failed = getattr(_last_failure, "shard", None)
    if failed and failed.cluster is broker.client.server:
        # With a script's keys, it too is refused while the shard is half moved.
        broker.shards[failed.number].client.command("EXISTS", *failed.keys().declared[1:])
    else:
        broker.ping()


def _is_moving(error: Exception) -> bool:
    kinds = exceptions.AskError, exceptions.TryAgainError
    return isinstance(error, kinds) or bool(_MOVING.match(str(error)))


def _is_down(error: Exception) -> bool:
    return isinstance(error, exceptions.ClusterDownError) or str(error).startswith("CLUSTERDOWN ")


class Cluster:
    """A `Server` that is only its shards. It connects at first use."""

    def __init__(self, url: str) -> None:
        self.url = cluster_url.parse(url)
        self.shards = [Shard(self, number) for number in range(self.url.shards)]
        self._silent_until: dict[Address, float] = {}
        # Each shard's primary, and all the nodes that have slots or stand by for them.
        self._map: dict[int, Address] | None = None
        self._known: set[Address] = set()
        self._pools: dict[tuple[Address, float | None], Any] = {}
        self._looking_up, self._looked_up_at = PerProcess(threading.Lock), -math.inf
        self._checking, self._is_checked = PerProcess(threading.RLock), False

    def describe(self) -> str:
        """Its URL, with no login and no options."""
        nodes = ((f"[{host}]" if ":" in host else host, port) for host, port in self.url.nodes)
        return ";".join(f"{self.url.scheme}://{host}:{port}" for host, port in nodes)

    def shard_clients(self, timeout_s: float | None, patient: bool) -> list[Client]:
        return [ShardClient(shard, timeout_s, patient=patient) for shard in self.shards]

    def keys(self, *_: object) -> NoReturn:
        raise TypeError("on a Cluster, a call goes to one of the broker's shards")

    pool = move_on = max_connections = alternatives = keys

    def node_of(self, shard: Shard) -> Address:
        if self._map is None:
            self.look_up()
        if node := (self._map or {}).get(shard.number):
            return node
        self.look_up_soon()
        raise exceptions.ConnectionError(f"no node serves shard {shard.number}")

    def is_silent(self, node: Address) -> bool:
        return time.monotonic() < self._silent_until.get(node, 0)

    def note_silence(self, node: Address) -> None:
        """Calls to it now fail at once. Only a thread of its own waits for it to answer again."""
        if self.is_silent(node):
            return
        at_least_until = time.monotonic() + _SILENT_S
        longest_s = self.url.options["socket_timeout"] + self.url.options["socket_connect_timeout"]

        def watch() -> None:
            with contextlib.suppress(redis.RedisError, OSError):
                while node in (self._map or {}).values():
                    self._silent_until[node] = time.monotonic() + longest_s + _SILENT_S
                    with contextlib.suppress(exceptions.TimeoutError):
                        self._ask(node, ("PING",), None)
                        break
            self._silent_until[node] = at_least_until

        self._silent_until[node] = at_least_until
        threading.Thread(target=watch, name="fairqueue-cluster", daemon=True).start()

    def pool_of(self, node: Address, timeout_s: float | None) -> Any:
        if (pool := self._pools.get((node, timeout_s))) is None:
            made = redis.ConnectionPool(
                redis.SSLConnection if self.url.has_tls else redis.Connection,
                _UNBOUNDED,
                host=node[0],
                port=node[1],
                **self._options(timeout_s),
            )
            pool = self._pools.setdefault((node, timeout_s), made)
        return pool

    def look_up(self) -> None:
        """Asks the Cluster which node has each slot, unless that has just been done."""
        with self._looking_up.get():
            if self._map and time.monotonic() - self._looked_up_at < _LOOK_UP_EVERY_S:
                return
            try:
                self._map = self._ask_for_map()
            finally:
                self._looked_up_at = time.monotonic()

    def look_up_soon(self) -> None:
        """The same from a thread, since the node that is asked may be silent too."""

        def look_up() -> None:
            with contextlib.suppress(*UNREACHABLE, PolicyError):
                self.look_up()

        is_due = time.monotonic() - self._looked_up_at >= _LOOK_UP_EVERY_S
        if is_due and not self._looking_up.get().locked():
            threading.Thread(target=look_up, name="fairqueue-cluster", daemon=True).start()

    def check_shards(self) -> None:
        """Records the number of shards at first use, and holds every later process to it."""
        if self._is_checked:
            return
        with self._checking.get():
            if not self._is_checked:
                self._check_shards()
                self._is_checked = True

    def _check_shards(self) -> None:
        wanted, errors = len(self.shards), []
        for shard in self.shards:
            client, meta = ShardClient(shard, checks=False), shard.keys().meta
            try:
                if recorded := client.command("HGET", meta, "shards"):
                    return self._require_shards(int(recorded))
                client.command("HSETNX", meta, "shards", wanted)
                self._require_shards(int(client.command("HGET", meta, "shards")))
            except UNREACHABLE as error:
                if self._map is None:
                    raise
                errors.append(error)
        if len(errors) == wanted:
            raise errors[0]
        return None

    def _require_shards(self, recorded: int) -> None:
        if recorded != len(self.shards):
            raise PolicyError(
                f"The store at {self.describe()} has {recorded} shards, and this URL asks for "
                f"{len(self.shards)}. Put ?shards={recorded} in the URL. To change the number, "
                "`fairqueue move` to another store, or to another global_keyprefix on this one"
            )

    def _options(self, timeout_s: float | None) -> dict[str, Any]:
        timeouts = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
        return self.url.options | (timeouts if timeout_s else {})

    def _ask(self, node: Address, words: tuple[str, ...], timeout_s: float | None) -> Any:
        return Client(PoolServer(self.pool_of(node, timeout_s))).command(*words)

    def _ask_for_map(self) -> dict[int, Address]:
        """Any node may be the one that is cut off from the rest, so they are asked by chance."""
        nodes = list({*self._known, *self.url.nodes})
        random.SystemRandom().shuffle(nodes)
        failure: Exception = exceptions.ConnectionError("the Cluster has assigned no slots yet")
        for node in sorted(nodes, key=self.is_silent):
            try:
                timeout_s = _LOOK_UP_TIMEOUT_S if self._map else None
                if ranges := self._ask(node, ("CLUSTER", "SLOTS"), timeout_s):
                    return self._read_map(ranges, node)
            except exceptions.ResponseError as error:
                failure = self._explained(error)
            except UNREACHABLE as error:
                if not isinstance(failure, PolicyError | exceptions.AuthenticationError):
                    failure = error
        raise failure

    def _read_map(self, ranges: list[Any], asked: Address) -> dict[int, Address]:
        found, known = dict[int, Address](), set()
        for first, last, *servers in ranges:
            # A node that gives no host means the one by which it was reached.
            nodes = [(host.decode() if host else asked[0], port) for host, port, *_ in servers]
            known.update(nodes)
            found |= {one.number: nodes[0] for one in self.shards if first <= one.slot <= last}
        self._known = known
        return found

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, exceptions.NoPermissionError):
            return PolicyError(f"The store's user needs +cluster|slots: {error}")
        if "cluster" in str(error).lower() and not _is_down(error):
            single = self.url.scheme.removesuffix("+cluster")
            return PolicyError(
                f"The store at {self.describe()} is a single Redis, not a Cluster. "
                f"Name it with {single}://, and no shards"
            )
        return exceptions.ConnectionError(str(error))


class Shard:
    """A whole copy of the layout under its own hash tag. It is a `Server` on whichever node."""

    def __init__(self, cluster: Cluster, number: int) -> None:
        self.cluster, self.number = cluster, number
        self._keys = Keys(cluster.url.global_prefix, tag_of(number))
        self.slot = key_slot(tag_of(number).encode())

    def keys(self) -> Keys:
        return self._keys

    def pool(self, timeout_s: float | None) -> Any:
        return self.cluster.pool_of(self.cluster.node_of(self), timeout_s)

    def max_connections(self) -> None:
        return None

    def alternatives(self) -> int:
        return 0

    def move_on(self, failed_pool: Any) -> None:
        self.cluster.look_up_soon()


class ShardClient(Client):
    """Follows its shard from node to node. One that cannot be reached is a `ConnectionError`."""

    def __init__(
        self,
        shard: Shard,
        timeout_s: float | None = None,
        *,
        patient: bool = False,
        checks: bool = True,
    ) -> None:
        super().__init__(shard, timeout_s, patient=patient)
        self._shard, self._cluster, self._checks = shard, shard.cluster, checks
        self._waits_s = timeout_s or shard.cluster.url.options["socket_timeout"]

    def _send(self, packed: bytes, repeatable: bool) -> Any:
        try:
            return self._follow(packed, repeatable)
        except UNREACHABLE:
            _last_failure.shard = self._shard
            raise

    def _follow(self, packed: bytes, repeatable: bool) -> Any:
        if self._checks:
            self._cluster.check_shards()
        gives_up_at = None
        while True:
            try:
                return self._send_to_node(self._cluster.node_of(self._shard), packed, repeatable)
            except exceptions.ResponseError as error:
                if _is_down(error):
                    self._cluster.look_up_soon()
                    raise self._unreachable("is down, or its Cluster is") from error
                if not _is_moving(error):
                    raise
                # Redis has not run it. While a slot moves, neither node runs a script of ours.
                wait_s = self._waits_s if self._patient else _BRIEF_WAIT_S
                gives_up_at = gives_up_at or time.monotonic() + wait_s
                if time.monotonic() > gives_up_at:
                    raise self._unreachable("is moving to another node") from error
            time.sleep(_PAUSE_S)
            self._cluster.look_up()

    def _send_to_node(self, node: Address, packed: bytes, repeatable: bool) -> Any:
        """Tries twice, since a connection may have broken while it was idle."""
        if self._cluster.is_silent(node):
            self._cluster.look_up_soon()
            raise self._unreachable(f"is on {node[0]}:{node[1]}, which does not answer")
        pool, is_last = self._cluster.pool_of(node, self._timeout_s), False
        while True:
            connection = None
            try:
                connection = take_connection(pool)
                return exchange(pool, connection, packed)
            except UNREACHABLE as error:
                pool.disconnect(inuse_connections=False)
                has_timed_out = isinstance(error, exceptions.TimeoutError)
                if (
                    is_last
                    or (has_timed_out and not self._patient)
                    or (connection and not repeatable)
                ):
                    if has_timed_out and self._waits_s >= _TELLING_TIMEOUT_S:
                        self._cluster.note_silence(node)
                    self._cluster.look_up_soon()
                    raise
                is_last = True

    def _unreachable(self, why: str) -> exceptions.ConnectionError:
        return exceptions.ConnectionError(f"shard {self._shard.number} {why}")
