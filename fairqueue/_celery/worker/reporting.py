"""Tells the result backend of tasks that ended in the broker, and follows their canvas."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from billiard.exceptions import WorkerLostError
from celery import signals, states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError
from kombu.exceptions import DecodeError, OperationalError
from kombu.serialization import prepare_accept_content
from redis import RedisError

from fairqueue._broker import admin, leasing
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import is_out_of_memory
from fairqueue._broker.tasks import StoredTask
from fairqueue._celery import lineage, tracing
from fairqueue._celery.fan_out.start import send_callback
from fairqueue._hooks.results import call_errbacks
from fairqueue._transport import envelope

logger = logging.getLogger("fairqueue")
_SHOW = "fairqueue dead show"


def _error_for(kind: str, stored: StoredTask) -> Exception:
    if kind in ("expired", "revoked"):
        return TaskRevokedError(kind)  # type: ignore[no-any-return]
    if kind == "undecodable":
        return DecodeError(f"The message cannot be decoded; see `{_SHOW} {stored.task_id}`")  # type: ignore[no-any-return]
    text = "Its worker stopped renewing the lease, and it has no acks_late, so it is not run again"
    if kind == "dead":
        text = f"Its worker was lost {stored.tries} times; see `{_SHOW} {stored.task_id}`"
    return WorkerLostError(text)  # type: ignore[no-any-return]


def request_of(app: Any, stored: StoredTask) -> Any:
    """As much of the task's request as can be read."""
    fields: dict[str, Any] = {"id": stored.task_id, "task": stored.name, "delivery_info": {}}
    try:
        message = envelope.unpack(stored)
        properties = message["properties"]
        fields.update(message["headers"], properties=properties)
        fields.update(
            {k: properties.get(k) for k in ("delivery_info", "reply_to", "correlation_id")}
        )
        body = envelope.decode_body(message, prepare_accept_content(app.conf.accept_content))
        if isinstance(body, dict):
            fields.update(body, group=body.get("group") or body.get("taskset"))
        else:
            fields["args"], fields["kwargs"], linked = body
            fields.update(linked or {})
    except Exception as error:
        logger.debug("Task %s is reported without its canvas: %r", stored.task_id, error)
    return Context(fields)


def _nested_ids(signatures: Any, inside: bool = False) -> Iterator[str]:
    """The tasks within later groups, chords and chains, which Celery would leave pending."""
    for signature in [signatures] if isinstance(signatures, dict) else signatures or ():
        if signature.get("subtask_type") in ("group", "chord", "chain"):
            for key in ("tasks", "header", "body"):
                yield from _nested_ids(signature["kwargs"].get(key), True)
        elif inside and (task_id := signature.get("options", {}).get("task_id")):
            yield task_id


class Reporter:
    def __init__(self, app: Any, broker: Broker, hostname: str | None = None) -> None:
        self._app, self._broker = app, broker
        # Set if task events are on.
        self.event_hostname = hostname

    def can_report(self, queue: str) -> bool:
        """Whether the queue's tasks are this app's, whose result backend is the one to tell."""
        kind, text = leasing.next_report(self._broker, queue) or ("", b"")
        return kind not in ("", "then") and StoredTask.parse(text).name in self._app.tasks

    def drain(self, queue: str, go_on: Callable[[], bool] = lambda: True) -> int:
        settled, made = "", 0
        while True:
            claim = secrets.token_hex(8)
            reports = leasing.take_reports(self._broker, queue, claim, settled, more=go_on())
            if not reports:
                return made
            for kind, text in reports:
                try:
                    self._report(kind, text)
                except Exception as error:
                    if self._will_pass(error, queue):
                        raise
                    logger.exception("Could not report as %s: %r", kind, text[:300])
            settled, made = claim, made + len(reports)

    def _will_pass(self, error: Exception, queue: str) -> bool:
        """Whether to make the report again later. Any other error would only repeat."""
        if is_out_of_memory(error):
            # With nothing left to drain, it is the reports that keep Redis full.
            return admin.count_waiting(self._broker, queue) > 0
        is_outage = isinstance(error, RedisError | OSError | OperationalError)
        return is_outage or bool(self._app.backend.exception_safe_to_retry(error))

    def _report(self, kind: str, text: bytes) -> None:
        if kind == "then":
            send_callback(self._app, self._broker, text.decode())
            return
        stored = StoredTask.parse(text)
        is_loss = kind not in ("expired", "revoked")
        logger.log(
            logging.ERROR if is_loss else logging.INFO,
            "Task %r[%r] of tenant %r: %s",
            *(stored.name, stored.task_id, stored.tenant, _error_for(kind, stored)),
        )
        if stored.task_id != "-":
            request = request_of(self._app, stored)
            parent = lineage.Parent(None, None, lineage.metadata_of(request))
            with lineage.noting(parent=parent), tracing.continuing(vars(request)):
                self._tell_backend(kind, stored, request, is_loss)

    def _tell_backend(self, kind: str, stored: StoredTask, request: Any, is_loss: bool) -> None:
        app, task = self._app, self._app.tasks.get(stored.name)
        backend, error = (task or app).backend, _error_for(kind, stored)
        stores = not request.ignore_result or bool(task and task.store_errors_even_if_ignored)
        # Its worker may have died between storing the result and ending the lease.
        if is_loss and stores and _has_own_result(backend, stored.task_id, error):
            return
        state = states.FAILURE if is_loss else states.REVOKED
        try:
            raise error
        except Exception:
            for task_id in _nested_ids(request.chain) if stores else ():
                backend.store_result(task_id, error, state)
            backend.mark_as_failure(
                stored.task_id,
                error,
                request=request,
                store_result=stores,
                call_errbacks=False,
                state=state,
            )
            if request.errbacks and kind != "revoked":
                _call_errbacks(backend, request, error)
            if stored.name == lineage.CHORD_UNLOCK:
                backend.chord_error_from_stack(app.signature(request.args[1]), error)
        self._announce(task, request, error, is_loss, expired=kind == "expired")

    def _announce(
        self, task: Any, request: Any, error: Exception, is_loss: bool, expired: bool
    ) -> None:
        fields: dict[str, Any]
        if is_loss:
            event, fields = "task-failed", {"exception": repr(error), "traceback": ""}
            where = {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}
            signals.task_failure.send(task, exception=error, traceback=None, einfo=None, **where)
        else:
            event, fields = (
                "task-revoked",
                {"terminated": False, "signum": None, "expired": expired},
            )
            signals.task_revoked.send(task, request=request, **fields)
        if self.event_hostname:
            with self._app.events.default_dispatcher(self.event_hostname) as dispatcher:
                dispatcher.send(event, uuid=request.id, **fields)


def _has_own_result(backend: Any, task_id: str, error: Exception) -> bool:
    """Not counting this same error, from a report that was cut short."""
    try:
        meta = backend.get_task_meta(task_id, cache=False) if backend.persistent else {}
    except (NotImplementedError, AttributeError):
        return False
    return meta.get("status") in states.READY_STATES and str(meta["result"]) != str(error)


def _call_errbacks(backend: Any, request: Any, error: Exception) -> None:
    try:
        call_errbacks(backend, request, error)
    except OperationalError:
        raise  # The broker is down.
    except Exception:
        logger.exception("An errback of task %r failed", request.id)
