"""A worker's calls: fetch, renew, sweep, wait for work, and take reports."""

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
    # It goes back to its queue. Only "lost" counts towards `max_deliveries`. A task that was
    # "interrupted" had started, and its worker stopped it on purpose.
    "unstarted", "requeued", "pushback", "resources_changed", "interrupted", "lost",
    # Its worker is gone. The broker takes this as "lost" if it may run again, or else as a failure.
    "lapsed",
]  # fmt: skip

# The most leases that one call starts, ends or renews.
CALL_LEASES = 32


class Ending(NamedTuple):
    lease_id: str
    outcome: Outcome
    took_us: int = 0
    # Milliseconds for "pushback"; the new resources for "resources_changed".
    detail: str | int = ""


class Fetched(NamedTuple):
    tasks: list[StoredTask]
    # When to fetch again, because a task will fall due then and no wake-up token will say so.
    again_in_s: float | None
    # Reports have been added since the last fetch from these queues, or by this one.
    has_reports: bool


class WorkerInfo(NamedTuple):
    """What a worker tells the broker of itself, at each sweep."""

    worker_id: str
    hostname: str
    slots: int
    queues: Sequence[str]
    policy: str

    def pack(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))


class Swept(NamedTuple):
    # When the next sweep is needed, if the broker knows of a reason.
    again_in_s: float | None
    # Every queue that has reports, whichever worker consumes it.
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
    """Lists the worker for `lasts_s`, ends lapsed leases, and drops expired tasks."""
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
    """Has the broker look again at tenants that a limit holds, since the policy may be new."""
    cursor = b"0"
    while (cursor := broker.run("recheck", escape(queue), cursor)) != b"0":
        pass


def take_reports(
    broker: Broker, queue: str, lease: str, finished: str = "", *, more: bool = True
) -> list[tuple[str, bytes]]:
    """Ends the `finished` lease on reports, and takes more of them under a new one.

    Returns each report's kind, and its stored task or its run's id.
    """
    reports = broker.run("take_reports", escape(queue), lease, finished, int(more))
    return [(kind.decode(), rest) for kind, rest in (text.split(b" ", 1) for text in reports)]


def renew_reports(broker: Broker, queue: str, lease: str, left: int) -> bool:
    """Keeps the lease on its last `left` reports. Returns False if another worker has them now."""
    return bool(broker.run("renew_reports", escape(queue), lease, left))


def next_report(broker: Broker, queue: str) -> tuple[str, bytes] | None:
    """The first report that waits, or else the first under a lease that has lapsed."""
    key = broker.keys.queue(queue, "reports")
    now_ms, text, oldest = broker.read(
        ("LINDEX", key, 0), ("ZRANGE", f"{key}:claims", 0, 0, "WITHSCORES")
    )
    if not text and oldest and float(oldest[1]) <= now_ms:
        text = broker.read(("LINDEX", f"{key}:{oldest[0].decode()}", 0))[1]
    if not text:
        return None
    kind, _, rest = text.partition(b" ")
    return kind.decode(), rest


def eviction_policy(broker: Broker) -> str | None:
    """The server's `maxmemory-policy`."""
    info = broker.client.command("INFO", "memory")
    lines = (info.decode() if isinstance(info, bytes) else info).splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line).get("maxmemory_policy")
