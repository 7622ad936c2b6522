"""Starts a fan-out, and sends its `then`."""

from __future__ import annotations

import base64
import itertools
import json
import secrets
from collections.abc import Iterable
from typing import Any

from celery.canvas import Signature
from kombu import serialization
from kombu.utils.uuid import uuid

from fairqueue._broker import runs
from fairqueue._broker.broker import Broker
from fairqueue._broker.groups import RunOptions
from fairqueue._celery import lineage, tracing
from fairqueue._celery.fan_out.run import EMPTY_RUN, FinishedRun, Item, Run, describe, report_on
from fairqueue._celery.publishing.call import prepare_linked
from fairqueue._celery.publishing.describing import deadline_ms
from fairqueue._celery.publishing.transaction import Transaction
from fairqueue._policy import units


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


def _pack_callback(app: Any, then: Any, tenant: str, member: str | None) -> str:
    prepare_linked(then, is_started=False)
    fields = dict(then)
    if headers := tracing.current_headers():
        headers.update(then.options.get("headers") or {})
        fields["options"] = {**then.options, "headers": headers}
    kind, encoding, data = serialization.dumps(fields, app.conf.task_serializer)
    packed = base64.b64encode(data.encode() if isinstance(data, str) else data).decode()
    return json.dumps([kind, encoding, packed, tenant, *filter(None, [member])])


def send_callback(app: Any, broker: Broker, run_id: str) -> None:
    """Enqueues a finished run's `then`, unless that has been done."""
    broker = runs.find(broker, run_id)
    if stored := runs.read_callback(broker, run_id):
        kind, encoding, packed, tenant, *member = json.loads(stored)
        accept = serialization.prepare_accept_content(app.conf.accept_content)
        then = app.signature(serialization.loads(base64.b64decode(packed), kind, encoding, accept))
        report = Run(app, broker, run_id).get(0).model_dump()
        transaction = Transaction(then_of=runs.then_of(broker, run_id))
        parent = lineage.Parent(None, None, {"tenant": tenant, "member": next(iter(member), None)})
        with (
            lineage.noting(kind="body", parent=parent),
            tracing.continuing(then.options.get("headers") or {}),
            transaction.collecting(),
        ):
            then.apply_async((report,))
        transaction.commit()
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
    if barrier not in (True, False, None):
        raise ValueError(f"barrier is True or False, not {barrier!r}")
    timeout_s = None if timeout is None else units.parse_duration(timeout)
    if timeout_s == 0:
        raise ValueError("timeout must be above 0; pass None for no timeout")
    stop_at_ms, run_id = deadline_ms(deadline, broker.now()), secrets.token_hex(16)
    callback = None if then is None else _single_task(app, then, "the `then`")
    signatures = (_single_task(app, one, "an item") for one in getattr(given, "tasks", given))
    first = next(signatures, None)
    if first is None:
        return _run_in_place((), callback, EMPTY_RUN)
    signatures = itertools.chain([first], signatures)  # type: ignore[assignment]
    if app.conf.task_always_eager:
        return _run_in_place(signatures, callback, run_id)

    run = RunOptions(run_id, width, bool(barrier), stop_at_ms)
    transaction = Transaction(run=run)
    with transaction.collecting():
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
            if transaction.total != index + 1:
                raise ValueError(f"item {index} of the fan-out must be routed to exactly one queue")
    if callback is not None:
        run.callback = _pack_callback(app, callback, *transaction.first_owner)
    transaction.commit()
    return Run(app, broker.of_tenant(transaction.first_owner[0]), run_id)
