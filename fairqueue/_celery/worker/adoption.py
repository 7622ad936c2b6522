"""Carries waiting tasks from stock Celery's lists into the fair broker, and back."""

from __future__ import annotations

import functools
from typing import Any

from fairqueue._broker import moving
from fairqueue._broker.broker import Broker
from fairqueue._broker.tasks import NewTask, StoredTask
from fairqueue._celery.worker.stock_reader import StockReader
from fairqueue._transport import envelope, priorities
from fairqueue._transport.server import KombuServer


class Adoption:
    """It keeps no state, so any thread may use it."""

    def __init__(self, app: Any, broker: Broker, server: KombuServer, reader: StockReader) -> None:
        self._app, self._broker, self._server, self._reader = app, broker, server, reader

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
        try:
            message = envelope.from_stock(raw)
        except Exception:
            message = None
        return self._reader.read(queue, priority, message, raw)
