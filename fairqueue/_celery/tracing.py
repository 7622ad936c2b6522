"""Keeps traces whole where fairqueue departs from what tracing libraries expect of Celery."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from celery import signals

from fairqueue._hooks.signals import receivers_of

logger = logging.getLogger("fairqueue")
# These open a span in `before_task_publish`, and end it only in `after_task_publish`.
_SIGNAL_TRACERS = ("opentelemetry.", "ddtrace.", "instana.")
_SENTRY_HEADERS = ("sentry-trace", "baggage")


def end_failed_publish(
    name: str, body: Any, options: Mapping[str, Any], error: BaseException
) -> None:
    """Ends the spans of a publish that raised. No other receiver hears that a task was sent."""
    signal = signals.after_task_publish
    fields = {key: options[key] for key in ("headers", "exchange", "routing_key")}
    for receiver in receivers_of(signal, name):
        module = getattr(receiver, "__module__", None) or ""
        if not module.startswith(_SIGNAL_TRACERS):
            continue
        try:
            if module.startswith("opentelemetry."):
                _mark_open_telemetry_error(error)
            receiver(signal=signal, sender=name, body=body, **fields)
        except Exception:
            logger.exception("Could not end the span of a publish that failed")


def _mark_open_telemetry_error(error: BaseException) -> None:
    trace = sys.modules["opentelemetry.trace"]
    span = trace.get_current_span()
    if getattr(span, "kind", None) == trace.SpanKind.PRODUCER:
        span.record_exception(error)
        span.set_status(trace.Status(trace.StatusCode.ERROR, str(error)))


def current_headers() -> dict[str, str]:
    """The headers that would carry this thread's traces on, for `continuing` in another process."""
    headers: dict[str, str] = {}
    if propagate := sys.modules.get("opentelemetry.propagate"):
        propagate.inject(headers)
    return headers


@contextlib.contextmanager
def continuing(headers: Mapping[str, Any]) -> Iterator[None]:
    """What is sent inside belongs to the traces that these message headers name."""
    with contextlib.ExitStack() as stack:
        if propagate := sys.modules.get("opentelemetry.propagate"):
            context = sys.modules["opentelemetry.context"]
            stack.callback(context.detach, context.attach(propagate.extract(headers)))
        yield
