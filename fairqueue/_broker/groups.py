"""Admits a publish that is too large for one call, in the steps that `life/groups.lua` lists."""

from __future__ import annotations

import contextlib
import itertools
import json
import secrets
import struct
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from redis import RedisError, exceptions

from fairqueue._broker import room
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument
from fairqueue._broker.names import escape, owner_name
from fairqueue._broker.refusals import Verdict
from fairqueue._broker.tasks import NewTask, PackedTask

# The most that one call carries, so that no script runs long.
CALL_TASKS, CALL_BYTES, CALL_TENANTS = 100, 2**19, 40
_CHARGED_ALREADY = -1
# Before each task in the spool: its tenant's number, and the sizes of its request and overflow.
_HEAD = struct.Struct("<III")
# A larger group waits in a temporary file, so that the caller's memory does not grow with it.
_IN_MEMORY_BYTES = 2**18


@dataclass
class RunOptions:
    """What makes a group a fan-out."""

    run_id: str
    width: int
    barrier: bool = False
    deadline_ms: int = 0
    callback: str | None = None

    def pack(self, part: dict[str, int] | None = None) -> str:
        optional = {"deadline": self.deadline_ms, "callback": self.callback, "part": part}
        fixed = {"id": self.run_id, "width": self.width, "barrier": self.barrier}
        return json.dumps(fixed | {key: value for key, value in optional.items() if value})


@dataclass(slots=True)
class _Demand:
    """What a group asks of one queue for one tenant, or one member of it."""

    importance: int
    tasks: int = 0
    size: int = 0
    cost: float = 0


class _Spool(tempfile.SpooledTemporaryFile[bytes]):
    def rollover(self) -> None:
        with contextlib.suppress(OSError):  # With nowhere to write, it stays in memory.
            super().rollover()


def require_open(reply: bytes) -> None:
    if reply == b"gone":
        raise exceptions.ResponseError(
            "Redis lost part of a group while it was being sent, or it paused for over a "
            "minute. None of it was accepted"
        )


class Group:
    """Its tasks stay with the producer until Redis has reserved room for all of them.

    Every method may be repeated after a lost reply.
    """

    def __init__(self, mode: str, first_queue: str) -> None:
        self._mode, self._first_queue = mode, first_queue
        self._spool = _Spool(_IN_MEMORY_BYTES)
        self.total = 0
        # By tenant, and then by queue and member.
        self._demands: dict[str, dict[tuple[str, str | None], _Demand]] = {}
        self._tenant_numbers: dict[str, int] = {}
        # By queue, the tasks and the bytes that come before it, if it is a part of a larger group.
        self._tasks_before: Counter[str] = Counter()
        self._bytes_before: Counter[str] = Counter()
        self._can_ever_fit = False
        self._after_step: Callable[[Broker], None] = lambda _: None
        # Of the try that is under way: its id, and how far it has got.
        self._id, self._reserved, self._uploaded = "", 0, 0

    def add(self, task: NewTask, packed: PackedTask) -> None:
        own, place = self._demands.setdefault(task.tenant, {}), (task.queue, task.member)
        if (demand := own.get(place)) is None:
            demand = own[place] = _Demand(task.importance)
        demand.importance = min(demand.importance, task.importance)
        demand.tasks += 1
        demand.size += packed.size
        demand.cost += task.cost
        number = self._tenant_numbers.setdefault(task.tenant, len(self._tenant_numbers))
        self._write(number, packed.request, packed.overflow)

    @property
    def tenants(self) -> list[str]:
        return list(self._demands)

    def split(self, lead: Broker) -> tuple[dict[int, Group], bytes]:
        """Gives up its tasks to a part for each shard, the lead's first. Also each task's shard."""
        shards = [lead.of_tenant(tenant).number for tenant in self._demands]
        parts = {
            n: Group(self._mode, self._first_queue) for n in dict.fromkeys([lead.number, *shards])
        }
        for number, (tenant, own) in zip(shards, self._demands.items(), strict=True):
            if not parts[number]._demands and number != lead.number:
                parts[number]._first_queue = next(iter(own))[0]
            parts[number]._demands[tenant] = own
        for earlier, part in itertools.pairwise(parts.values()):
            part._tasks_before, part._bytes_before = (
                earlier._tasks_before.copy(),
                earlier._bytes_before.copy(),
            )
            for own in earlier._demands.values():
                for (queue, _), demand in own.items():
                    part._tasks_before[queue] += demand.tasks
                    part._bytes_before[queue] += demand.size
        order = bytearray()
        for tenant_number, request, overflow in self._read():
            order.append(shards[tenant_number])
            parts[order[-1]]._write(tenant_number, request, overflow)
        self.close()
        return parts, bytes(order)

    def begin(self, group_id: str, after_step: Callable[[Broker], None]) -> None:
        """Starts a try as a part of a larger group."""
        self._id, self._reserved, self._uploaded, self._after_step = group_id, 0, 0, after_step

    def prepare(self, broker: Broker) -> Verdict | None:
        """Reserves room and uploads the tasks. After a refusal, Redis holds nothing of them."""
        self._id = self._id or secrets.token_hex(12)
        if verdict := self.reserve(broker):
            self.abort(broker)
            return self.find_lasting_refusal(broker) or verdict
        if verdict := self.upload(broker):
            self.abort(broker)
        return verdict

    def reserve(self, broker: Broker) -> Verdict | None:
        for words in itertools.islice(self._demand_steps(), self._reserved, None):
            step = self._id, self._reserved, self._mode, escape(self._first_queue), *words
            if verdict := room.with_room(broker, partial(self._send, broker, "reserve", *step)):
                return verdict
            self._reserved += 1
        return None

    def upload(self, broker: Broker) -> Verdict | None:
        for before, words in self._upload_steps() if self._uploaded < self.total else ():
            if before >= self._uploaded:
                step = self._id, before, int(self._mode != "started")
                if verdict := self._send(broker, "upload", *step, *words):
                    return verdict
                self._uploaded = before + len(words) // 2
        return None

    def commit(self, broker: Broker, header: list[Argument], run: RunOptions | None) -> None:
        """`header` is the sender, its number, the producer's clock and whose `then` this is."""
        options = run.pack() if run else ""
        reply = broker.run("commit_group", *header, self._id, self.total, options)
        require_open(reply)
        group_id, self._id = self._id, ""
        self.close()
        # The tasks are accepted, so this must not fail the caller. Workers finish what is left.
        with contextlib.suppress(RedisError, OSError):
            while reply == b"more":
                reply = broker.run("step_group", group_id, "")

    def abort(self, broker: Broker) -> None:
        """Gives back what was reserved. Workers would, a minute later."""
        group_id, self._id, self._reserved, self._uploaded = self._id, "", 0, 0
        with contextlib.suppress(RedisError, OSError):
            while group_id and broker.run("step_group", group_id, "abort") == b"more":
                pass

    def close(self) -> None:
        self._spool.close()

    def find_lasting_refusal(self, broker: Broker) -> Verdict | None:
        for words in () if self._can_ever_fit else self._demand_steps():
            if reply := broker.run("check_fit", self._mode, *words):
                return Verdict.parse(reply)
        self._can_ever_fit = True
        return None

    def _send(self, broker: Broker, script: str, *words: Argument) -> Verdict | None:
        reply = broker.run(script, *words, despite_full=self._mode == "started")
        if isinstance(reply, list):
            return Verdict.parse(reply)
        require_open(reply)
        self._after_step(broker)
        return None

    def _write(self, tenant_number: int, request: bytes, overflow: bytes) -> None:
        head = _HEAD.pack(tenant_number, len(request), len(overflow))
        self._spool.write(head + request + overflow)
        self.total += 1

    def _read(self) -> Iterator[tuple[int, bytes, bytes]]:
        self._spool.seek(0)
        for _ in range(self.total):
            number, request_size, overflow_size = _HEAD.unpack(self._spool.read(_HEAD.size))
            yield number, self._spool.read(request_size), self._spool.read(overflow_size)

    def _demand_steps(self) -> Iterator[list[Argument]]:
        """The words of each step. A tenant's first demand carries its whole cost."""
        tasks_before, bytes_before = self._tasks_before.copy(), self._bytes_before.copy()
        words: list[Argument] = []
        count = 0
        for tenant, own in self._demands.items():
            cost = sum(demand.cost for demand in own.values())
            own_before: Counter[str] = Counter()
            for (queue, member), demand in own.items():
                words += escape(queue), owner_name(tenant, member), demand.tasks, demand.size, cost
                words += demand.importance, tasks_before[queue], bytes_before[queue]
                words.append(own_before[queue])
                own_before[queue] += demand.tasks
                tasks_before[queue] += demand.tasks
                bytes_before[queue] += demand.size
                cost, count = _CHARGED_ALREADY, count + 1
                if count == CALL_TENANTS:
                    yield words
                    words, count = [], 0
        if words or not self.total:  # A lead may have no task of its own.
            yield words

    def _upload_steps(self) -> Iterator[tuple[int, list[bytes]]]:
        """How many tasks come before each step, and its words."""
        words: list[bytes] = []
        before = size = 0
        for count, (_, request, overflow) in enumerate(self._read(), 1):
            words += request, overflow
            size += len(request) + len(overflow)
            if count in (before + CALL_TASKS, self.total) or size >= CALL_BYTES:
                yield before, words
                words, before, size = [], count, 0
