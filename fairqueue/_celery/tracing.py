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


def _sentry() -> Any:
    """The SDK, if the app has started it and it is release 2 or later."""
    sentry = sys.modules.get("sentry_sdk")
    return sentry if getattr(sentry, "is_initialized", bool)() else None


def current_headers() -> dict[str, str]:
    """The message headers that name this thread's traces, for `continuing` in another process."""
    headers: dict[str, str] = {}
    # Only a library that the app has imported can be tracing it.
    if propagate := sys.modules.get("opentelemetry.propagate"):
        propagate.inject(headers)
    if (sentry := _sentry()) and (parent := sentry.get_traceparent()):
        headers["sentry-trace"] = parent
        if baggage := ",".join(filter(None, (headers.get("baggage"), sentry.get_baggage()))):
            headers["baggage"] = baggage
    return headers


@contextlib.contextmanager
def continuing(headers: Mapping[str, Any]) -> Iterator[None]:
    """What is sent inside belongs to the traces that these message headers name."""
    texts = {name: value for name, value in headers.items() if isinstance(value, str)}
    with contextlib.ExitStack() as stack:
        if propagate := sys.modules.get("opentelemetry.propagate"):
            context = sys.modules["opentelemetry.context"]
            stack.callback(context.detach, context.attach(propagate.extract(texts)))
        if "sentry-trace" in texts and (sentry := _sentry()):
            stack.enter_context(sentry.isolation_scope())
            sentry.continue_trace(texts)
        yield
