"""Carries waiting tasks from stock Celery's lists into the fair broker, and back."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from kombu.serialization import prepare_accept_content

from fairqueue._broker import moving
from fairqueue._broker.broker import Broker
from fairqueue._broker.tasks import NewTask, StoredTask
from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.publishing.describing import deadline_ms
from fairqueue._policy import units
from fairqueue._transport import envelope
from fairqueue._transport.server import KombuServer
from fairqueue._transport.tickets import Ticket, decode_body


class Adoption:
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
            moving.take_in(self._broker, key, functools.partial(self._arrival, *place))
        return True

    def restore_abandoned(self) -> None:
        """Puts back what a dead stock worker held, after its visibility timeout."""
        key = self._broker.keys.global_prefix + self._server.channel.unacked_index_key
        if self._broker.client.command("EXISTS", key):
            with self._app.connection_for_read() as connection:
                connection.channel().qos.restore_visible(num=1000, interval=1)

    def eject(self, queue: str) -> int:
        def convert(stored: StoredTask) -> tuple[str, bytes]:
            return self._server.stock_list(queue, stored.priority), envelope.to_stock(stored)

        return moving.eject(self._broker, queue, convert)

    def _arrival(self, queue: str, priority: int, raw: bytes) -> NewTask:
        try:
            message = envelope.from_stock(raw)
            return self._ticket(message).arrival(message, queue, priority, self._broker.now())
        except Exception:
            # A worker sets it aside as dead, with its bytes.
            payload = envelope.pack_unreadable(raw)
            return NewTask(queue, units.DEFAULT_TENANT, "-", "-", payload, priority)

    def _ticket(self, message: envelope.Message) -> Ticket:
        accept = prepare_accept_content(self._app.conf.accept_content)
        headers, properties = message["headers"], message["properties"]
        head = headers if "task" in headers else decode_body(message, accept)
        ticket = Ticket(str(head["id"]), str(head["task"]), units.DEFAULT_TENANT)
        if not (ticket.task_id and ticket.name):
            raise ValueError("a task needs an id and a name")
        task = self._catalogue.find(ticket.name)
        options, ticket.gate = self._catalogue.options(task), self._catalogue.gate(task)
        # Stock Celery passes keywords that it does not know, such as `tenant`, on as properties.
        terms = properties.get(envelope.TERMS) or properties
        with contextlib.suppress(Exception):
            tenant, cost = units.parse_tenant(terms.get("tenant")), terms.get("cost")
            ticket.tenant = tenant or options.tenant or ticket.tenant
            if terms is properties:
                deadline = terms.get("deadline", options.deadline)
                ticket.deadline_ms = deadline_ms(deadline, self._broker.now())
            else:
                ticket.inherited_ms = int(terms.get("deadline", 0))
                ticket.carried = {"pinned": True} if terms.get("pinned") else {}
            args, kwargs = (), {}
            if (options.tenant_from and not tenant) or (callable(options.cost) and cost is None):
                body = decode_body(message, accept)
                args, kwargs = (
                    (body["args"], body["kwargs"]) if isinstance(body, dict) else body[:2]
                )
            if not tenant:
                # A stock worker does not say whether it put its own result first.
                is_shifted = bool(args and head.get("parent_id"))
                ticket.tenant = (
                    options.tenant_of(args, kwargs, first_is_result=is_shifted) or ticket.tenant
                )
            ticket.cost = options.cost_of(args, kwargs) if cost is None else units.parse_cost(cost)
        return ticket
