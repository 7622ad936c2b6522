"""`fq.current`: the task that this thread is running."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from redis import RedisError

from fairqueue._broker import leasing
from fairqueue._broker.broker import Broker
from fairqueue._celery import eager, lineage
from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.publishing.describing import deadline_ms
from fairqueue._celery.worker.lease import lease_id_in
from fairqueue._errors import utc_time
from fairqueue._hooks.app import running_requests
from fairqueue._policy import units
from fairqueue._policy.explain import did_you_mean

logger = logging.getLogger("fairqueue")
# On a request: what has been settled.
_SETTLED = "fairqueue_settled"


class Current:
    """Its attributes raise `RuntimeError` outside a task."""

    def __init__(self, app: Any, broker: Broker, catalogue: TaskCatalogue) -> None:
        self._app, self._broker, self._catalogue = app, broker, catalogue

    @property
    def tenant(self) -> str:
        task, request = self._running()
        if tenant := lineage.metadata_of(request).get("tenant"):
            return str(tenant)
        tenant = units.parse_tenant(eager.options_of(request).get("tenant"))
        with contextlib.suppress(Exception):
            arguments = request.args or (), request.kwargs or {}
            tenant = tenant or self._catalogue.options(task).tenant_of(*arguments)
        parent = lineage.find_parent()
        return tenant or (parent and parent.metadata.get("tenant")) or units.DEFAULT_TENANT

    @property
    def member(self) -> str | None:
        task, request = self._running()
        if metadata := lineage.metadata_of(request):
            return metadata.get("member")
        member = units.parse_member(eager.options_of(request).get("member"))
        with contextlib.suppress(Exception):
            arguments = request.args or (), request.kwargs or {}
            member = member or self._catalogue.options(task).member_of(*arguments)
        parent = lineage.find_parent()
        is_of_same_tenant = parent and parent.metadata.get("tenant") == self.tenant
        return member or (parent.metadata.get("member") if parent and is_of_same_tenant else None)

    @property
    def deadline(self) -> datetime | None:
        """The latest time at which the task could start."""
        task, request = self._running()
        at_ms = lineage.metadata_of(request).get("deadline")
        if request.is_eager:
            own = self._catalogue.options(task).deadline
            at_ms = deadline_ms(eager.options_of(request).get("deadline", own), self._broker.now())
        return utc_time(at_ms / 1000) if at_ms else None

    def settle(
        self, cost: units.Amount | None = None, tokens: float | Mapping[str, float] | None = None
    ) -> None:
        """Replaces the task's estimates with the true amounts. Each counts once for a try."""
        task, request = self._running()
        cost = None if cost is None else units.parse_cost(cost)
        amounts = {} if tokens is None else self._by_resource(task, tokens)
        given = {f"tokens of {name!r}" for name in amounts} | (set() if cost is None else {"cost"})
        settled = vars(request).setdefault(_SETTLED, set())
        if again := sorted(given & settled):
            logger.warning(
                "Task %r has settled its %s already; the first stands", task.name, again[0]
            )
        settled |= given
        lease = lease_id_in(str((request.properties or {}).get("delivery_tag")))
        if lease and given:
            try:
                leasing.settle(self._broker.of_tenant(self.tenant), lease, cost, amounts)
            except (RedisError, OSError) as error:
                # The work is done and paid for, so this must not fail it.
                logger.warning("Task %r keeps its estimates: %s", task.name, error)

    def _by_resource(self, task: Any, tokens: float | Mapping[str, float]) -> dict[str, float]:
        needs = self._catalogue.options(task).flow.resource
        names = [need.resource for need in needs]
        if not isinstance(tokens, Mapping):
            counted = [need.resource for need in needs if need.tokens] or names
            if not counted:
                raise ValueError(f"task {task.name} has no resource to settle tokens with")
            tokens = dict.fromkeys(counted, tokens)
        for name in tokens:
            if name not in names:
                hint = did_you_mean(str(name), names, "task's resources")
                raise ValueError(f"task {task.name} does not use a resource {name!r}; {hint}")
        return {name: units.parse_tokens(amount) for name, amount in tokens.items()}

    def _running(self) -> tuple[Any, Any]:
        if running := next(running_requests(), None):
            return running
        if task := self._app.current_task:  # It was called as a plain function.
            return task, task.request
        raise RuntimeError("fq.current is for use inside a task, on the thread that runs it")
