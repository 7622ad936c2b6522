"""Carries waiting tasks from stock Celery's lists into the fair broker, and back."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from typing import Any

from kombu.serialization import prepare_accept_content

from fairqueue._broker import moving
from fairqueue._broker.broker import Broker
from fairqueue._broker.tasks import NewTask, StoredTask
from fairqueue._celery.arguments import Args, Kwargs, arguments_in
from fairqueue._celery.options import TaskCatalogue, TaskOptions
from fairqueue._celery.publishing.describing import deadline_ms
from fairqueue._policy import units
from fairqueue._transport import envelope, priorities
from fairqueue._transport.envelope import Message
from fairqueue._transport.server import KombuServer


class Adoption:
    """It keeps no state, so any thread may use it."""

    def __init__(
        self, app: Any, broker: Broker, server: KombuServer, catalogue: TaskCatalogue
    ) -> None:
        self._app, self._broker, self._server, self._catalogue = app, broker, server, catalogue

    def take_in(self, queues: list[str]) -> bool:
        """Takes in one batch from each of the queues' stock lists. Returns whether any had work."""
        lists = {
            self._server.stock_list(queue, step): (queue, step)
            for step in self._server.channel.priority_steps
            for queue in queues
        }
        if not (lists and self._broker.client.command("EXISTS", *lists)):
            return False
        for key, place in lists.items():
            moving.take_in(self._broker, key, functools.partial(self._as_new_task, *place))
        return True

    def restore_abandoned(self) -> None:
        """Puts back what a dead stock worker held, after its visibility timeout."""
        key = self._broker.keys.global_prefix + self._server.channel.unacked_index_key
        if self._broker.client.command("EXISTS", key):
            with self._app.connection_for_read() as connection:
                connection.channel().qos.restore_visible(num=1000, interval=1)

    def eject(self, queue: str) -> int:
        def convert(stored: StoredTask) -> tuple[str, bytes]:
            step = priorities.step_of(stored.priority, self._server.channel.priority_steps)
            return self._server.stock_list(queue, step), envelope.to_stock(stored)

        return moving.eject(self._broker, queue, convert)

    def _as_new_task(self, queue: str, step: int, raw: bytes) -> NewTask:
        priority = priorities.digit_of(step, self._server.channel.priority_steps)
        task = NewTask(queue, units.DEFAULT_TENANT, "-", "-", priority=priority)
        try:
            return self._read(replace(task), envelope.from_stock(raw))
        except Exception:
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
        properties = message["properties"]
        # Stock Celery passes keywords that it does not know, such as `tenant`, on as properties.
        given = properties.get(envelope.METADATA) or properties
        tenant, cost = units.parse_tenant(given.get("tenant")), given.get("cost")
        task.tenant = tenant or options.tenant or task.tenant
        if given is properties:
            deadline = given.get("deadline", options.deadline)
            task.deadline_ms = deadline_ms(deadline, self._broker.now())
        else:
            task.inherited_ms = int(given.get("deadline", 0))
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
