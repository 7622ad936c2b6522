"""Lists of tasks, one task, and the box that finds a task or a tenant."""

from __future__ import annotations

from typing import Any

from werkzeug.exceptions import BadRequest

from fairqueue._broker import admin, directory, finding, listing
from fairqueue._broker.asking import ShardsDownError, Survey
from fairqueue._console.store import REST, ROWS, SEARCH_REST, SEARCH_S, Store
from fairqueue._console.visit import Redirect, View, Visit, url
from fairqueue._policy.units import MAX_TENANT_BYTES
from fairqueue.monitoring._arguments import contents
from fairqueue.monitoring._outcome import Outcome, outcome


def _whole_name(name: str | None, names: list[str]) -> str | None:
    """A name such as "export" stands for "tasks.export", if for no other task."""
    longer = [one for one in names if one.endswith(f".{name}")]
    return longer[0] if name and name not in names and len(longer) == 1 else name


def search(visit: Visit, wanted: listing.Wanted, cursor: str = "") -> listing.Page:
    return visit.store.shared(
        (wanted, cursor),
        lambda: listing.page(visit.store.broker, wanted, ROWS, cursor, SEARCH_S, may_skip=True),
        rest=SEARCH_REST if visit.is_refresh else REST,
    )


def _listed(visit: Visit, template: str, state: str | None, **more: object) -> View:
    if state not in (None, *listing.STATES):
        raise BadRequest(f"The state is one of {', '.join(listing.STATES)}, not {state!r}.")
    store, query, cursor = visit.store, visit.query, visit.query.get("after", "")
    names = sorted(it for it in store.fq._app.tasks if not it.startswith("celery."))
    name = _whole_name(query.get("name"), names)
    wanted = listing.Wanted(visit.tenant(), query.get("queue"), state, name)
    page = search(visit, wanted, cursor)
    is_cut_short = bool(page.cursor) and len(page.tasks) < ROWS
    values = {
        "tasks": page.tasks,
        "cursor": page.cursor,
        "is_cut_short": is_cut_short,
        "wanted": wanted,
        "states": listing.STATES,
        "queues": store.shared("queues", store.watch.queue_names),
        "task_names": names,
    }
    # A search that goes through every task is not repeated unasked.
    return View(template, values | more, is_live=not (is_cut_short or wanted.name))


def tasks(visit: Visit) -> View:
    return _listed(visit, "tasks.html", visit.query.get("state"))


def dead(visit: Visit) -> View:
    total = sum(Survey(visit.store.broker).each(admin.count_dead))
    return _listed(visit, "dead.html", "dead", total=total)


def _arguments(store: Store, task_id: str) -> dict[str, Any]:
    if not (stored := finding.read_stored(store.broker, task_id)):
        return {}
    fields, raw = contents(store.fq._app, stored)
    # The bytes of a pickle may hold a password in a form that would not be recognised.
    return fields if raw is None else fields | {"size": f"{len(raw):,} bytes"}


def _death(store: Store, task_id: str) -> dict[str, Any] | None:
    dead = admin.read_dead(store.broker, task_id)
    return {"reason": dead.reason, "losses": dead.stored.tries} if dead else None


def _outcome(store: Store, task_id: str) -> Outcome:
    return store.shared(("outcome", task_id), lambda: outcome(store.fq._app, task_id))


def task(visit: Visit) -> View:
    store, task_id = visit.store, visit.required("id")
    found = store.shared(("task", task_id), lambda: store.fq.find(task_id))
    if not found:
        ended = _outcome(store, task_id)
        status = 200 if ended.state else 404
        return View("no_task.html", {"id": task_id, "outcome": ended}, status=status)
    arguments = None
    if visit.show_arguments:
        arguments = store.shared(("arguments", task_id), lambda: _arguments(store, task_id), 30)
    death = None
    if found.state == "dead":
        death = store.shared(("death", task_id, found.due_at), lambda: _death(store, task_id), 600)
    return View("task.html", {"task": found, "arguments": arguments, "death": death})


def is_known(store: Store, text: str) -> bool:
    """Whether a tenant has this whole id, as far as the shards that answer can say."""
    survey = Survey(store.broker)
    return bool(survey.ask(survey.broker.of_tenant(text), lambda it: directory.is_known(it, text)))


def _to_tenants(store: Store, text: str) -> Redirect | None:
    if len(text.encode(errors="surrogatepass")) > MAX_TENANT_BYTES:
        return None
    if is_known(store, text):
        return Redirect(url("tenant", id=text))
    if directory.page(store.broker, text, 1, "", SEARCH_S / 2).tenants:
        return Redirect(url("tenants", q=text))
    return None


def find(visit: Visit) -> Redirect | View:
    if not (text := visit.query.get("q", "").strip()):
        return Redirect(url("tasks"))
    try:
        if finding.find(visit.store.broker, text):
            return Redirect(url("task", id=text))
    except ShardsDownError:
        if tenants := _to_tenants(visit.store, text):
            return tenants
        raise
    if tenants := _to_tenants(visit.store, text):
        return tenants
    if (ended := _outcome(visit.store, text)).state:
        return Redirect(url("task", id=text))
    return View("no_task.html", {"id": text, "outcome": ended}, is_live=False, status=404)
