"""Hooks in Celery's canvas. They only leave notes, which apps without fairqueue never read."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from celery import Task, canvas
from celery.utils.functional import maybe_list

from fairqueue import _private
from fairqueue._celery import lineage
from fairqueue._celery.lineage import NO_RESULT, noting
from fairqueue._celery.publishing.transaction import Gathering, gathering

Method = Callable[..., Any]


def make_serializable(signatures: Any) -> None:
    """Turns each `timedelta` deadline in these signatures into seconds, which JSON can carry."""
    for signature in maybe_list(signatures) or ():
        options, inner = signature.get("options") or {}, signature.get("kwargs") or {}
        for keyword in ("deadline", "block"):
            if isinstance(options.get(keyword), timedelta):
                options[keyword] = options[keyword].total_seconds()
        nested = [options.get(key) for key in ("link", "link_error", "chord", "chain")]
        if signature.get("subtask_type"):
            nested += [inner.get(key) for key in ("tasks", "header", "body")]
        for part in filter(None, nested):
            make_serializable(part if isinstance(part, dict) else list(part))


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
        if given.get("tenant") is not None and "tenant" not in (given.get("stamped_headers") or ()):
            notes["tenant"] = given["tenant"]
        if isinstance(signature, canvas.chord) and given.get("deadline") is not None:
            # Celery would copy it to the body, which has no deadline but its own.
            notes["deadline"] = given["deadline"]
            options.pop("deadline", None)
            if "deadline" in signature.options:
                signature = signature.clone()
                del signature.options["deadline"]
        with noting(**notes):
            if not whole or gathering.get():
                return apply_async(signature, args, *rest, **options)
            tasks = Gathering(whole=True)
            with tasks.collecting():
                result = apply_async(signature, args, *rest, **options)
            tasks.commit()
            return result

    return wrapper


def _marking(kind: lineage.Kind) -> Callable[[Method], Method]:
    """For a method whose first argument is the request that led to what it sends."""

    def wrap(method: Method) -> Method:
        def wrapper(backend: Any, request: Any, *rest: Any, **options: Any) -> Any:
            terms, notes = lineage.terms_of(request), {"kind": kind, "result": NO_RESULT}
            if terms:
                notes["parent"] = lineage.Parent(request.id, None, terms)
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
    _private.replace_method(type(backend), "on_chord_part_return", _marking("body"))


def hook_canvas() -> None:
    replace_method = _private.replace_method
    replace_method(canvas.Signature, "apply_async", _single)
    replace_method(canvas.group, "apply_async", lambda method: _compound(method, whole=True))
    replace_method(canvas.chord, "apply_async", lambda method: _compound(method, whole=True))
    replace_method(_private.Chain, "apply_async", lambda method: _compound(method, whole=False))
    replace_method(Task, "replace", _replacing)
    _private.wrap_errbacks(_marking("errback"))
