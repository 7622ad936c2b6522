"""What is done to the Cluster under load. Each fault ends with the Cluster whole again."""

import contextlib
import subprocess
import threading
import time
from typing import NamedTuple

import redis

from fairqueue._broker.sharding import tag_of
from tests.chaos.cluster.load import SHARDS
from tests.chaos.cluster.tasks import HOME_OF
from tests.support.waiting import wait_for

CUT_OFF_S = 2
_HALF_MOVED_S = 0.4


class Crash(NamedTuple):
    shards: list[int]
    # The replica had every write that was acknowledged before this.
    kept_until: float
    killed_at: float
    replaced_at: float


class Happened(NamedTuple):
    story: str
    crash: Crash | None = None


def _redis_cli(*words):
    command = ["redis-cli", "--cluster", *words, "--cluster-yes"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr


def reshard(cluster, chance, is_short):
    """The tool moves a small shard in milliseconds, so some are then also moved slowly."""
    before, node, began = cluster.shards_by_node(), cluster.add_node(), time.time()
    cluster.wait_until_agreed()
    _redis_cli(
        *("rebalance", f"127.0.0.1:{cluster.nodes[0].port}", "--cluster-use-empty-masters"),
        *("--cluster-weight", f"{node.id}={0.1 if is_short else 1}"),
    )
    cluster.wait_until_agreed()
    moved, took_s = cluster.shards_by_node().get(node), time.time() - began
    assert moved, f"the rebalance moved no shard: {before}"
    others = [shard for shard in SHARDS if shard not in moved and shard not in HOME_OF.values()]
    slowly = [chance.choice(list(HOME_OF.values())), *chance.sample(others, 1 if is_short else 5)]
    for shard in slowly:
        for target in (node, cluster.node_of(shard)):
            finish = cluster.begin_move(shard, target)
            time.sleep(_HALF_MOVED_S)
            finish()
            cluster.wait_until_agreed()
    return Happened(
        f"redis-cli moved shards {moved} to a new node in {took_s:.1f} s; "
        f"{slowly} went there and back, half moved for {_HALF_MOVED_S} s each way"
    )


def _choose_pair(cluster, chance):
    """A primary that is a resource's home, and its replica."""
    primary = cluster.node_of(chance.choice(list(HOME_OF.values())))
    return primary, wait_for(lambda: cluster.replica_of(primary), 60)


def fail_over(cluster, chance, is_short):
    shards = []
    for _ in range(1 if is_short else 3):
        primary, replica = _choose_pair(cluster, chance)
        shards.append(cluster.shards_by_node()[primary])
        replica.cluster("FAILOVER")
        wait_for(lambda old=primary, new=replica: cluster.replica_of(new) is old, 60)
        cluster.wait_until_agreed()
        time.sleep(1)
    return Happened(f"CLUSTER FAILOVER of shards {', then '.join(map(str, shards))}")


def _write_the_time(node, key, written):
    with contextlib.suppress(redis.ConnectionError), redis.Redis(port=node.port, retry=None) as own:
        while own.set(key, now := time.time()):
            written.append(now)
            time.sleep(0.002)


def kill_primary(cluster, chance, is_short, cut_off_s=0):
    """The last time that reached the replica shows how much it missed."""
    primary, replica = _choose_pair(cluster, chance)
    shards = cluster.shards_by_node()[primary]
    key, written = f"clock{{{tag_of(shards[0])}}}", []
    threading.Thread(target=_write_the_time, args=(primary, key, written), daemon=True).start()
    time.sleep(0.5)
    if cut_off_s:
        replica.redis.config_set("masterauth", "wrong")
        replica.redis.client_kill_filter(_type="master")
        time.sleep(cut_off_s)
    primary.kill()
    killed_at = time.time()
    wait_for(lambda: replica.is_primary, 60, "the replica to take over")
    crash = Crash(shards, float(replica.redis.getdel(key)), killed_at, time.time())
    replica.redis.config_set("masterauth", "")
    primary.start()
    wait_for(lambda: cluster.replica_of(replica) is primary, 60)
    cluster.wait_until_agreed()
    return Happened(
        f"SIGKILL of the primary of shards {shards}, whose replica took over after "
        f"{crash.replaced_at - killed_at:.1f} s and lacked the last "
        f"{max(0, written[-1] - crash.kept_until) * 1000:.0f} to "
        f"{(killed_at - crash.kept_until) * 1000:.0f} ms",
        crash,
    )


def kill_with_replica_cut_off(cluster, chance, is_short):
    return kill_primary(cluster, chance, is_short, CUT_OFF_S)
