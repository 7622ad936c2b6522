"""Runs the scripts, under one process's rules and clock."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from redis import exceptions

from fairqueue._broker import calling
from fairqueue._broker.client import UNREACHABLE, Argument, Client
from fairqueue._broker.names import Keys
from fairqueue._broker.rules import Rules, TaskFacts
from fairqueue._broker.scripts import ACCESS, NEED_NO_RULES, Access
from fairqueue._broker.sharding import shard_of
from fairqueue._errors import LayoutError
from fairqueue._policy.model import Policy

LAYOUT = 2
# Seconds since the epoch. With one given, the scripts use it in place of Redis's own clock.
Clock = Callable[[], float]


class Broker:
    """A single Redis is its own one shard. On a Cluster, only a shard runs scripts."""

    # Among the shards.
    number = 0

    def __init__(
        self, client: Client, policy: Callable[[], Policy], clock: Clock | None = None
    ) -> None:
        self.client = client
        self.policy = policy
        self.clock = clock
        self.facts = TaskFacts()
        self._rules: Rules | None = None
        self._shards: list[Broker] = []

    @property
    def keys(self) -> Keys:
        return self.client.server.keys()

    @property
    def is_sharded(self) -> bool:
        return bool(self.whole.client.shards)

    @property
    def whole(self) -> Broker:
        """For a shard, the broker that has them all."""
        return self

    @property
    def shards(self) -> list[Broker]:
        """Those that this stands for. A shard stands for itself alone."""
        if not (clients := self.client.shards):
            return [self]
        if not self._shards or self._shards[0].client is not clients[0]:
            self._shards = [_Shard(client, self, number) for number, client in enumerate(clients)]
        return self._shards

    def home_of(self, name: str) -> Broker:
        """The shard for a name that belongs to no tenant, such as a resource's copy."""
        whole = self.whole
        return whole.shards[shard_of(name, count)] if (count := len(whole.client.shards)) else self

    of_tenant = home_of

    def ping(self) -> None:
        """Raises unless the store answers: on a Cluster, some shard."""
        *others, last = self.shards
        for shard in others:
            with contextlib.suppress(*UNREACHABLE):
                shard.client.command("EXISTS", shard.keys.meta)
                return
        last.client.command("PING")

    def now(self) -> float:
        """This process's time. Scripts shift what is derived from it onto Redis's clock."""
        return self.clock() if self.clock else time.time()

    def with_timeout(self, timeout_s: float) -> Broker:
        """A broker on connections of its own, whose calls wait for at most this long."""
        return Broker(Client(self.client.server, timeout_s), self.policy, self.clock)

    def through(self, client: Client) -> Broker:
        """This broker, as reached through another client."""
        return _SameBroker(client, self)

    def run(
        self, name: str, *arguments: Argument, repeatable: bool = True, despite_full: bool = False
    ) -> Any:
        """The script's reply, after giving Redis the script and the rules if it lacks them."""
        access = "drains" if despite_full else ACCESS.get(name, "drains")
        if name in NEED_NO_RULES:
            return self._call(name, access, b"", arguments, repeatable)
        rules = self.current_rules()
        if self.number not in rules.have_plans:
            self._store(rules, rules.plan_words)
            rules.have_plans.add(self.number)
        for _ in range(3):
            try:
                return self._call(name, access, rules.digest, arguments, repeatable)
            except exceptions.ResponseError as error:
                if "FQ_RULES" not in str(error):
                    raise
            self._store(rules, rules.words)
        raise exceptions.ResponseError(
            "Redis evicts fairqueue's keys as fast as they are written; "
            "raise maxmemory, and set maxmemory-policy to noeviction"
        )

    def read(self, *commands: Sequence[Argument]) -> list[Any]:
        """The broker's time in milliseconds, and then each command's reply, all at one instant."""
        words = [word for command in commands for word in (len(command), *command)]
        return self.run("read", *words)  # type: ignore[no-any-return]

    def current_rules(self) -> Rules:
        rules, policy, shards = self._rules, self.policy(), len(self.client.shards)
        is_current = rules and rules.policy is policy and rules.facts is self.facts
        if not (rules and is_current and rules.shards == shards):
            rules = self._rules = Rules(policy, self.facts, shards)
        return rules

    def _store(self, rules: Rules, words: list[str]) -> None:
        for start in range(0, len(words), 1000):
            self.run("store_rules", rules.digest, *words[start : start + 1000])

    def _call(
        self,
        name: str,
        access: Access,
        digest: bytes,
        arguments: Sequence[Argument],
        repeatable: bool,
    ) -> Any:
        now_us = round(self.clock() * 1e6) if self.clock else b""
        words = (*self.keys.declared, *arguments, name, now_us, digest)
        try:
            return calling.call(self.client, name, access, words, repeatable)
        except exceptions.ResponseError as error:
            if found := re.search(r"FQ_LAYOUT (\d+)", str(error)):
                raise LayoutError(
                    f"This Redis holds fairqueue data in layout {found[1]}, and this release reads "
                    f"up to layout {LAYOUT}. Upgrade fairqueue here; nothing was changed."
                ) from None
            raise


class _SameBroker(Broker):
    """Shares another broker's policy, rules and clock."""

    def __init__(self, client: Client, original: Broker) -> None:
        self.client, self.policy, self._original = client, original.policy, original
        self._shards = []

    @property
    def clock(self) -> Clock | None:  # type: ignore[override]
        return self._original.clock

    def current_rules(self) -> Rules:
        return self._original.current_rules()


class _Shard(_SameBroker):
    def __init__(self, client: Client, whole: Broker, number: int) -> None:
        super().__init__(client, whole)
        self.number = number

    @property
    def whole(self) -> Broker:
        return self._original

    def with_timeout(self, timeout_s: float) -> Broker:
        return self.whole.with_timeout(timeout_s).shards[self.number]
