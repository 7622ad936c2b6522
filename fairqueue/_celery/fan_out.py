"""`fq.fan_out`: many tasks, `width` at a time, and one report."""

from __future__ import annotations

import base64
import itertools
import json
import secrets
import time
from collections.abc import Iterable
from typing import Any, Literal

from celery import exceptions
from celery.canvas import Signature
from kombu import serialization
from kombu.utils.uuid import uuid
from pydantic import BaseModel, ConfigDict

from fairqueue._broker import runs
from fairqueue._broker.broker import Broker
from fairqueue._broker.publishing import RunOptions
from fairqueue._celery import lineage
from fairqueue._celery.canvas import make_serializable
from fairqueue._celery.gathering import Gathering
from fairqueue._celery.ticketing import deadline_ms
from fairqueue._policy import units

Status = Literal["ok", "failed", "timed_out", "never_started"]
# What the broker records for an item that ended with no word from the task itself.
_ENDINGS = {
    b"lapsed": "WorkerLostError: its worker was lost",
    b"lost": "WorkerLostError: its worker was lost too often",
    b"failed": "WorkerLostError: its process ended, or no worker knows its task",
    b"succeeded": "its result could not be stored",
}


class Item(BaseModel):
    model_config = ConfigDict(frozen=True)

    status: Status
    value: Any = None
    error: str | None = None


class Progress(BaseModel):
    model_config = ConfigDict(frozen=True)

    total: int
    ran: int
    ok: int
    failed: int
    timed_out: int
    never_started: int
    running: int
    waiting: int
    done: bool


class Report(BaseModel):
    model_config = ConfigDict(frozen=True)

    ran: int
    ok: int
    failed: int
    timed_out: int
    never_started: int
    items: list[Item]


def report_on(items: list[Item]) -> Report:
    counts = dict.fromkeys(("ok", "failed", "timed_out", "never_started"), 0)
    for item in items:
        counts[item.status] += 1
    return Report(ran=len(items) - counts["never_started"], items=items, **counts)


def describe(error: object) -> str:
    return f"{type(error).__name__}: {error}"


def _item(result: bytes, backend: Any) -> Item:
    letter, rest = result[:1], result[1:]
    if letter == b"o":
        return Item(status="ok", value=backend.decode(rest))
    if letter == b"t":
        return Item(status="timed_out", error="it ran past its timeout")
    if letter != b"f":
        return Item(status="never_started")
    if rest.startswith(b"!"):
        return Item(status="failed", error=_ENDINGS.get(rest[1:], f"it was {rest[1:].decode()}"))
    return Item(status="failed", error=rest.decode() or "its retry expired or was revoked")


class Run:
    """A fan-out, which lives in the broker. Any process can open it by its `id`."""

    def __init__(self, app: Any, broker: Broker, run_id: str) -> None:
        self.id = run_id
        self._app, self._broker = app, broker

    def progress(self) -> Progress:
        state = self._state()
        ok, failed, timed_out = (state.get(letter, 0) for letter in "oft")
        ran, running = ok + failed + timed_out, state["running"]
        is_stopped = state.get("done") or state.get("cancelled") or state["overdue"]
        never_started = state["total"] - ran - running if is_stopped else state.get("n", 0)
        return Progress(
            total=state["total"],
            ran=ran,
            ok=ok,
            failed=failed,
            timed_out=timed_out,
            never_started=never_started,
            running=running,
            waiting=state["total"] - ran - running - never_started,
            done=bool(is_stopped and not running),
        )

    def get(self, timeout: units.Duration | None = None) -> Report:
        """Waits for the report. Raises Celery's `TimeoutError` if it is not ready in time."""
        gives_up_at = None if timeout is None else time.monotonic() + units.parse_duration(timeout)
        while not (progress := self.progress()).done:
            left_s = 0.5 if gives_up_at is None else gives_up_at - time.monotonic()
            if left_s <= 0:
                raise exceptions.TimeoutError(
                    f"fan-out {self.id} has ended {progress.ran} of {progress.total} items so far"
                )
            runs.wait_until_done(self._broker, self.id, min(left_s, 0.5))
        results = runs.read_results(self._broker, self.id, progress.total)
        return report_on([_item(result, self._app.backend) for result in results])

    def cancel(self) -> None:
        """Starts no further item. Those that are running finish."""
        self._state()
        runs.advance(self._broker, self.id, "cancel")

    def _state(self) -> dict[str, Any]:
        state = runs.read_state(self._broker, self.id)
        if state is None:
            raise LookupError(
                f"there is no fan-out {self.id!r}; one is kept for a day after its end"
            )
        return state


class FinishedRun(Run):
    """A fan-out that never reached the broker: one with no items, or one in eager mode."""

    def __init__(self, run_id: str, report: Report) -> None:
        self.id, self._report = run_id, report

    def progress(self) -> Progress:
        counts = self._report.model_dump(exclude={"items"})
        return Progress(total=len(self._report.items), running=0, waiting=0, done=True, **counts)

    def get(self, timeout: units.Duration | None = None) -> Report:
        return self._report

    def cancel(self) -> None:
        pass


_EMPTY_RUN = "empty"


def open_run(app: Any, broker: Broker, run_id: str) -> Run:
    return FinishedRun(run_id, report_on([])) if run_id == _EMPTY_RUN else Run(app, broker, run_id)


def _single_task(app: Any, given: object, what: str) -> Any:
    signature = app.signature(given) if isinstance(given, dict) else given
    if not isinstance(signature, Signature) or (what == "an item" and signature.subtask_type):
        raise TypeError(
            f"{what} of a fan-out is one task's signature, such as task.s(1), not {given!r}"
        )
    return signature


def _time_limit(app: Any, signature: Any, timeout_s: float | None) -> float | None:
    own = signature.options.get("time_limit") or getattr(
        app.tasks.get(signature.task), "time_limit", None
    )
    return min(filter(None, (own, timeout_s)), default=None)


def _pack_callback(app: Any, then: Any, tenant: str | None) -> str:
    make_serializable(then)
    kind, encoding, data = serialization.dumps(dict(then), app.conf.task_serializer)
    packed = base64.b64encode(data.encode() if isinstance(data, str) else data).decode()
    return json.dumps([kind, encoding, packed, tenant])


def send_callback(app: Any, broker: Broker, run_id: str) -> None:
    """Enqueues a finished run's `then`, unless that has been done."""
    if stored := runs.read_callback(broker, run_id):
        kind, encoding, packed, tenant = json.loads(stored)
        accept = serialization.prepare_accept_content(app.conf.accept_content)
        then = app.signature(serialization.loads(base64.b64decode(packed), kind, encoding, accept))
        report, tasks = Run(app, broker, run_id).get(0).model_dump(), Gathering(then_of=run_id)
        parent = lineage.Parent(None, None, {"tenant": tenant})
        with lineage.noting(kind="body", parent=parent), tasks.collecting():
            then.apply_async((report,))
        tasks.commit()
    runs.advance(broker, run_id, "sent")


def _run_in_place(signatures: Iterable[Any], then: Any, run_id: str) -> Run:
    results = (signature.apply(throw=False) for signature in signatures)
    report = report_on(
        [
            Item(status="ok", value=r.result)
            if r.successful()
            else Item(status="failed", error=describe(r.result))
            for r in results
        ]
    )
    if then is not None:
        then.apply_async((report.model_dump(),))
    return FinishedRun(run_id, report)


def start_run(
    app: Any,
    broker: Broker,
    given: Iterable[object],
    *,
    width: int,
    timeout: units.Duration | None,
    barrier: bool,
    deadline: object,
    then: object,
) -> Run:
    if isinstance(width, bool) or not isinstance(width, int) or width < 1:
        raise ValueError(f"width is a whole number, 1 or more, not {width!r}")
    timeout_s = None if timeout is None else units.parse_duration(timeout)
    if timeout_s == 0:
        raise ValueError("timeout must be above 0; pass None for no timeout")
    stop_at_ms, run_id = deadline_ms(deadline, broker.now()), secrets.token_hex(16)
    callback = None if then is None else _single_task(app, then, "the `then`")
    signatures = (_single_task(app, one, "an item") for one in getattr(given, "tasks", given))
    first = next(signatures, None)
    if first is None:
        return _run_in_place((), callback, _EMPTY_RUN)
    signatures = itertools.chain([first], signatures)  # type: ignore[assignment]
    if app.conf.task_always_eager:
        return _run_in_place(signatures, callback, run_id)

    run = RunOptions(run_id, width, barrier, stop_at_ms)
    tasks = Gathering(run=run)
    with tasks.collecting():
        for index, signature in enumerate(signatures):
            task_id = signature.options.get("task_id") or uuid()
            item = {"place": runs.item_of(run_id, index), "id": task_id, "timeout": timeout_s}
            # The run keeps the values, so the backend need not, unless the signature has an id.
            options = {"ignore_result": "task_id" not in signature.options, **signature.options}
            options.update(
                task_id=task_id,
                add_to_parent=False,
                time_limit=_time_limit(app, signature, timeout_s),
            )
            with lineage.noting(item=item):
                signature.apply_async(**options)
            if tasks.total != index + 1:
                raise ValueError(f"item {index} of the fan-out must be routed to exactly one queue")
    if callback is not None:
        run.callback = _pack_callback(app, callback, tasks.first_tenant)
    tasks.commit()
    return Run(app, broker, run_id)
