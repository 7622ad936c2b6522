"""The policy in the form that the scripts read, stored in Redis under its digest."""

from __future__ import annotations

import hashlib
import json
from typing import Any, NamedTuple

from fairqueue._broker.names import escape, escape_once, resource_set
from fairqueue._policy.fields import UNLIMITED
from fairqueue._policy.model import (
    BUILT_IN,
    BreakerPolicy,
    Policy,
    QueuePolicy,
    ResourcePolicy,
    TenantPolicy,
)
from fairqueue._policy.units import DEFAULT_TENANT, Quota, Rate


class TaskFacts(NamedTuple):
    """What a worker knows from its tasks' own options."""

    acks_late: bool = False
    ack_exceptions: tuple[str, ...] = ()
    starts_per_second: tuple[tuple[str, float], ...] = ()


def ms(seconds: float) -> int:
    return round(seconds * 1000)


def layer_to_json(layer: TenantPolicy) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, value in layer:
        if isinstance(value, Rate):
            keys[key] = [value.count, value.period_s * 1000]
        elif isinstance(value, Quota):
            keys[key] = [value.count, value.period]
        elif value is not None:
            keys[key] = escape(value) if key == "plan" else value != UNLIMITED and value
    return keys


def _queue(queue: QueuePolicy) -> dict[str, Any]:
    return {
        "max_queued": queue.max_queued,
        "max_queued_bytes": queue.max_queued_bytes,
        "max_wait": queue.max_wait and ms(queue.max_wait),
        "target_wait": queue.target_wait and ms(queue.target_wait),
        "lifo": queue.order == "adaptive_lifo" or None,
        "by_cost": queue.charge == "cost" or None,
    }


def _resource(resource: ResourcePolicy) -> dict[str, Any]:
    breaker = BreakerPolicy() if resource.breaker is True else resource.breaker
    keys: dict[str, Any] = {
        "limit": resource.limit,
        "per_second": resource.rate and resource.rate.count / resource.rate.period_s,
        "max_waiting": resource.max_waiting,
        "slow": resource.slow and ms(resource.slow),
    }
    if resource.adaptive:
        keys.update(adaptive=True, limit=resource._starts_at)
        keys.update(min_limit=resource.min_limit, max_limit=resource._ceiling)
    if breaker:
        times = {"window": ms(breaker.window), "cooldown": ms(breaker.cooldown)}
        keys["breaker"] = breaker.model_dump() | times
    return keys


def _present(keys: dict[str, Any]) -> dict[str, Any]:
    # cjson reads null as a value that is true.
    return {key: value for key, value in keys.items() if value is not None}


class Rules:
    def __init__(self, policy: Policy, facts: TaskFacts) -> None:
        self.policy, self.facts = policy, facts
        tenants = {DEFAULT_TENANT: policy._own(DEFAULT_TENANT)}
        tables: dict[str, Any] = {
            **{
                f"t:{escape_once(name)}": layer_to_json(layer)
                for name, layer in (policy.tenants | tenants).items()
            },
            **{f"p:{escape(name)}": layer_to_json(plan) for name, plan in policy.plans.items()},
            **{f"q:{escape(name)}": _present(_queue(q)) for name, q in policy.queues.items()},
            **{f"r:{escape(name)}": _present(_resource(r)) for name, r in policy.resources.items()},
            **{
                f"r:{resource_set(None, task)}": {"per_second": n}
                for task, n in facts.starts_per_second
            },
            **{f"a:{escape(name)}": True for name in facts.ack_exceptions},
            "top": {
                "policy": policy._fingerprint,
                "lease": ms(policy.lease),
                "max_deliveries": policy.max_deliveries,
                "dry_run": policy.dry_run,
                "acks_late": facts.acks_late,
                "has_ack_exceptions": bool(facts.ack_exceptions),
                "has_tenants": bool(policy.tenants),
                "has_queues": bool(policy.queues),
                "resources": [escape(name) for name in policy.resources],
                "defaults": layer_to_json(policy.defaults._over(BUILT_IN)),
                "queue": _present(_queue(QueuePolicy())),
            },
        }
        # Field, value, field, value; "top" is last.
        self.words = [
            word
            for field, table in tables.items()
            for word in (field, json.dumps(table, separators=(",", ":")))
        ]
        self.digest = hashlib.sha256("\n".join(self.words).encode()).hexdigest()[:16].encode()
