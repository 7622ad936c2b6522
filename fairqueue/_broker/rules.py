"""The policy in the form that the scripts read, stored in Redis under its digest."""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from fairqueue._broker.names import escape, escape_once, resource_set, unescape
from fairqueue._policy.fields import NEVER, UNLIMITED
from fairqueue._policy.model import (
    BUILT_IN,
    BreakerPolicy,
    Policy,
    QueuePolicy,
    ResourceOverride,
    ResourcePolicy,
    TenantPolicy,
)
from fairqueue._policy.units import DEFAULT_TENANT, Quota, Rate

# A tenant's `alert_age` of "never".
NEVER_LATE = -1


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
        elif key == "alert_age" and value is not None:
            keys[key] = NEVER_LATE if value == NEVER else ms(value)
        elif value is not None:
            keys[key] = escape(value) if key == "plan" else value != UNLIMITED and value
    return keys


def layer_from_json(stored: dict[str, Any]) -> TenantPolicy:
    keys = dict(stored)
    if keys.get("rate"):
        keys["rate"] = Rate(keys["rate"][0], keys["rate"][1] / 1000)
    if keys.get("quota"):
        keys["quota"] = Quota(*keys["quota"])
    if "alert_age" in keys:
        keys["alert_age"] = NEVER if keys["alert_age"] == NEVER_LATE else keys["alert_age"] / 1000
    if "plan" in keys:
        keys["plan"] = unescape(keys["plan"])
    layer = {key: UNLIMITED if value is False else value for key, value in keys.items()}
    return TenantPolicy.model_validate(layer)


def _kept(queue: QueuePolicy) -> dict[str, Any]:
    """`fairness/claims.lua` has the names of the reservations."""
    reserved = {f"p:{escape(plan)}": slots for plan, slots in queue.reserved_for_plans.items()}
    reserved |= {f"t:{escape(name)}": slots for name, slots in queue.reserved_for_tenants.items()}
    return {
        "headroom": queue.headroom,
        "reserved": reserved,
        "all_reserved": sum(reserved.values()),
    }


def _queue(queue: QueuePolicy) -> dict[str, Any]:
    return {
        "max_queued": queue.max_queued,
        "max_queued_bytes": queue.max_queued_bytes,
        "max_wait": queue.max_wait and ms(queue.max_wait),
        "target_wait": queue.target_wait and ms(queue.target_wait),
        "lifo": queue.order == "adaptive_lifo" or None,
        "by_cost": queue.charge == "cost" or None,
        "kept": _kept(queue) if queue._kept_slots else None,
    }


def resource_rules(keys: ResourcePolicy | ResourceOverride) -> dict[str, Any]:
    """Those that can be overridden. False is "unlimited"."""
    rules: dict[str, Any] = {
        "limit": keys.limit,
        "per_second": keys.rate,
        "tokens": keys.tokens,
        "breaker": keys.breaker,
        "max_waiting": keys.max_waiting,
        "max_pushback": keys.max_pushback and ms(keys.max_pushback),
    }
    if isinstance(keys.rate, Rate):
        rules["per_second"] = keys.rate.count / keys.rate.period_s
    if isinstance(keys.tokens, Rate):
        rules["tokens"] = [keys.tokens.count, keys.tokens.period_s * 1000]
    if breaker := BreakerPolicy() if keys.breaker is True else keys.breaker:
        times = {"window": ms(breaker.window), "cooldown": ms(breaker.cooldown)}
        rules["breaker"] = breaker.model_dump(exclude={"errors"}) | times
    return {rule: value != UNLIMITED and value for rule, value in _present(rules).items()}


def resource_to_json(resource: ResourcePolicy) -> dict[str, Any]:
    keys = resource_rules(resource) | {"slow": resource.slow and ms(resource.slow)}
    if resource.adaptive:
        keys.update(adaptive=True, limit=resource._starts_at)
        keys.update(min_limit=resource.min_limit, max_limit=resource._ceiling)
    return _present(keys)


def _present(keys: dict[str, Any]) -> dict[str, Any]:
    # cjson reads null as a value that is true.
    return {key: value for key, value in keys.items() if value is not None}


def _words(tables: Iterable[tuple[str, Any]]) -> list[str]:
    """Field, value, field, value."""
    return [
        word
        for field, table in tables
        for word in (field, json.dumps(table, separators=(",", ":")))
    ]


def _digest(words: list[str]) -> str:
    return hashlib.sha256("\n".join(words).encode()).hexdigest()[:16]


# By the id of a live policy, which is not hashable.
_tenant_rules: dict[int, tuple[list[str], str]] = {}


def tenant_rules(policy: Policy) -> tuple[list[str], str]:
    """The words for the policy's tenants, and their digest. They are slow to make, so are kept."""
    if (found := _tenant_rules.get(id(policy))) is None:
        tenants = policy.tenants | {DEFAULT_TENANT: policy._own(DEFAULT_TENANT)}
        words = _words(
            (f"t:{escape_once(name)}", layer_to_json(layer)) for name, layer in tenants.items()
        )
        found = _tenant_rules[id(policy)] = words, _digest(words)
        weakref.finalize(policy, _tenant_rules.pop, id(policy), None)
    return found


class Rules:
    def __init__(self, policy: Policy, facts: TaskFacts, shards: int = 0) -> None:
        self.policy, self.facts, self.shards = policy, facts, shards
        tables: dict[str, Any] = {
            **{f"p:{escape(name)}": layer_to_json(plan) for name, plan in policy.plans.items()},
            **{f"q:{escape(name)}": _present(_queue(q)) for name, q in policy.queues.items()},
            **{f"r:{escape(name)}": resource_to_json(r) for name, r in policy.resources.items()},
            **{
                f"r:{resource_set((), task)}": {"per_second": n}
                for task, n in facts.starts_per_second
            },
            **{f"a:{escape(name)}": True for name in facts.ack_exceptions},
            # No script reads this. With the tenants' fields, it gives the policy back.
            "source": policy.model_dump(mode="json", exclude_defaults=True, exclude={"tenants"}),
            "top": {
                "policy": policy._fingerprint,
                "lease": ms(policy.lease),
                "max_deliveries": policy.max_deliveries,
                "dry_run": policy.dry_run,
                "keep_usage": policy.keep_usage,
                "acks_late": facts.acks_late,
                "has_ack_exceptions": bool(facts.ack_exceptions),
                "has_tenants": bool(policy.tenants),
                "has_queues": bool(policy.queues),
                "resources": [escape(name) for name in policy.resources],
                "defaults": layer_to_json(policy.defaults._over(BUILT_IN)),
                "queue": _present(_queue(QueuePolicy())),
                **({"shards": shards} if shards else {}),
            },
        }
        tenant_words, tenants_digest = tenant_rules(policy)
        other_words = _words(tables.items())
        # Redis keeps each plan's latest settings. It may have these rules from before a rollback,
        # and then would not ask for them.
        self.plan_words = _words(item for item in tables.items() if item[0].startswith("p:"))
        # The numbers of the shards that have been sent those.
        self.have_plans: set[int] = set()
        # "top" is last, and marks the stored rules as complete.
        self.words = tenant_words + other_words
        self.digest = _digest([tenants_digest, *other_words]).encode()
