"""The way to a Cluster's shards, and what a wrong URL says."""

import threading
from collections import Counter

import pytest
from redis import exceptions

from fairqueue import PolicyError
from fairqueue._broker import leasing, records
from fairqueue._broker.cluster import Cluster, ping_what_failed
from fairqueue._broker.sharding import shard_of, tag_of
from tests.support.clusters import SLOTS, slot_of, tenant_on
from tests.support.virtual import World

pytestmark = [pytest.mark.real_redis, pytest.mark.short]


def test_tags_and_the_tenants_shards_never_change():
    assert [tag_of(shard) for shard in (0, 1, 15)] == ["fq-0-640", "fq-1-296", "fq-15-258"]
    assert [shard_of(name, 16) for name in ("default", "acme", "é")] == [2, 1, 15]


@pytest.mark.parametrize("nodes", [2, 3, 4, 6, 8, 16])
def test_shards_lie_evenly_on_even_ranges_of_slots(nodes):
    counts = Counter(slot_of(shard) * nodes // SLOTS for shard in range(16))
    assert len(counts) == nodes
    assert max(counts.values()) == -(-16 // nodes)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("redis+cluster://", "redis\\+cluster://HOST:PORT"),
        ("redis+cluster://a:1;redis://b:2", "redis\\+cluster://HOST:PORT"),
        ("redis+cluster://:se/cret@a:1", "percent-encoded"),
        ("redis+cluster://:s@e?cret@a:1", "percent-encoded"),
        ("redis+cluster://:s@cret#s@a:1", "percent-encoded"),
        ("redis+cluster://user:123?cret@a:1", "percent-encoded"),
        ("redis+cluster://a:port", "not a valid URL"),
        ("redis+cluster://a:1/3", "only one"),
        ("redis+cluster://a:1?shard=4", "'shards'"),
        ("redis+cluster://a:1?shards=0", "from 1 to 256"),
        ("redis+cluster://a:1?shards=257", "from 1 to 256"),
        ("redis+cluster://a:1?shards=", "from 1 to 256"),
        ("redis+cluster://a:1?socket_timeout=0", "above 0"),
        ("redis+cluster://a:1?ssl_ca_certs=ca.pem", "rediss\\+cluster"),
        ("redis+cluster://a:1?global_keyprefix={app}", "one node"),
    ],
)
def test_a_wrong_url_says_what_to_do(url, advice):
    with pytest.raises(PolicyError, match=advice) as raised:
        Cluster(url)
    assert "cret" not in str(raised.value)


def test_a_single_redis_named_as_a_cluster(server):
    with pytest.raises(PolicyError, match=r"not a Cluster\. Name it with redis://"):
        World(server.url.replace("redis", "redis+cluster")).send()


@pytest.mark.parametrize("shards", [8, 32])
def test_the_number_of_shards_is_fixed_at_first_use(cluster, shards):
    assert World(cluster.url).send() is None
    keys = set(cluster.keys())
    with pytest.raises(PolicyError, match=r"Put \?shards=16 in the URL"):
        World(f"{cluster.url}?shards={shards}").send(tenant_on(shards - 1, shards=shards))
    assert set(cluster.keys()) == keys
    assert World(f"{cluster.url}?shards={shards}&global_keyprefix=other:").send() is None


def test_no_script_runs_on_a_shard_that_is_half_moved(cluster):
    world, tenant = World(cluster.url), tenant_on(0)
    for _ in range(3):
        world.send(tenant)
    source = cluster.node_of(0)
    finish = cluster.begin_move(0, cluster.node_of(1), keeping="meta")
    try:
        with pytest.raises(exceptions.ConnectionError, match="shard 0 is moving"):
            records.read_queue(world.broker.with_timeout(1).shards[0], "q")
        with pytest.raises(exceptions.ConnectionError, match="shard 0 is moving"):
            ping_what_failed(world.broker.with_timeout(1))
        assert world.send(tenant_on(2)) is None
        waiting = threading.Thread(target=world.send, args=[tenant])
        waiting.start()
    finally:
        finish()
    waiting.join()
    assert cluster.node_of(0) is not source
    assert records.read_queue(world.broker.shards[0], "q")["queued"] == 4
    cluster.begin_move(0, source)()


def test_an_evicting_node_is_found_whichever_it_is(cluster):
    broker, node = World(cluster.url).broker, cluster.node_of(1)
    assert node is not cluster.node_of(0)
    node.redis.config_set("maxmemory-policy", "allkeys-lru")
    try:
        assert leasing.eviction_policies(broker) == {"allkeys-lru"}
    finally:
        node.redis.config_set("maxmemory-policy", "noeviction")
    assert leasing.eviction_policies(broker) == set()
