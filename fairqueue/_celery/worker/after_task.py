"""What a task's own process does once Celery has stored its state."""

from __future__ import annotations

import contextlib
from typing import Any

from celery import signals, states
from kombu.exceptions import EncodeError
from redis import RedisError

from fairqueue._broker import limits, runs
from fairqueue._celery import lineage
from fairqueue._celery.fan_out.run import describe
from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.publishing import canvas
from fairqueue._celery.publishing.publisher import HELD_RETRY
from fairqueue._celery.worker.retry_budget import limit_retries
from fairqueue._transport.connections import Connections

# An item whose value is not stored counts as failed.
_OUTLASTS_A_FAILOVER = {
    "retry": True,
    "retry_policy": {"max_retries": 60, "interval_step": 0.1, "interval_max": 0.5},
}


def _result_of(app: Any, state: str, value: object) -> bytes:
    """An item's result as a fan-out stores it: "o" and the value, or "f" and the error."""
    if state == states.SUCCESS:
        try:
            encoded = app.backend.encode(value)
            return b"o%b" % (encoded.encode() if isinstance(encoded, str) else encoded)
        except EncodeError as error:
            value = error
    return b"f" + describe(value).encode(errors="replace")


class AfterTask:
    """`prepare` runs as a process starts. The rest runs on each task's own thread."""

    def __init__(self, connections: Connections, catalogue: TaskCatalogue) -> None:
        self._connections, self._catalogue = connections, catalogue
        self._budgeted: set[str] = set()

    def prepare(self, **_: object) -> None:
        """Checks every task's options, and hooks what runs them. Children inherit this."""
        app = self._connections.app
        canvas.hook_backend(app.backend)
        for task in app.tasks.values():
            canvas.hook_backend(task.backend)
            ratio = self._catalogue.options(task).retry_budget
            if ratio is not None and task.name not in self._budgeted:
                self._budgeted.add(task.name)
                limit_retries(self._connections.broker, task, ratio)
        signals.task_postrun.connect(
            self._on_postrun, weak=False, dispatch_uid=f"fairqueue-{id(self)}"
        )

    def _on_postrun(self, task: Any, state: str, retval: object, **_: object) -> None:
        connections, request = self._connections, task.request
        if task.app is not connections.app or request.is_eager:
            return
        if held := vars(request).pop(HELD_RETRY, None):
            held.commit()
        metadata = lineage.metadata_of(request)
        item = metadata.get("item")
        if item and (
            state == states.FAILURE or (state == states.SUCCESS and request.id == item["id"])
        ):
            result, tenant = _result_of(connections.app, state, retval), metadata["tenant"]
            connections.with_retries(
                lambda broker: runs.settle(broker.of_tenant(tenant), item["place"], result),
                options=_OUTLASTS_A_FAILOVER if connections.broker.is_sharded else None,
            )
        if state == states.SUCCESS and task.name in self._budgeted:
            with contextlib.suppress(RedisError, OSError):
                limits.count_success(connections.broker, task.name)
