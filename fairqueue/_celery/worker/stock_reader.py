"""Finds the tenant, the cost and the rest of a task that was not published to a fair queue."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from kombu.serialization import prepare_accept_content

from fairqueue._broker.broker import Broker
from fairqueue._broker.tasks import NewTask
from fairqueue._celery.arguments import Args, Kwargs, arguments_in
from fairqueue._celery.options import TaskCatalogue, TaskOptions
from fairqueue._celery.publishing.describing import deadline_ms
from fairqueue._policy import units
from fairqueue._transport import envelope
from fairqueue._transport.envelope import Message

# How any producer can name them, through any broker.
_OWNER_HEADERS = {"tenant": "fairqueue_tenant", "member": "fairqueue_member"}


class StockReader:
    """It keeps no state, so any thread may use it."""

    def __init__(self, app: Any, broker: Broker, catalogue: TaskCatalogue) -> None:
        self._app, self._broker, self._catalogue = app, broker, catalogue

    def read(self, queue: str, priority: int, message: Message | None, raw: bytes) -> NewTask:
        task = NewTask(queue, units.DEFAULT_TENANT, "-", "-", priority=priority)
        if message:
            with contextlib.suppress(Exception):
                return self._read(replace(task), message)
        # It is stored as it is, and the worker that fetches it moves it to the dead list.
        return replace(task, payload=envelope.pack_unreadable(raw))

    def _read(self, task: NewTask, message: Message) -> NewTask:
        headers = message["headers"]
        # Protocol 1 has these fields in the body.
        fields = headers if "task" in headers else self._body_of(message)
        task.task_id, task.name = str(fields["id"]), str(fields["task"])
        if not (task.task_id and task.name):
            raise ValueError("a task needs an id and a name")
        definition = self._catalogue.find(task.name)
        task.resources, options = (
            self._catalogue.resources(definition),
            self._catalogue.options(definition),
        )
        task.billing = options.billing(is_retry=bool(fields.get("retries")))
        arguments: tuple[Args, Kwargs] | None = None
        with contextlib.suppress(Exception):  # Whoever fetches it says what is wrong with it.
            body = self._body_of(message)
            arguments = arguments_in(body)
            envelope.read_canvas(task, body)
            task.flow = options.flow_of(*arguments, is_forgiving=True)
        # The task cannot be refused now, so a tenant or cost that raises keeps its default.
        with contextlib.suppress(Exception):
            has_parent = bool(fields.get("parent_id"))
            self._describe(task, message, options, arguments or ((), {}), has_parent=has_parent)
        envelope.read_times(task, fields, self._broker.now())
        envelope.pack(message, task)
        return task

    def _describe(
        self,
        task: NewTask,
        message: Message,
        options: TaskOptions,
        arguments: tuple[Args, Kwargs],
        *,
        has_parent: bool,
    ) -> None:
        headers = message["headers"]
        # Stock Celery passes keywords that it does not know, such as `tenant`, on as properties.
        named = {key: headers[name] for key, name in _OWNER_HEADERS.items() if name in headers}
        properties = named | message["properties"]
        given = properties.get(envelope.METADATA) or envelope.metadata_in(headers) or properties
        tenant, cost = units.parse_tenant(given.get("tenant")), given.get("cost")
        task.tenant = tenant or options.tenant or task.tenant
        if given is properties:
            deadline = given.get("deadline", options.deadline)
            task.deadline_ms = deadline_ms(deadline, self._broker.now())
        else:
            task.inherited_ms = max(0, min(envelope.LATEST_MS, int(given.get("deadline", 0))))
            task.is_pinned = bool(given.get("pinned"))
            task.is_member_pinned = bool(given.get("member_pinned"))
        args, kwargs = arguments
        if not tenant:
            # In a chain the first argument is the last task's result. A stock message does not
            # say whether it is in a chain, so any task with a parent is read as if it may be.
            found = options.tenant_of(args, kwargs, first_is_result=bool(args) and has_parent)
            task.tenant = found or task.tenant
        task.cost = options.cost_of(args, kwargs) if cost is None else units.parse_cost(cost)
        task.member = units.parse_member(given.get("member")) or options.member_of(
            args, kwargs, first_is_result=bool(args) and has_parent
        )

    def _body_of(self, message: Message) -> Any:
        return envelope.decode_body(message, prepare_accept_content(self._app.conf.accept_content))
