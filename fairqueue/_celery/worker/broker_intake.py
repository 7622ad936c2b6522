"""With a store: takes in the tasks that producers without fairqueue send to Celery's broker."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from fairqueue._broker.broker import Broker
from fairqueue._broker.refusals import Verdict
from fairqueue._broker.tasks import NewTask
from fairqueue._celery.worker import databases
from fairqueue._celery.worker.intake import OldLayout, rest_after
from fairqueue._celery.worker.queue_intake import Obstacle, QueueIntake
from fairqueue._celery.worker.split_consumer import SplitConsumer
from fairqueue._celery.worker.stock_reader import StockReader
from fairqueue._transport.inbox import Inbox, Received, SqsInbox
from fairqueue._transport.priorities import BrokerPriorities
from fairqueue._transport.redis_inbox import RedisInbox
from fairqueue._transport.server import TIMEOUTS

logger = logging.getLogger("fairqueue")
_INBOXES = {"sqs": SqsInbox, "redis": RedisInbox}
_WARN_EVERY_S, _RECOVER_EVERY_S = 60, 5
_REST_AFTER_FAILURES_S = 5
# A queue that waits for room is tried at least this often, since its messages are held.
_LONGEST_WAIT_S = 0.5
_CAUSES = {
    "queue_full": "the queue is at its max_queued",
    "queue_bytes": "the queue is at its max_queued_bytes",
    "broker_full": "the store is out of memory",
}


def _open_inbox(app: Any) -> Inbox:
    connection = app.connection_for_read()
    kind = connection.transport.driver_type
    if kind == "redis":
        connection = app.connection_for_read(
            transport_options=TIMEOUTS | connection.transport_options
        )
    try:
        connection.ensure_connection(max_retries=len(connection.alt), interval_start=0)
        return _INBOXES.get(kind, Inbox)(connection)
    except BaseException:
        connection.collect()
        raise


class BrokerIntake:
    """It has a connection of its own. All but `attach` and `close` belongs to the intake thread."""

    def __init__(self, consumer: Any, broker: Broker, reader: StockReader) -> None:
        self._consumer, self._broker, self._reader = consumer, broker, reader
        self._old_layout, self._priorities = OldLayout(broker), BrokerPriorities(consumer.app)
        self._split: SplitConsumer | None = None
        self._inbox: Inbox | None = None
        self._queues: dict[str, QueueIntake] = {}
        self._recovered_at = -math.inf
        # By queue.
        self._warned_at: dict[str, float] = {}

    def attach(self, on_change: Callable[[], None]) -> SplitConsumer:
        self._old_layout.begin(self._consumer)
        self._split = SplitConsumer(self._consumer, self._broker.policy, on_change)
        return self._split

    def step(self, consumed: list[str], pace_s: float) -> float:
        assert self._split
        self._split.follow_policy()
        fair = {queue.name: queue for queue in self._split.fair_queues} if consumed else {}
        for name in self._queues.keys() - fair.keys():
            self._leave(name)
        for name, queue in fair.items():
            if name not in self._queues:
                self._queues[name] = QueueIntake(self._broker, self._read)
            if self._queues[name].due_at <= time.monotonic():
                self._step_queue(self._queues[name], queue, pace_s)
        if self._inbox and time.monotonic() - self._recovered_at > _RECOVER_EVERY_S:
            self._recovered_at = time.monotonic()
            self._inbox.recover_abandoned()
        if self._old_layout.step(consumed, pace_s):
            return 0.002
        due_at = min((one.due_at for one in self._queues.values()), default=math.inf)
        return max(0.002, min(pace_s, due_at - time.monotonic()))

    def close(self) -> None:
        for name in list(self._queues):
            self._leave(name)
        if self._inbox:
            with contextlib.suppress(Exception):
                self._inbox.close()

    def _step_queue(self, intake: QueueIntake, queue: Any, pace_s: float) -> None:
        inbox = self._inbox = self._inbox or _open_inbox(self._consumer.app)
        try:
            has_stored = intake.step(inbox, queue)
        except Exception as error:
            # If the fault is this queue's own, the others go on over a new connection.
            is_repeat, intake.has_failed = intake.has_failed, True
            intake.due_at = time.monotonic() + (_REST_AFTER_FAILURES_S if is_repeat else 0)
            self._drop_connection()
            self._warn(queue.name, error)
            return
        now, intake.has_failed = time.monotonic(), False
        rest_s = rest_after(now - intake.stored_at, pace_s)
        if has_stored or intake.obstacle:
            databases.close_connections()  # A `tenant_from` may have opened one.
        if intake.obstacle:
            self._warn(queue.name, intake.obstacle)
            intake.due_at = now + min(rest_s, _LONGEST_WAIT_S)
        else:
            intake.due_at = now if has_stored else now + max(rest_s, inbox.least_rest_s)

    def _read(self, queue: str, received: Received) -> NewTask:
        priority = self._priorities.digit_of(received.message or {"properties": {}})
        return self._reader.read(queue, priority, received.message, received.raw)

    def _leave(self, queue: str) -> None:
        intake = self._queues.pop(queue)
        try:
            if self._inbox:
                intake.give_back(self._inbox)
        except Exception:
            self._drop_connection()

    def _drop_connection(self) -> None:
        inbox, self._inbox = self._inbox, None
        for intake in self._queues.values():
            if inbox:
                with contextlib.suppress(Exception):
                    intake.give_back(inbox)
            intake.forget_held()
        if inbox:
            with contextlib.suppress(Exception):
                inbox.abandon()

    def _warn(self, queue: str, obstacle: Obstacle) -> None:
        if time.monotonic() - self._warned_at.get(queue, -math.inf) >= _WARN_EVERY_S:
            self._warned_at[queue] = time.monotonic()
            cause = f"{type(obstacle).__name__}: {obstacle}"
            logger.warning(
                "Tasks of queue %r are left in Celery's broker for now: %s",
                *(queue, _CAUSES[obstacle.reason] if isinstance(obstacle, Verdict) else cause),
            )
