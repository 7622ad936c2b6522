"""Which shard a name belongs to, and where in a Cluster each shard is.

Both are part of the stored format, and must never change.
"""

from __future__ import annotations

import hashlib
import itertools
from functools import cache, lru_cache

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

DEFAULT_SHARDS, MOST_SHARDS = 16, 256
_NEAR_SLOTS = 32


@lru_cache(maxsize=4096)
def shard_of(name: str, shards: int) -> int:
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "big") % shards


@cache
def tag_of(shard: int) -> str:
    """The hash tag of a shard's keys, whatever the number of shards.

    Each shard's slot halves the widest gap between those before it. So any power of two of them
    lie evenly, and nodes that have even ranges of slots get even parts.
    """
    first_slot = int(f"{shard:08b}"[::-1], 2) * REDIS_CLUSTER_HASH_SLOTS // MOST_SHARDS
    # Clear of the edges of those ranges, which tools round in different ways.
    wanted = range(first_slot + _NEAR_SLOTS // 2, first_slot + _NEAR_SLOTS * 3 // 2)
    tags = (f"fq-{shard}-{number}" for number in itertools.count())
    return next(tag for tag in tags if key_slot(tag.encode()) in wanted)
