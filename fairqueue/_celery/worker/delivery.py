"""Hands a fetched task to Celery, as its consumer would a message from kombu."""

from __future__ import annotations

import logging
from datetime import datetime, timezone
from typing import Any

from celery.exceptions import InvalidTaskError, NotRegistered
from celery.utils.time import maybe_iso8601
from kombu.message import Message
from kombu.serialization import prepare_accept_content

from fairqueue._broker.tasks import StoredTask, flow_text
from fairqueue._celery.arguments import arguments_in
from fairqueue._celery.flow import completed
from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.worker.lease import Lease
from fairqueue._transport import envelope

logger = logging.getLogger("fairqueue")
_DEFAULT_STRATEGY = "celery.worker.strategy:default"


def _is_surely(moment: Any, *, past: bool) -> bool:
    """Whether this machine's clock puts the moment in the past, or else in the future."""
    try:
        at = maybe_iso8601(moment)
    except (AttributeError, TypeError, ValueError):
        return True  # Celery must see it, to reject the message.
    return at.tzinfo is not None and (at <= datetime.now(timezone.utc)) == past


def _hide_disputed_times(lease: Lease, fields: dict[str, Any]) -> None:
    """Keeps Celery from judging `eta` and `expires` again, by a clock that may be wrong.

    The broker has found that the task is due and has not expired. The task itself still sees both.
    """
    if fields.get("eta") and not _is_surely(fields["eta"], past=True):
        lease.hidden_times["eta"], fields["eta"] = fields["eta"], None
    # The broker checks the deadline of a task that Celery holds back again, as it starts.
    if (fields.get("expires") and lease.stored.deadline_ms) and (
        lease.may_be_held_back or not _is_surely(fields["expires"], past=False)
    ):
        lease.hidden_times["expires"], fields["expires"] = fields["expires"], None


class Delivery:
    """It belongs to the consumer's thread."""

    def __init__(self, consumer: Any, catalogue: TaskCatalogue) -> None:
        self._consumer, self._catalogue = consumer, catalogue
        self._tasks = consumer.app.tasks
        self._accept = prepare_accept_content(consumer.app.conf.accept_content)

    def _open(self, lease: Lease) -> tuple[Any, Any]:
        """The message, and its body if that is in protocol 1."""
        unpacked = envelope.unpack(lease.stored)
        properties = unpacked["properties"]
        tag = properties["delivery_tag"] = lease.delivery_tag
        lease.metadata = properties[envelope.METADATA]
        message = Message(
            unpacked["body"],
            tag,
            unpacked["content-type"],
            unpacked["content-encoding"],
            properties["delivery_info"],
            properties,
            unpacked["headers"],
            accept=self._accept,
            channel=lease,
        )
        if message.errors:
            raise message.errors[0][1]
        payload = message.payload
        if isinstance(payload, dict):
            return message, None if "task" in message.headers else payload
        args, kwargs, _ = payload
        if not isinstance(args, list | tuple) or not isinstance(kwargs, dict):
            raise TypeError("its arguments are not a list and a mapping")
        return message, None

    def deliver(self, lease: Lease) -> None:
        consumer, stored = self._consumer, lease.stored
        try:
            message, body = self._open(lease)
        except Exception as error:
            self._set_aside(lease, error)
            return
        try:
            strategy = consumer.strategies.get(stored.name)
            if strategy is None:
                consumer.on_unknown_task(None, message, NotRegistered(stored.name))
                return
            task = self._tasks[stored.name]
            if needs := self._missing_needs(task, stored, message.payload):
                lease.end("resources_changed", needs)
                return
            lease.acks_late = task.acks_late
            is_custom = task.Strategy != _DEFAULT_STRATEGY
            if is_custom:
                lease.if_dropped = "succeeded"
            lease.may_be_held_back = is_custom or consumer.task_buckets[stored.name] is not None
            _hide_disputed_times(lease, message.headers)
            if isinstance(message.payload, dict):  # Protocol 1 has the times in the body.
                _hide_disputed_times(lease, message.payload)
            strategy(message, body, lease.ack, lease.reject, consumer.on_task_message)
        except InvalidTaskError as error:
            self._set_aside(lease, error)
        except Exception:
            logger.exception("Could not start task %r[%r]", stored.name, stored.task_id)
            # The cause may pass, so it is tried again, up to `max_deliveries` times.
            if not lease.started_at:
                lease.end("lost")

    def _missing_needs(self, task: Any, stored: StoredTask, body: Any) -> str:
        """A producer that lacks the task's code, or has older code, leaves out resources and keys.

        Returns all of them if it did, as the broker takes them.
        """
        options, flow = self._catalogue.options(task), stored.flow or {}
        has, needs = set(stored.resources.split("+")), self._catalogue.resources(task).split("+")
        if (needs == [""] or has.issuperset(needs)) and options.flow.is_all_in(flow):
            return ""
        computed = options.flow_of(*arguments_in(body), is_forgiving=True)
        return f"{'+'.join(sorted(has.union(needs) - {''}))} {flow_text(completed(flow, computed))}"

    def _set_aside(self, lease: Lease, error: Exception) -> None:
        logger.error(
            "A message in queue %r cannot be decoded, and goes to `fairqueue dead list`: %r",
            *(lease.stored.queue, error),
        )
        lease.end("undecodable")
