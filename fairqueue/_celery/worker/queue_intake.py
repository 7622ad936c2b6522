"""Carries one queue's messages from Celery's broker to the store, as far as there is room."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import Any

from redis import RedisError

from fairqueue._broker import receiving
from fairqueue._broker.broker import Broker
from fairqueue._broker.receiving import IncomingTask
from fairqueue._broker.refusals import Verdict
from fairqueue._broker.tasks import NewTask
from fairqueue._errors import LayoutError, PolicyError
from fairqueue._transport.inbox import Inbox, Received

_BATCH = 64
# A quorum queue drops a message after 20 deliveries, and an SQS queue's redrive policy may after
# 5. So from this delivery on, a message that has found no room is stored past the bound.
_LAST_DELIVERY = 3
_STORE_ERRORS = (RedisError, OSError, LayoutError, PolicyError)
# Why a task was not stored.
Obstacle = Verdict | Exception


class QueueIntake:
    """It belongs to the intake's thread, and is in one of three states.

    - Taking. A batch is stored, and then acknowledged. Batches grow while all of each is stored.
    - Holding what found no room, and trying it again. It takes no more meanwhile.
    - Paused, having given that back. It only asks the store whether the first would fit now.
    """

    def __init__(self, broker: Broker, read: Callable[[str, Received], NewTask]) -> None:
        # When it should next be stepped, and when it last stored a task.
        self.due_at = self.stored_at = -math.inf
        # The last reason for holding or pausing.
        self.obstacle: Obstacle | None = None
        # Celery's broker failed its last step.
        self.has_failed = False
        self._broker, self._read = broker, read
        self._held: dict[IncomingTask, Received] = {}
        self._taken_at, self._batch = -math.inf, 1
        self._first_given_back: IncomingTask | None = None

    def step(self, inbox: Inbox, queue: Any) -> bool:
        """Returns whether it stored any. It raises only the errors of Celery's broker."""
        if not (self._held or self._is_paused()):
            self._take(inbox, queue)
        if not self._held:
            return False
        is_overdue = time.monotonic() - self._taken_at >= inbox.longest_hold_s
        for incoming, received in self._held.items():
            # kombu cannot put back on a Redis what it cannot read.
            may_be_dropped = received.deliveries >= _LAST_DELIVERY or not received.message
            incoming.passes_bound = is_overdue and may_be_dropped
        has_stored = self._store(inbox)
        if self._held:
            self._batch = 1
            if is_overdue:
                self.give_back(inbox)
        return has_stored

    def give_back(self, inbox: Inbox) -> None:
        if held := list(self._held.values()):
            self.forget_held()
            inbox.give_back(held)

    def forget_held(self) -> None:
        """The broker takes them back by itself when a connection is lost."""
        if left := [incoming for incoming in self._held if not incoming.is_stored]:
            self._first_given_back, left[0].passes_bound = left[0], False
        self._held, self._batch = {}, 1

    def _is_paused(self) -> bool:
        self.obstacle = None
        if first := self._first_given_back:
            try:
                self.obstacle = receiving.find_refusal(self._broker, first)
            except _STORE_ERRORS as error:
                self.obstacle = error
        if not self.obstacle:
            self._first_given_back = None
        return bool(self.obstacle)

    def _take(self, inbox: Inbox, queue: Any) -> None:
        taken, self._taken_at = inbox.take(queue, self._batch), time.monotonic()
        self._batch = max(1, min(_BATCH, 2 * len(taken)))
        read = functools.partial(self._read, queue.name)
        self._held = {
            IncomingTask(read(one), one.digest(queue.name), one.may_be_repeat): one for one in taken
        }

    def _store(self, inbox: Inbox) -> bool:
        parts, self.obstacle = receiving.by_shard(self._broker, self._held), None
        for shard, tasks in parts.items():
            try:
                self.obstacle = receiving.store(shard, tasks) or self.obstacle
            except _STORE_ERRORS as error:
                self.obstacle = error
        if not (stored := [incoming for incoming in self._held if incoming.is_stored]):
            return False
        self.stored_at = time.monotonic()
        inbox.acknowledge([self._held.pop(incoming) for incoming in stored])
        for shard, tasks in receiving.by_shard(self._broker, stored).items():
            with contextlib.suppress(*_STORE_ERRORS):  # They expire.
                receiving.drop_receipts(shard, tasks)
        return True
