"""Checks an edit of the policy against what names its parts: tasks, and overrides in Redis."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Collection

from redis import RedisError

from fairqueue._broker import policies
from fairqueue._broker.broker import Broker
from fairqueue._errors import LayoutError, PolicyError
from fairqueue._policy.model import Policy

logger = logging.getLogger("fairqueue")
# These are reported by the next call that needs Redis, so work ahead of it can ignore them.
_REDIS_TROUBLE = (RedisError, OSError, LayoutError, PolicyError)


def _offered_by(policy: Policy) -> set[tuple[str, bool]]:
    """What tasks may rely on: each resource, and its tokens."""
    items = policy.resources.items()
    return {(name, has_tokens) for name, one in items for has_tokens in (False, bool(one.tokens))}


class PolicyEdits:
    """Listens to one app's `PolicySource`.

    `resource_problems` has a line for each task's resource that would not work under a policy.
    Its first argument is the resources that have been defined so far.
    """

    def __init__(
        self, broker: Broker, resource_problems: Callable[[Collection[str], Policy], list[str]]
    ) -> None:
        self._broker, self._resource_problems = broker, resource_problems

    def missing_resources(self, old: Policy, new: Policy) -> list[str]:
        return self._resource_problems(old.resources, new)

    def check(self, old: Policy, new: Policy) -> None:
        if _offered_by(old) - _offered_by(new) and (problems := self.missing_resources(old, new)):
            raise PolicyError("\n".join(problems))

    def prepare(self, new: Policy) -> None:
        with contextlib.suppress(*_REDIS_TROUBLE):
            policies.store_ahead(self._broker, new)

    def changed(self, old: Policy, new: Policy) -> None:
        if old.plans.keys() - new.plans.keys():
            self.log_missing_plans()

    def log_missing_plans(self) -> None:
        """Does so from a thread, since there may be many overrides to read."""

        def log() -> None:
            with contextlib.suppress(*_REDIS_TROUBLE):
                for missing in policies.missing_plans(self._broker, self._broker.policy()):
                    logger.warning("%s", missing)

        threading.Thread(target=log, name="fairqueue-plans", daemon=True).start()
