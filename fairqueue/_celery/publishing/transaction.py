"""Collects the tasks of a group, a chord or a fan-out, to be admitted whole or refused whole."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from fairqueue._broker.publishing import Batch
from fairqueue._celery.publishing.results import PendingResults, gathered
from fairqueue._transport.outbox import Bundle, Outbox


class Gathering:
    def __init__(self, **batch: Any) -> None:
        self._publication = batch
        self._parts: dict[Outbox, tuple[Bundle, PendingResults]] = {}
        self._results: list[PendingResults] = []

    @property
    def total(self) -> int:
        return sum(bundle.batch.total for bundle, _ in self._parts.values())

    @property
    def first_tenant(self) -> str:
        return next(iter(self._parts.values()))[0].batch.home[1]

    def part(self, outbox: Outbox, started: bool) -> tuple[Bundle, PendingResults]:
        if outbox not in self._parts:
            batch = Batch(outbox.broker, started=started, **self._publication)
            self._results.append(PendingResults(outbox))
            self._parts[outbox] = Bundle(outbox, batch), self._results[-1]
        return self._parts[outbox]

    def commit(self) -> None:
        with self._discarding_on_error():
            for bundle, results in self._parts.values():
                results.subscribe()
                if verdict := bundle.commit():
                    results.undo()
                    raise verdict.to_error()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        token, results_token = gathering.set(self), gathered.set(self._results)
        try:
            with self._discarding_on_error():
                yield
        finally:
            gathering.reset(token)
            gathered.reset(results_token)

    @contextlib.contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for bundle, results in self._parts.values():
                bundle.batch.discard()
                results.forget()
            raise


gathering: ContextVar[Gathering | None] = ContextVar("fairqueue_gathering", default=None)
