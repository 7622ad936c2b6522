"""Collects the tasks of a group, a chord or a fan-out, to be admitted whole or refused whole."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from fairqueue import signals
from fairqueue._broker.groups import RunOptions
from fairqueue._broker.publishing import Batch
from fairqueue._broker.refusals import Verdict
from fairqueue._broker.tasks import NewTask
from fairqueue._celery.publishing import results
from fairqueue._celery.publishing.call import Call
from fairqueue._celery.publishing.results import PendingResults
from fairqueue._celery.publishing.threads import wait_for_room
from fairqueue._errors import Refused
from fairqueue._transport.connections import Connections
from fairqueue._transport.outgoing import Withheld


def announce_refusal(task: NewTask, refusal: Refused) -> None:
    about = {"task_id": task.task_id, "tenant": task.tenant, "member": task.member}
    signals.task_refused.send(task.name, queue=task.queue, exception=refusal, **about)


class AppPart:
    """The tasks of a transaction that go to one app's broker. A canvas rarely spans two."""

    def __init__(self, connections: Connections, batch: Batch, producer: Any) -> None:
        self.withheld, self.results = Withheld(batch), PendingResults(connections.app.backend)
        # By tenant. One of these stands for the whole if it is refused.
        self.first_tasks: dict[str, NewTask] = {}
        # How long to wait for room, rather than be refused.
        self._block_s = 0.0
        # The latest call's, for how to retry.
        self._options: dict[str, Any] = {}
        self._connections = connections
        is_ours = producer is not None and connections.owns(producer.connection)
        self._producer = producer if is_ours else None

    def add(self, call: Call, task: NewTask) -> None:
        self.first_tasks.setdefault(task.tenant, task)
        self._block_s, self._options = max(self._block_s, call.block_s), call.options
        self.results.add(call.task_id, call.options)

    def commit(self) -> Verdict | None:
        if self.results.wants_any:
            # Every publish takes a connection first and the backend's lock second, or two could
            # wait for each other.
            with (
                self._connections.producer(self._producer) as producer,
                results.BrokerFirst(self._connections, producer, self._options),
            ):
                self.results.subscribe()
        if verdict := self._admit() if self.withheld.batch.total else None:
            self.results.undo()
            return verdict
        for send in self.withheld.other_sends:
            self._connections.send_with_retries(send, self._producer, self._options)
        return None

    def discard(self) -> None:
        self.withheld.batch.discard(self._connections.broker)
        self.results.forget()

    def _try_once(self, *, is_last: bool) -> Verdict | None:
        # No connection is held between tries, so callers who wait keep nobody else from one.
        return self._connections.with_retries(
            lambda broker: self.withheld.batch.commit(broker, count_refusal=is_last),
            self._producer,
            self._options,
        )

    def _admit(self) -> Verdict | None:
        gives_up_at, pause_s = time.monotonic() + self._block_s, 0.01
        while True:
            left_s = gives_up_at - time.monotonic()
            verdict = self._try_once(is_last=left_s <= 0)
            if not verdict or left_s <= 0:
                return verdict
            # A rate's wait is exact. Room can come at any time.
            is_exact = verdict.reason in ("rate", "quota")
            if verdict.wait_s is None or (is_exact and verdict.wait_s > left_s):
                gives_up_at = 0
            elif is_exact:
                wait_for_room(verdict.tenant, min(verdict.wait_s, 1), left_s)
            else:
                jittered_s = pause_s * random.SystemRandom().uniform(0.5, 1)
                wait_for_room(verdict.tenant, min(left_s, jittered_s), left_s)
                pause_s = min(pause_s * 2, 0.2)


class Transaction:
    """Tasks that are sent inside `collecting()` are withheld until `commit()`.

    `producer` is one that the caller holds. The pool may have no other, so the commit uses it.
    """

    def __init__(
        self,
        producer: Any = None,
        *,
        whole: bool = False,
        run: RunOptions | None = None,
        then_of: str = "",
    ) -> None:
        self._producer, self._whole, self._run, self._then_of = producer, whole, run, then_of
        self._parts: dict[Connections, AppPart] = {}
        self._results: list[PendingResults] = []

    @property
    def total(self) -> int:
        return sum(part.withheld.batch.total for part in self._parts.values())

    @property
    def first_owner(self) -> tuple[str, str | None]:
        """The tenant and the member of its first task."""
        batch = next(iter(self._parts.values())).withheld.batch
        return batch.home[1], batch.first_member

    @property
    def merged_into(self) -> str | None:
        return next((part.withheld.batch.merged_into for part in self._parts.values()), None)

    def part_for(self, connections: Connections, is_started: bool) -> AppPart:
        if (part := self._parts.get(connections)) is None:
            batch = Batch(
                started=is_started, whole=self._whole, run=self._run, then_of=self._then_of
            )
            part = self._parts[connections] = AppPart(connections, batch, self._producer)
            self._results.append(part.results)
        return part

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        token = current_transaction.set(self)
        try:
            with results.deferring_to(self._results), self._discarding_on_error():
                yield
        finally:
            current_transaction.reset(token)

    def commit(self) -> None:
        with self._discarding_on_error():
            for part in self._parts.values():
                if verdict := part.commit():
                    refusal, first = verdict.to_error(), next(iter(part.first_tasks.values()))
                    announce_refusal(part.first_tasks.get(verdict.tenant, first), refusal)
                    raise refusal

    @contextlib.contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for part in self._parts.values():
                part.discard()
            raise


current_transaction: ContextVar[Transaction | None] = ContextVar(
    "fairqueue_transaction", default=None
)
