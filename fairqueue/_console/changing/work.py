"""Pauses and purges work, and acts on single tasks."""

from __future__ import annotations

from collections.abc import Callable

from werkzeug.exceptions import BadRequest

from fairqueue._broker import admin
from fairqueue._console.changing.change import Change, Outcome, Question
from fairqueue._console.visit import Visit, url
from fairqueue._operations import UnreportedPurgeError
from fairqueue.monitoring._words import counted


def _whose(visit: Visit) -> tuple[dict[str, str | None], str]:
    """The keywords of a pause or a purge, and the same in words."""
    given = {"tenant": visit.tenant(), "queue": visit.query.get("queue")}
    if not any(given.values()):
        raise BadRequest("This address names neither a tenant nor a queue.")
    return given, " in ".join(f"{kind} {name!r}" for kind, name in given.items() if name)


def _one_of(visit: Visit) -> tuple[dict[str, str | None], str]:
    if "tenant" in visit.query and "queue" in visit.query:
        raise BadRequest("A pause is of a tenant or of a queue, and this address names both.")
    return _whose(visit)


def _pause(visit: Visit) -> Outcome:
    given, subject = _one_of(visit)
    visit.store.fq.pause(**given)
    return Outcome(f"Paused {subject}.")


def _resume(visit: Visit) -> Outcome:
    given, subject = _one_of(visit)
    visit.store.fq.resume(**given)
    return Outcome(f"Resumed {subject}.")


def _ask_purge(visit: Visit) -> Question:
    (given, subject), store = _whose(visit), visit.store
    queues = [given["queue"]] if given["queue"] else store.watch.queue_names()
    count = sum(admin.count_waiting(store.broker, queue, given["tenant"]) for queue in queues)
    if not count:
        return Question("There is nothing to purge", f"No task of {subject} is waiting.", None)
    return Question(
        f"Purge {counted(count, 'waiting task')} of {subject}?",
        "They are revoked and never run, along with any that arrive before you confirm. Running "
        "tasks finish. This cannot be undone.",
        f"Purge {counted(count, 'task')}",
    )


def _purge(visit: Visit) -> Outcome:
    given, subject = _whose(visit)
    try:
        count = visit.store.fq.purge(**given)
    except UnreportedPurgeError as error:
        return Outcome(f"Purged {subject}. {error}")
    return Outcome(f"Purged {counted(count, 'task')} of {subject}.", is_done=bool(count))


def _task(visit: Visit) -> tuple[str, str]:
    """The task's id, and words that name it."""
    found = visit.store.fq.find(task_id := visit.required("id"))
    return task_id, f"task {task_id!r}" + (
        f" ({found.name}, of tenant {found.tenant!r})" if found else ""
    )


def _asking(verb: str, states: tuple[str, ...], detail: str) -> Callable[[Visit], Question]:
    def ask(visit: Visit) -> Question:
        found = visit.store.fq.find(visit.required("id"))
        if not found or found.state not in states:
            return Question(f"There is nothing to {verb.lower()}", _state_now(visit), None)
        what = f"Task {found.id!r} is {found.name}, of tenant {found.tenant!r}."
        return Question(f"{verb} 1 task?", f"{what} {detail}", f"{verb} 1 task")

    return ask


def _state_now(visit: Visit) -> str:
    if found := visit.store.fq.find(task_id := visit.required("id")):
        return f"Task {task_id!r} is {found.state}."
    return f"The store no longer has task {task_id!r}."


def _on_task(call: str, done: str, its_list: str | None = None) -> Callable[[Visit], Outcome]:
    """`its_list` is where to go from the task's own page, if the task is gone afterwards."""

    def make(visit: Visit) -> Outcome:
        task_id, subject = _task(visit)
        if not getattr(visit.store.fq, call)(task_id):
            return Outcome(f"Nothing was {done.lower()}. {_state_now(visit)}", is_done=False)
        is_from_its_page = visit.query.get("back", "").startswith("./task?")
        return Outcome(f"{done} {subject}.", then=its_list if is_from_its_page else None)

    return make


def _dead_ids(visit: Visit) -> list[str]:
    """Those that had died when the question was asked."""
    until = visit.required("until")
    if not (until.isascii() and until.isdigit()):
        raise BadRequest(f"until is a time in milliseconds, not {until!r}.")
    return admin.dead_ids(visit.store.broker, int(until))


def _asking_of_dead(verb: str, detail: str) -> Callable[[Visit], Question]:
    def ask(visit: Visit) -> Question:
        now_ms = round(visit.now * 1000)
        if not (count := admin.count_dead(visit.store.broker, now_ms)):
            return Question(f"There is nothing to {verb.lower()}", "No task is dead.", None)
        title = f"{verb} {counted(count, 'dead task')}?"
        return Question(title, detail, f"{verb} {counted(count, 'task')}", now_ms)

    return ask


def _on_dead(call: str, done: str) -> Callable[[Visit], Outcome]:
    def make(visit: Visit) -> Outcome:
        count = sum(map(getattr(visit.store.fq, call), _dead_ids(visit)))
        return Outcome(f"{done} {counted(count, 'dead task')}.", bool(count), url("dead"))

    return make


_ask_cancel = _asking(
    "Cancel",
    ("queued", "held", "scheduled"),
    "It is revoked and never runs. This cannot be undone.",
)
_ask_drop = _asking("Drop", ("dead",), "It is deleted with its arguments. This cannot be undone.")
_ask_retry_all = _asking_of_dead(
    "Retry", "Each is queued again under its own id. A task that killed its worker may do so again."
)
_ask_drop_all = _asking_of_dead(
    "Drop", "They are deleted with their arguments. This cannot be undone."
)
CHANGES = {
    "pause": Change(_pause),
    "resume": Change(_resume),
    "purge": Change(_purge, _ask_purge),
    "bump": Change(_on_task("bump", "Bumped")),
    "cancel": Change(_on_task("cancel", "Cancelled", url("tasks")), _ask_cancel),
    "retry": Change(_on_task("retry_dead", "Retried", url("dead"))),
    "drop": Change(_on_task("drop_dead", "Dropped", url("dead")), _ask_drop),
    "retry-all": Change(_on_dead("retry_dead", "Retried"), _ask_retry_all),
    "drop-all": Change(_on_dead("drop_dead", "Dropped"), _ask_drop_all),
}
