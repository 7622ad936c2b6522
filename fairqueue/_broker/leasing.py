"""A worker's calls: fetch, renew, sweep, wait for work, and claim reports."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument
from fairqueue._broker.names import escape, unescape
from fairqueue._broker.rules import ms
from fairqueue._broker.tasks import StoredTask

Outcome = Literal[
    # The task is over.
    "succeeded", "failed", "timed_out", "retried", "ignored", "revoked", "undecodable",
    # It goes back to its queue.
    "unstarted", "requeued", "pushback", "regated", "lost",
    # It is "lost" if it may run again, and a failure if not.
    "lapsed",
]  # fmt: skip

# The most leases that one call starts, ends or renews.
CALL_LEASES = 32


class Ending(NamedTuple):
    lease_id: str
    outcome: Outcome
    took_us: int = 0
    # Milliseconds for "pushback"; the new resources for "regated".
    detail: str | int = ""


class Fetched(NamedTuple):
    tasks: list[StoredTask]
    # When another fetch could start more, with no wake-up to say so.
    again_in_s: float | None
    has_reports: bool


class WorkerInfo(NamedTuple):
    """How a worker shows that it is alive."""

    worker_id: str
    hostname: str
    slots: int
    queues: Sequence[str]
    policy: str

    def pack(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))


class Swept(NamedTuple):
    again_in_s: float | None
    reporting: list[str]
    # By queue: the age in seconds of its oldest task, and whose that is.
    oldest: dict[str, tuple[float, str]]


def _seconds(wait_ms: int) -> float | None:
    return None if wait_ms < 0 else wait_ms / 1000


def lease_id(worker_id: str, number: int) -> str:
    return f"{worker_id}.{number}"


def fetch(
    broker: Broker,
    worker_id: str,
    number: int,
    free: int,
    queues: Iterable[str],
    endings: Iterable[Ending] = (),
    *,
    strict: bool = False,
) -> Fetched:
    """Ends leases, and starts up to `free` tasks under the leases numbered from `number`.

    If this raises, those leases may exist all the same; end them as "unstarted".
    """
    words: list[Argument] = [worker_id, number, free, int(strict), " ".join(map(escape, queues))]
    for ending in endings:
        words += ending
    again_ms, has_reports, *tasks = broker.run("fetch", *words, repeatable=False)
    return Fetched([StoredTask.parse(p) for p in tasks], _seconds(again_ms), bool(has_reports))


def renew(broker: Broker, running_us: Sequence[tuple[str, int]]) -> list[str]:
    """The leases among these that are no longer held."""
    gone: list[bytes] = []
    for start in range(0, len(running_us), CALL_LEASES):
        pairs = running_us[start : start + CALL_LEASES]
        gone += broker.run("renew", *(word for pair in pairs for word in pair))
    return [name.decode() for name in gone]


def set_repeatable(broker: Broker, lease: str, repeatable: bool) -> bool:
    """Says whether a held task may run again after a loss. Returns whether it may still start."""
    return bool(broker.run("park", lease, int(repeatable)))


def sweep(
    broker: Broker, info: WorkerInfo, lasts_s: float, replaces: WorkerInfo | None = None
) -> Swept:
    old = replaces.pack() if replaces and replaces != info else ""
    again_ms, reporting, oldest = broker.run(
        "sweep", info.pack(), old, ms(lasts_s), *map(escape, info.queues)
    )
    return Swept(
        _seconds(again_ms),
        [unescape(queue) for queue in reporting],
        {q: (age / 1000, unescape(t)) for q, (age, t) in zip(info.queues, oldest, strict=True)},
    )


def sign_off(broker: Broker, info: WorkerInfo) -> None:
    broker.client.command("ZREM", broker.keys.workers, info.pack())


def wait_for_work(broker: Broker, queues: Iterable[str], timeout_s: int) -> bytes | None:
    """Blocks for a wake-up token. Whoever takes one must fetch, or `pass_on` the token."""
    keys = [broker.keys.queue(queue, "wake") for queue in queues]
    reply = broker.client.wait("BZPOPMIN", *keys, timeout_s)
    return reply[0] if reply else None


def pass_on(broker: Broker, token: bytes) -> None:
    broker.run("despite_full", "ZADD", token, 0, "work")


def recheck_held(broker: Broker, queue: str) -> None:
    cursor = b"0"
    while (cursor := broker.run("recheck", escape(queue), cursor)) != b"0":
        pass


def take_reports(
    broker: Broker, queue: str, claim: str, settled: str = "", *, more: bool = True
) -> list[tuple[str, bytes]]:
    """Each report's kind, and its stored task or its run's id."""
    reports = broker.run("claim_reports", escape(queue), claim, settled, int(more))
    return [(kind.decode(), rest) for kind, rest in (text.split(b" ", 1) for text in reports)]


def next_report(broker: Broker, queue: str) -> tuple[str, bytes] | None:
    text = broker.read(("LINDEX", broker.keys.queue(queue, "reports"), 0))[1]
    kind, _, rest = text.partition(b" ")
    return (kind.decode(), rest) if text else None


def eviction_policy(broker: Broker) -> str | None:
    """The server's `maxmemory-policy`."""
    info = broker.client.command("INFO", "memory")
    lines = (info.decode() if isinstance(info, bytes) else info).splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line).get("maxmemory_policy")
