"""The parts of a move. Each is a generator that yields after a short step, so they take turns."""

from __future__ import annotations

from collections.abc import Iterator

from fairqueue._broker import admin, leasing
from fairqueue._broker.broker import Broker
from fairqueue._broker.leasing import WorkerInfo
from fairqueue._broker.move.carrier import Carrier
from fairqueue._broker.move.stores import pages
from fairqueue._broker.names import escape, escape_once, unescape
from fairqueue._broker.upgrade import mover

Job = Iterator[None]

_TENANTS_A_CALL, _KEYS_A_CALL, _KEYS_A_SCAN, _REVOKES_A_CALL = 40, 60, 1000, 100
_QUEUE_RECORD = b"*"
_SWEEPER = WorkerInfo("move", "fairqueue move", 0, [], "")


def queued_tasks(carrier: Carrier, shard: Broker, queue: str) -> Job:
    """Passes over all tenants take turns with those that have a backlog, a batch at a time.

    So a flood keeps no quiet tenant waiting, and many idle tenants do not slow a flood.
    """
    backlogged: dict[bytes, None] = {}

    def take_from(tenants: list[bytes]) -> int:
        done = carrier.carry(shard, "queued", escape(queue), *tenants)
        if done < 0:
            backlogged[tenants[-done - 1]] = None
        return abs(done)

    before = None
    while before != (before := carrier.carried["task"]):
        for page in pages(shard, shard.keys.queue(queue)):
            tenants = [name for name in page if name != _QUEUE_RECORD]
            while tenants:
                del tenants[: take_from(tenants[:_TENANTS_A_CALL])]
                if first := next(iter(backlogged), None):
                    del backlogged[first]
                    take_from([first])
                yield


def scheduled_tasks(carrier: Carrier, shard: Broker, queue: str) -> Job:
    skipped = 0
    while (skipped := carrier.carry(shard, "scheduled", escape(queue), skipped)) >= 0:
        yield


def everything(carrier: Carrier, shard: Broker, *what: str) -> Job:
    """Of the usage, the dead list, or a queue's reports."""
    while carrier.carry(shard, *what):
        yield


def key_names(shard: Broker, pattern: str) -> Iterator[list[str]]:
    """The shard's keys that match, without its prefix. They have no index, so this is a scan."""
    prefix, cursor = shard.keys.shared, None
    literal = "".join(f"\\{letter}" if letter in "\\*?[]" else letter for letter in prefix)
    while cursor != b"0":
        words = "MATCH", literal + pattern, "COUNT", _KEYS_A_SCAN
        cursor, found = shard.client.command("SCAN", cursor or 0, *words)
        yield [key.decode().removeprefix(prefix) for key in found]


def _home_of(name: str) -> str | None:
    """For a quota, rate, limiter or retry budget: the name that decides its shard, escaped."""
    match name.split(":", 3):
        case ["retries", owner] | ["quota", _, owner] | ["rate", _, "t", owner]:
            return owner
        case ["rate", _, "l", limiter_and_key]:
            return escape_once(limiter_and_key)
    return None


def meters(carrier: Carrier, shard: Broker) -> Job:
    for names in key_names(shard, "[qr]*"):
        words = [word for name in names if (home := _home_of(name)) for word in (name, home)]
        while words:
            del words[: 2 * carrier.carry(shard, "meters", *words[: 2 * _KEYS_A_CALL])]
            yield
        yield


def upkeep(shard: Broker) -> Job:
    """What the old workers would do, if any were left: it ends lapsed leases, and steps groups."""
    while leasing.sweep(shard, _SWEEPER, 0).again_in_s == 0:
        yield
    leasing.sign_off(shard, _SWEEPER)


def layout_1(broker: Broker) -> Job:
    if not broker.is_sharded and (queues := mover.old_queue_names(broker)):
        upgrade = mover.Mover(broker)
        while upgrade.step(queues, most_calls=5):
            yield


class Revokes:
    """Those that a shard remembers. They stay there too, for a task that is still running."""

    def __init__(self, shard: Broker, target: Broker) -> None:
        self._shard, self._target = shard, target
        # The latest score that has been copied, and the ids that have it.
        self._score, self._ids = 0, set[bytes]()

    def copy(self) -> Job:
        while True:
            words = self._score, "+inf", "WITHSCORES", "LIMIT", 0, len(self._ids) + _REVOKES_A_CALL
            now_ms, flat = self._shard.read(("ZRANGEBYSCORE", self._shard.keys.revoked, *words))
            found = dict(zip(flat[::2], map(int, map(float, flat[1::2])), strict=True))
            new = [one for one in found if found[one] > self._score or one not in self._ids]
            if not new:
                return
            admin.revoke(self._target, [unescape(one) for one in new if found[one] >= now_ms])
            self._score = max(found.values())
            self._ids = {one for one in found if found[one] == self._score}
            yield
