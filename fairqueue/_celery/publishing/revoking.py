"""Makes `app.control.revoke` reach the broker. Workers keep revokes in memory, and may be down."""

from __future__ import annotations

from typing import Any

from celery.utils.functional import maybe_list
from kombu.utils.imports import symbol_by_name

from fairqueue._broker import admin
from fairqueue._transport.connections import Connections


def store_revokes(connections: Connections) -> None:
    app = connections.app

    class Control(symbol_by_name(app.control_cls)):  # type: ignore[misc]
        def revoke(self, task_id: Any, destination: Any = None, *rest: Any, **options: Any) -> Any:
            if not destination and not app.conf.task_always_eager:
                ids = [str(one) for one in maybe_list(task_id) or ()]
                connections.with_retries(lambda broker: admin.revoke(broker, ids))
            return super().revoke(task_id, destination, *rest, **options)

    app.control_cls = Control
    vars(app).pop("control", None)  # The app keeps the first one that it makes.
