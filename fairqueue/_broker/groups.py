"""Admits a publish that is too large for one call, in the steps that `life/groups.lua` lists."""

from __future__ import annotations

import contextlib
import itertools
import json
import secrets
import struct
import tempfile
from collections import Counter
from collections.abc import Iterator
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
_SIZES = struct.Struct("<II")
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

    def pack(self) -> str:
        optional = {"deadline": self.deadline_ms, "callback": self.callback}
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


class Group:
    """Its tasks stay with the producer until Redis has reserved room for all of them.

    Every method may be repeated after a lost reply.
    """

    def __init__(self, mode: str, first_queue: str) -> None:
        self._mode, self._first_queue = mode, first_queue
        self._spool = _Spool(_IN_MEMORY_BYTES)
        self._total = 0
        # By tenant, and then by queue and member.
        self._demands: dict[str, dict[tuple[str, str | None], _Demand]] = {}
        self._can_ever_fit = False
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
        sizes = _SIZES.pack(len(packed.request), len(packed.overflow))
        self._spool.write(sizes + packed.request + packed.overflow)
        self._total += 1

    def prepare(self, broker: Broker) -> Verdict | None:
        """Reserves room and uploads the tasks. After a refusal, Redis holds nothing of them."""
        self._id = self._id or secrets.token_hex(12)
        started, queue = self._mode == "started", escape(self._first_queue)
        for words in itertools.islice(self._demand_steps(), self._reserved, None):
            step: list[Argument] = [self._id, self._reserved, self._mode, queue]
            if verdict := room.with_room(broker, partial(self._reserve, broker, step + words)):
                self.abort(broker)
                return self._find_lasting_refusal(broker) or verdict
            self._reserved += 1
        for before, parts in self._upload_steps():
            if before >= self._uploaded:
                step = [self._id, before, int(not started)]
                reply = broker.run("upload", *step, *parts, despite_full=started)
                if isinstance(reply, list):
                    self.abort(broker)
                    return Verdict.parse(reply)
                self._require_open(reply)
                self._uploaded = before + len(parts) // 2
        return None

    def commit(self, broker: Broker, header: list[Argument], run: RunOptions | None) -> None:
        """`header` is the sender, its number, the producer's clock and whose `then` this is."""
        options = run.pack() if run else ""
        reply = broker.run("commit_group", *header, self._id, self._total, options)
        self._require_open(reply)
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

    def _reserve(self, broker: Broker, words: list[Argument]) -> Verdict | None:
        reply = broker.run("reserve", *words, despite_full=self._mode == "started")
        if isinstance(reply, list):
            return Verdict.parse(reply)
        self._require_open(reply)
        return None

    def _require_open(self, reply: bytes) -> None:
        if reply == b"gone":
            raise exceptions.ResponseError(
                "Redis lost part of a group while it was being sent, or it paused for over a "
                "minute. None of it was accepted"
            )

    def _demand_steps(self) -> Iterator[list[Argument]]:
        """The words of each step. A tenant's first demand carries its whole cost."""
        tasks_before: Counter[str] = Counter()
        bytes_before: Counter[str] = Counter()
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
        if words:
            yield words

    def _upload_steps(self) -> Iterator[tuple[int, list[bytes]]]:
        """How many tasks come before each step, and its words."""
        self._spool.seek(0)
        before = 0
        while before < self._total:
            words: list[bytes] = []
            size, count = 0, 0
            while count < min(CALL_TASKS, self._total - before) and size < CALL_BYTES:
                sizes = _SIZES.unpack(self._spool.read(_SIZES.size))
                words += map(self._spool.read, sizes)
                size, count = size + sum(sizes), count + 1
            yield before, words
            before += count

    def _find_lasting_refusal(self, broker: Broker) -> Verdict | None:
        for words in () if self._can_ever_fit else self._demand_steps():
            if reply := broker.run("check_fit", self._mode, *words):
                return Verdict.parse(reply)
        self._can_ever_fit = True
        return None
