"""Reads the broker's state for `stats`, the commands and the exporter. It never writes."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, get_args

from fairqueue._broker import lateness, records, resource_figures, stats, sums, waits
from fairqueue._broker import workers as live_workers
from fairqueue._broker.admin import Override
from fairqueue._broker.asking import Survey, ask_all, by_home
from fairqueue._broker.broker import Broker
from fairqueue._broker.figures import BUCKETS_MS
from fairqueue._broker.kept_figures import Kept, KeptFigures
from fairqueue._broker.names import escape_once, unescape
from fairqueue._broker.policies import last_plans
from fairqueue._broker.rules import ms
from fairqueue._broker.upgrade import figures as old_figures
from fairqueue._broker.upgrade.mover import old_queue_names
from fairqueue._policy.model import TenantPolicy

_FIGURES = ("served", "busy", "refused")
_PAGE, _TENANTS_A_CALL = 100, 40
_WHOLE_QUEUE = b"*"
_PRODUCER_SEEN_MS = 60_000


def _highest(rankings: Iterable[Sequence[bytes]]) -> list[str]:
    """The tenants on these minutes' rankings, by the sum of their scores."""
    sums: Counter[str] = Counter()
    for ranking in rankings:
        for name, score in zip(ranking[::2], ranking[1::2], strict=True):
            if name != _WHOLE_QUEUE:
                sums[unescape(name)] += int(float(score))
    return [name for name, _ in sums.most_common()]


def _by_figure(scores: Sequence[bytes | None]) -> list[int]:
    """The total of each figure, from its score in each of the recent minutes."""
    minutes = stats.RECENT_MINUTES
    return [
        sum(int(float(score or 0)) for score in scores[at : at + minutes])
        for at in range(0, len(scores), minutes)
    ]


def _histogram(counts: Counter[str], name: str) -> stats.Histogram:
    bounds = {f"{bound / 1000:g}": f"{name}:{bound}" for bound in BUCKETS_MS}
    bounds["+Inf"] = f"{name}:inf"
    running = itertools.accumulate(counts[field] for field in bounds.values())
    buckets = dict(zip(bounds, running, strict=True))
    return stats.Histogram(buckets=buckets, sum=counts[f"{name}_ms"] / 1000)


def _totals(counts: Counter[str]) -> stats.Totals:
    def under(prefix: str) -> dict[str, int]:
        return {
            k.removeprefix(prefix): n for k, n in sorted(counts.items()) if k.startswith(prefix)
        }

    plain = ("accepted", "expired", "revoked", "dead", "ejected", "redelivered", "evicted")
    return stats.Totals(
        **{name: counts[name] for name in plain},
        merged=counts["merged"],
        finished=under("finished:"),
        refused=under("refused:"),
        would_refuse=under("dry_run:"),
        worker_seconds=counts["busy_ms"] / 1000,
        wait=_histogram(counts, "wait"),
        run=_histogram(counts, "run"),
    )


def _place_in_list(tenant: stats.TenantStats) -> tuple[bool, float, int]:
    return not tenant.late, -tenant.oldest_age, -tenant.queued


class _QueueReading:
    def __init__(
        self, survey: Survey, name: str, most: int, kept: Kept, is_in_layout_1: bool
    ) -> None:
        self._survey, self._name, self._most, self._kept = survey, name, most, kept
        broker = survey.broker
        self._policy, self._is_in_layout_1 = broker.policy(), is_in_layout_1
        self._alert_age = self._policy._queue(name)._late_after_s
        parts = dict(survey.each(self._take_snapshot))
        snapshot = self._snapshot = sums.of_snapshots(list(parts.values()), most)
        self._paused_shards = [number for number, it in parts.items() if it.record["is_paused"]]
        self._last_plans: dict[Broker, dict[str, TenantPolicy]] = {}
        self.has_own_work = bool(snapshot.record["queued"] + snapshot.record["scheduled"])
        self._old_tenants: list[str] = []
        self._records: dict[str, records.Record] = {}
        self._own_ages: dict[str, stats.OwnAlertAge] = {}
        # The tenants that have been read, and that have work or lately had some.
        self._read: dict[str, stats.TenantStats] = {}
        if is_in_layout_1:
            self._old_tenants = old_figures.add_to_queue(
                broker, name, snapshot, ms(self._alert_age), most
            )
        self.state, self._now_ms = snapshot.record, snapshot.now_ms
        if self.state["is_paused"] or not broker.is_sharded:
            self._paused_shards = []
        self._due: dict[str, list[int]] = defaultdict(list)
        for tenant, due_ms in snapshot.due:
            self._due[tenant].append(due_ms)

    def _take_snapshot(self, shard: Broker) -> tuple[int, records.QueueSnapshot]:
        late_age_ms = ms(self._alert_age)
        return shard.number, records.take_snapshot(shard, self._name, late_age_ms, self._most)

    def _recent_keys(self, shard: Broker, *figures: str) -> list[str]:
        last = self._now_ms // 60_000
        minutes = range(last - stats.RECENT_MINUTES + 1, last + 1)
        return [shard.keys.queue(self._name, it, str(at)) for it in figures for at in minutes]

    def _candidates(self, shard: Broker) -> list[Any]:
        """Some paused tenants, some of the queue's, and each minute's busiest and most refused."""
        most, leaders = self._most, self._recent_keys(shard, "busy", "refused")
        _, paused, (_, page), *tops = shard.read(
            ("SRANDMEMBER", shard.keys.paused, most),
            ("HSCAN", shard.keys.queue(self._name), 0, "COUNT", most + 1),
            *(("ZREVRANGE", key, 0, min(most, _PAGE), "WITHSCORES") for key in leaders),
        )
        return [paused, page[::2], *tops]

    def _notable(self) -> list[str]:
        """Tenants to list: the latest, oldest, shed, busiest, most refused and paused first."""
        columns = zip(*self._survey.each(self._candidates), strict=True)
        paused, fields, *tops = (list(itertools.chain(*column)) for column in columns)
        since = {name: min(times) for name, times in self._due.items()}
        for name, at in (self._snapshot.oldest | self._snapshot.own_oldest).items():
            since[name] = min(at, since.get(name, at))
        # Until its record is read, a tenant with an age of its own cannot be placed among the rest.
        self._read_tenants([*self._due, *self._snapshot.late_at])
        groups = (
            [head.tenant for head in self._lateness().worst_first()],
            sorted(since, key=since.__getitem__),
            list(self._snapshot.shed),
            _highest(tops[: stats.RECENT_MINUTES]),
            _highest(tops[stats.RECENT_MINUTES :]),
            sorted(map(unescape, paused)),
        )
        others = [unescape(field) for field in fields if field != _WHOLE_QUEUE]
        interleaved = itertools.chain(*itertools.zip_longest(*groups), others, self._old_tenants)
        return list(dict.fromkeys(name for name in interleaved if name))

    def _read_tenants(self, names: Iterable[str]) -> None:
        unread = [name for name in dict.fromkeys(names) if name not in self._records]
        for shard, own in by_home(self._survey.broker, unread).items():
            for start in range(0, len(own), _TENANTS_A_CALL):
                self._survey.ask(shard, partial(self._read_page, own[start:][:_TENANTS_A_CALL]))

    def _read_page(self, names: list[str], shard: Broker) -> None:
        ids = [escape_once(name) for name in names]
        states = records.read_tenants(shard, self._name, names)
        if self._is_in_layout_1:
            old_figures.add_to_tenants(shard, self._name, names, states)
        _, overrides, *scores = shard.read(
            ("HMGET", shard.keys.overrides, *ids),
            *(("ZMSCORE", key, *ids) for key in self._recent_keys(shard, *_FIGURES)),
        )
        for name, state, override, *row in zip(names, states, overrides, *scores, strict=True):
            state["is_paused"] |= shard.number in self._paused_shards
            settings = self._settings(shard, name, Override.parse(override).layer)
            recent, self._records[name] = _by_figure(row), state
            has_work = state["queued"] or state["scheduled"] or state["running"]
            self._own_ages[name] = lateness.own_alert_age(state) if has_work else settings.alert_age
            if any(recent) or has_work:
                self._read[name] = self._tenant(name, state, settings, recent)

    def _settings(self, shard: Broker, tenant: str, override: TenantPolicy) -> TenantPolicy:
        if override.plan is None or override.plan in self._policy.plans:
            return self._policy._tenant(tenant, override)
        if shard not in self._last_plans:
            self._last_plans[shard] = last_plans(shard)
        return self._policy._tenant(tenant, override, self._last_plans[shard])

    def _tenant(
        self, name: str, state: records.Record, settings: TenantPolicy, recent: list[int]
    ) -> stats.TenantStats:
        due = self._due.get(name, [])
        moved = min(len(due), state["scheduled"])
        is_paused = bool(state["is_paused"] or self.state["is_paused"])
        is_held = is_paused or state["held_until"] > self._now_ms
        oldest = min(waits.due_times(state, self._now_ms) + due, default=self._now_ms)
        age = 0 if is_held else max(0, self._now_ms - max(oldest, state["since"])) / 1000
        queued = state["queued"] + moved
        held = queued if is_held else waits.held_tasks(state, self._now_ms)
        return stats.TenantStats(
            queued=queued,
            held=held,
            scheduled=state["scheduled"] - moved,
            running=state["running"],
            oldest_age=age,
            alert_age=self._own_ages[name],
            late=age >= lateness.late_from(self._own_ages[name], self._alert_age),
            weight=settings.weight or 1,
            held_by="pause" if is_paused else "rate" if is_held else None,
            held_for=0 if is_paused else max(0, state["held_until"] - self._now_ms) / 1000,
            at_max_running=bool(state["is_capped"]),
            kept_back=queued > held
            and not state["is_capped"]
            and self._kept.keeps_back(self._name, state["claims"] or ()),
            resources=sorted({copy.resource for copy in waits.needed_copies(state)}),
            waits=waits.of_tenant(state, state["scheduled"] - moved, self._now_ms),
            member_count=state["member_count"],
            members=waits.members(state, self._now_ms, is_held=is_held),
            shed_level=state["shed"] if state["queued"] or state["running"] else 0,
            recent_served=recent[0],
            recent_seconds=recent[1] / 1000,
            recent_refused=recent[2],
        )

    def _tenants(self, named: Iterable[str]) -> dict[str, stats.TenantStats]:
        named = list(named)
        found: dict[str, stats.TenantStats] = {}
        for names, room in ((self._notable(), self._most), (named, len(named))):
            full = len(found) + room
            step = max(_TENANTS_A_CALL, min(room, _TENANTS_A_CALL * len(self._survey.shards)))
            for start in range(0, len(names), step):
                if len(found) < full:
                    self._read_tenants(some := names[start : start + step])
                    page = ((name, self._read[name]) for name in some if name in self._read)
                    found.update(itertools.islice(page, full - len(found)))
        return dict(sorted(found.items(), key=lambda row: _place_in_list(row[1])))

    def _woken(self) -> dict[str, int]:
        return {
            name: waits.woken_tasks(self._records[name], self._now_ms)
            for name, tenant in self._read.items()
            if not tenant.held_by
        }

    def _lateness(self) -> lateness.Lateness:
        """As far as the tenants that have been read can tell."""
        unmoved, woken = {}, self._woken()
        for name, tenant in self._read.items():
            if name in self._due or woken.get(name):
                listed_ms = self._records[name]["listed_oldest"] or self._now_ms
                unmoved[name] = lateness.Unmoved(
                    tenant.oldest_age, (self._now_ms - listed_ms) / 1000
                )
        return lateness.Lateness(self._snapshot, self._alert_age, self._own_ages, unmoved)

    def _alert_age_with_no_worker(self) -> float:
        """No tenant's own age puts off that page."""
        if self._snapshot.due_count > len(self._snapshot.due):
            # The due tasks that were not read may be anyone's.
            return min(self._alert_age, lateness.shortest_alert_age(self._policy))
        return self._alert_age

    def _holds_itself_up(self, head: lateness.Head) -> bool:
        """At its own max_running, or behind its own keys, it starts nothing in a healthy queue."""
        if not (record := self._records.get(head.tenant)):
            return False
        late_from_ms = self._now_ms - ms(head.alert_age)
        is_unmoved = any(due_ms <= late_from_ms for due_ms in self._due.get(head.tenant, ()))
        is_behind_keys = not is_unmoved and waits.is_late_by_its_own_keys(record, late_from_ms)
        return bool(record["is_capped"]) or is_behind_keys

    def _waiting(self, scheduled: int) -> dict[stats.WaitCause, int]:
        counts = self._snapshot.counts
        found = {cause: max(0, counts[f"waiting:{cause}"]) for cause in get_args(stats.WaitCause)}
        # Those that are due are still counted, until a worker moves them out of the schedule.
        return found | {cause: min(found[cause], scheduled) for cause in ("debounce", "pushback")}

    def _why_late(
        self, worst: lateness.Head | None, late: int, stalled_for: float, has_worker: bool
    ) -> stats.LateCause | None:
        if not (worst and worst.is_late):
            return None
        if not has_worker:
            return "no_worker"
        is_its_own_doing = late <= 1 and self._holds_itself_up(worst)
        if stalled_for >= self._alert_age and not is_its_own_doing:
            return "stalled"
        if late > 1:
            return "many_tenants"
        return "own_alert_age" if worst.has_own_alert_age else "one_tenant"

    def _held(self) -> int:
        due = sum(
            min(tenant.held, len(self._due.get(name, ())))
            for name, tenant in self._read.items()
            if tenant.held_by
        )
        return int(max(0, self.state["held"] + due - sum(self._woken().values())))

    def _counts(self, shard: Broker) -> list[int]:
        """Waiting tenants whose own `alert_age` is "never", and then the recent figures."""
        _, with_own_age, with_duration, *totals = shard.read(
            ("ZCARD", shard.keys.queue(self._name, "own-oldest")),
            ("ZCARD", shard.keys.queue(self._name, "late-at")),
            *(("ZSCORE", key, _WHOLE_QUEUE) for key in self._recent_keys(shard, *_FIGURES)),
        )
        return [max(0, with_own_age - with_duration), *_by_figure(totals)]

    def figures(self, workers: list[stats.WorkerStats], named: Iterable[str]) -> stats.QueueStats:
        state, tenants = self.state, self._tenants(named)
        judged, kept = self._lateness(), self._kept
        at_most = math.inf if workers else self._alert_age_with_no_worker()
        oldest, worst = judged.oldest(), next(iter(judged.worst_first(at_most)), None)
        scheduled = max(0, state["scheduled"] - self._snapshot.due_count)
        queued = state["queued"] + self._snapshot.due_count
        age = oldest.age if oldest else 0
        stalled_for = min(age, max(0, self._now_ms - state["started_at"]) / 1000)
        columns = zip(*self._survey.each(self._counts), strict=True)
        never_late, served, busy_ms, refused = map(sum, columns)
        return stats.QueueStats(
            queued=queued,
            held=queued if state["is_paused"] else self._held(),
            scheduled=scheduled,
            running=state["running"],
            waiting=self._waiting(scheduled),
            queued_bytes=state["bytes"],
            oldest_age=age,
            oldest_tenant=oldest.tenant if oldest else None,
            alert_age=self._alert_age,
            worst_tenant=worst.tenant if worst else None,
            worst_age=worst.age if worst else 0,
            worst_alert_age=worst.alert_age if worst else self._alert_age,
            late=self._why_late(worst, judged.late_tenants, stalled_for, bool(workers)),
            late_tenants=judged.late_tenants,
            never_late_tenants=0 if state["is_paused"] else never_late,
            stalled_for=stalled_for,
            waiting_tenants=max(state["waiting_tenants"], len(self._due)),
            tenant_count=self._snapshot.tenant_count,
            workers=len(workers),
            slots=sum(worker.slots for worker in workers),
            reservations=kept.reservations,
            kept_slots=self._policy._queue(self._name)._kept_slots,
            missing_slots=kept.missing_slots,
            kept_idle_slots=kept.idle_slots,
            paused=bool(state["is_paused"]),
            paused_shards=self._paused_shards,
            patient=self._policy._queue(self._name).patient,
            shed_level=max((tenant.shed_level for tenant in tenants.values()), default=0),
            unreported=self._snapshot.reports,
            recent_served=served,
            recent_seconds=busy_ms / 1000,
            recent_refused=refused,
            totals=_totals(self._snapshot.counts),
            tenants=tenants,
        )


def overrides(broker: Broker) -> dict[str, Override]:
    """Every tenant that has an override or is paused."""
    found: dict[str, Override] = {}

    def add_from(shard: Broker) -> None:
        cursor = None
        while cursor != b"0":
            _, (cursor, page) = shard.read(
                ("HSCAN", shard.keys.overrides, cursor or 0, "COUNT", _PAGE)
            )
            found.update(
                zip(map(unescape, page[::2]), map(Override.parse, page[1::2]), strict=True)
            )

    ask_all(broker, add_from)
    return dict(sorted(found.items()))


def inspect(
    broker: Broker,
    *,
    queues: Iterable[str] = (),
    most: int = 1000,
    named: Iterable[str] = (),
    only: str | None = None,
) -> stats.Stats:
    """Every queue that has had work or is in `queues` or the policy.

    With `only`, it reads that queue and no resource.
    Each lists its `most` notable tenants, and those of `named` that have work or lately had some.
    """
    survey, policy, named = Survey(broker), broker.policy(), list(named)
    most = max(1, most)  # Asked for the first 0 of a range, Redis would give all of it.
    times, dead = zip(*survey.each(lambda it: it.read(("ZCARD", it.keys.dead_times))), strict=True)
    now_ms, live = max(times), live_workers.live(survey)
    workers = [stats.WorkerStats(**info) for info in live]
    # A worker of layout 1 cannot see work in layout 2.
    served = {queue for info in live if "layout" in info for queue in info["queues"]}
    policies = defaultdict(list, {policy._fingerprint: ["this process"]})
    for worker in workers:
        policies[worker.policy].append(worker.hostname)
    configured = (name for name in (*queues, *policy.queues) if policy._queue(name).enabled)
    # Workers of layout 1 keep no slots.
    by_id = {it["worker_id"]: w for it, w in zip(live, workers, strict=True) if "layout" in it}
    kept, figures = KeptFigures(survey, by_id), {}
    old_queues = set(old_queue_names(broker))
    known = () if only else itertools.chain(*survey.each(records.queue_names))
    names = [only] if only else sorted({*known, *old_queues, *configured})
    for name in names:
        reading = _QueueReading(survey, name, most, kept.of_queue(name), name in old_queues)
        able = workers if name in served or not reading.has_own_work else []
        figures[name] = reading.figures([w for w in able if name in w.queues], named)
        if now_ms - reading.state["produced_at"] < _PRODUCER_SEEN_MS:
            policies[reading.state["producer_policy"]].append(f"{stats.LAST_PRODUCER} {name}")
    return stats.Stats(
        queues=figures,
        resources={} if only else resource_figures.of_resources(survey),
        workers=sorted(workers, key=lambda worker: worker.hostname),
        dead=sum(dead),
        policies=policies,
        shards=len(broker.client.shards),
        shards_down=sorted(survey.down),
    )
