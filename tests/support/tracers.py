"""The real Sentry and OpenTelemetry SDKs, writing their spans to the test's own record."""

import json

from tests.support.tasks import note


def _open_telemetry(folder):
    from opentelemetry import trace
    from opentelemetry.instrumentation.celery import CeleryInstrumentor
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Noting(SpanProcessor):
        def on_start(self, span, parent_context=None):
            note(folder, "span opened", span=span.context.span_id)

        def on_end(self, span):
            kind = {"PRODUCER": "publish", "CONSUMER": "run"}.get(span.kind.name, "root")
            ids = {"trace": span.context.trace_id, "span": span.context.span_id}
            name, failed = span.name.rpartition("/")[2], not span.status.is_ok
            note(folder, "span", kind=kind, name=name, failed=failed, **ids)

    provider = TracerProvider()
    provider.add_span_processor(Noting())
    trace.set_tracer_provider(provider)
    CeleryInstrumentor().instrument()
    return trace.get_tracer("test").start_as_current_span


def _sentry(folder):
    import contextlib

    import sentry_sdk
    from celery import signals
    from sentry_sdk.transport import Transport

    class Noting(Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                if item.type == "span":
                    for span in json.loads(item.get_bytes())["items"]:
                        self.note_span(span)

        def note_span(self, span):
            op = span["attributes"].get("sentry.op", {}).get("value")
            # A run has a second span inside it, for the task's own function.
            if op == "queue.process" and not span["is_segment"]:
                return
            if kind := {"queue.publish": "publish", "queue.process": "run", None: "root"}.get(op):
                ids = {"trace": span["trace_id"], "span": span["span_id"]}
                failed = span["status"] != "ok"
                note(folder, "span", kind=kind, name=span["name"], failed=failed, **ids)

    sentry_sdk.init("http://key@127.0.0.1:9/1", transport=Noting, traces_sample_rate=1)
    signals.worker_process_shutdown.connect(lambda **_: sentry_sdk.flush(), weak=False)

    @contextlib.contextmanager
    def root(name):
        sentry_sdk.new_trace()
        with sentry_sdk.start_span(name=name):
            yield
        sentry_sdk.flush()

    return root


def start(name, folder):
    """Starts the tracer in this process. Returns what opens a root span of a given name."""
    return {"opentelemetry": _open_telemetry, "sentry": _sentry}[name](folder)
