"""Checks an edit of the policy against what names its parts: tasks, and overrides in Redis."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Mapping

from redis import RedisError

from fairqueue._broker import policies
from fairqueue._broker.broker import Broker
from fairqueue._errors import LayoutError, PolicyError
from fairqueue._policy.model import Policy

logger = logging.getLogger("fairqueue")
# These are reported by the next call that needs Redis, so work ahead of it can ignore them.
_REDIS_TROUBLE = (RedisError, OSError, LayoutError, PolicyError)


class PolicyEdits:
    """Listens to one app's `PolicySource`.

    `named_resources` gives each task's resource by the task's name. Its argument is the resources
    that have been defined so far.
    """

    def __init__(
        self, broker: Broker, named_resources: Callable[[Collection[str]], Mapping[str, str]]
    ) -> None:
        self._broker, self._named_resources = broker, named_resources

    def missing_resources(self, old: Policy, new: Policy) -> list[str]:
        """A line for each task that names a resource which `new` lacks."""
        problems = []
        for task, resource in sorted(self._named_resources(old.resources).items()):
            try:
                new._resource(resource)
            except PolicyError as error:
                problems.append(f"task {task}: resource: {error}")
        return problems

    def check(self, old: Policy, new: Policy) -> None:
        if old.resources.keys() - new.resources.keys() and (
            problems := self.missing_resources(old, new)
        ):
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
