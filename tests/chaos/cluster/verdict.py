"""Compares what one phase sent with what ran, by the records that were kept outside Redis."""

import itertools
from collections import Counter, defaultdict

from kombu.exceptions import OperationalError

from tests.chaos.cluster.load import WIDTH
from tests.chaos.cluster.tasks import HOME_OF, LEASE_S, LIMIT
from tests.support.fleet import most_at_once

# A worker tells Redis of a task's end within this long.
_REPORTED_S = 1.5
# After a replica has taken over, every process has found it within this long.
_FOUND_S = 3


class Verdict:
    """`faults` fail the run, and `lines` are its figures. Only a crash excuses anything."""

    def __init__(self, publishes, ends, crash):
        self.faults, self.lines = [], []
        self._publishes, self._crash, self._runs = publishes, crash, defaultdict(list)
        self._jobs = {job.name: job for publish in publishes for job in publish.all_jobs}
        for row in ends:
            if row["name"] in self._jobs:
                self._runs[row["name"]].append((row["began"], row["at"]))
        self.ran = sum(map(bool, self._runs.values()))
        self._check_publishes()
        self._check_losses()
        self._check_repeats()
        self._check_reports({row["name"]: row["ok"] for row in ends})
        self._check_order()
        self._check_limits()
        self._check_stalls()

    def _spans(self, jobs):
        return [span for job in jobs for span in self._runs[job.name]]

    def _has_crashed(self, shard):
        return bool(self._crash) and shard in self._crash.shards

    def _is_in_window(self, began, ended):
        return self._crash.kept_until <= ended and began <= self._crash.killed_at

    def _is_in_outage(self, began, ended, after_s):
        return self._crash.kept_until <= ended and began <= self._crash.replaced_at + after_s

    def _most_at_once(self, jobs, has_crashed):
        """Without what started while a shard may have forgotten the holders."""
        spans = self._spans(jobs)
        if has_crashed:
            spans = [one for one in spans if not self._is_in_outage(one[0], one[0], LEASE_S)]
        return most_at_once(spans)

    def _check_publishes(self):
        raised = [publish for publish in self._publishes if publish.error]
        forms = Counter(publish.form for publish in self._publishes)
        self.lines.append(
            f"sent {len(self._jobs)} tasks, with {forms['group']} groups and {forms['fan-out']} "
            f"fan-outs; publishes that raised {len(raised)}"
        )
        for publish in raised:
            is_down = any(self._has_crashed(job.shard) for job in publish.jobs)
            is_excused = is_down and self._is_in_outage(publish.began, publish.ended, _FOUND_S)
            if not (isinstance(publish.error, OperationalError) and is_excused):
                self.faults.append(f"a {publish.form} raised {publish.error!r}")

    def _check_losses(self):
        lost, cancelled, ages = 0, 0, [0]
        for publish in self._publishes:
            missing = [job for job in publish.all_jobs if not self._runs[job.name]]
            if not missing or (publish.error and missing == publish.all_jobs):
                continue
            there = [job for job in missing if self._has_crashed(job.shard)]
            # A fan-out that has lost a part is cancelled on the other shards.
            has_lost_part = publish.then and any(self._has_crashed(j.shard) for j in publish.jobs)
            began, ended = publish.began, publish.ended
            if missing == there == [publish.then]:  # It was sent when the last item had ended.
                began = max(end for _, end in self._spans(publish.jobs))
                ended = began + 2 * _REPORTED_S
            if (missing == there or has_lost_part) and self._is_in_window(began, ended):
                lost, cancelled = lost + len(there), cancelled + len(missing) - len(there)
                ages.append(self._crash.killed_at - began)
            else:
                self.faults.append(f"of a {publish.form}, these never ran: {missing}")
        self.lines.append(
            f"accepted and never ran {lost}, the oldest sent {max(ages) * 1000:.0f} ms before the "
            f"kill; cancelled elsewhere with their fan-outs {cancelled}"
            if self._crash
            else f"ran {self.ran}"
        )

    def _check_repeats(self):
        twice = [job for job in self._jobs.values() if self._runs[job.name][1:]]
        # A `then` is sent again if its fan-out's first shard forgets that it was sent.
        leads = {one.then: one.jobs[0].shard for one in self._publishes if one.then}
        for job in twice:
            began, ended = min(self._runs[job.name])
            is_there = self._has_crashed(job.shard) or self._has_crashed(leads.get(job))
            if not (is_there and self._is_in_window(began - _REPORTED_S, ended + _REPORTED_S)):
                self.faults.append(f"{job} ran at {self._runs[job.name]}")
        early = sum(job.kind not in ("late", "ordered") for job in twice)
        self.lines.append(f"ran twice {len(twice)}, of which without acks_late {early}")

    def _check_reports(self, ok_by_name):
        for publish in self._publishes:
            ok = ok_by_name.get(publish.then.name) if publish.then else None
            if ok is not None and ok != len(publish.jobs):
                there = [job for job in publish.jobs if self._has_crashed(job.shard)]
                has_lost_part = there and self._is_in_window(publish.began, publish.ended)
                lost = sum(
                    self._is_in_window(end, end + _REPORTED_S) for _, end in self._spans(there)
                )
                if not has_lost_part and ok + lost < len(publish.jobs):
                    self.faults.append(f"only {ok} items were reported as ok: {publish.jobs}")

    def _check_order(self):
        by_key = defaultdict(list)
        for publish in self._publishes:
            if (job := publish.jobs[0]).key and not publish.error and self._runs[job.name]:
                by_key[job.tenant, job.key].append(job)
        for jobs in by_key.values():
            for one, other in itertools.pairwise(jobs):
                first, second = min(self._runs[one.name]), min(self._runs[other.name])
                is_excused = self._has_crashed(one.shard) and self._is_in_window(*first)
                if second[0] < first[1] and not is_excused:
                    self.faults.append(f"{other} started before {one} had ended")

    def _check_limits(self):
        most = {}
        for name, home in HOME_OF.items():
            jobs = [job for job in self._jobs.values() if job.kind == name]
            most[name] = most_at_once(self._spans(jobs))
            if self._most_at_once(jobs, self._has_crashed(home)) > LIMIT:
                self.faults.append(f"{most[name]} tasks held {name} at once")
        self.lines.append(f"most at once under a limit of {LIMIT}: {list(most.values())}")
        for publish in self._publishes:
            is_there = any(self._has_crashed(job.shard) for job in publish.jobs)
            if publish.then and self._most_at_once(publish.jobs, is_there) > WIDTH:
                self.faults.append(f"a fan-out passed its width: {publish.jobs}")

    def _check_stalls(self):
        """By the tasks that wait for nothing but a slot."""
        waits, crash = {False: [0], True: [0]}, self._crash
        for publish in self._publishes:
            job = publish.jobs[0]
            if publish.form == "task" and job.kind in ("early", "late") and self._runs[job.name]:
                began, is_there = min(self._runs[job.name])[0], self._has_crashed(job.shard)
                waits[is_there].append(began - publish.began - (job.countdown or 0))
        slowest = max(publish.ended - publish.began for publish in self._publishes)
        line = f"longest publish {slowest:.2f} s; longest wait to start {max(waits[False]):.2f} s"
        if crash:
            line += f" on other shards, and {max(waits[True]):.2f} s on its own"
            spared = self._spans(j for j in self._jobs.values() if not self._has_crashed(j.shard))
            meanwhile = sum(crash.killed_at + 1 < began < crash.replaced_at for began, _ in spared)
            self.lines.append(
                f"started on other shards, past the outage's first second {meanwhile}"
            )
            if not meanwhile:
                self.faults.append("the other shards' tenants did not keep running")
        self.lines.append(line)
