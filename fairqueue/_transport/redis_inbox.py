"""The inbox for a broker that is a Redis.

kombu pops a message and then notes it as unacknowledged, so a kill between the two would lose it.
Here one script does both, in kombu's own form, so that any worker puts back what a dead one held.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from kombu.utils import json as kombu_json
from kombu.utils.uuid import uuid

from fairqueue._broker.client import Client, PoolServer
from fairqueue._hooks.channel import stock_list
from fairqueue._transport import envelope
from fairqueue._transport.inbox import BATCH_BYTES, Inbox, Received, without_brokers_marks

# A dead worker's messages return after this long, if the visibility timeout is longer.
_ABANDONED_S = 60.0
_TAKE = r"""
local unacked, index, taken, size = KEYS[1], KEYS[2], {}, 0
local most, most_bytes = tonumber(ARGV[1]), tonumber(ARGV[2])
local score, tag, queue = ARGV[3], ARGV[4], ARGV[5]
-- Python reads half of a surrogate pair, as in a cut emoji, and cjson does not.
local function is_json(raw)
  return pcall(cjson.decode, raw) or pcall(cjson.decode, (string.gsub(raw, '\\u[dD]', '\\u0')))
end
for at = 3, #KEYS do
  while #taken < most and size <= most_bytes do
    local raw = redis.call('RPOP', KEYS[at])
    if not raw then
      break
    end
    -- kombu would fail on anything else whenever it puts messages back.
    if is_json(raw) then
      redis.call('HSET', unacked, tag .. #taken, '[' .. raw .. ',"",' .. queue .. ']')
      redis.call('ZADD', index, score, tag .. #taken)
    end
    taken[#taken + 1], size = raw, size + #raw
  end
end
return taken
"""


def _received(raw: bytes, tag: str) -> Received:
    received = Received(None, raw, tag, is_redelivered=True)
    with contextlib.suppress(Exception):
        message = envelope.from_stock(raw)
        received.broker_id = kombu_json.loads(raw)["properties"].get("delivery_tag")
        received.is_redelivered = bool(message["headers"].get("redelivered"))
        received.message = without_brokers_marks(message)
    return received


class RedisInbox(Inbox):
    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        channel = self._channel
        self._client, self._prefix = Client(PoolServer(channel.pool)), channel.global_keyprefix
        self._keys = self._prefix + channel.unacked_key, self._prefix + channel.unacked_index_key

    @property
    def least_rest_s(self) -> float:
        return 0

    def _take(self, queue: Any, most: int) -> Iterator[Received]:
        channel, tag = self._channel, f"{uuid()}-"
        lists = [self._prefix + stock_list(channel, queue.name, n) for n in channel.priority_steps]
        if not self._client.command("EXISTS", *lists):
            return
        score = time.time() - max(0, channel.visibility_timeout - _ABANDONED_S)
        words = most, BATCH_BYTES, score, tag, kombu_json.dumps(queue.name)
        keys = *self._keys, *lists
        taken = self._client.command("EVAL", _TAKE, len(keys), *keys, *words, repeatable=False)
        for number, raw in enumerate(taken):
            yield _received(raw, f"{tag}{number}")

    def acknowledge(self, messages: list[Received]) -> None:
        tags = [received.handle for received in messages]
        self._client.command("HDEL", self._keys[0], *tags)
        self._client.command("ZREM", self._keys[1], *tags)

    def give_back(self, messages: list[Received]) -> None:
        for received in reversed(messages):
            self._channel.qos.restore_by_tag(received.handle)

    def recover_abandoned(self) -> None:
        if self._client.command("EXISTS", self._keys[1]):
            self._channel.qos.restore_visible(num=1000, interval=1)
