"""A worker's calls: fetch, renew, sweep, and wait for work."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from redis import exceptions

from fairqueue._broker.across import visits
from fairqueue._broker.asking import Survey
from fairqueue._broker.broker import LAYOUT, Broker
from fairqueue._broker.client import Argument
from fairqueue._broker.names import escape, unescape
from fairqueue._broker.rules import ms
from fairqueue._broker.tasks import StoredTask, parse_all

Outcome = Literal[
    # The task is over.
    "succeeded", "failed", "timed_out", "retried", "ignored", "revoked", "undecodable",
    # It goes back to its queue. Only "lost" counts towards `max_deliveries`. A task that was
    # "interrupted" had started, and its worker stopped it on purpose.
    "unstarted", "requeued", "pushback", "resources_changed", "interrupted", "lost",
    # Its worker is gone. The broker takes this as "lost" if it may run again, or else as a failure.
    "lapsed",
]  # fmt: skip
RETURNS = frozenset(
    ("unstarted", "requeued", "pushback", "resources_changed", "interrupted", "lost")
)

# The most leases that one call starts, ends or renews.
CALL_LEASES = 32
# A worker with more queues than this names them through a `QueueList`.
MOST_NAMED_QUEUES = 4
_QUEUES_A_CALL = 100


class Ending(NamedTuple):
    lease_id: str
    outcome: Outcome
    took_us: int = 0
    # As `lua/life/ending.lua` reads it: a pushback's pause, or the resources that have changed.
    detail: str | int = ""


class Fetched(NamedTuple):
    tasks: list[StoredTask]
    # When to fetch again, because a task will fall due then and no wake-up token will say so.
    again_in_s: float | None
    # The queues that have had reports added since the last fetch from them, or by this one.
    reporting: list[str]
    # The broker's time.
    now_ms: int


class QueueList(NamedTuple):
    """A worker's queues, which Redis keeps as `upkeep/subscriptions.lua` says."""

    id: str
    names: Sequence[str]

    @classmethod
    def of(cls, names: Sequence[str], *, strict: bool) -> QueueList:
        names = list(names) if strict else sorted(names)
        return cls(hashlib.sha256(json.dumps([names, strict]).encode()).hexdigest()[:12], names)

    @property
    def reference(self) -> str:
        return f"*{self.id}:{len(self.names)}"


class Keeping(NamedTuple):
    """A worker's slots, and those of its queues that keep some free."""

    slots: int
    queues: Sequence[str]

    def pack(self) -> str:
        return f"{self.slots} {_joined(self.queues)}"


class WorkerInfo(NamedTuple):
    """What a worker tells the broker of itself, at each sweep."""

    worker_id: str
    hostname: str
    slots: int
    queues: Sequence[str]
    policy: str

    def pack(self) -> str:
        return json.dumps(self._asdict() | {"layout": LAYOUT}, separators=(",", ":"))


class Swept(NamedTuple):
    # When the next sweep is needed, if the broker knows of a reason.
    again_in_s: float | None
    worker_count: int
    # Queues that have reports, whichever worker consumes them.
    reporting: list[str]
    # For each queue that this call swept: the age in seconds of its oldest task, and whose that is.
    oldest: dict[str, tuple[float, str]]
    # All of the worker's leases, if the broker has more than the worker knows of.
    lease_ids: list[str]
    # For a queue whose task in `oldest` is past its tenant's own `alert_age`: that age in seconds.
    own_alert_ages: dict[str, float]


def _seconds(wait_ms: int) -> float | None:
    return None if wait_ms < 0 else wait_ms / 1000


def _joined(queues: Iterable[str]) -> str:
    return " ".join(map(escape, queues))


def lease_id(worker_id: str, number: int) -> str:
    return f"{worker_id}.{number}"


def number_of(lease: str) -> str:
    return lease.rpartition(".")[2]


def _subscribe(broker: Broker, queues: QueueList) -> None:
    stored = 0
    while stored < len(queues.names):
        names = queues.names[stored : stored + _QUEUES_A_CALL]
        stored = broker.run("subscribe", queues.id, stored, *map(escape, names))


def fetch(
    broker: Broker,
    worker_id: str,
    number: int,
    free: int,
    queues: QueueList | Iterable[str],
    endings: Iterable[Ending] = (),
    *,
    strict: bool = False,
    keeping: Keeping | None = None,
) -> Fetched:
    """Ends the worker's leases, and starts up to `free` tasks under those numbered from `number`.

    If this raises, those leases may exist all the same, or come to; end them as "unstarted".
    """
    source = queues.reference if isinstance(queues, QueueList) else _joined(queues)
    kept = keeping.pack() if keeping else ""
    words: list[Argument] = [worker_id, number, free, int(strict), source, kept]
    for lease, outcome, took_us, detail in endings:
        words += number_of(lease), outcome, took_us, detail
    try:
        reply = broker.run("fetch", *words, repeatable=False)
    except exceptions.ResponseError as error:
        if not (isinstance(queues, QueueList) and "FQ_SUBSCRIPTION" in str(error)):
            raise
        _subscribe(broker, queues)
        reply = broker.run("fetch", *words, repeatable=False)
    now_ms, again_ms, reporting, *tasks = reply
    return Fetched(
        parse_all(tasks), _seconds(again_ms), list(map(unescape, reporting.split())), now_ms
    )


def renew(broker: Broker, worker_id: str, running_us: Sequence[tuple[str, int]]) -> list[str]:
    """The leases among these that are no longer held."""
    gone: list[bytes] = []
    for start in range(0, len(running_us), CALL_LEASES):
        words: list[Argument] = []
        for lease, took_us in running_us[start : start + CALL_LEASES]:
            words += number_of(lease), took_us
        gone += broker.run("renew", worker_id, *words)
    return [lease_id(worker_id, int(number)) for number in gone]


def set_repeatable(broker: Broker, lease: str, repeatable: bool) -> bool:
    """Says whether a held task may run again after a loss. Returns whether it may still start."""
    worker_id, _, number = lease.rpartition(".")
    return bool(broker.run("park", worker_id, number, int(repeatable)))


def settle(broker: Broker, lease: str, cost: float | None, tokens: Mapping[str, float]) -> None:
    """`tokens` is by resource. On a Cluster, `broker` is the shard of the task's tenant."""
    worker_id, _, number = lease.rpartition(".")
    amounts = json.dumps({escape(name): amount for name, amount in tokens.items()})
    hold = broker.run("settle", worker_id, number, "" if cost is None else cost, amounts)
    if isinstance(hold, bytes):
        visits.settle(broker, json.loads(hold), tokens)


def sweep(
    broker: Broker,
    info: WorkerInfo,
    lasts_s: float,
    *,
    held: int = 0,
    replaces: WorkerInfo | None = None,
    insisted: Iterable[str] = (),
    queue_list: QueueList | None = None,
) -> Swept:
    """Lists the worker for `lasts_s`, ends lapsed leases, and drops expired tasks.

    It sweeps the worker's queues that no other has just swept, and those that are `insisted` on.
    """
    old = replaces.pack() if replaces and replaces != info else ""
    again_ms, worker_count, reporting, oldest, numbers = broker.run(
        "sweep",
        *(info.worker_id, held, info.pack(), old, ms(lasts_s)),
        *(_joined(info.queues), _joined(insisted), queue_list.reference if queue_list else ""),
    )
    return Swept(
        _seconds(again_ms),
        worker_count,
        list(map(unescape, reporting)),
        {unescape(queue): (age_ms / 1000, unescape(tenant)) for queue, age_ms, tenant, _ in oldest},
        [lease_id(info.worker_id, int(number)) for number in numbers if number.isdigit()],
        {unescape(queue): alert_ms / 1000 for queue, _, _, alert_ms in oldest if alert_ms},
    )


def keep_slots(
    broker: Broker, worker_id: str, keeping: Keeping, lasts_s: float, held: int | None = None
) -> dict[str, tuple[int, int]]:
    """Counts the worker's slots toward those queues' for `lasts_s`. With 0 slots it leaves them.

    Returns the slots and the free slots of each queue's other workers. `held` is for a Cluster.
    """
    others: dict[str, tuple[int, int]] = {}
    for start in range(0, len(keeping.queues), _QUEUES_A_CALL):
        some = keeping._replace(queues=keeping.queues[start : start + _QUEUES_A_CALL])
        rows = broker.run(
            "keep_slots", worker_id, ms(lasts_s), some.pack(), "" if held is None else held
        )
        others |= {unescape(queue): (slots, free) for queue, slots, free in rows}
    return others


def sign_off(broker: Broker, info: WorkerInfo) -> None:
    broker.client.command("ZREM", broker.keys.workers, info.pack())


def wait_for_work(
    broker: Broker, queues: QueueList | Iterable[str], timeout_s: int
) -> bytes | None:
    """Blocks for a wake-up token. Whoever takes one must fetch, or `pass_on` the token."""
    if isinstance(queues, QueueList):
        keys = [broker.keys.subscription_wake(queues.id)]
    else:
        keys = [broker.keys.queue(queue, "wake") for queue in queues]
    reply = broker.client.wait("BZPOPMIN", *keys, timeout_s)
    return reply[0] if reply else None


def pass_on(broker: Broker, token: bytes) -> None:
    broker.run("command", "ZADD", token, 0, "work")


def interrupt(broker: Broker, worker_id: str) -> None:
    broker.run("interrupt", broker.keys.interrupt(worker_id))


def recheck(broker: Broker, queues: Sequence[str], reason: str = "") -> None:
    """Has the next sweeps judge the queues' tenants again, since the policy may be new."""
    for shard, start in itertools.product(broker.shards, range(0, len(queues), _QUEUES_A_CALL)):
        shard.run("recheck_queues", reason, *map(escape, queues[start : start + _QUEUES_A_CALL]))


def eviction_policies(broker: Broker) -> set[str]:
    """Each `maxmemory-policy` that evicts, among the nodes that answer."""
    return set(filter(None, Survey(broker).each(_memory_policy))) - {"noeviction"}


def _memory_policy(shard: Broker) -> str | None:
    info = shard.client.command("INFO", "memory")
    lines = (info.decode() if isinstance(info, bytes) else info).splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line).get("maxmemory_policy")
