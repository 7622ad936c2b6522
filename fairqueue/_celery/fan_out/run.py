"""A fan-out as its caller sees it: progress, the report, and cancelling."""

from __future__ import annotations

import time
from typing import Any, Literal

from celery import exceptions
from pydantic import BaseModel, ConfigDict

from fairqueue._broker import runs
from fairqueue._broker.broker import Broker
from fairqueue._policy import units

Status = Literal["ok", "failed", "timed_out", "never_started"]
# The error of an item that stored no result itself, by the outcome of its lease.
_ENDINGS = {
    b"lapsed": "WorkerLostError: its worker was lost",
    b"lost": "WorkerLostError: its worker was lost too often",
    b"failed": "WorkerLostError: its process ended, or no worker could start it",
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
        # On a Cluster, the shard that leads it, once that is known.
        self._lead = broker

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
            runs.wait_until_done(self._lead, self.id, min(left_s, 0.5))
        results = runs.read_results(self._lead, self.id, progress.total)
        return report_on([_item(result, self._app.backend) for result in results])

    def cancel(self) -> None:
        """Starts no further item. Those that are running finish."""
        self._state()
        runs.advance(self._lead, self.id, "cancel")

    def _state(self) -> dict[str, Any]:
        self._lead = runs.find(self._lead, self.id)
        state = runs.read_state(self._lead, self.id)
        if state is None:
            self._lead = self._broker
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


EMPTY_RUN = "empty"


def open_run(app: Any, broker: Broker, run_id: str) -> Run:
    return FinishedRun(run_id, report_on([])) if run_id == EMPTY_RUN else Run(app, broker, run_id)
