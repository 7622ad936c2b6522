"""Publishes one task, or many that are admitted whole or refused whole."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from redis import RedisError, exceptions

from fairqueue._broker import senders
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument, is_out_of_memory
from fairqueue._broker.names import escape
from fairqueue._broker.refusals import Verdict
from fairqueue._broker.rules import ms
from fairqueue._broker.tasks import NewTask

MAX_MESSAGE_BYTES = 16 * 2**20
# More than this is staged in several calls, so that no script runs long.
_CALL_TASKS, _CALL_BYTES = 100, 2**19
# Replies of `enqueue.lua`.
_PARTS_LOST, _MORE_TO_ADMIT = 0, 2
# Errors with which Redis refuses a script, or its first write, for a while.
_WROTE_NOTHING = re.compile(r"\b(BUSY|MISCONF|NOREPLICAS|MASTERDOWN)\b")


@dataclass(slots=True)
class _Demand:
    """What a batch asks of one queue for one tenant."""

    importance: int
    tasks: int = 0
    size: int = 0
    cost: float = 0


@dataclass
class RunOptions:
    """What makes a batch a fan-out."""

    run_id: str
    width: int
    barrier: bool = False
    deadline_ms: int = 0
    callback: str | None = None


class Batch:
    """Tasks that enter the broker together.

    Every method may be repeated after a lost reply, and each is given the broker to use, since
    the connection may have been replaced meanwhile.
    """

    def __init__(
        self,
        *,
        started: bool = False,
        whole: bool = False,
        run: RunOptions | None = None,
        then_of: str = "",
    ) -> None:
        self.total = 0
        self._mode = "started" if started else "whole" if whole or run else "task"
        self._run, self._then_of = run, then_of
        self._demands: dict[tuple[str, str], _Demand] = {}
        self._unsent: list[bytes] = []
        self._unsent_size = 0
        self._batch_id = run.run_id if run else ""
        self._sender: senders.Sender | None = None
        self._refused_early: Verdict | None = None
        self._script_error: exceptions.ResponseError | None = None

    def add(self, broker: Broker, new_tasks: Iterable[NewTask]) -> None:
        if len(self._unsent) >= _CALL_TASKS or self._unsent_size >= _CALL_BYTES:
            self._stage(broker)
        for new_task in new_tasks:
            size = len(new_task.payload)
            if size > MAX_MESSAGE_BYTES and self._mode != "started":
                self._refused_early = Verdict(
                    "message_size", new_task.queue, new_task.tenant, None, MAX_MESSAGE_BYTES, size
                )
            packed = new_task.pack()
            where = new_task.queue, new_task.tenant
            if (demand := self._demands.get(where)) is None:
                demand = self._demands[where] = _Demand(new_task.importance)
            demand.importance = min(demand.importance, new_task.importance)
            demand.tasks += 1
            demand.size += len(packed)
            demand.cost += new_task.cost
            self._unsent.append(packed)
            self._unsent_size += len(packed)
            self.total += 1

    def commit(self, broker: Broker, *, count_refusal: bool = True) -> Verdict | None:
        """None if the tasks are accepted. After a refusal, commit again or `discard`."""
        if self._script_error:
            # The script may have noted the sender before it failed, and would call a repeat done.
            raise self._script_error
        if self._batch_id or len(self._unsent) > _CALL_TASKS:
            self._stage(broker)
        verdict = self._refused_early
        if not verdict:
            try:
                return self._enqueue(broker, count_refusal)
            except exceptions.ResponseError as error:
                verdict = self._as_full(error)
        if count_refusal:
            names = escape(verdict.queue), escape(verdict.tenant)
            broker.run("count_refusals", *names, verdict.reason, 1)
        return verdict

    def discard(self, broker: Broker) -> None:
        """Frees what was staged. It would expire by itself."""
        if self._batch_id and not self.awaits_reply:
            with contextlib.suppress(RedisError, OSError):
                broker.run("stage", self._batch_id, "started", 0)

    @property
    def awaits_reply(self) -> bool:
        """It was sent, and whether it was accepted is not known."""
        return self._sender is not None

    def _as_full(self, error: exceptions.ResponseError) -> Verdict:
        if not is_out_of_memory(error):
            raise error
        self._release_sender()
        return Verdict("broker_full", *self.home, wait_s=1)

    def _stage(self, broker: Broker) -> None:
        self._batch_id = self._batch_id or secrets.token_hex(12)
        while self._unsent and not self._refused_early:
            before, part = self.total - len(self._unsent), self._unsent[:_CALL_TASKS]
            try:
                broker.run("stage", self._batch_id, self._mode, before, *part)
            except exceptions.ResponseError as error:
                self._refused_early = self._as_full(error)
            del self._unsent[:_CALL_TASKS]
        self._unsent, self._unsent_size = [], 0

    def _describe_batch(self) -> str:
        batch: dict[str, Any] = {"id": self._batch_id, "total": self.total}
        if run := self._run:
            batch.update(width=run.width, barrier=run.barrier, queue=escape(self.home[0]))
            options = {"deadline": run.deadline_ms, "callback": run.callback}
            batch.update({key: value for key, value in options.items() if value})
        return json.dumps(batch)

    @property
    def home(self) -> tuple[str, str]:
        """The first task's queue and tenant."""
        return next(iter(self._demands))

    def _enqueue(self, broker: Broker, count_refusal: bool) -> Verdict | None:
        sender = self._sender = self._sender or senders.take()
        words: list[Argument] = [sender.name, sender.seq, self._mode, int(count_refusal)]
        batch = self._describe_batch() if self._batch_id else b""
        words += ms(broker.now()), batch, self._then_of, len(self._demands)
        for (queue, tenant), demand in self._demands.items():
            words += escape(queue), escape(tenant)
            words += demand.tasks, demand.size, demand.cost, demand.importance
        try:
            reply = broker.run("enqueue", *words, *self._unsent)
        except exceptions.ResponseError as error:
            if not (is_out_of_memory(error) or _WROTE_NOTHING.search(str(error))):
                self._script_error = error
            raise
        self._release_sender()
        if isinstance(reply, list):
            return Verdict.parse(reply)
        if reply == _PARTS_LOST:
            raise exceptions.ResponseError(
                "Redis lost part of a group while it was being sent, and none of it was accepted"
            )
        batch_id, self._batch_id = self._batch_id, ""
        # The tasks are accepted, so this must not fail the caller. Workers finish what is left.
        with contextlib.suppress(RedisError, OSError):
            while reply == _MORE_TO_ADMIT and broker.run("advance", batch_id, "step"):
                pass
        return None

    def _release_sender(self) -> None:
        if self._sender:
            senders.give_back(self._sender)
            self._sender = None
