"""How a task that has left the store ended, as the app's result backend has it."""

from __future__ import annotations

from typing import Any, NamedTuple

from celery import states

from fairqueue.monitoring._arguments import is_plain_data

# The first hands a result out only once, and the second always pickles.
_UNREADABLE = ("celery.backends.rpc", "celery.backends.database")
_ENDED = "It has ended, or was never sent to a fair queue."


class Outcome(NamedTuple):
    """`state` is "succeeded", "failed", "expired" or "revoked", or None if that is not known."""

    state: str | None
    message: str
    # A failure's own text, which may hold private data.
    error: str | None = None


def _is_readable(backend: Any) -> bool:
    modules = {kind.__module__ for kind in type(backend).__mro__}
    return modules.isdisjoint(_UNREADABLE) and is_plain_data(backend.content_type)


def _told(meta: dict[str, Any]) -> Outcome:
    state, result = meta["status"], meta.get("result")
    if state == states.SUCCESS:
        return Outcome("succeeded", "It succeeded.")
    if state == states.FAILURE:
        return Outcome("failed", f"It failed with {type(result).__name__}.", str(result))
    if state != states.REVOKED:
        return Outcome(None, f"{_ENDED} The result backend has no outcome for it.")
    if str(result) == "expired":
        return Outcome("expired", "It expired: its deadline passed before it could start.")
    return Outcome("revoked", "It was cancelled, purged or revoked.")


def outcome(app: Any, task_id: str) -> Outcome:
    """Nothing is unpickled, and no result is taken from the caller that waits for it."""
    try:
        if not app.conf.result_backend:
            return Outcome(None, f"{_ENDED} The app has no result backend to say which.")
        if not _is_readable(app.backend):
            return Outcome(None, f"{_ENDED} Ask the result backend from your own code.")
        return _told(app.backend.get_task_meta(task_id, cache=False))
    except Exception as error:  # Each backend has its own, and their text may hold a login.
        return Outcome(None, f"{_ENDED} The result backend failed with {type(error).__name__}.")
