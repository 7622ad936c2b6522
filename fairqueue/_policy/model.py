"""The policy: frozen models, checked as a whole when they are made."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from fairqueue._errors import PolicyError
from fairqueue._policy import fields, units
from fairqueue._policy.explain import did_you_mean, explain
from fairqueue._policy.fields import UNLIMITED, Choice

Algorithm = Literal["token_bucket", "gcra", "fixed_window", "sliding_log", "sliding_counter"]
MOST_PUSHBACK_S = 3600.0


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


def _with_ids_as_text(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    try:
        tenants = {units.parse_tenant(key): keys for key, keys in value.items()}
    except TypeError as error:
        raise ValueError(str(error)) from None
    if None in tenants or len(tenants) != len(value):
        raise ValueError("each tenant needs an id of its own, and an id cannot be empty")
    return tenants


class TenantPolicy(_Section):
    """One layer of a tenant's settings. A key that is left out comes from the layer below."""

    plan: str | None = None
    """The name of a table under [plans]."""
    weight: fields.Weight | None = None
    """The tenant's share of worker time, against the other backlogged tenants'."""
    max_queued: fields.BoundOrUnlimited | None = None
    """The most tasks that the tenant may have waiting in one queue."""
    max_running: fields.CountOrUnlimited | None = None
    """The most tasks that the tenant may have running from one queue."""
    rate: fields.RateOrUnlimited | None = None
    """The cost admitted per period, across queues, such as "100/s"."""
    burst: fields.Amount | None = None
    """The cost that may pass at once; by default the rate's count."""
    algorithm: Annotated[Algorithm, Choice] | None = None
    """How the rate is counted."""
    quota: fields.QuotaOrUnlimited | None = None
    """The cost admitted per calendar hour, day or month (UTC), such as "1000/day"."""
    on_limit: Annotated[Literal["reject", "defer"], Choice] | None = None
    """Whether work past the rate or quota is refused, or accepted and started later."""
    member_max_queued: fields.BoundOrUnlimited | None = None
    """The most tasks that each of its members may have waiting in one queue."""
    member_max_running: fields.CountOrUnlimited | None = None
    """The most tasks that each of its members may have running from one queue."""
    alert_age: fields.SecondsOrNever | None = None
    """The age past which its waiting work is late, in place of the queue's, or "never"."""

    def _over(self, below: TenantPolicy) -> TenantPolicy:
        return below.model_copy(update={key: value for key, value in self if value is not None})


BUILT_IN = TenantPolicy(weight=1, max_queued=100_000, algorithm="token_bucket", on_limit="reject")


class QueuePolicy(_Section):
    """One Celery queue."""

    max_queued: fields.Bound = 1_000_000
    """The most tasks that may wait in the queue, scheduled ones included."""
    max_queued_bytes: fields.Size | None = None
    """The most bytes that waiting tasks may take, such as "512MB"."""
    max_wait: fields.Seconds | None = None
    """Expire a task that has waited this long since it was due."""
    alert_age: fields.QueueAlertAge | None = None
    """The age past which waiting work is late."""
    target_wait: fields.Seconds | None = None
    """Shed new work from a tenant whose tasks keep waiting longer than this."""
    order: Annotated[Literal["fifo", "adaptive_lifo"], Choice] = "fifo"
    """With "adaptive_lifo", a tenant with a standing queue is served newest first."""
    charge: Annotated[Literal["time", "cost"], Choice] = "time"
    """What tenants share by weight: measured worker time, or declared cost."""
    patient: bool = False
    """Give the queue a worker of its own."""
    concurrency: fields.Count | None = None
    """The slots of a patient queue's worker; 1 by default."""
    enabled: bool = True
    """False keeps the queue a stock Celery list."""
    headroom: fields.Bound = 0
    """Slots kept free for tenants that had nothing running or waiting."""
    reserved_for_plans: dict[str, fields.Bound] = Field(default_factory=dict)
    """Slots kept free for each plan's tenants together, less what they run now."""
    reserved_for_tenants: dict[str, fields.Bound] = Field(default_factory=dict)
    """Slots kept free for each tenant, less what it runs now."""

    _ids_as_text = field_validator("reserved_for_tenants", mode="before")(_with_ids_as_text)

    @model_validator(mode="after")
    def _check(self) -> QueuePolicy:
        if self.max_wait and self.alert_age and self.max_wait <= self.alert_age:
            raise ValueError(
                f"max_wait ({self.max_wait:g}s) must exceed alert_age ({self.alert_age:g}s), "
                "or tasks would expire before the alert could fire"
            )
        if self.order == "adaptive_lifo" and not self.target_wait:
            raise ValueError('order = "adaptive_lifo" needs a target_wait, such as "1s"')
        if self.concurrency and not self.patient:
            raise ValueError("concurrency sizes a patient queue's worker; add patient = true")
        if self._kept_slots and not self.enabled:
            raise ValueError("a stock list cannot keep slots; remove enabled = false")
        if self.patient and self._kept_slots >= (self.concurrency or 1):
            raise ValueError(
                f"it keeps {self._kept_slots} of its worker's {self.concurrency or 1} slots, and "
                "everyone else needs one; raise concurrency"
            )
        return self

    @cached_property
    def _kept_slots(self) -> int:
        reserved = (*self.reserved_for_plans.values(), *self.reserved_for_tenants.values())
        return self.headroom + sum(reserved)

    @property
    def _late_after_s(self) -> float:
        """`alert_age`, or else five minutes, or half of a shorter `max_wait`."""
        return self.alert_age or min(300.0, (self.max_wait or 600.0) / 2)


class BreakerPolicy(_Section):
    """A circuit breaker."""

    error_ratio: fields.Ratio = 0.5
    """The share of failed calls in the window that opens the circuit."""
    min_calls: fields.Count = 10
    """The fewest calls in the window that can open it."""
    window: fields.Seconds = 30.0
    """How far back calls count."""
    cooldown: fields.Seconds = 10.0
    """How long it stays open before a probe."""
    errors: fields.ExceptionNames | None = None
    """The exception classes that count, such as ["httpx.TransportError"]; by default all."""


def _breaker_table(value: object) -> object:
    return BreakerPolicy.model_validate(value) if isinstance(value, Mapping) else value


Breaker = Annotated[BreakerPolicy | bool, BeforeValidator(_breaker_table)]


class ResourcePolicy(_Section):
    """Something that tasks share, such as an API. Its limits hold for the fleet, for each key."""

    limit: fields.Count | None = None
    """The most holders at once; with `adaptive`, where the limit starts."""
    rate: fields.RateText | None = None
    """The most starts per period, evenly spaced."""
    tokens: fields.RateText | None = None
    """The most tokens per period, evenly paced, such as "200000/min"."""
    adaptive: Annotated[Literal["aimd", "vegas", "gradient2"], Choice] | None = None
    """The controller that moves the limit."""
    min_limit: fields.Count = 1
    """The floor of an adaptive limit."""
    max_limit: fields.Count | None = None
    """The ceiling of an adaptive limit; by default `limit`."""
    slow: fields.Seconds | None = None
    """A call that runs longer than this counts as a sign of overload."""
    breaker: Breaker = False
    """True, or a table of the breaker's keys."""
    max_waiting: fields.Bound = 1000
    """The size of the waiting room for `fq.slot` callers."""
    max_pushback: fields.Seconds = MOST_PUSHBACK_S
    """The longest that a `Pushback` pauses it, or puts a task off."""

    @model_validator(mode="after")
    def _check(self) -> ResourcePolicy:
        if not self.adaptive:
            if self.min_limit != 1 or self.max_limit or self.slow:
                raise ValueError('min_limit, max_limit and slow need adaptive, such as "aimd"')
            if not (self.limit or self.rate or self.tokens or self.breaker):
                raise ValueError(
                    "a resource needs a limit, a rate or a breaker, or tokens: limit = 8"
                )
        elif not (self.limit or self.max_limit):
            raise ValueError("adaptive needs a max_limit or a limit, such as max_limit = 64")
        elif not self.min_limit <= self._first_limit <= self._ceiling:
            raise ValueError("the limits must be in order: min_limit <= limit <= max_limit")
        return self

    @property
    def _first_limit(self) -> int:
        return self.limit or self.min_limit

    @property
    def _starts_at(self) -> int:
        """Vegas and Gradient2 begin by measuring the baseline at the floor."""
        return self._first_limit if self.adaptive == "aimd" else self.min_limit

    @property
    def _ceiling(self) -> int:
        return self.max_limit or self._first_limit


class ResourceOverride(_Section):
    """What can be set live, for a resource or for one of its keys."""

    limit: fields.CountOrUnlimited | None = None
    """The most holders at once. It takes the place of an adaptive limit."""
    rate: fields.RateOrUnlimited | None = None
    """The most starts per period."""
    tokens: fields.RateOrUnlimited | None = None
    """The most tokens per period."""
    breaker: Breaker | None = None
    """True, false, or a table of the breaker's keys."""
    max_waiting: fields.Bound | None = None
    """The size of the waiting room for `fq.slot` callers."""
    max_pushback: fields.Seconds | None = None
    """The longest that a `Pushback` pauses it."""


_ANY_QUEUE = QueuePolicy()


class Policy(_Section):
    """Weights, limits, queues and resources. It takes the keys of the TOML file."""

    lease: fields.LeaseSeconds = 30.0
    """How long a silent worker keeps its tasks."""
    max_deliveries: fields.Count = 5
    """How often a task may be lost with its worker before it is dead."""
    dry_run: bool = False
    """Count what rates and quotas would refuse, and refuse nothing."""
    fleet_rate_limits: bool = False
    """Make Celery's `rate_limit` option hold for the whole fleet."""
    require_tenant: bool = False
    """Make new work that names no tenant a `TypeError` at the call."""
    keep_usage: fields.Days = 62
    """For how many days each tenant's usage is kept; 0 turns that off."""
    defaults: TenantPolicy = TenantPolicy()
    plans: dict[str, TenantPolicy] = Field(default_factory=dict)
    tenants: dict[str, TenantPolicy] = Field(default_factory=dict)
    queues: dict[str, QueuePolicy] = Field(default_factory=dict)
    resources: dict[str, ResourcePolicy] = Field(default_factory=dict)

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise PolicyError(explain(error, Policy)) from None

    _ids_as_text = field_validator("tenants", mode="before")(_with_ids_as_text)

    @model_validator(mode="after")
    def _check(self) -> Policy:
        for name, plan in self.plans.items():
            if plan.plan:
                raise ValueError(f"plans.{name}.plan: a plan cannot have a plan; repeat its keys")
        self._check_plan("defaults.", self.defaults)
        for name, tenant in self.tenants.items():
            self._check_plan(f"tenants.{name}.", tenant)
        for name, queue in self.queues.items():
            self._check_reservations(f"queues.{name}.", queue)
        if "" in self.resources:
            raise ValueError("resources: a resource needs a name")
        return self

    def _check_plan(self, where: str, layer: TenantPolicy) -> None:
        if layer.plan is not None and layer.plan not in self.plans:
            hint = did_you_mean(layer.plan, self.plans, "plans")
            raise PolicyError(f"{where}plan: there is no [plans.{layer.plan}]; {hint}")

    def _check_reservations(self, where: str, queue: QueuePolicy) -> None:
        for plan in queue.reserved_for_plans:
            if plan not in self.plans:
                hint = did_you_mean(plan, self.plans, "plans")
                raise PolicyError(f"{where}reserved_for_plans: there is no [plans.{plan}]; {hint}")
        for tenant, slots in queue.reserved_for_tenants.items():
            most = self._tenant(tenant).max_running
            if isinstance(most, int) and most < slots:
                raise PolicyError(
                    f"{where}reserved_for_tenants: {tenant!r} could never use {slots} slots, since "
                    f"its max_running is {most}"
                )

    @cached_property
    def _keeping_queues(self) -> frozenset[str]:
        return frozenset(name for name, queue in self.queues.items() if queue._kept_slots)

    def _queue(self, name: str) -> QueuePolicy:
        return self.queues.get(name, _ANY_QUEUE)

    def _resource(self, name: str) -> ResourcePolicy:
        if name not in self.resources:
            hint = did_you_mean(name, self.resources, "resources")
            raise PolicyError(f"the policy has no [resources.{name}]; {hint}")
        return self.resources[name]

    def _own(self, tenant: str) -> TenantPolicy:
        """The tenant's own layer. `default` has no bound unless its own table gives it one."""
        own = self.tenants.get(tenant, TenantPolicy())
        if tenant != units.DEFAULT_TENANT or own.max_queued is not None:
            return own
        if own.plan and self.plans[own.plan].max_queued is not None:
            return own
        return own.model_copy(update={"max_queued": UNLIMITED})

    def _tenant(
        self,
        tenant: str,
        override: TenantPolicy | None = None,
        last_plans: Mapping[str, TenantPolicy] | None = None,
    ) -> TenantPolicy:
        """Every layer merged, for showing. The scripts merge the same layers in `rules.lua`.

        An override may name a plan that the policy no longer has. It gets that plan's settings
        from `last_plans`, or else the plan that the tenant would have with no override.
        """
        own = self._own(tenant)
        top = (override or TenantPolicy())._over(own)
        plans = {**last_plans, **self.plans} if last_plans else self.plans
        name = top.plan if top.plan in plans else own.plan or self.defaults.plan
        plan = plans.get(name or "", TenantPolicy())
        return top._over(plan._over(self.defaults._over(BUILT_IN)))

    @cached_property
    def _fingerprint(self) -> str:
        text = json.dumps(self.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:12]


def parse_override(policy: Policy, keys: Mapping[str, object]) -> TenantPolicy:
    try:
        layer = TenantPolicy.model_validate(keys)
    except ValidationError as error:
        raise PolicyError(explain(error, TenantPolicy)) from None
    policy._check_plan("", layer)
    return layer


def parse_resource_override(keys: Mapping[str, object]) -> ResourceOverride:
    # Workers act on these by themselves, and read them from their own policy.
    fixed = [key for key in keys if key in ("adaptive", "min_limit", "max_limit", "slow")]
    try:
        layer = ResourceOverride.model_validate({k: keys[k] for k in keys if k not in fixed})
    except ValidationError as error:
        raise PolicyError(explain(error, ResourceOverride)) from None
    if isinstance(layer.breaker, BreakerPolicy) and layer.breaker.errors is not None:
        fixed.append("breaker.errors")
    if fixed:
        raise PolicyError(f"{fixed[0]}: this cannot be overridden; set it in the policy file")
    return layer
