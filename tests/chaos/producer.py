"""Sends the chaos run's tasks and refunds, and remembers how each call went."""

import random
import re
import time
from collections import Counter
from dataclasses import dataclass

from kombu.exceptions import OperationalError
from redis import RedisError

from fairqueue import Overloaded, Refused
from tests.chaos.clock import DAYS
from tests.chaos.tasks import name_a_try

_PLANS = ["unlimited", "monthly", "daily", "monthly", "small"]
PLAN_OF = {f"tenant{number}": _PLANS[number % len(_PLANS)] for number in range(50)}
QUOTA_PERIODS = {"monthly": "month", "daily": "day", "small": "day"}
_AMPLE, _COSTS = 1_000_000, (0.5, 1, 2, 3)
# A short run takes this long to send, so that it meets most kinds of fault.
_LEAST_S = 12
_SCRIPT = re.compile(rb"\n(enqueue|refund|count_refusals)\r")


def policy_for(count):
    """Only the plan "small" refuses the usual costs."""
    plans = {plan: {"quota": f"{_AMPLE}/{period}"} for plan, period in QUOTA_PERIODS.items()}
    plans["small"] = {"quota": f"{max(4, count // 150)}/day", "member_max_queued": 2}
    plans["unlimited"] = {"member_max_running": 2}
    return {"plans": plans, "tenants": {name: {"plan": plan} for name, plan in PLAN_OF.items()}}


@dataclass
class Call:
    tenant: str
    cost: float
    began: float
    ended: float = 0
    # "accepted", a refusal's reason, or "unsure" if the call failed for want of a reply.
    answer: str = "unsure"
    # The requests that the proxy saw for it: all that can have counted a refusal, or a refund.
    requests: int = 0
    # The rest is only for a task.
    task_id: str = ""
    kind: str = ""
    member: str | None = None
    script: dict | None = None


class Producer:
    def __init__(self, fleet, proxy, clock, count, seed):
        self.calls, self.refunds, self.accepted = [], [], []
        # How often each try and each script was sent, by its name.
        self.sent = Counter()
        self._fleet, self._clock, self._count = fleet, clock, count
        self._random, self._last_cost = random.Random(seed), {}
        proxy.on_request = self._count_request

    def run(self):
        for number, day in enumerate(DAYS, 1):
            if day != DAYS[0]:
                self._cross_into(day)
            while len(self.accepted) < self._count * number // len(DAYS):
                self._send_any()

    def _cross_into(self, day):
        """Some tasks are sure to be charged on one day, and settled or refunded on the next."""
        scripts = {
            "charged": {"true_cost": 4.25, "retries": 1},
            "free": {"true_cost": 0.25, "retries": 1},
            "refunded": {"true_cost": 1.75, "retries": 1, "fails": True},
        }
        for tenant in ("tenant1", "tenant2"):
            for kind, script in scripts.items():
                while self._send(tenant, kind, script | {"until": str(day)}).answer != "accepted":
                    pass
        self._clock.run_into(day)
        while self._clock.today() < day:
            self._send_any()
        self._fleet.release(day)

    def _send_any(self):
        chance = self._random
        tenant = chance.choice(list(PLAN_OF))
        kind = chance.choice(["plain", "plain", "early", "charged", "free", "refunded"])
        script, options = {}, {}
        if kind != "early":
            script["seconds"] = chance.choice([0, 0.01, 0.02, 0.1])
            options["countdown"] = chance.choice([None] * 9 + [1])
        if kind not in ("early", "plain"):
            script["true_cost"] = chance.choice([None, None, 0.25, 4.25])
            script["retries"] = chance.choice([0, 0, 1, 2])
            script["fails"] = chance.random() < 0.4
        if PLAN_OF[tenant] in QUOTA_PERIODS and chance.random() < 0.02:
            options["cost"] = _AMPLE + 1
        call = self._send(tenant, kind, script, **options)
        if call.answer == "accepted" and kind == "plain" and chance.random() < 0.2:
            self._refund_half(call)
        time.sleep(max(0.005, _LEAST_S / self._count))

    def _send(self, tenant, kind, script, cost=None, **options):
        # A producer answers a row of like calls from memory, and counts those without a guarantee.
        others = [one for one in _COSTS if one != self._last_cost.get(tenant)]
        cost = self._last_cost[tenant] = cost or self._random.choice(others)
        call = Call(tenant, cost, time.time(), task_id=f"task{len(self.calls)}", kind=kind)
        call.member = self._random.choice([None, "ann", "bob", "cy", call.task_id])
        call.script = script | {"name": name_a_try(), "estimate": cost}
        options |= {"tenant": tenant, "member": call.member, "cost": cost, "task_id": call.task_id}
        counts_before, pause_s = self.sent["count_refusals"], 0
        try:
            getattr(self._fleet.tasks, kind).apply_async(kwargs=call.script, **options)
            call.answer = "accepted"
            self.accepted.append(call.task_id)
        except Refused as refusal:
            call.answer, pause_s = refusal.reason, 0.1 * isinstance(refusal, Overloaded)
        except OperationalError:
            pass
        call.ended, call.requests = time.time(), self.sent["count_refusals"] - counts_before
        if cost > _AMPLE or PLAN_OF[tenant] == "small":
            call.requests += self.sent[call.script["name"]]
        self.calls.append(call)
        time.sleep(pause_s)
        return call

    def _refund_half(self, charge):
        """It counts as begun with its charge. Within one period, it cannot take a quota below 0."""
        refund, before = Call(charge.tenant, charge.cost / 2, charge.began), self.sent["refund"]
        try:
            self._fleet.fq.refund(refund.tenant, refund.cost)
            refund.answer = "accepted"
        except RedisError:
            pass
        refund.ended, refund.requests = time.time(), self.sent["refund"] - before
        self.refunds.append(refund)

    def _count_request(self, request):
        if script := _SCRIPT.search(request):
            name = re.search(rb"try-[0-9a-f]{12}", request)
            self.sent[(name[0] if name else script[1]).decode()] += 1
