"""Notes each task's part in a canvas as Celery sends it. Apps without fairqueue ignore this."""

from __future__ import annotations

import functools
from typing import Any

from celery import canvas

from fairqueue._celery import lineage
from fairqueue._celery.lineage import NO_RESULT, noting
from fairqueue._celery.publishing.transaction import Transaction, current_transaction
from fairqueue._hooks import canvas as canvas_hooks
from fairqueue._hooks import results as result_hooks
from fairqueue._hooks.hook import Method, Wrap


def _notes_for(signature: Any, args: Any, parent_id: str | None) -> dict[str, Any]:
    """What this call shows about its origin, beyond what is noted."""
    noted = lineage.origin.get()
    if noted.kind == "new":
        parent = lineage.find_parent()
        if not parent or signature.options.get("task_id") == parent.task_id:
            return {}
        # `add_to_chord` has counted its task already, so a refusal would hang the chord.
        joins_chord = parent.chord_id and signature.options.get("group_id") == parent.chord_id
        if parent.name == lineage.CHORD_UNLOCK or (joins_chord and not parent_id):
            return {"kind": "body", "result": args[0] if args else NO_RESULT}
        # Celery names the parent itself only when it carries a canvas on.
        if parent_id and parent_id == parent.task_id:
            return {"kind": "link", "result": args[0] if args else NO_RESULT}
    elif args and noted.result is NO_RESULT and noted.kind in ("body", "errback"):
        return {"result": args[0]}
    return {}


def _single(apply_async: Method) -> Method:
    def wrapper(signature: Any, args: Any = None, *rest: Any, **options: Any) -> Any:
        notes = _notes_for(signature, args, options.get("parent_id"))
        if signature.immutable and (notes or lineage.origin.get().result is not NO_RESULT):
            notes["result"] = NO_RESULT
        if not notes:
            return apply_async(signature, args, *rest, **options)
        with noting(**notes):
            return apply_async(signature, args, *rest, **options)

    return wrapper


def _compound(apply_async: Method, *, whole: bool) -> Method:
    def wrapper(signature: Any, args: Any = None, *rest: Any, **options: Any) -> Any:
        notes, given = (
            _notes_for(signature, args, options.get("parent_id")),
            signature.options | options,
        )
        for owner in ("tenant", "member"):
            if given.get(owner) is not None and owner not in (given.get("stamped_headers") or ()):
                notes[owner] = given[owner]
        if isinstance(signature, canvas.chord) and given.get("deadline") is not None:
            # Celery would copy it to the body, which has no deadline but its own.
            notes["deadline"] = given["deadline"]
            options.pop("deadline", None)
            if "deadline" in signature.options:
                signature = signature.clone()
                del signature.options["deadline"]
        with noting(**notes):
            if not whole or current_transaction.get():
                return apply_async(signature, args, *rest, **options)
            transaction = Transaction(given.get("producer"), whole=True)
            with transaction.collecting():
                result = apply_async(signature, args, *rest, **options)
            transaction.commit()
            return result

    return wrapper


def _marking(kind: lineage.Kind) -> Wrap:
    """For a method whose first argument is the request that led to what it sends."""

    def wrap(method: Method) -> Method:
        def wrapper(backend: Any, request: Any, *rest: Any, **options: Any) -> Any:
            metadata, notes = lineage.metadata_of(request), {"kind": kind, "result": NO_RESULT}
            if metadata:
                notes["parent"] = lineage.Parent(request.id, None, metadata)
            with noting(**notes):
                return method(backend, request, *rest, **options)

        return wrapper

    return wrap


def _replacing(replace: Method) -> Method:
    def wrapper(task: Any, *rest: Any, **options: Any) -> Any:
        with noting(kind="replacement"):
            return replace(task, *rest, **options)

    return wrapper


def hook_backend(backend: Any) -> None:
    result_hooks.wrap_chord_part_return(backend, _marking("body"))


def hook_canvas() -> None:
    canvas_hooks.wrap_apply_async(
        single=_single,
        chain=functools.partial(_compound, whole=False),
        group_or_chord=functools.partial(_compound, whole=True),
    )
    canvas_hooks.wrap_replace(_replacing)
    result_hooks.wrap_errbacks(_marking("errback"))
