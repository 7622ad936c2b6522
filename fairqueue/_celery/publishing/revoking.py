"""Makes `app.control`'s revokes and purges reach the store. Workers may be down, and forget."""

from __future__ import annotations

from functools import partial
from typing import Any

from celery.utils.functional import maybe_list
from kombu.exceptions import OperationalError
from kombu.utils.imports import symbol_by_name

from fairqueue._broker import admin
from fairqueue._transport.connections import Connections
from fairqueue._transport.store_connections import StoreConnections


def store_revokes(connections: Connections) -> None:
    app = connections.app

    class Control(symbol_by_name(app.control_cls)):  # type: ignore[misc]
        def revoke(self, task_id: Any, destination: Any = None, *rest: Any, **options: Any) -> Any:
            broadcast = partial(super().revoke, task_id, destination, *rest, **options)
            if not destination and not app.conf.task_always_eager:
                ids = [str(one) for one in maybe_list(task_id) or ()]
                try:
                    connections.with_retries(lambda broker: admin.revoke(broker, ids))
                except OperationalError:
                    if isinstance(connections, StoreConnections):
                        broadcast()  # The broker may be up, and a running task can still be ended.
                    raise
            return broadcast()

        def purge(self, connection: Any = None) -> Any:
            purged = super().purge(connection)
            # Where the broker is the store, its channel has purged the fair queues too.
            if isinstance(connections, StoreConnections) and not app.conf.task_always_eager:
                for queue in list(app.amqp.queues.consume_from):
                    purged += connections.with_retries(partial(admin.purge, queue=queue))
            return purged

    app.control_cls = Control
    vars(app).pop("control", None)  # The app keeps the first one that it makes.
