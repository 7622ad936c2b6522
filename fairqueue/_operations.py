"""The calls of `FairQueue` that find and change waiting work."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any
from uuid import UUID

from kombu.exceptions import OperationalError
from redis import RedisError

from fairqueue._broker import admin, finding, listing
from fairqueue._broker.broker import Broker
from fairqueue._broker.listing import State, TaskInfo, Wanted
from fairqueue._celery.worker.reporting import Reporter, store_as_revoked
from fairqueue._policy import units
from fairqueue._policy.explain import did_you_mean
from fairqueue._transport.backlog import Backlog
from fairqueue._transport.server import KombuServer
from fairqueue._transport.store import DescribedServer
from fairqueue.monitoring import _single_task, _why
from fairqueue.monitoring._arguments import accepts_only_data
from fairqueue.monitoring._single_task import FoundTask
from fairqueue.monitoring._watch import Watch
from fairqueue.monitoring._why import Reason

TaskId = str | UUID


class UnreportedPurgeError(OperationalError):  # type: ignore[misc]
    """The purge was made, but the result backend could not be reached."""


def tenant_id(tenant: units.TenantId) -> str:
    if (text := units.parse_tenant(tenant)) is None:
        raise ValueError(f"{tenant!r} names no tenant")
    return text


def _text(value: object, what: str) -> str:
    if not isinstance(value, str | UUID):
        raise TypeError(f"{what} is text, not {type(value).__name__}")
    if not value:
        raise ValueError(f"{what} cannot be empty")
    return str(value)


def _wanted(
    tenant: units.TenantId | None, queue: str | None, state: State | None, name: str | None
) -> Wanted:
    if state is not None and state not in listing.STATES:
        hint = did_you_mean(str(state), listing.STATES, "states")
        raise ValueError(f"There is no state {state!r}; {hint}")
    return Wanted(
        None if tenant is None else tenant_id(tenant),
        None if queue is None else _text(queue, "a queue's name"),
        state,
        None if name is None else _text(name, "a task's name"),
    )


class Operations(ABC):
    """In eager mode no task waits, so these find nothing and change nothing."""

    _app: Any
    _broker: Broker
    _server: DescribedServer
    _has_store: bool
    _lists: KombuServer
    _backlog: Backlog

    @abstractmethod
    def _is_eager(self) -> bool: ...

    @abstractmethod
    def _task_queues(self) -> list[str]: ...

    def tasks(
        self,
        tenant: units.TenantId | None = None,
        *,
        queue: str | None = None,
        state: State | None = None,
        name: str | None = None,
        limit: int = 100,
        after: TaskInfo | TaskId | None = None,
    ) -> list[TaskInfo]:
        """A page of tasks, in line order within a tenant. `after` ends the page before."""
        wanted = _wanted(tenant, queue, state, name)
        if not isinstance(limit, int) or limit < 1:
            raise ValueError(f"limit: {limit!r} is not a whole number, 1 or more")
        if self._is_eager():
            return []
        cursor = "" if after is None else self._cursor_after(after, wanted)
        return listing.page(self._broker, wanted, limit, cursor).tasks

    def find(self, id: TaskId) -> FoundTask | None:
        """The task with its place in line and its expected start, if the store has it."""
        task_id = _text(id, "a task's id")
        return None if self._is_eager() else _single_task.find(Watch(self), task_id)

    def cancel(self, id: TaskId) -> bool:
        """Removes a waiting task, as revoked. False if it has started, or there is none."""
        task_id = _text(id, "a task's id")
        stored = None if self._is_eager() else finding.cancel(self._broker, task_id)
        if stored:
            store_as_revoked(self._app, stored)
        return bool(stored)

    def bump(self, id: TaskId) -> bool:
        """Makes a waiting task due, and first in its tenant's line. False if none waits."""
        task_id = _text(id, "a task's id")
        return not self._is_eager() and finding.bump(self._broker, task_id)

    def why(self, tenant: units.TenantId) -> list[Reason]:
        """What the tenant's work waits for, in each queue where it has some or lately had."""
        name = tenant_id(tenant)
        return [] if self._is_eager() else _why.reasons(Watch(self), name)

    def pause(self, *, tenant: units.TenantId | None = None, queue: str | None = None) -> None:
        """Stops starting a tenant's or a queue's tasks. New ones are still accepted."""
        self._set_paused(tenant, queue, True)

    def resume(self, *, tenant: units.TenantId | None = None, queue: str | None = None) -> None:
        """Undoes a pause."""
        self._set_paused(tenant, queue, False)

    def purge(self, *, tenant: units.TenantId | None = None, queue: str | None = None) -> int:
        """Revokes the waiting tasks of a tenant, a queue, or a tenant in a queue. Says how many."""
        if tenant is None and queue is None:
            raise TypeError("purge needs tenant=, queue= or both")
        name = None if tenant is None else tenant_id(tenant)
        if self._is_eager():
            return 0
        queues = self._known_queues(queue)
        revoked = sum(admin.purge(self._broker, one, name) for one in queues)
        # A report reads the task's body, which only a worker or a command may unpickle.
        if accepts_only_data(self._app):
            self._report_purge(queues)
        return revoked

    def retry_dead(self, id: TaskId) -> bool:
        """Queues a dead task again, with no deadline. False if the dead list lacks it."""
        task_id = _text(id, "a task's id")
        return not self._is_eager() and admin.remove_dead(self._broker, task_id, retry=True)

    def drop_dead(self, id: TaskId) -> bool:
        """Deletes a dead task. False if the dead list lacks it."""
        task_id = _text(id, "a task's id")
        return not self._is_eager() and admin.remove_dead(self._broker, task_id, retry=False)

    def _report_purge(self, queues: list[str]) -> None:
        try:
            for queue in queues:
                Reporter(self._app, self._broker).drain(queue)
        except (RedisError, OSError, OperationalError) as error:
            raise UnreportedPurgeError(
                "The purged tasks will not run, but the result backend was not told of them all "
                f"({error}). A worker will tell it."
            ) from error

    def _cursor_after(self, after: TaskInfo | TaskId, wanted: Wanted) -> str:
        if isinstance(after, TaskInfo) and (cursor := listing.cursor_after(after)):
            return cursor
        task_id = after.id if isinstance(after, TaskInfo) else _text(after, "a task's id")
        if not (cursor := listing.look_for(self._broker, wanted, task_id)):
            raise ValueError(f"Task {task_id!r} is not in this list now; start from its first page")
        return cursor

    def _known_queues(self, only: str | None) -> list[str]:
        """Every queue, or just the one that was named, which must exist."""
        names = Watch(self).queue_names()
        if only is not None and only not in names:
            raise ValueError(
                f"There is no queue {only!r}; {did_you_mean(str(only), names, 'queues')}"
            )
        return names if only is None else [only]

    def _set_paused(self, tenant: units.TenantId | None, queue: str | None, paused: bool) -> None:
        if (tenant is None) == (queue is None):
            raise TypeError("give either tenant= or queue=")
        name = None if tenant is None else tenant_id(tenant)
        if self._is_eager():
            return
        if name:
            admin.pause_tenant(self._broker, name, paused)
            return
        (queue,) = self._known_queues(queue)
        if paused and not self._broker.policy()._queue(queue).enabled:
            raise ValueError(f"Queue {queue!r} has enabled = false, so it cannot be paused.")
        admin.pause_queue(self._broker, queue, paused)
