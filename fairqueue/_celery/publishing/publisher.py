"""Takes over `app.send_task`, through which every task of the app is published.

The steps are `read_call`, `describe`, Celery's own `send_task` with its router and signals,
kombu's own producer with its pool and retries, and `OutgoingTask.send` in the channel.
"""

from __future__ import annotations

import inspect
from typing import Any

from celery.utils.time import maybe_iso8601
from kombu.exceptions import OperationalError

from fairqueue._broker.refusals import RecentRefusals
from fairqueue._broker.tasks import NewTask
from fairqueue._celery import eager, tracing
from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.publishing import awaiting, canvas, results
from fairqueue._celery.publishing.call import (
    LINKING_OPTIONS,
    Call,
    check_keywords,
    prepare_linked,
    read_call,
)
from fairqueue._celery.publishing.describing import describe
from fairqueue._celery.publishing.producer import TaskProducer
from fairqueue._celery.publishing.store_producer import StoreTaskProducer
from fairqueue._celery.publishing.transaction import (
    Transaction,
    announce_refusal,
    current_transaction,
)
from fairqueue._errors import Refused
from fairqueue._hooks import app as app_hooks
from fairqueue._transport import envelope
from fairqueue._transport.connections import Connections
from fairqueue._transport.outgoing import OutgoingTask
from fairqueue._transport.store_connections import StoreConnections

# On a request: a retry to publish once the try before it has stored its state.
HELD_RETRY = "fairqueue_held_retry"


class Publisher:
    def __init__(self, connections: Connections, catalogue: TaskCatalogue) -> None:
        self.refusals = RecentRefusals(connections.broker)
        self._app, self._connections, self._catalogue = connections.app, connections, catalogue
        self._positional = list(inspect.signature(self._app.send_task).parameters)[3:]
        self._celerys_send_task = app_hooks.replace_send_task(self._app, self.send_task)
        canvas.hook_canvas()
        results.hook_results()
        eager.hook_eager_runs()
        awaiting.add_awaitable_calls(self._app)

    def send_task(
        self, name: str, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any
    ) -> Any:
        if rest:
            options.update(zip(self._positional, rest, strict=False))
        call, now_s = read_call(name, args, kwargs, options), self._connections.broker.now()
        task, kind = describe(self._catalogue, call, now_s, self._connections.broker)
        check_keywords(call.name, call.misplaced, is_started=task.is_started)
        for key in LINKING_OPTIONS:
            if options.get(key):
                prepare_linked(options[key], is_started=task.is_started)

        producer = self._given_producer(options)
        if producer is not None and not self._connections.owns(producer.connection):
            metadata = options[envelope.METADATA] = envelope.stock_metadata(task)
            if isinstance(self._connections, StoreConnections):
                options["headers"] = {**(options.get("headers") or {}), envelope.METADATA: metadata}
            return self._celerys_send_task()(name, args, kwargs, producer=producer, **options)
        if transaction := current_transaction.get():
            return self._send(call, task, producer, transaction)
        if kind == "retry" and _expires_unstarted(task, options, now_s):
            return self._hold_retry(call, task, producer)
        if call.block_s:
            return self._send_when_there_is_room(call, task, producer)
        return self._send(call, task, producer, None)

    def _given_producer(self, options: dict[str, Any]) -> Any:
        producer, publisher = options.pop("producer", None), options.pop("publisher", None)
        if connection := options.pop("connection", None):
            return self._app.amqp.Producer(connection, auto_declare=False)
        return producer or publisher

    def _hold_retry(self, call: Call, task: NewTask, producer: Any) -> Any:
        """It would be reported as expired at once, and then Celery would store RETRY over that."""
        running = next(app_hooks.running_requests(), None)
        if running is None:
            return self._send(call, task, producer, None)
        transaction = Transaction()
        with transaction.collecting():
            result = self._send(call, task, producer, transaction)
        setattr(running[1], HELD_RETRY, transaction)
        return result

    def _send_when_there_is_room(self, call: Call, task: NewTask, producer: Any) -> Any:
        transaction = Transaction(producer)
        with transaction.collecting():
            result = self._send(call, task, producer, transaction)
        transaction.commit()
        return self._following(result, transaction.merged_into)

    def _following(self, result: Any, merged_into: str | None) -> Any:
        """Makes the call's result that of the task which it was merged into, if there is one."""
        if merged_into:
            results.unsubscribe(self._app.backend, result.id)
            result.id = merged_into
        return result

    def _send(self, call: Call, task: NewTask, given: Any, transaction: Transaction | None) -> Any:
        withheld = None
        if transaction:
            part = transaction.part_for(self._connections, task.is_started)
            part.add(call, task)
            withheld = part.withheld
        outgoing = OutgoingTask(task, self.refusals, withheld)
        try:
            with self._producer_for(outgoing, given) as producer:
                result = self._through_celery(call, producer)
        except Refused as refusal:
            announce_refusal(task, refusal)
            raise
        return self._following(result, outgoing.merged_into)

    def _producer_for(self, outgoing: OutgoingTask, given: Any) -> TaskProducer:
        if isinstance(self._connections, StoreConnections):
            return StoreTaskProducer(self._connections, given, outgoing)
        return TaskProducer(self._connections, given, outgoing)

    def _through_celery(self, call: Call, producer: TaskProducer) -> Any:
        try:
            with results.BrokerFirst(self._connections, producer, call.options):
                return self._celerys_send_task()(
                    call.name, call.args, call.kwargs, producer=producer, **call.options
                )
        except BaseException as error:
            if producer.unsent:
                tracing.end_failed_publish(call.name, *producer.unsent, error)
            if isinstance(error, Refused | OperationalError):
                results.unsubscribe(self._app.backend, call.task_id, error)
            raise


def _expires_unstarted(task: NewTask, options: dict[str, Any], now_s: float) -> bool:
    def moment(value: Any) -> float:
        is_relative = isinstance(value, int | float)
        return float(now_s + value if is_relative else maybe_iso8601(value).timestamp())

    due_s = moment(options.get("eta") or options.get("countdown") or 0) + 0.1
    expires = options.get("expires")
    is_expired = expires is not None and moment(expires) < due_s
    return is_expired or 0 < task.earliest_deadline_ms < due_s * 1000
