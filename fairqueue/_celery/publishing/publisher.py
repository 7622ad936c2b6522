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
from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.plain import ShortCut, plain_repr
from fairqueue._celery.publishing import canvas, results
from fairqueue._celery.publishing.describing import CALL_KEYWORDS, make_ticket
from fairqueue._celery.publishing.producer import FairProducer
from fairqueue._celery.publishing.transaction import Gathering, gathering
from fairqueue._errors import Refused
from fairqueue._policy import units
from fairqueue._transport.envelope import TERMS
from fairqueue._transport.outbox import Outbox
from fairqueue._transport.tickets import Ticket

# On a request: a retry to publish once the try before it has stored its state.
HELD_RETRY = "fairqueue_held_retry"
_LINKED = ("chain", "chord", "link", "link_error")


class Sender:
    def __init__(self, outbox: Outbox, catalogue: TaskCatalogue) -> None:
        self.outbox, self._catalogue = outbox, catalogue
        self._app = outbox.app
        self._short_cut = ShortCut(self._app)
        self._replaced = vars(self._app).get("send_task")
        self._positional = list(inspect.signature(self._app.send_task).parameters)[3:]

    @property
    def _send_stock(self) -> Any:
        # Tracing libraries patch the class, maybe later.
        return self._replaced or type(self._app).send_task.__get__(self._app)

    def __call__(
        self, name: str, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any
    ) -> Any:
        if rest:
            options.update(zip(self._positional, rest, strict=False))
        # A stamp may have one of these names, and is then no business of ours.
        ours = CALL_KEYWORDS.intersection(options).difference(options.get("stamped_headers") or ())
        call = {keyword: options.pop(keyword) for keyword in ours}
        options["task_id"] = options.get("task_id") or uuid()
        ticket = Ticket(str(options["task_id"]), name, "")
        task = options.get("task_type") or self._catalogue.find(name)
        now_s = self.outbox.broker.now()
        kind = make_ticket(self._catalogue, task, ticket, call, args or (), kwargs or {}, now_s)
        for key in _LINKED:
            if options.get(key):
                canvas.make_serializable(options[key])

        block_s = units.parse_duration(call["block"]) if call.get("block") is not None else 0
        request = next(_private.running_requests(), (None, None))[1] if kind == "retry" else None
        is_held = request is not None and _is_doomed(ticket, options, now_s)
        tasks = gathering.get()
        if tasks or not (is_held or block_s):
            return self._send(ticket, args, kwargs, options, tasks, block_s)
        tasks = Gathering()
        with tasks.collecting():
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
        outbox, amqp = self.outbox, self._app.amqp
        given = options.get("producer") or options.get("publisher")
        if connection := options.pop("connection", None):
            given = amqp.Producer(connection, auto_declare=False)
        if given is not None and not outbox.owns(given.connection):
            options.update({"producer": given, TERMS: ticket.stock_terms()})
            return self._send_stock(ticket.name, args, kwargs, **options)
        bundle = None
        if tasks:
            bundle, pending = tasks.part(outbox, ticket.started)
            bundle.block_s = max(bundle.block_s, block_s)
            pending.add(ticket.task_id, options)
        producer = options["producer"] = FairProducer(outbox, ticket, bundle, given)
        stock, token = self._send_stock, results.publishing.set(outbox)
        try:
            result = self._short_cut.send(stock, ticket.name, args, kwargs, options)
            if result is not None:
                return result
            if "argsrepr" not in options and "kwargsrepr" not in options:
                options["argsrepr"] = plain_repr(args or (), amqp.argsrepr_maxsize)
                options["kwargsrepr"] = plain_repr(kwargs or {}, amqp.kwargsrepr_maxsize)
                producer.hints = "argsrepr", "kwargsrepr"
            return stock(ticket.name, args, kwargs, **options)
        except (Refused, OperationalError) as error:
            results.unsubscribe(self._app.backend, ticket.task_id, error)
            raise
        finally:
            results.publishing.reset(token)
            producer.close()


def _is_doomed(ticket: Ticket, options: dict[str, Any], now_s: float) -> bool:
    def moment(value: Any) -> float:
        is_relative = isinstance(value, int | float)
        return float(now_s + value if is_relative else maybe_iso8601(value).timestamp())

    due_s = moment(options.get("eta") or options.get("countdown") or 0) + 0.1
    expires = options.get("expires")
    is_expired = expires is not None and moment(expires) < due_s
    return is_expired or 0 < ticket.earliest_deadline_ms < due_s * 1000


def _storing(revoke: Callable[..., Any]) -> Callable[..., Any]:
    """Workers keep revokes in memory only, and may all be down."""

    def wrapper(
        control: Any, task_id: Any, destination: Any = None, *rest: Any, **options: Any
    ) -> Any:
        app = control.app
        sender = vars(app).get("send_task")
        if isinstance(sender, Sender) and not destination and not app.conf.task_always_eager:
            ids = [str(one) for one in maybe_list(task_id) or ()]
            sender.outbox.with_retries(lambda: admin.revoke(sender.outbox.broker, ids))
        return revoke(control, task_id, destination, *rest, **options)

    return wrapper


def take_over_sending(outbox: Outbox, catalogue: TaskCatalogue) -> None:
    outbox.app.send_task = Sender(outbox, catalogue)
    canvas.hook_canvas()
    results.hook_results()
    _private.replace_method(Control, "revoke", _storing)
