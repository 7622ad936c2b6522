"""The workers, the policy in force, and the log of changes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from fairqueue._broker import changes as log
from fairqueue._broker import workers as live_workers
from fairqueue._console.store import ROWS
from fairqueue._console.visit import View, Visit
from fairqueue._policy.model import BUILT_IN
from fairqueue.monitoring._kept import misfits

_TABLES = ("plans", "queues", "resources", "tenants")


def workers(visit: Visit) -> View:
    store, stats, start = visit.store, visit.store.stats(), visit.start
    values = {
        "workers": store.shared(
            ("workers", start), lambda: live_workers.read(store.broker, start, ROWS)
        ),
        "stats": stats,
        "fingerprint": store.broker.policy()._fingerprint,
        "misfits": misfits(stats),
    }
    return View("workers.html", values)


def _page_of(table: Mapping[str, BaseModel], start: int) -> dict[str, dict[str, Any]]:
    page = itertools.islice(table.items(), start, start + ROWS)
    return {name: it.model_dump(mode="json", exclude_defaults=True) for name, it in page}


def policy(visit: Visit) -> View:
    found, source = visit.store.broker.policy(), visit.store.fq._source
    starts = {name: visit.start * (visit.query.get("table") == name) for name in _TABLES}
    values = {
        "policy": found,
        "fingerprint": found._fingerprint,
        "file": source.path and source.path.name,
        "error": source.error and str(source.error),
        "users": visit.store.stats().policies,
        "top": found.model_dump(mode="json", exclude={"defaults", *_TABLES}),
        "defaults": found.defaults._over(BUILT_IN).model_dump(mode="json", exclude_none=True),
        "tables": {name: _page_of(getattr(found, name), starts[name]) for name in _TABLES},
        "starts": starts,
    }
    return View("policy.html", values)


def changes(visit: Visit) -> View:
    store, start = visit.store, visit.start
    found = store.shared(("changes", start), lambda: log.read(store.broker, start + ROWS + 1))
    values = {"changes": found[start : start + ROWS], "total": len(found), "kept": log.KEPT}
    return View("changes.html", values)
