"""Test your tenants, refusals and deadlines with a virtual clock, and with no server.

Add `pytest_plugins = ["fairqueue.testing"]` to your top `conftest.py`, and ask for `fake_broker`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import datetime, timezone

import pytest
from celery import current_app

from fairqueue._app import FairQueue, attached
from fairqueue._policy import units

try:
    import lupa  # type: ignore[import-untyped,unused-ignore]  # noqa: F401

    from fairqueue._fake.wiring import pointed_at_fake
    from fairqueue._fake.worker import TaskRun, Worker
except ModuleNotFoundError as _error:
    raise ImportError(
        "fairqueue.testing needs what the `testing` extra brings: pip install 'fakeredis[lua]'"
    ) from _error

__all__ = ["FakeBroker", "TaskRun", "fairqueue_app", "fake_broker"]

# The start of an hour, a day and a month, so that no quota turns over by chance.
_START = datetime(2030, 1, 1, tzinfo=timezone.utc)


class FakeBroker:
    """Inside its `with`, the app uses an empty Redis in this process, on a stopped clock."""

    def __init__(self, fq: FairQueue) -> None:
        if not isinstance(fq, FairQueue):
            raise TypeError(f"FakeBroker takes a FairQueue, not {type(fq).__name__}")
        self._fq = fq
        self._now_ms = round(_START.timestamp() * 1000)
        self._stack = contextlib.ExitStack()
        self._worker: Worker | None = None

    def __enter__(self) -> FakeBroker:
        self._stack.enter_context(pointed_at_fake(self._fq, lambda: self._now_ms / 1000))
        self._worker = Worker(self._fq)
        return self

    def __exit__(self, *_: object) -> None:
        self._worker = None
        self._stack.close()

    def advance(self, duration: units.Duration) -> None:
        """Moves the clock, and runs nothing. Inside a task, it is time that the task takes."""
        self._now_ms += round(units.parse_duration(duration) * 1000)
        self._entered().note_time()

    def run(self, limit: int | None = None) -> list[TaskRun]:
        """Runs what can start now, one task at a time and in fair order, or the first `limit`."""
        worker = self._entered()
        ran: list[TaskRun] = []
        while (limit is None or len(ran) < limit) and (one := worker.run_next()):
            ran.append(one)
        return ran

    def drain(self, within: units.Duration = "1h") -> list[TaskRun]:
        """Like `run`, and moves the clock on to each countdown or retry that is this near."""
        until_ms = self._now_ms + units.parse_duration(within) * 1000
        ran = self.run()
        while (wait_s := self._entered().again_in_s) and self._now_ms + wait_s * 1000 <= until_ms:
            self.advance(wait_s)
            ran += self.run()
        return ran

    def _entered(self) -> Worker:
        if self._worker is None:
            raise RuntimeError("use this inside `with FakeBroker(fq) as broker:`")
        return self._worker


@pytest.fixture
def fairqueue_app() -> FairQueue:
    """The FairQueue that `fake_broker` serves: that of Celery's current app, unless overridden."""
    if not (fq := attached(current_app)):
        pytest.fail(
            "Celery's current app has no FairQueue. Import your app in conftest.py, or define a "
            "fixture named fairqueue_app that returns your FairQueue.",
            pytrace=False,
        )
    return fq


@pytest.fixture
def fake_broker(fairqueue_app: FairQueue) -> Iterator[FakeBroker]:
    """An empty broker and a stopped clock, for this test alone."""
    with FakeBroker(fairqueue_app) as broker:
        yield broker
