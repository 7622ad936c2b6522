"""One app's view of the broker, for the commands and the exporter. It never writes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from fairqueue._broker import admin, inspector, policies, records, resource_figures, waits
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import Copy
from fairqueue._broker.resources import CopyState, read_override
from fairqueue._broker.stats import Stats, TenantStats
from fairqueue._policy.model import TenantPolicy
from fairqueue._transport.backlog import Backlog
from fairqueue._transport.server import KombuServer


class Watched(Protocol):
    """A `FairQueue`, which is above this package and so cannot be named here."""

    _broker: Broker
    _has_store: bool
    _lists: KombuServer
    _backlog: Backlog

    def _task_queues(self) -> list[str]: ...


class Watch:
    def __init__(self, fq: Watched) -> None:
        self._fq, self.broker = fq, fq._broker

    def queue_names(self) -> list[str]:
        known = admin.queue_names(self.broker)
        return sorted({*known, *self._fq._task_queues(), *self.broker.policy().queues})

    def stats(self, most: int, named: Iterable[str] = ()) -> Stats:
        queues = self._fq._task_queues()
        return inspector.inspect(self.broker, queues=queues, most=most, named=named)

    def settings(self, tenant: str) -> TenantPolicy:
        override = admin.read_override(self.broker, tenant).layer
        return self.broker.policy()._tenant(tenant, override, policies.last_plans(self.broker))

    def copies(self, tenant: str, figures: TenantStats, queue: str) -> dict[Copy, CopyState]:
        """The copies that the tenant's first tasks need, as they are for that tenant."""
        broker, known = self.broker, self.broker.policy().resources
        needed = waits.needed_copies(records.read_tenants(broker, queue, [tenant])[0])
        # The record may have changed since the figures were read, and lacks layout 1's lanes.
        needed += [Copy(wait.resource, wait.key) for wait in figures.waits if wait.resource]
        named = {copy.resource for copy in needed}
        needed += [Copy(name) for name in figures.resources if name not in named]
        return {
            copy: resource_figures.read_copy(broker, copy, tenant)._replace(
                override=read_override(broker, copy)
            )
            for copy in dict.fromkeys(needed)
            if copy.resource in known
        }

    def missing_plans(self) -> list[str]:
        """A message for each plan that overrides name, and that the policy lacks."""
        return [str(plan) for plan in policies.missing_plans(self.broker, self.broker.policy())]

    def stock_tasks(self, queues: Iterable[str]) -> dict[str, int]:
        """What producers without fairqueue sent to fair queues, and no worker has taken in."""
        policy, lists = self.broker.policy(), self._fq._lists.stock_lists
        fair = [queue for queue in queues if policy._queue(queue).enabled]
        if self._fq._has_store:
            return self._fq._backlog.count(fair)
        return {
            queue: sum(self.broker.read(*(("LLEN", key) for key in lists(queue)))[1:])
            for queue in fair
        }
