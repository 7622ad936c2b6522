"""Hooks in Celery's canvas. They only leave notes, which apps without fairqueue never read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from celery import Task, canvas
from celery.utils.functional import maybe_list

from fairqueue import _private
from fairqueue._broker.publishing import Publication
from fairqueue._celery import lineage
from fairqueue._celery.lineage import NO_RESULT, noting
from fairqueue._transport.outbox import Bundle, Outbox

Method = Callable[..., Any]


class Gathering:
    """The tasks of one outermost group or chord, or of whatever else must be admitted whole."""

    def __init__(self, **publication: Any) -> None:
        self._publication = publication
        self._bundles: dict[Outbox, Bundle] = {}
        # What was done in the result backend on the way, to be undone after a refusal.
        self.traces: list[tuple[Any, str, str | None, bool]] = []

    @property
    def total(self) -> int:
        return sum(bundle.publication.total for bundle in self._bundles.values())

    @property
    def first_tenant(self) -> str:
        return next(iter(self._bundles.values())).publication.home[1]

    def bundle(self, outbox: Outbox, started: bool) -> Bundle:
        if outbox not in self._bundles:
            options = {"started": started, **self._publication}
            self._bundles[outbox] = Bundle(outbox, Publication(outbox.broker, **options))
        return self._bundles[outbox]

    def commit(self) -> None:
        for bundle in self._bundles.values():
            if verdict := bundle.commit():
                self.discard()
                _forget_results(self.traces)
                raise verdict.to_error()

    def discard(self) -> None:
        for bundle in self._bundles.values():
            bundle.publication.discard()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        token = gathering.set(self)
        try:
            yield
        except BaseException:
            self.discard()
            raise
        finally:
            gathering.reset(token)


gathering: ContextVar[Gathering | None] = ContextVar("fairqueue_gathering", default=None)


def unsubscribe(backend: Any, task_id: str) -> None:
    if consumer := getattr(backend, "result_consumer", None):
        consumer.cancel_for(task_id)


def _forget_results(traces: list[tuple[Any, str, str | None, bool]]) -> None:
    for backend, task_id, _, _ in traces:
        unsubscribe(backend, task_id)
    for backend, group_id in {(b, group) for b, _, group, in_chord in traces if group and in_chord}:
        with contextlib.suppress(NotImplementedError, AttributeError):
            backend.delete_group(group_id)
            backend.delete(backend.get_key_for_group(group_id, ".s"))
        with contextlib.suppress(NotImplementedError, AttributeError):
            backend.delete(backend.get_key_for_chord(group_id))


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


def _notes_for(args: Any, options: dict[str, Any]) -> dict[str, Any]:
    """What this call shows about its origin, beyond what is noted."""
    noted = lineage.origin.get()
    if noted.kind == "new":
        parent = lineage.find_parent()
        if parent and parent.name == lineage.CHORD_UNLOCK:
            is_retry = options.get("task_id") == parent.task_id
            return {} if is_retry else {"kind": "body", "result": args[0] if args else NO_RESULT}
        # Celery names the parent itself only when it carries a canvas on.
        if parent and options.get("parent_id") == parent.task_id:
            return {"kind": "link", "result": args[0] if args else NO_RESULT}
    elif args and noted.result is NO_RESULT and noted.kind in ("body", "errback"):
        return {"result": args[0]}
    return {}


def _single(apply_async: Method) -> Method:
    def wrapper(signature: Any, args: Any = None, *rest: Any, **options: Any) -> Any:
        notes = _notes_for(args, options | {"task_id": signature.options.get("task_id")})
        if signature.immutable and (notes or lineage.origin.get().result is not NO_RESULT):
            notes["result"] = NO_RESULT
        if not notes:
            return apply_async(signature, args, *rest, **options)
        with noting(**notes):
            return apply_async(signature, args, *rest, **options)

    return wrapper


def _compound(apply_async: Method, *, whole: bool) -> Method:
    def wrapper(signature: Any, args: Any = None, *rest: Any, **options: Any) -> Any:
        notes, given = _notes_for(args, options), signature.options | options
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
