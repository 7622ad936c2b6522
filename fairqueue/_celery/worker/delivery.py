"""Hands a fetched task to Celery, as its consumer would a message from kombu."""

from __future__ import annotations

import logging
from typing import Any

from celery.exceptions import InvalidTaskError, NotRegistered
from kombu.message import Message
from kombu.serialization import prepare_accept_content

from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.worker.lease import Lease
from fairqueue._celery.worker.pool import delivery_tag
from fairqueue._transport import envelope

logger = logging.getLogger("fairqueue")
_DEFAULT_STRATEGY = "celery.worker.strategy:default"


class Delivery:
    def __init__(self, consumer: Any, catalogue: TaskCatalogue) -> None:
        self._consumer, self._catalogue = consumer, catalogue
        self._tasks = consumer.app.tasks
        self._accept = prepare_accept_content(consumer.app.conf.accept_content)

    def _open(self, lease: Lease) -> tuple[Any, Any]:
        """The message, and its body if that is in protocol 1."""
        unpacked = envelope.unpack(lease.stored)
        properties = unpacked["properties"]
        tag = properties["delivery_tag"] = delivery_tag(lease)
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
            # Its producer may not know the task's options, or may have known older ones.
            if resources := self._catalogue.resources(task):
                has, needs = set(stored.resources.split("+")), set(resources.split("+"))
                if not has >= needs:
                    lease.end("regated", "+".join(sorted((has | needs) - {""})))
                    return
            lease.acks_late = task.acks_late
            is_custom = task.Strategy != _DEFAULT_STRATEGY
            if is_custom:
                lease.if_dropped = "succeeded"
            strategy(message, body, lease.ack, lease.reject, consumer.on_task_message)
            lease.is_parked = is_custom or consumer.task_buckets[stored.name] is not None
        except InvalidTaskError as error:
            self._set_aside(lease, error)
        except Exception:
            logger.exception("Could not start task %r[%r]", stored.name, stored.task_id)
            if not lease.started_at:
                lease.end("lost")

    def _set_aside(self, lease: Lease, error: Exception) -> None:
        logger.error(
            "A message in queue %r cannot be decoded, and goes to `fairqueue dead list`: %r",
            *(lease.stored.queue, error),
        )
        lease.end("undecodable")
