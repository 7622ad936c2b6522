"""Works out what each tenant has used from records kept outside Redis, and compares `fq.usage`.

Only the dead list is read from Redis. Each figure is a range, which is one number unless something
happened whose result no one outside Redis can know. `Tally.doubts` counts those by these names:

  midnight       A call, or the report of a run's end, was under way at midnight. It counts on one
                 of the two days, and the total over all days is still exact.
  refund         `fq.refund` raised after its request had left. It counts once or not at all.
  refusal        A request that may have been refused got no reply. Redis counts each that it sees.
  repeat         A request was repeated while the clock jumped ahead, past the five minutes for
                 which Redis knows a repeat. It counts once or twice.
  dead settle    A try began to settle, and was then lost for good. Either of its costs may stand.
  outcome        The runs of one task ended in different ways, and one's report may have come late.

A `settle` that is cut short by a kill leaves no doubt, since the try runs again and settles again.
A publish that raised leaves none either: it was accepted if its try ever started.

`worker_seconds` is never one number. A run took between two pairs of moments that its worker noted.
Of a try's several runs, only one is sure to have been reported, and a killed one in part at most.
"""

import bisect
import itertools
import time
from collections import Counter, defaultdict

from tests.chaos.clock import DAYS
from tests.chaos.producer import PLAN_OF, QUOTA_PERIODS

COUNTED = ("tasks", "cost", "failed", "refused")
# The proxy holds a request back for less than this.
_LONGEST_DELAY_S = 7
# An ending that has waited for this long may be sent by the heartbeat, and not by the next fetch.
_PROMPT_S = 0.25


def _by(field, rows):
    groups = defaultdict(list)
    for row in rows:
        groups[row[field]].append(row)
    return groups


def _first_after(moment, moments, default):
    at = bisect.bisect_right(moments, moment)
    return moments[at] if at < len(moments) else default


class Runs:
    """What the workers noted of each try's runs."""

    def __init__(self, fleet):
        self._now, given = time.time(), fleet.record("given")
        self._given, self._done = _by("name", given), _by("run", fleet.record("done"))
        gone = fleet.record("gone")
        self._gone = {row["worker"]: row["at"] for row in reversed(gone)}
        every = given + gone + fleet.record("done") + fleet.record("moved on")
        self._noted = {
            worker: sorted(row["at"] for row in rows)
            for worker, rows in _by("worker", every).items()
        }
        self._received = {
            worker: sorted(row["received_at"] for row in rows)
            for worker, rows in _by("worker", given).items()
        }

    def first_at(self, name):
        return min((row["received_at"] for row in self._given[name]), default=None)

    def count(self, name):
        return len(self._given[name])

    def endings(self, name):
        """Those that end a try, if Redis hears of them in time."""
        done = (row for given in self._given[name] for row in self._done[given["run"]])
        return [row for row in done if row["outcome"] != "lost"]

    def spans(self, name):
        """For each run: a moment before it took its slot, and one after it had left it."""
        starts = sorted(row["at"] for row in self._given[name])
        for row in self._given[name]:
            gone_at = self._gone.get(row["worker"], self._now)
            if done := self._done[row["run"]]:
                yield row["at"], _first_after(done[0]["at"], self._noted[row["worker"]], gone_at)
            else:
                yield row["at"], min(gone_at, _first_after(row["at"], starts, self._now))

    def heard_by(self, ending):
        """A moment by which Redis had heard of it: the fetch after it would have carried it."""
        worker = ending["worker"]
        last = self._gone.get(worker, self._now) + _PROMPT_S
        at = _first_after(ending["at"], self._received[worker], last)
        return at + _LONGEST_DELAY_S * (at - ending["at"] >= _PROMPT_S)


class Tally:
    def __init__(self, fleet, producer, clock, dead_payloads):
        self.doubts, self.seen, self.faults = Counter(), Counter(), []
        # The names of the tries that were accepted, and of those that may have been twice.
        self._tries, self.repeats = set(), set()
        self._clock, self._sent, self._runs = clock, producer.sent, Runs(fleet)
        self._dead = b" ".join(dead_payloads).decode(errors="replace")
        # By tenant, figure and day, the least and the most. The day None is for all days.
        self._ranges = defaultdict(lambda: [0, 0])
        self._retries = _by("id", fleet.record("retrying"))
        self._retried, self._settling, self._given_up, self._starts = (
            _by("name", fleet.record(event))
            for event in ("retried", "settling", "given up", "start")
        )
        for call in producer.calls:
            self._add_refusals(call)
            self._add_task(call)
        for refund in producer.refunds:
            self._add_refund(refund)

    def compare(self, fq):
        """Adds to `faults` each figure that is outside its range. Returns lines for the report."""
        checks = [check for tenant in PLAN_OF for check in self._checks(fq, tenant)]
        for key, found in checks:
            least, most = self._ranges[key]
            if not least - 1e-4 <= found <= most + 1e-4:
                tenant, figure, day = key
                self.faults.append(
                    f"{tenant} has {figure} {found:g} for {day or 'all days'}, "
                    f"and the tally has {least:g} to {most:g}"
                )
        lines = []
        for figure in (*COUNTED, "quota", "worker_seconds"):
            own = [(key, found) for key, found in checks if key[1] == figure]
            whole = [(found, *self._ranges[key]) for key, found in own if key[2] is None]
            found, least, most = map(sum, zip(*whole, strict=True))
            exact = sum(len(set(self._ranges[key])) == 1 for key, _ in own)
            lines.append(
                f"  {figure:<15}{found:>10.2f} in Redis, {least:.2f} to {most:.2f} in the tally"
                + f"; {exact} of {len(own)} figures with no margin" * (figure != "worker_seconds")
            )
        return lines

    def compare_accepted(self, found):
        least, most = len(self._tries), len(self._tries) + len(self.repeats)
        if not least <= found <= most:
            self.faults.append(f"the queues accepted {found}, and the tally has {least} to {most}")

    def _checks(self, fq, tenant):
        usage = fq.usage(tenant, since=DAYS[0])
        for figure in (*COUNTED, "worker_seconds"):
            yield (tenant, figure, None), getattr(usage, figure)
            for day in DAYS:
                yield (tenant, figure, day), getattr(usage.days.get(day), figure, 0)
        if PLAN_OF[tenant] in QUOTA_PERIODS:
            yield (tenant, "quota", None), usage.quota.used
        if (month := fq.usage(tenant).days) != {
            day: totals for day, totals in usage.days.items() if day.month == DAYS[-1].month
        }:
            self.faults.append(f"{tenant} has other days for this month: {month}")

    def _add(self, tenant, figure, amounts, window):
        """One of these amounts was counted, at some moment in the window."""
        days = self._clock.days_between(*window)
        self._widen((tenant, figure, None), amounts)
        for day in days:
            self._widen((tenant, figure, day), [*amounts, 0] if days[1:] else amounts)
        if days[1:] and any(amounts) and figure in COUNTED:
            self.doubts["midnight"] += 1
        if figure == "cost" and (period := QUOTA_PERIODS.get(PLAN_OF[tenant])):
            first = DAYS[-1].replace(day=1) if period == "month" else DAYS[-1]
            if days[-1] >= first:
                self._widen((tenant, "quota", None), amounts if days[0] >= first else [*amounts, 0])

    def _widen(self, key, amounts):
        self._ranges[key][0] += min(amounts)
        self._ranges[key][1] += max(amounts)

    def _window(self, call):
        return call.began, call.ended + _LONGEST_DELAY_S * (
            call.answer == "unsure" or call.requests > 1
        )

    def _add_refusals(self, call):
        is_refused = call.answer not in ("accepted", "unsure")
        was_accepted = self._runs.count(call.script["name"]) > 0
        # Of the requests for a tenant that can be refused, one was accepted or met a full Redis.
        was_not_one = PLAN_OF[call.tenant] == "small" and (
            was_accepted or call.answer == "broker_full"
        )
        most = max(is_refused, call.requests - was_not_one)
        self._add(call.tenant, "refused", [int(is_refused), most], self._window(call))
        self.doubts["refusal"] += most > is_refused
        self.seen[f"refused as {call.answer}"] += is_refused
        if is_refused and was_accepted:
            self.faults.append(f"{call.task_id} was refused as {call.answer}, and ran")

    def _add_refund(self, refund):
        window, is_sure = self._window(refund), refund.answer == "accepted"
        may_repeat = refund.requests > 1 and self._clock.jumped_ahead_between(*window)
        times = int(is_sure), min(refund.requests, 1 + may_repeat)
        self._add(refund.tenant, "cost", [-refund.cost * n for n in times], window)
        self.doubts["repeat" if is_sure else "refund"] += times[0] != times[1]
        self.seen["fq.refund"] += is_sure

    def _tries_of(self, call):
        """Each try that was accepted, and the window in which it was."""
        sent = [(call.script["name"], call.began, call.answer == "accepted" and call.ended)]
        for row in self._retries[call.task_id]:
            answers = self._retried[row["name"]]
            sent.append((row["name"], row["at"], answers and answers[0]["at"]))
        for name, began, answered_at in sent:
            if received_at := self._runs.first_at(name):
                yield name, (began, min(received_at, answered_at or received_at))
            elif answered_at:
                self.faults.append(f"{name} of {call.task_id} was accepted, and never ran")

    def _outcomes(self, name):
        if name in self._dead or self._given_up[name]:
            return {"given up"}
        return {row["outcome"] for row in self._runs.endings(name)}

    def _add_task(self, call):
        tries = dict(self._tries_of(call))
        finals = set().union(*map(self._outcomes, tries)) - {"retried"}
        kept = {int(call.kind != "refunded" or final == "succeeded") for final in finals} or {1}
        self.doubts["outcome"] += len(kept) > 1
        for name, window in tries.items():
            is_first, copies = name == call.script["name"], [1]
            late = window[0], window[1] + 2 * _LONGEST_DELAY_S
            is_repeated = self._sent[name] > 1 and self._runs.count(name) > 1
            if is_repeated and self._clock.jumped_ahead_between(*late):
                copies, window = [1, 2], late
                self.doubts["repeat"] += 1
                self.repeats.add(name)
            self._tries.add(name)
            if is_first:
                self._add(call.tenant, "tasks", copies, window)
            else:
                self.seen["free retries" if call.kind == "free" else "charged retries"] += 1
            if is_first or call.kind != "free":
                ways = itertools.product(self._costs(call, name), kept, copies)
                self._add(call.tenant, "cost", [a * b * c for a, b, c in ways], window)
                self._note_coverage(name, window, is_refunded=kept == {0})
            self._add_runs(call.tenant, name, copies)
            if any(row["member"] != call.member for row in self._starts[name]):
                self.faults.append(f"{name} of {call.task_id} ran for another member")

    def _costs(self, call, name):
        if not self._settling[name]:
            return [call.cost]
        if self._outcomes(name) == {"given up"}:
            self.doubts["dead settle"] += 1
            return [call.cost, call.script["true_cost"]]
        return [call.script["true_cost"]]

    def _note_coverage(self, name, window, is_refunded):
        charged_by, starts = self._clock.days_between(*window)[-1], self._settling[name]
        self.seen["settled"] += bool(starts)
        self.seen["refund_on"] += is_refunded
        if starts and self._clock.days_between(starts[0]["at"], starts[0]["at"])[0] > charged_by:
            self.seen["refund_on on a later day" if is_refunded else "settled on a later day"] += 1

    def _add_runs(self, tenant, name, copies):
        outcomes, endings = self._outcomes(name), self._runs.endings(name)
        spans = list(self._runs.spans(name))
        ends = [self._runs.heard_by(row) for row in endings]
        if outcomes == {"given up"}:
            reports = [row["at"] for row in self._given_up[name]]
            endings, ends = [], [min(reports, default=time.time())]
            self.seen["dead or lapsed"] += 1
        elif not endings:
            self.faults.append(f"{name} ran, but never to its end")
            return
        began, ended = min(start for start, _ in spans), max(ends)
        failed = {int(outcome in ("failed", "given up")) for outcome in outcomes}
        self.doubts["outcome"] += len(failed) > 1
        failed_from = min((row["at"] for row in endings), default=began)
        self._add(tenant, "failed", [a * b for a in failed for b in copies], (failed_from, ended))
        least_s = min((row["least_s"] for row in endings), default=0)
        most_s = sum(end - start for start, end in spans)
        self._add(tenant, "worker_seconds", [least_s, most_s], (began, ended))
