"""Admits a group over several shards of a Cluster. `life/deciding.lua` has the rules."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterable

from redis import RedisError

from fairqueue._broker import spread_runs
from fairqueue._broker.broker import Broker
from fairqueue._broker.client import Argument
from fairqueue._broker.groups import Group, RunOptions, require_open
from fairqueue._broker.refusals import Verdict
from fairqueue._broker.rules import ms

# A part gives up on a producer that has been silent for a minute.
_KEEP_EVERY_S = 15


class SpreadGroup:
    """It is used as a `Group` is, and each method is given the lead's shard."""

    def __init__(self, group: Group, lead: Broker, run: RunOptions | None) -> None:
        self._parts, order = group.split(lead)
        self._plan = run and spread_runs.Plan(run, order)
        self._lead, *self._followers = self._parts
        # Of the try that is under way.
        self._id, self._sealed, self._may_be_committed, self._kept_at = "", 0, False, 0.0

    def prepare(self, lead: Broker) -> Verdict | None:
        """The lead reserves first, so a follower that finds no part there may give up."""
        shards = lead.whole.shards
        if not self._id:
            self._id, self._kept_at = secrets.token_hex(12), lead.now()
            for part in self._parts.values():
                part.begin(self._id, lambda shard: self._keep_all(shard.whole))
        for step in (Group.reserve, Group.upload):
            for number, part in self._parts.items():
                if verdict := step(part, shards[number]):
                    self.abort(lead)
                    return self._find_lasting_refusal(shards) or verdict
        for number in self._followers[self._sealed :]:
            run = self._plan.of_part(number) if self._plan else ""
            seal: list[Argument] = [self._lead, self._parts[number].total, ms(lead.now()), run]
            require_open(shards[number].run("step_part", self._id, "seal", *seal))
            self._sealed += 1
        return None

    def commit(self, lead: Broker, header: list[Argument], _run: RunOptions | None) -> None:
        plan, followers = self._plan, " ".join(map(str, self._followers))
        words: list[Argument] = [self._parts[self._lead].total]
        words += (
            (plan.of_part(self._lead), followers, *plan.of_whole()) if plan else ("", followers)
        )
        self._may_be_committed = True
        require_open(lead.run("commit_group", *header, self._id, *words))
        self.close()
        self._wind_up(lead, "ask")

    def abort(self, lead: Broker) -> None:
        """Gives back what was reserved, unless a commit whose reply was lost has accepted it."""
        if self._may_be_committed:
            self._wind_up(lead, "give_up")
        elif self._id:
            _tell_all(lead, self._id, dict.fromkeys(self._parts, b"abort"))
        self._id, self._sealed = "", 0

    def close(self) -> None:
        for part in self._parts.values():
            part.close()

    def _wind_up(self, lead: Broker, request: str) -> None:
        """It must not fail the caller. Workers finish what is left."""
        group_id, self._id, self._may_be_committed = self._id, "", False
        with contextlib.suppress(RedisError, OSError):
            answers = lead.run("ask_lead", group_id, request, *self._followers)
            told = _tell_all(lead, group_id, dict(zip(self._followers, answers, strict=True)))
            lead.run("ask_lead", group_id, "told", *told)
            _finish(lead, group_id, b"more")

    def _keep_all(self, broker: Broker) -> None:
        if abs(broker.now() - self._kept_at) > _KEEP_EVERY_S:
            for number in self._parts:
                broker.shards[number].run("step_part", self._id, "keep")
            self._kept_at = broker.now()

    def _find_lasting_refusal(self, shards: list[Broker]) -> Verdict | None:
        for number, part in self._parts.items():
            if verdict := part.find_lasting_refusal(shards[number]):
                return verdict
        return None


def _tell_all(lead: Broker, group_id: str, decisions: dict[int, bytes]) -> Iterable[int]:
    """Returns the shards that have heard. All hear before any is helped through a long part."""
    shards, replies = lead.whole.shards, {}
    for number, decision in decisions.items():
        with contextlib.suppress(RedisError, OSError):
            replies[number] = shards[number].run("step_part", group_id, decision)
    for number, reply in replies.items():
        with contextlib.suppress(RedisError, OSError):
            _finish(shards[number], group_id, reply)
    return replies


def _finish(shard: Broker, group_id: str, reply: bytes) -> None:
    while reply == b"more":
        reply = shard.run("step_group", group_id, "")


def carry_acceptance(lead: Broker, group_id: str, follower: str) -> None:
    """The follower's sweeps let in what one call does not."""
    lead.whole.shards[int(follower)].run("step_part", group_id, "accept")


def carry_question(follower: Broker, group_id: str, lead: str) -> None:
    (decision,) = follower.whole.shards[int(lead)].run("ask_lead", group_id, "ask", follower.number)
    if decision:
        follower.run("step_part", group_id, decision)
