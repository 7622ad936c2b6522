"""A real Redis Cluster on loopback."""

import contextlib
import os
import random
import socket
import tempfile
from pathlib import Path

import pytest
import redis
from redis.crc import key_slot

from fairqueue._broker.local import LocalServer
from fairqueue._broker.sharding import DEFAULT_SHARDS, shard_of, tag_of
from tests.support.servers import PROGRAM
from tests.support.waiting import wait_for

SLOTS, BUS_OFFSET = 16384, 10_000


def _free_ports():
    """A port whose bus port is free too. Both are below those that the system hands out."""
    while True:
        port = random.SystemRandom().randrange(12_000, 22_000)
        with contextlib.suppress(OSError), socket.socket() as own, socket.socket() as bus:
            own.bind(("127.0.0.1", port))
            bus.bind(("127.0.0.1", port + BUS_OFFSET))
            return port


def tenant_on(shard, prefix="t", shards=DEFAULT_SHARDS):
    """A tenant's id that starts with `prefix`, and whose shard is this one."""
    names = (f"{prefix}{number}" for number in range(100_000))
    return next(name for name in names if shard_of(name, shards) == shard)


def slot_of(shard):
    return key_slot(tag_of(shard).encode())


class Node(LocalServer):
    def __init__(self, program, folder, options, tls):
        folder.mkdir()
        port, secure = _free_ports(), {}
        if tls:
            key, certificate = map(str, tls)
            options = [*options, "--port", "0", "--tls-port", str(port), "--tls-cluster", "yes"]
            options += ["--tls-key-file", key, "--tls-cert-file", certificate]
            options += ["--tls-ca-cert-file", certificate, "--tls-auth-clients", "no"]
            secure = {"ssl": True, "ssl_ca_certs": certificate}
        super().__init__(program, str(folder), options, port=port)
        self.redis = redis.Redis("127.0.0.1", port, retry=None, protocol=2, **secure)
        self.id = self.cluster("MYID").decode()

    def cluster(self, *words):
        return self.redis.execute_command("CLUSTER", *words, NEVER_DECODE=True)

    @property
    def is_alive(self):
        return self.process.poll() is None

    @property
    def is_primary(self):
        return self.is_alive and self.redis.info("replication")["role"] == "master"


class LocalCluster:
    """`primaries` with even ranges of slots, and a replica for each if `replicas`.

    `tls` is the paths of a key and its certificate.
    """

    def __init__(self, folder, primaries, replicas, options, program, tls=None):
        self.nodes, self._folder, self._program = [], Path(folder), program
        self._counts, self._tls = (primaries, replicas), tls
        self._options = [
            *("--cluster-enabled", "yes", "--cluster-require-full-coverage", "no"),
            *("--repl-diskless-sync-delay", "0", *options),
        ]

    def start(self):
        count, replicas = self._counts
        for number in range(count * (1 + replicas)):
            self._start_node().cluster("SET-CONFIG-EPOCH", number + 1)
        for number, node in enumerate(self.nodes[:count]):
            node.cluster("ADDSLOTS", *range(SLOTS * number // count, SLOTS * (number + 1) // count))
        for number, node in enumerate(self.nodes):
            self._introduce(node, self.nodes[:number])
        self.wait_until_whole()
        for number, node in enumerate(self.nodes[count:]):
            node.cluster("REPLICATE", self.nodes[number % count].id)
        for node in self.nodes[count:]:
            wait_for(lambda node=node: node.redis.info().get("master_link_status") == "up")
        self.url = ";".join(f"redis+cluster://127.0.0.1:{node.port}" for node in self.nodes[:2])

    def add_node(self):
        """A primary with no slots."""
        node = self._start_node()
        self._introduce(node, self.nodes[:-1])
        self.wait_until_whole()
        return node

    def wait_until_whole(self):
        def knows_all(node):
            known = node.cluster("NODES").decode()
            # Without full coverage required, its state is ok before it knows every slot's owner.
            info = node.cluster("INFO")
            is_ok = b"cluster_state:ok" in info and b"cluster_slots_assigned:%d" % SLOTS in info
            return is_ok and all(other.id in known for other in self.nodes)

        wait_for(lambda: all(knows_all(node) for node in self.nodes if node.is_alive), 60)

    @property
    def primaries(self):
        return [node for node in self.nodes if node.is_primary]

    def node_of(self, shard):
        ranges = self.primaries[0].cluster("SLOTS")
        port = next(row[2][1] for row in ranges if row[0] <= slot_of(shard) <= row[1])
        return next(node for node in self.nodes if node.port == port)

    def shards_by_node(self):
        shards = {}
        for shard in range(DEFAULT_SHARDS):
            shards.setdefault(self.node_of(shard), []).append(shard)
        return shards

    def replica_of(self, primary):
        """One that is in step with it, or None."""
        for node in self.nodes:
            info = node.redis.info("replication") if node.is_alive else {}
            if (info.get("master_port"), info.get("master_link_status")) == (primary.port, "up"):
                return node
        return None

    def wait_until_agreed(self):
        """Until all nodes give each slot the same primary and replicas, and suspect no node."""

        def view(node):
            rows = map(str.split, node.cluster("NODES").decode().splitlines())
            return str(sorted((row[0], "fail" in row[2], row[3], row[8:]) for row in rows))

        def is_agreed():
            views = set(map(view, self.nodes))
            return len(views) == 1 and "True" not in views.pop()

        wait_for(is_agreed, 60)

    def begin_move(self, shard, target, keeping=None):
        """Starts to move a shard's slot as `redis-cli --cluster reshard` does. Returns the rest.

        Two keys move now, or else all but the one that is named in `keeping`.
        """
        slot, source = slot_of(shard), self.node_of(shard)
        target.cluster("SETSLOT", slot, "IMPORTING", source.id)
        source.cluster("SETSLOT", slot, "MIGRATING", target.id)

        def move_some(count, staying=None):
            found = source.cluster("GETKEYSINSLOT", slot, count)
            if keys := [key for key in found if key.decode().partition("}:")[2] != staying]:
                source.redis.migrate("127.0.0.1", target.port, keys, 0, 10_000)
            return keys

        def finish():
            while move_some(10):
                pass
            for node in dict.fromkeys([target, source, *self.primaries]):
                with contextlib.suppress(
                    redis.ResponseError
                ):  # With no slot left, it is a replica.
                    node.cluster("SETSLOT", slot, "NODE", target.id)

        move_some(1000 if keeping else 2, keeping)
        return finish

    def keys(self):
        return [key.decode() for node in self.primaries for key in node.redis.scan_iter(count=5000)]

    def flush(self):
        for node in self.primaries:
            node.redis.flushall()

    def _start_node(self):
        folder = self._folder / str(len(self.nodes))
        self.nodes.append(Node(self._program, folder, self._options, self._tls))
        return self.nodes[-1]

    def _introduce(self, node, others):
        for other in others:
            node.cluster("MEET", "127.0.0.1", other.port)


@contextlib.contextmanager
def local_cluster(primaries=3, replicas=0, options=(), program=PROGRAM, tls=None):
    # A node syncs its own file for each slot that moves, which is slow on a disk.
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="fairqueue-", dir=in_memory) as folder:
        cluster = LocalCluster(folder, primaries, replicas, options, program, tls)
        try:
            cluster.start()
            yield cluster
        finally:
            for node in cluster.nodes:
                node.kill()


@pytest.fixture(scope="session")
def shared_cluster():
    if not PROGRAM:
        pytest.skip("a Cluster needs a real redis-server")
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """An empty Cluster of three primaries. Start one of your own to kill a node."""
    shared_cluster.flush()
    return shared_cluster
