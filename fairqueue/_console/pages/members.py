"""All the members of one tenant that have work in one queue."""

from __future__ import annotations

from fairqueue._broker.members import page
from fairqueue._console.store import ROWS, SEARCH_S
from fairqueue._console.visit import View, Visit
from fairqueue._policy import units


def members(visit: Visit) -> View:
    units.parse_tenant(tenant := visit.required("tenant"))
    units.parse_member(text := visit.query.get("q", "").strip())
    store, queue, cursor = visit.store, visit.required("queue"), visit.query.get("after", "")
    found = store.shared(
        ("members", queue, tenant, text, cursor),
        lambda: page(
            store.broker, queue, tenant, text=text, rows=ROWS, cursor=cursor, seconds=SEARCH_S
        ),
    )
    values = {"tenant": tenant, "queue": queue, "text": text, **found._asdict()}
    return View("members.html", values, is_live=not text)
