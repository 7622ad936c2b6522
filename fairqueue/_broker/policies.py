"""What Redis knows of policies: the one that the fleet runs, and plans that are gone."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from fairqueue._broker import records
from fairqueue._broker.asking import Survey
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import unescape
from fairqueue._broker.rules import layer_from_json, tenant_rules
from fairqueue._broker.upgrade import figures as old_figures
from fairqueue._policy.background import compute
from fairqueue._policy.model import Policy, TenantPolicy

_PAGE = 500
_NAMED_TENANTS = 3


def _scan(broker: Broker, key: str) -> Iterator[tuple[bytes, bytes]]:
    """A hash's fields and values. One may come twice."""
    cursor = b"0"
    while True:
        _, (cursor, page) = broker.read(("HSCAN", key, cursor, "COUNT", _PAGE))
        yield from zip(page[::2], page[1::2], strict=True)
        if cursor == b"0":
            return


def store_ahead(broker: Broker, policy: Policy) -> None:
    """Gives Redis the rules of a policy that the broker is about to use."""
    compute(lambda: tenant_rules(policy))
    ahead = Broker(broker.client, lambda: policy, broker.clock)
    ahead.facts = broker.facts
    Survey(ahead).each(lambda shard: shard.run("has_rules"))


def _fingerprints_in_use(survey: Survey) -> Iterator[str]:
    """Those of the workers, the last heard from first, and then those of each queue's producer."""
    workers = survey.first(lambda shard: shard.read(("ZREVRANGE", shard.keys.workers, 0, -1))[1])
    yield from (json.loads(worker)["policy"] for worker in workers or ())
    queues = [records.survey_queue(survey, name) for name in records.queue_names(survey.broker)]
    queues.sort(key=lambda queue: -queue["produced_at"])
    yield from (queue["producer_policy"] for queue in queues if queue["producer_policy"])


def _stored_rules(fingerprint: str, shard: Broker) -> dict[bytes, bytes] | None:
    if digest := shard.read(("HGET", shard.keys.rules_by_policy, fingerprint))[1]:
        key: str | None = shard.keys.rules(digest.decode())
    else:
        key = old_figures.rules_key(shard, fingerprint)
    fields = dict(_scan(shard, key)) if key else {}
    return fields if b"source" in fields else None


def running_policy(broker: Broker) -> Policy | None:
    """The policy that the fleet uses, rebuilt from its stored rules, if Redis has them."""
    survey = Survey(broker)
    for fingerprint in _fingerprints_in_use(survey):
        if not (fields := survey.first(partial(_stored_rules, fingerprint))):
            continue
        try:
            tenants = {
                unescape(field[2:]): layer_from_json(json.loads(value))
                for field, value in fields.items()
                if field.startswith(b"t:")
            }
            policy = Policy(**json.loads(fields[b"source"]), tenants=tenants)
        except ValueError:
            continue  # A newer release wrote it.
        # The stored rules spell out tenant `default`, which would change the fingerprint.
        vars(policy)["_fingerprint"] = fingerprint
        return policy
    return None


def last_plans(broker: Broker) -> dict[str, TenantPolicy]:
    """The latest settings of every plan that any policy has had."""
    metas = Survey(broker).each(lambda shard: list(_scan(shard, shard.keys.meta)))
    return {
        unescape(field.removeprefix(b"plan:")): layer_from_json(json.loads(value))
        for field, value in dict(itertools.chain(*metas)).items()
        if field.startswith(b"plan:")
    }


class MissingPlan(NamedTuple):
    """A plan that overrides name, and that the policy does not have."""

    name: str
    tenants: list[str]
    has_last_settings: bool

    def __str__(self) -> str:
        named = ", ".join(map(repr, self.tenants[:_NAMED_TENANTS]))
        if more := self.tenants[_NAMED_TENANTS:]:
            named += f" and {len(more):,} more"
        meanwhile = (
            "That plan's last settings apply"
            if self.has_last_settings
            else "The plan that the policy gives them applies"
        )
        return (
            f"The policy has no [plans.{self.name}], but overrides name it for {named}. "
            f"{meanwhile} until you restore the plan, or run "
            "`fairqueue tenant set TENANT plan=NAME`."
        )


def missing_plans(broker: Broker, policy: Policy) -> list[MissingPlan]:
    """It reads every override, so it is not for a call that is made often."""
    tenants: dict[str, set[str]] = defaultdict(set)

    def look_on(shard: Broker) -> None:
        for tenant, stored in _scan(shard, shard.keys.overrides):
            plan = json.loads(stored).get("plan")
            if plan is not None and unescape(plan) not in policy.plans:
                tenants[unescape(plan)].add(unescape(tenant))

    Survey(broker).each(look_on)
    known = last_plans(broker) if tenants else {}
    return [MissingPlan(name, sorted(tenants[name]), name in known) for name in sorted(tenants)]
