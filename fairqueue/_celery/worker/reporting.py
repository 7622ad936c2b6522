"""Tells the result backend of tasks that ended in the broker, and follows their canvas."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from billiard.exceptions import WorkerLostError
from celery import signals, states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError
from kombu.exceptions import DecodeError, OperationalError
from kombu.serialization import prepare_accept_content
from redis import RedisError

from fairqueue import signals as own_signals
from fairqueue._broker import admin, reports
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import UNREACHABLE, is_out_of_memory
from fairqueue._broker.reports import Report
from fairqueue._broker.tasks import StoredTask
from fairqueue._celery import lineage, tracing
from fairqueue._celery.fan_out.start import send_callback
from fairqueue._celery.worker import databases
from fairqueue._celery.worker.report_lease import ReportLease
from fairqueue._hooks.results import call_errbacks
from fairqueue._transport import envelope

logger = logging.getLogger("fairqueue")
_SHOW = "fairqueue dead show"
# How often one report may fail on a database that answers reads, as during a failover.
_MOST_DATABASE_FAILURES = 120
_Step = Callable[[], object]


def _error_for(kind: str, stored: StoredTask) -> Exception:
    if kind in ("expired", "revoked"):
        return TaskRevokedError(kind)  # type: ignore[no-any-return]
    if kind == "undecodable":
        return DecodeError(f"The message cannot be decoded; see `{_SHOW} {stored.task_id}`")  # type: ignore[no-any-return]
    text = "Its worker stopped renewing the lease, and it has no acks_late, so it is not run again"
    if kind == "dead":
        text = f"Its worker was lost {stored.tries} times; see `{_SHOW} {stored.task_id}`"
    return WorkerLostError(text)  # type: ignore[no-any-return]


def request_of(app: Any, stored: StoredTask, *, reads_body: bool = True) -> Any:
    """As much of the task's request as can be read."""
    fields: dict[str, Any] = {"id": stored.task_id, "task": stored.name, "delivery_info": {}}
    try:
        message = envelope.unpack(stored)
        properties = message["properties"]
        fields.update(message["headers"], properties=properties)
        fields.update(
            {k: properties.get(k) for k in ("delivery_info", "reply_to", "correlation_id")}
        )
        if not reads_body:
            return Context(fields)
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


def _answers(shard: Broker) -> bool:
    with contextlib.suppress(*UNREACHABLE):
        return bool(shard.read())
    return False


class Reporter:
    """Makes each report once. After an outage it carries on from the step that failed.

    One thread owns it, except that the heartbeat's writes `event_hostname`. That thread may pass
    `reconnect`, to drop its connections to the result backend after an error.
    """

    def __init__(
        self, app: Any, broker: Broker, reconnect: Callable[[], None] = lambda: None
    ) -> None:
        # The worker's name, if it sends task events.
        self.event_hostname: str | None = None
        self._app, self._broker, self._reconnect = app, broker, reconnect
        # By shard and queue: the lease that a `drain` was working on when it raised.
        self._unfinished: dict[tuple[int, str], ReportLease] = {}

    def can_report(self, queue: str, shard: int) -> bool:
        """Whether the queue's tasks are this app's, whose result backend is the one to tell."""
        if (shard, queue) in self._unfinished:
            return True
        return reports.next_task_name(self._broker.shards[shard], queue) in self._app.tasks

    def drain(self, queue: str) -> int:
        """Makes the queue's reports, and returns how many. It raises if it meets an outage.

        A shard that is down is left to the workers.
        """
        up = (shard for shard in self._broker.shards if not shard.is_sharded or _answers(shard))
        return sum(self.drain_shard(queue, shard.number) for shard in up)

    def drain_shard(
        self, queue: str, shard: int, may_take_more: Callable[[], bool] = lambda: True
    ) -> int:
        broker, lease, made = self._broker.shards[shard], self._unfinished.get((shard, queue)), 0
        if lease:
            lease.renew()
        while True:
            if lease:
                made += self._work_through(lease, queue)
            finished, lease = lease.id if lease else "", ReportLease(broker, queue)
            lease.reports += reports.take(broker, queue, lease.id, finished, more=may_take_more())
            if not lease.reports:
                self._unfinished.pop((shard, queue), None)
                return made
            self._unfinished[shard, queue] = lease

    def _work_through(self, lease: ReportLease, queue: str) -> int:
        count = len(lease.reports)
        try:
            with lease.kept_alive():
                while lease.reports and not lease.is_lost:
                    self._report_first(lease, queue)
                    lease.finish_first()
        except BaseException:
            with contextlib.suppress(RedisError, OSError):
                lease.renew()
            raise
        return count - len(lease.reports)

    def _report_first(self, lease: ReportLease, queue: str) -> None:
        """Raises if the report should be tried again later, and logs one that never can be made."""
        report = lease.reports[0]
        while True:
            try:
                return self._report(lease, report)
            except Exception as error:
                lease.failures += 1
                self._reconnect()
                if self._is_outage(error, queue):
                    raise
                if lease.failures == 1:
                    continue  # A connection that broke while it was idle fails only once.
                may_pass = databases.is_connection_error(error)
                if (
                    may_pass and lease.failures < _MOST_DATABASE_FAILURES
                ) or self._is_backend_down():
                    raise
                logger.exception("Could not report %r as %s", report.name, report.kind)
                return None

    def _is_outage(self, error: Exception, queue: str) -> bool:
        if is_out_of_memory(error):
            # Running the waiting tasks will free memory. If there are none, it is the reports
            # themselves that fill Redis, and only dropping them helps.
            return admin.count_waiting(self._broker, queue) > 0
        is_unreachable = isinstance(error, RedisError | OSError | OperationalError)
        return is_unreachable or bool(self._app.backend.exception_safe_to_retry(error))

    def _is_backend_down(self) -> bool:
        """Tells an outage from a fault of one report, whatever the backend's errors are called."""
        try:
            _read_result(self._app.backend, "fairqueue-probe")
        except Exception:
            return True
        return False

    def _report(self, lease: ReportLease, report: Report) -> None:
        kind, name, stored = report
        if kind == "then":
            send_callback(self._app, lease.broker, name)
        if stored is None:
            return
        error = _error_for(kind, stored)
        if not lease.failures:
            logger.log(
                logging.ERROR if _is_loss(kind) else logging.INFO,
                "Task %r[%r] of tenant %r: %s",
                *(stored.name, stored.task_id, stored.tenant, error),
            )
        if stored.task_id == "-":  # The message had no id.
            return
        request = request_of(self._app, stored)
        task = self._app.tasks.get(stored.name)
        # Its worker may have died between storing the result and ending the lease.
        may_have_result = _is_loss(kind) and _stores_errors(task, request) and not lease.steps_done
        if may_have_result and _has_own_result((task or self._app).backend, stored.task_id, error):
            return
        parent = lineage.Parent(None, None, lineage.metadata_of(request))
        with lineage.noting(parent=parent), tracing.continuing(vars(request)):
            try:
                raise error  # Celery's backends and errbacks read the error that is being handled.
            except Exception:
                for step in list(self._steps(kind, stored, request, error))[lease.steps_done :]:
                    step()
                    lease.steps_done += 1

    def _steps(
        self, kind: str, stored: StoredTask, request: Any, error: Exception
    ) -> Iterator[_Step]:
        """What a report does, in order. The same report always has the same steps."""
        app, task = self._app, self._app.tasks.get(stored.name)
        backend, stores = (task or app).backend, _stores_errors(task, request)
        state = states.FAILURE if _is_loss(kind) else states.REVOKED
        for task_id in _nested_ids(request.chain) if stores else ():
            yield functools.partial(backend.store_result, task_id, error, state)
        yield lambda: backend.mark_as_failure(
            stored.task_id,
            error,
            request=request,
            store_result=stores,
            call_errbacks=False,
            state=state,
        )
        if request.errbacks and kind != "revoked":
            yield lambda: _call_errbacks(backend, request, error)
        if stored.name == lineage.CHORD_UNLOCK:
            yield lambda: backend.chord_error_from_stack(app.signature(request.args[1]), error)
        yield from self._announcements(kind, task, request, error)
        about = {"task_id": stored.task_id, "tenant": stored.tenant, "member": stored.member}
        about |= {"queue": stored.queue, "request": request}
        if kind == "expired":
            yield lambda: own_signals.task_expired.send(stored.name, **about)
        elif kind in ("dead", "undecodable"):
            yield lambda: own_signals.task_dead.send(stored.name, exception=error, **about)

    def _announcements(
        self, kind: str, task: Any, request: Any, error: Exception
    ) -> Iterator[_Step]:
        """The signal and the event that a worker would have sent."""
        fields: dict[str, Any]
        if _is_loss(kind):
            event, fields = "task-failed", {"exception": repr(error), "traceback": ""}
            where = {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}
            yield lambda: signals.task_failure.send(
                task, exception=error, traceback=None, einfo=None, **where
            )
        else:
            event = "task-revoked"
            fields = {"terminated": False, "signum": None, "expired": kind == "expired"}
            yield lambda: signals.task_revoked.send(task, request=request, **fields)
        yield lambda: self._send_event(event, uuid=request.id, **fields)

    def _send_event(self, event: str, **fields: Any) -> None:
        if self.event_hostname:
            with self._app.events.default_dispatcher(self.event_hostname) as dispatcher:
                dispatcher.send(event, **fields)


def store_as_revoked(app: Any, stored: StoredTask) -> None:
    """Shows a cancelled task's state at once. Its report follows, and does the rest."""
    # The caller may be a web server, which must not unpickle a task's arguments.
    task, request = app.tasks.get(stored.name), request_of(app, stored, reads_body=False)
    try:
        if _stores_errors(task, request):
            error = _error_for("revoked", stored)
            (task or app).backend.store_result(
                stored.task_id, error, states.REVOKED, request=request
            )
    except Exception as error:
        logger.warning("Task %r is cancelled; a worker will store that: %r", stored.task_id, error)


def _is_loss(kind: str) -> bool:
    return kind not in ("expired", "revoked")


def _stores_errors(task: Any, request: Any) -> bool:
    return not request.ignore_result or bool(task and task.store_errors_even_if_ignored)


def _read_result(backend: Any, task_id: str) -> Any:
    """Empty if the backend keeps no results."""
    try:
        return backend.get_task_meta(task_id, cache=False) if backend.persistent else {}
    except (NotImplementedError, AttributeError):
        return {}


def _has_own_result(backend: Any, task_id: str, error: Exception) -> bool:
    """Whether the task stored a result. This same error is only an earlier try at this report."""
    meta = _read_result(backend, task_id)
    return meta.get("status") in states.READY_STATES and str(meta["result"]) != str(error)


def _call_errbacks(backend: Any, request: Any, error: Exception) -> None:
    try:
        call_errbacks(backend, request, error)
    except OperationalError:
        raise  # The broker is down.
    except Exception:
        logger.exception("An errback of task %r failed", request.id)
