"""Takes over `app.send_task`, through which every task of the app is published."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from celery.app.control import Control
from celery.utils.functional import maybe_list
from celery.utils.time import maybe_iso8601
from kombu.exceptions import OperationalError
from kombu.utils.uuid import uuid

from fairqueue import _private
from fairqueue._broker import admin
from fairqueue._celery import canvas
from fairqueue._celery.canvas import Gathering, gathering
from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.ticketing import CALL_KEYWORDS, make_ticket
from fairqueue._errors import Refused
from fairqueue._policy import units
from fairqueue._transport.outbox import Outbox, Sending, sending
from fairqueue._transport.tickets import Ticket

# On a request: a retry to publish once the try before it has stored its state.
HELD_RETRY = "fairqueue_held_retry"
_LINKED = ("chain", "chord", "link", "link_error")


class Sender:
    def __init__(self, outbox: Outbox, catalogue: TaskCatalogue) -> None:
        self.outbox, self._catalogue = outbox, catalogue
        self._app = outbox.app
        self._send_stock = self._app.send_task
        self._positional = list(inspect.signature(self._send_stock).parameters)[3:]

    def __call__(
        self, name: str, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any
    ) -> Any:
        options.update(zip(self._positional, rest, strict=False))
        # A stamp may have one of these names, and is then no business of ours.
        ours = CALL_KEYWORDS.intersection(options).difference(options.get("stamped_headers") or ())
        call = {keyword: options.pop(keyword) for keyword in ours}
        options["task_id"] = options.get("task_id") or uuid()
        ticket = Ticket(str(options["task_id"]), name, "")
        task, now_s = (
            options.get("task_type") or self._catalogue.find(name),
            self.outbox.broker.now(),
        )
        kind = make_ticket(self._catalogue, task, ticket, call, args or (), kwargs or {}, now_s)
        for key in _LINKED:
            if options.get(key):
                canvas.make_serializable(options[key])

        block_s = units.parse_duration(call["block"]) if call.get("block") is not None else 0
        tasks = gathering.get()
        if tasks:
            return self._send(ticket, args, kwargs, options, tasks, block_s)
        request = next(_private.running_requests(), (None, None))[1] if kind == "retry" else None
        is_held = request is not None and _is_doomed(ticket, options, now_s)
        if not (is_held or block_s):
            return self._send(ticket, args, kwargs, options, None, 0)
        tasks = Gathering()
        result = self._send(ticket, args, kwargs, options, tasks, block_s)
        if is_held:
            # It expires at once, and the RETRY state that is stored next would hide that.
            setattr(request, HELD_RETRY, tasks)
        else:
            tasks.commit()
        return result

    def _send(
        self,
        ticket: Ticket,
        args: Any,
        kwargs: Any,
        options: dict[str, Any],
        tasks: Gathering | None,
        block_s: float,
    ) -> Any:
        app, current = self._app, Sending(self.outbox, ticket)
        if tasks:
            current.bundle = tasks.bundle(self.outbox, ticket.started)
            current.bundle.block_s = max(current.bundle.block_s, block_s)
            if options.get("chord") or not options.get("ignore_result"):
                in_chord = bool(options.get("chord"))
                tasks.traces.append(
                    (app.backend, ticket.task_id, options.get("group_id"), in_chord)
                )
        token = sending.set(current)
        try:
            # A refusal that passed through the pool would cost it its connections.
            with app.producer_or_acquire(
                options.get("producer") or options.get("publisher")
            ) as held:
                try:
                    return self._send_stock(
                        ticket.name, args, kwargs, **options | {"producer": held}
                    )
                except Refused as error:
                    refusal = error
        finally:
            sending.reset(token)
        canvas.unsubscribe(app.backend, ticket.task_id)
        raise refusal.with_traceback(None)


def _is_doomed(ticket: Ticket, options: dict[str, Any], now_s: float) -> bool:
    eta = options.get("eta")
    due_s = maybe_iso8601(eta).timestamp() if eta else now_s + (options.get("countdown") or 0)
    return 0 < (ticket.deadline_ms or ticket.inherited_ms) < (due_s + 0.1) * 1000


def _failing_fast(reconnect: Callable[[Any], None]) -> Callable[[Any], None]:
    """Celery subscribes to the result before it publishes, and retries that for many seconds."""

    def wrapper(consumer: Any) -> None:
        if current := sending.get():
            try:
                current.outbox.with_retries(lambda: current.outbox.broker.client.command("PING"))
            except OperationalError:
                consumer.subscribed_to.discard(
                    consumer.backend.get_key_for_task(current.ticket.task_id)
                )
                raise
        reconnect(consumer)

    return wrapper


def _storing(revoke: Callable[..., Any]) -> Callable[..., Any]:
    """Workers keep revokes in memory only, and may all be down."""

    def wrapper(
        control: Any, task_id: Any, destination: Any = None, *rest: Any, **options: Any
    ) -> Any:
        sender = vars(control.app).get("send_task")
        if (
            isinstance(sender, Sender)
            and not destination
            and not control.app.conf.task_always_eager
        ):
            ids = [str(one) for one in maybe_list(task_id) or ()]
            sender.outbox.with_retries(lambda: admin.revoke(sender.outbox.broker, ids))
        return revoke(control, task_id, destination, *rest, **options)

    return wrapper


def take_over_sending(outbox: Outbox, catalogue: TaskCatalogue) -> None:
    outbox.app.send_task = Sender(outbox, catalogue)
    canvas.hook_canvas()
    _private.wrap_result_reconnect(_failing_fast)
    _private.replace_method(Control, "revoke", _storing)
