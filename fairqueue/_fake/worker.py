"""A worker with one slot, in the test's own thread. Celery's tracer runs each task."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from celery import exceptions, states
from celery.app.trace import build_tracer
from celery.result import denied_join_result

from fairqueue._app import FairQueue
from fairqueue._broker import admin, leasing, runs
from fairqueue._broker.figures import Figures
from fairqueue._broker.leasing import Ending, Outcome, WorkerInfo
from fairqueue._broker.tasks import StoredTask
from fairqueue._celery import lineage
from fairqueue._celery.worker.after_task import AfterTask
from fairqueue._celery.worker.lease import delivery_tag_of, ending_of
from fairqueue._celery.worker.reporting import Reporter, request_of
from fairqueue._policy.model import Policy

_NAME = "fake@test"
# Tenants share by run time, so a task that does not move the clock still needs some.
_LEAST_RUN_US = 1000
# The hooks stay for the life of the app, so each app gets them once.
_hooks: weakref.WeakKeyDictionary[FairQueue, AfterTask] = weakref.WeakKeyDictionary()


class TaskRun(NamedTuple):
    """One run of a task. `result` is what it returned or raised."""

    name: str
    id: str
    tenant: str
    queue: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: str
    result: Any


def _outcome(
    task: Any, error: BaseException | None, stored: StoredTask, policy: Policy
) -> tuple[Outcome, str]:
    if isinstance(error, exceptions.Reject) and error.requeue and task.acks_late:
        return "requeued", ""
    return ("succeeded", "") if error is None else ending_of(error, stored, policy)


class Worker:
    def __init__(self, fq: FairQueue) -> None:
        self._fq, self._app, self._broker = fq, fq._app, fq._broker
        self._leases, self._figures = 0, Figures()
        self._policy = self._broker.policy()
        # While a task runs: when it started, and its `item` if it is part of a fan-out.
        self._running: tuple[float, dict[str, Any]] | None = None
        # If `run_next` found nothing: how long until a task could start, if that is known.
        self.again_in_s: float | None = None

    def run_next(self) -> TaskRun | None:
        if self._running:
            raise RuntimeError("a task cannot run the fake broker's other tasks")
        broker, fq = self._broker, self._fq
        _hooks.setdefault(fq, AfterTask(fq._connections, fq._catalogue)).prepare()
        is_behind = False
        while True:
            queues = sorted({*fq._task_queues(), *admin.queue_names(broker)})
            if broker.policy() is not self._policy:
                self._policy = broker.policy()
                leasing.recheck(broker, queues)
            while fq._adoption.take_in(queues):
                pass
            first = self._leases % len(queues)
            lease_id = leasing.lease_id(_NAME, self._leases)
            fetched = leasing.fetch(broker, _NAME, self._leases, 1, queues[first:] + queues[:first])
            if fetched.tasks:
                self._leases += 1
                self._figures.note_start(fetched.tasks[0], fetched.now_ms)
                return self._run(lease_id, fetched.tasks[0], queues)
            info = WorkerInfo(_NAME, _NAME, 1, queues, broker.policy()._fingerprint)
            swept = leasing.sweep(broker, info, 1, insisted=() if is_behind else queues)
            is_behind = swept.again_in_s == 0
            leasing.sign_off(broker, info)
            if not (self._report(swept.reporting) or 0 in (fetched.again_in_s, swept.again_in_s)):
                self.again_in_s = fetched.again_in_s
                return None

    def note_time(self) -> None:
        """Times out a fan-out's item that has moved the clock past its timeout."""
        began_at, item = self._running or (0, {})
        if item.get("timeout") and self._broker.now() - began_at > item["timeout"]:
            runs.settle(self._broker, item["place"], b"t")

    def _report(self, queues: list[str]) -> int:
        return sum(Reporter(self._app, self._broker).drain(queue) for queue in queues)

    def _run(self, lease_id: str, stored: StoredTask, queues: list[str]) -> TaskRun:
        request, began_at = request_of(self._app, stored), self._broker.now()
        task = self._app.tasks.get(stored.name)
        request.properties = (request.properties or {}) | {
            "delivery_tag": delivery_tag_of(lease_id)
        }
        outcome: tuple[Outcome, str] = ("failed", "")
        self._running = began_at, lineage.metadata_of(request).get("item", {})
        try:
            state, result = self._trace(task, request)
            error = None if state == states.SUCCESS else result
            outcome = _outcome(task, error, stored, self._broker.policy())
        finally:
            self._running = None
            took_us = max(_LEAST_RUN_US, round((self._broker.now() - began_at) * 1e6))
            ending = Ending(lease_id, outcome[0], took_us, outcome[1])
            leasing.fetch(self._broker, _NAME, self._leases, 0, queues, [ending])
            self._figures.note_busy(stored, took_us)
            self._figures.note_end(stored, outcome[0], took_us)
            self._figures.send(self._broker)
        self._report(queues)
        where = stored.name, stored.task_id, stored.tenant, stored.queue
        return TaskRun(*where, tuple(request.args or ()), request.kwargs or {}, state, result)

    def _trace(self, task: Any, request: Any) -> tuple[str, Any]:
        if task is None or request.args is None:
            error = (
                exceptions.InvalidTaskError(f"{request.task}: see the app's accept_content")
                if task
                else exceptions.NotRegistered(request.task)
            )
            self._app.backend.mark_as_failure(request.id, error, request=request)
            return states.FAILURE, error
        fields = vars(request) | {"hostname": _NAME, "is_eager": False}
        tracer = build_tracer(task.name, task, hostname=_NAME, app=self._app)
        with denied_join_result():
            traced = tracer(request.id, request.args, request.kwargs, fields)
        info = traced.info
        return (info.state, info.retval) if info else (states.SUCCESS, traced.retval)
