"""The list of tenants, and one tenant."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from werkzeug.exceptions import BadRequest

from fairqueue._broker import admin, directory, listing, policies, usage
from fairqueue._broker.stats import Stats
from fairqueue._console.pages.settings import Setting, given, settings
from fairqueue._console.pages.tasks import is_known, search
from fairqueue._console.store import ROWS, SEARCH_S, Store
from fairqueue._console.visit import View, Visit
from fairqueue._console.words import tone
from fairqueue._policy import units
from fairqueue._policy.model import BUILT_IN, TenantPolicy
from fairqueue.monitoring import _why
from fairqueue.monitoring._fair_shares import fair_shares, obstacle, urgency

_LISTS = {"active": "Active now", "all": "All", "overridden": "Overridden or paused"}
# For what changes slowly, or costs a call for each row.
_SLOW_S = 10


class Row(NamedTuple):
    """One tenant, over all queues."""

    id: str
    settings: TenantPolicy
    override: admin.Override
    queued: int
    running: int
    oldest_age: float
    # None unless it is late.
    late_tone: str | None
    obstacle: str | None
    quota: usage.QuotaUsage | None


def _last_plans(store: Store) -> dict[str, TenantPolicy]:
    return store.shared("plans", lambda: policies.last_plans(store.broker), _SLOW_S)


def _row(store: Store, stats: Stats, name: str, override: admin.Override) -> Row:
    merged = store.broker.policy()._tenant(name, override.layer, _last_plans(store))
    places = [(it, it.tenants[name]) for it in stats.queues.values() if name in it.tenants]
    quota = None
    if isinstance(merged.quota, units.Quota):
        key = ("quota", name)
        quota = store.shared(key, lambda: usage.read(store.broker, name, None, None), _SLOW_S).quota
    return Row(
        name,
        merged,
        override,
        queued=sum(own.queued for _, own in places),
        running=sum(own.running for _, own in places),
        oldest_age=max((own.oldest_age for _, own in places), default=0),
        late_tone=min((tone(queue) for queue, own in places if own.late), default=None),
        obstacle=next(filter(None, (obstacle(*place) for place in places)), None),
        quota=quota,
    )


def _rows(store: Store, names: Sequence[str], stats: Stats) -> list[Row]:
    overrides = admin.read_overrides(store.broker, names)
    return [_row(store, stats, *pair) for pair in zip(names, overrides, strict=True)]


def _active(stats: Stats) -> list[str]:
    """The late, those that have a backlog, and then those that have had the most time."""
    found = [pair for queue in stats.queues.values() for pair in queue.tenants.items()]
    found.sort(key=lambda it: (*urgency(it[1]), -it[1].recent_seconds, it[0]))
    return list(dict.fromkeys(name for name, _ in found))


def _search(store: Store, text: str, cursor: str, *, overridden: bool) -> directory.Page:
    found = directory.page(store.broker, text, ROWS, cursor, SEARCH_S, overridden=overridden)
    if text and not overridden and is_known(store, text):
        # The one whose whole id was typed comes first, however far the search got.
        others = [name for name in found.tenants if name != text]
        return found._replace(tenants=others if cursor else [text, *others])
    return found


def tenants(visit: Visit) -> View:
    store, text, cursor = (
        visit.store,
        visit.query.get("q", "").strip(),
        visit.query.get("after", ""),
    )
    chosen = visit.query.get("list", "all" if text else "active")
    if chosen not in _LISTS:
        raise BadRequest(f"The list is one of {', '.join(_LISTS)}, not {chosen!r}.")
    units.parse_tenant(text)
    values: dict[str, Any] = {"lists": _LISTS, "chosen": chosen, "text": text, "cursor": None}
    if chosen == "active":
        active = _active(stats := store.stats())
        names, values["total"] = active[visit.start : visit.start + ROWS], len(active)
    else:
        names, values["cursor"] = store.shared(
            ("tenants", chosen, text, cursor),
            lambda: _search(store, text, cursor, overridden=chosen == "overridden"),
        )
        stats = store.stats_of(*names)
    values["rows"] = store.shared(("rows", *names), lambda: _rows(store, names, stats))
    return View("tenants.html", values, is_live=not text)


def _settings(
    store: Store, name: str, merged: TenantPolicy, override: TenantPolicy
) -> list[Setting]:
    policy = store.broker.policy()
    plans = _last_plans(store) | policy.plans
    plan = merged.plan if merged.plan in plans else policy._tenant(name).plan
    layers = {
        "built in": BUILT_IN,
        "defaults": policy.defaults,
        f"plan {plan}": plans.get(plan or "", TenantPolicy()),
        "policy": policy._own(name),
        "override": override,
    }
    return settings(TenantPolicy, {source: given(layer) for source, layer in layers.items()})


def _read_tenant(store: Store, name: str) -> dict[str, Any]:
    broker, stats = store.broker, store.stats()
    if not all(name in it.tenants or len(it.tenants) < ROWS for it in stats.queues.values()):
        stats = store.watch.stats(1, [name])
    places = {queue: it for queue, it in stats.queues.items() if name in it.tenants}
    (row,) = _rows(store, [name], stats)
    return {
        "tenant": row,
        "places": places,
        "reasons": {
            queue: _why.reason(store.watch, queue, it, name) for queue, it in places.items()
        },
        "shares": {
            queue: next(one for one in fair_shares(broker, queue, it) if one.tenant == name)
            for queue, it in places.items()
        },
        "usage": usage.read(broker, name, None, None),
        "is_known": bool(places) or directory.is_known(broker, name),
        "settings": _settings(store, name, row.settings, row.override.layer),
        "plans": list(broker.policy().plans),
        "keeps_usage": bool(broker.policy().keep_usage),
    }


def tenant(visit: Visit) -> View:
    units.parse_tenant(name := visit.required("id"))
    values = visit.store.shared(("tenant", name), lambda: _read_tenant(visit.store, name))
    dead = listing.Page([], None)
    if visit.store.stats().dead:
        dead = search(visit, listing.Wanted(name, state="dead"))
    return View("tenant.html", values | {"dead": dead})
