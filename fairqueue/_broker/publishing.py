"""Publishes one task, or many that are admitted whole or refused whole."""

from __future__ import annotations

import re
from collections.abc import Iterable

from redis import exceptions

from fairqueue._broker import room, senders
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument, is_out_of_memory
from fairqueue._broker.groups import CALL_BYTES, CALL_TASKS, CALL_TENANTS, Group, RunOptions
from fairqueue._broker.names import escape, unescape
from fairqueue._broker.refusals import Verdict
from fairqueue._broker.rules import ms
from fairqueue._broker.spread import SpreadGroup
from fairqueue._broker.tasks import NewTask, PackedTask

MAX_MESSAGE_BYTES = 16 * 2**20
# Errors with which Redis refuses a script, or its first write, for a while.
_WROTE_NOTHING = re.compile(r"\b(BUSY|MISCONF|NOREPLICAS|MASTERDOWN)\b")


class Batch:
    """Tasks that enter the broker together: in one call if they are few, and else as a `Group`.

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
        # The first task's queue and tenant.
        self.home = "", ""
        self.first_member: str | None = None
        # The id of the waiting task that its one task was merged into.
        self.merged_into: str | None = None
        self._mode = "started" if started else "whole" if whole or run else "task"
        self._run = run
        # As `runs.then_of` gives it. The run's shard decides whether its `then` is sent.
        self._then_of, _, self._run_shard = then_of.partition("/")
        self._few: list[tuple[NewTask, PackedTask]] = []
        self._size = 0
        self._group: Group | None = None
        self._spread: SpreadGroup | None = None
        self._sender: senders.Sender | None = None
        self._too_large: Verdict | None = None
        self._script_error: exceptions.ResponseError | None = None

    def add(self, new_tasks: Iterable[NewTask]) -> None:
        for task in new_tasks:
            size = len(task.payload)
            if size > MAX_MESSAGE_BYTES and self._mode != "started":
                self._too_large = Verdict(
                    "message_size", task.queue, task.tenant, None, MAX_MESSAGE_BYTES, size
                )
            if not self.total:
                self.home, self.first_member = (task.queue, task.tenant), task.member
            self.total += 1
            self._size += size
            if self._too_large:
                continue
            self._few.append((task, task.pack()))
            if self._group or self._run or (self.total > 1 and not self._fits_one_call()):
                self._gather()

    def commit(self, broker: Broker, *, count_refusal: bool = True) -> Verdict | None:
        """None if the tasks are accepted. After a refusal, commit again or `discard`."""
        if self._script_error:
            # The script may have noted the sender before it failed, and would call a repeat done.
            raise self._script_error
        verdict, broker = self._too_large, self._lead(broker)
        if not (verdict or self._spread) and self._leaves_shard(broker):
            self._spread = SpreadGroup(self._gather(), broker, self._run)
        try:
            if not (verdict or self._group):
                verdict = room.with_room(broker, lambda: self._enqueue(broker, count_refusal))
                if not (verdict and verdict.lacks):
                    return verdict
            verdict = verdict or self._admit_group(broker)
        except exceptions.ResponseError as error:
            if not is_out_of_memory(error):
                if not _WROTE_NOTHING.search(str(error)):
                    self._script_error = error
                raise
            verdict = self._meet_full_redis(broker)
        if verdict and count_refusal:
            names = escape(verdict.queue), escape(verdict.tenant)
            broker.of_tenant(verdict.tenant).run("count_refusals", *names, verdict.reason, 1)
        return verdict

    def discard(self, broker: Broker) -> None:
        if group := self._spread or self._group:
            group.abort(self._lead(broker))
            group.close()

    @property
    def awaits_reply(self) -> bool:
        """It was sent, and whether it was accepted is not known."""
        return self._sender is not None

    def _lead(self, broker: Broker) -> Broker:
        """The shard whose one write accepts it."""
        if self._run_shard:
            return broker.whole.shards[int(self._run_shard)]
        return broker.of_tenant(self.home[1])

    def _leaves_shard(self, lead: Broker) -> bool:
        if not ((self.total > 1 or self._run_shard) and lead.is_sharded):
            return False
        tenants = self._group.tenants if self._group else (task.tenant for task, _ in self._few)
        return any(lead.of_tenant(tenant).number != lead.number for tenant in tenants)

    def _gather(self) -> Group:
        group = self._group = self._group or Group(self._mode, self.home[0])
        for one in self._few:
            group.add(*one)
        self._few.clear()
        return group

    def _fits_one_call(self) -> bool:
        if self.total > CALL_TASKS or self._size > CALL_BYTES:
            return False
        owners = ((task.queue, task.tenant, task.member) for task, _ in self._few)
        return self.total <= CALL_TENANTS or len(set(owners)) <= CALL_TENANTS

    def _enqueue(self, broker: Broker, count_refusal: bool) -> Verdict | None:
        sender = self._sender = self._sender or senders.take()
        words: list[Argument] = [sender.name, sender.seq, self._mode, int(count_refusal)]
        words += ms(broker.now()), self._then_of
        for _, packed in self._few:
            words += packed[:2]
        reply = broker.run("enqueue", *words, despite_full=self._mode == "started")
        self._release_sender()
        self._note_merge(reply)
        return Verdict.parse(reply) if isinstance(reply, list) else None

    def _note_merge(self, reply: object) -> None:
        if isinstance(reply, bytes):
            self.merged_into = unescape(reply)

    def _admit_group(self, broker: Broker) -> Verdict | None:
        group = self._spread or self._group
        assert group
        if not self._sender and (verdict := group.prepare(broker)):
            return verdict
        sender = self._sender = self._sender or senders.take()
        header: list[Argument] = [sender.name, sender.seq, ms(broker.now()), self._then_of]
        group.commit(broker, header, self._run)
        self._release_sender()
        return None

    def _meet_full_redis(self, broker: Broker) -> Verdict | None:
        sender = self._sender
        was_accepted = sender and broker.run("is_accepted", sender.name, sender.seq)
        self._release_sender()
        self._note_merge(was_accepted)
        if group := self._spread or self._group:
            group.abort(broker)
        return None if was_accepted else Verdict("broker_full", *self.home, wait_s=1)

    def _release_sender(self) -> None:
        if self._sender:
            senders.give_back(self._sender)
            self._sender = None
