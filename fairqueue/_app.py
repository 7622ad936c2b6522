"""`FairQueue`, which wires the parts into a Celery app."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from datetime import date
from functools import cached_property
from typing import Any, Literal, ParamSpec, TypeVar, get_args, overload

from celery import signals

from fairqueue._broker import admin, inspector, resources, usage
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Client
from fairqueue._broker.edits import PolicyEdits
from fairqueue._broker.limits import Meter
from fairqueue._broker.names import Copy
from fairqueue._broker.stats import Stats
from fairqueue._broker.usage import Usage
from fairqueue._celery.current import Current
from fairqueue._celery.fan_out.run import Run, open_run
from fairqueue._celery.fan_out.start import start_run
from fairqueue._celery.flow import KeyFrom, Resources, Use, check_use
from fairqueue._celery.options import (
    Deadline,
    Refundable,
    TaskCatalogue,
    parse_options,
    warn_of_near_misses,
)
from fairqueue._celery.publishing.publisher import Publisher
from fairqueue._celery.publishing.revoking import store_revokes
from fairqueue._celery.typed import BoundTaskDecorator, FairTask, TaskDecorator
from fairqueue._celery.worker.adoption import Adoption
from fairqueue._celery.worker.broker_intake import BrokerIntake
from fairqueue._celery.worker.intake import Intake, ListIntake
from fairqueue._celery.worker.step import add_to_workers
from fairqueue._celery.worker.stock_reader import StockReader
from fairqueue._errors import PolicyError
from fairqueue._hooks.check import check_celery
from fairqueue._limits.limiter import Limiter, OnError
from fairqueue._limits.slots import Slot, SlotKeeper
from fairqueue._operations import Operations, tenant_id
from fairqueue._policy import units
from fairqueue._policy.model import Algorithm, parse_override, parse_resource_override
from fairqueue._policy.source import PolicyLike, PolicySource
from fairqueue._transport.backlog import Backlog
from fairqueue._transport.connections import MarkedConnections
from fairqueue._transport.server import KombuServer
from fairqueue._transport.store import open_store
from fairqueue._transport.store_connections import StoreConnections

P = ParamSpec("P")
R = TypeVar("R")
# A slow store is worse than a dead one.
_LIMITER_TIMEOUT_S = 0.25


class FairQueue(Operations):
    """Makes a Celery app fair. The policy is a TOML file's path, a dict, a `Policy` or nothing.

    `store` is the URL of the Redis that keeps the fair queues, if that is not Celery's broker.
    """

    def __init__(self, app: Any, policy: PolicyLike = None, *, store: str | None = None) -> None:
        if not hasattr(app, "send_task"):
            raise TypeError(f"FairQueue takes a Celery app first, not {type(app).__name__}")
        if attached(app):
            raise PolicyError("this Celery app has a FairQueue already; import that one")
        check_celery()
        self._app = app
        # The commands set this, since they are run to reach the store.
        self._ignores_eager_mode = False
        self._source = PolicySource(policy)
        self._has_store = store is not None
        # Stock Celery's lists, if the broker is a Redis.
        self._lists = KombuServer(app.connection_for_write)
        self._server = open_store(store) if self._has_store else self._lists
        self._broker = Broker(Client(self._server, patient=True), self._source.current)
        self._catalogue = TaskCatalogue(app, self._broker.policy)
        self._connections = (StoreConnections if self._has_store else MarkedConnections)(
            app, self._broker
        )
        self._reader = StockReader(app, self._broker, self._catalogue)
        self._adoption = Adoption(app, self._broker, self._lists, self._reader)
        self._backlog = Backlog(app)
        self.current = Current(app, self._broker, self._catalogue)
        self._keeper = SlotKeeper(self._broker)
        self._publisher = Publisher(self._connections, self._catalogue)
        store_revokes(self._connections)
        add_to_workers(self._connections, self._catalogue, self._intake_for)
        self._edits = PolicyEdits(self._broker, self._catalogue.resource_problems)
        self._source.listener = self._edits
        signals.worker_ready.connect(self._on_worker_ready, dispatch_uid=f"fairqueue-{id(self)}")
        app.fairqueue = self

    @overload
    def task(self, function: Callable[P, R], /) -> FairTask[P, R]: ...

    @overload
    def task(self, *, bind: Literal[True], **options: Any) -> BoundTaskDecorator: ...

    @overload
    def task(
        self,
        *,
        tenant_from: str | Callable[..., units.TenantId | None] | None = ...,
        tenant: units.TenantId | None = ...,
        member_from: str | Callable[..., units.TenantId | None] | None = ...,
        cost: units.Amount | Callable[..., units.Amount] = ...,
        refund_on: Refundable | Iterable[Refundable] = ...,
        charge_retries: bool = ...,
        deadline: Deadline | None = ...,
        resource: Resources | None = ...,
        ordered_by: KeyFrom | None = ...,
        unique_by: KeyFrom | bool | None = ...,
        debounce: units.Duration | None = ...,
        max_debounce: units.Duration | None = ...,
        importance: units.Importance = ...,
        retry_budget: float | str | None = ...,
        bind: Literal[False] = ...,
        **options: Any,
    ) -> TaskDecorator: ...

    def task(self, *function: Callable[..., Any], **options: Any) -> Any:
        """`app.task`, with fairqueue's keywords checked at once."""

        def decorate(function: Callable[..., Any]) -> Any:
            signature = inspect.signature(function)
            if options.get("bind"):
                signature = signature.replace(parameters=list(signature.parameters.values())[1:])
            # A command that tolerates a broken policy reports missing resources by itself.
            checked = options | {"resource": None} if self._source.is_tolerant else options
            parse_options(function.__name__, signature, checked, self._broker.policy())
            warn_of_near_misses(function.__name__, options)
            return self._app.task(**options)(function)

        return decorate(*function) if function else decorate

    def fan_out(
        self,
        signatures: Iterable[Any],
        *,
        width: int = 8,
        timeout: units.Duration | None = "30s",
        barrier: bool = False,
        deadline: Deadline | None = None,
        then: Any = None,
    ) -> Run:
        """Runs the tasks `width` at a time. Each one's `timeout` starts when it gets its slots."""
        return start_run(
            self._app,
            self._broker,
            signatures,
            width=width,
            timeout=timeout,
            barrier=barrier,
            deadline=deadline,
            then=then,
        )

    def fan_out_result(self, run_id: str) -> Run:
        """The fan-out with this id, from any process."""
        return open_run(self._app, self._broker, run_id)

    def slot(
        self,
        resource: str,
        *,
        key: units.Key | None = None,
        tokens: float | None = None,
        timeout: units.Duration | None = None,
    ) -> Slot:
        """Holds a slot of the resource, or of one key's copy, for a `with` or an `async with`."""
        if not isinstance(resource, str):
            raise TypeError(
                f'fq.slot takes a resource\'s name, as in fq.slot("llm", key=..., tokens=...), '
                f"not {resource!r}"
            )
        check_use(self._broker.policy(), Use(resource, tokens=tokens))
        copy, amount = (
            self._copy(resource, key),
            0 if tokens is None else units.parse_tokens(tokens),
        )
        timeout_s = None if timeout is None else units.parse_duration(timeout)
        return Slot(None if self._is_eager() else self._keeper, copy, amount, timeout_s)

    def limiter(
        self,
        name: str,
        *,
        rate: str,
        burst: float | None = None,
        algorithm: Algorithm = "token_bucket",
        on_error: OnError = "open",
        replicas: int = 1,
    ) -> Limiter:
        """A fleet-wide limit for each key. With `on_error="local"`, `replicas` share it."""
        keys = {"rate": rate, "burst": burst, "algorithm": algorithm}
        limit = parse_override(self._broker.policy(), keys)
        if not isinstance(limit.rate, units.Rate) or not limit.algorithm:
            raise PolicyError('a limiter needs a rate, such as "100/s", and an algorithm')
        if on_error not in get_args(OnError):
            raise PolicyError(f"on_error: {on_error!r} is not 'open', 'closed' or 'local'")
        if not isinstance(replicas, int) or replicas < 1:
            raise PolicyError(f"replicas: {replicas!r} is not a whole number, 1 or more")
        is_bucket = limit.algorithm in ("token_bucket", "gcra")
        most = limit.burst if is_bucket and limit.burst else limit.rate.count
        meter = Meter(name, limit.algorithm, limit.rate, most)
        return Limiter(self._quick_broker, meter, on_error, replicas, self._is_eager)

    def stats(self) -> Stats:
        """The state of every queue and resource, with up to 1,000 tenants for each queue."""
        return inspector.inspect(self._broker, queues=self._task_queues())

    def usage(
        self, tenant: units.TenantId, since: date | None = None, until: date | None = None
    ) -> Usage:
        """What the tenant has left now, and has used on those UTC days: by default, this month."""
        if self._is_eager():
            return usage.of_unused(self._broker.policy(), tenant_id(tenant), since, until)
        self._publisher.refusals.flush()
        return usage.read(self._broker, tenant_id(tenant), since, until)

    def refund(self, tenant: units.TenantId, cost: units.Amount) -> None:
        """Gives the tenant that much quota back, and takes it off today's cost."""
        name, amount = tenant_id(tenant), units.parse_cost(cost)
        if not self._is_eager():
            usage.refund(self._broker, name, amount)
        self._publisher.refusals.clear()

    def set_tenant(self, tenant: units.TenantId, **keys: Any) -> None:
        """Overrides the tenant's keys for the whole fleet. `None` removes one key's override."""
        layer = parse_override(self._broker.policy(), keys)
        unset = [key for key, value in keys.items() if value is None]
        name = tenant_id(tenant)
        if not self._is_eager():
            admin.set_override(self._broker, name, layer, unset)
        self._publisher.refusals.clear()

    def reset_tenant(self, tenant: units.TenantId) -> None:
        """Returns the tenant to what the policy says."""
        name = tenant_id(tenant)
        if not self._is_eager():
            admin.reset_override(self._broker, name)
        self._publisher.refusals.clear()

    def set_resource(self, name: str, key: units.Key | None = None, **keys: Any) -> None:
        """Overrides the resource's keys, or those of one key's copy. `None` removes an override."""
        copy, layer = self._copy_to_change(name, key), parse_resource_override(keys)
        if not self._is_eager():
            unset = [one for one, value in keys.items() if value is None]
            resources.set_override(self._broker, copy, layer, unset)

    def reset_resource(self, name: str, key: units.Key | None = None) -> None:
        """Removes that override, and clears any pushback, slowed rate and open breaker."""
        copy = self._copy_to_change(name, key)
        if not self._is_eager():
            resources.reset(self._broker, copy)

    def _copy(self, resource: str, key: units.Key | None) -> Copy:
        self._broker.policy()._resource(resource)
        return Copy(resource, units.parse_key(key))

    def _copy_to_change(self, resource: str, key: units.Key | None) -> Copy:
        copy = self._copy(resource, key)
        # An empty variable must not widen a change to the whole resource.
        if key is not None and not copy.key:
            raise ValueError("a key cannot be empty; leave it out for the whole resource")
        return copy

    def _is_eager(self) -> bool:
        """Then nothing is limited, and Redis is not needed."""
        return bool(self._app.conf.task_always_eager) and not self._ignores_eager_mode

    def _intake_for(self, consumer: Any) -> Intake:
        if self._has_store:
            return BrokerIntake(consumer, self._broker, self._reader)
        return ListIntake(consumer, self._broker, self._adoption)

    def _on_worker_ready(self, sender: Any, **_: object) -> None:
        if sender.app is self._app:
            self._edits.log_missing_plans()

    def _task_queues(self) -> list[str]:
        queues = self._app.amqp.queues
        return [name for name, queue in queues.items() if queue.exchange.type != "fanout"]

    @cached_property
    def _quick_broker(self) -> Broker:
        return self._broker.with_timeout(_LIMITER_TIMEOUT_S)


def attached(app: Any) -> FairQueue | None:
    return getattr(app, "fairqueue", None)
