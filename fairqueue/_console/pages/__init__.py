"""Each page, by its name in the URL. A page reads only what it shows."""

from __future__ import annotations

from collections.abc import Callable

from fairqueue._console.pages import members, overview, queues, resources, system, tasks, tenants
from fairqueue._console.visit import Redirect, View, Visit

PAGES: dict[str, Callable[[Visit], View | Redirect]] = {
    "": overview.overview,
    "queues": queues.queues,
    "queue": queues.queue,
    "tenants": tenants.tenants,
    "tenant": tenants.tenant,
    "members": members.members,
    "tasks": tasks.tasks,
    "task": tasks.task,
    "dead": tasks.dead,
    "find": tasks.find,
    "resources": resources.resources,
    "resource": resources.resource,
    "workers": system.workers,
    "policy": system.policy,
    "changes": system.changes,
}
