"""What `fq.stats()` returns. Times are seconds."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict

# The figures named `recent_` cover this minute and the four before it.
RECENT_MINUTES = 5
# In `Stats.policies`, this and a queue's name.
LAST_PRODUCER = "the last producer of"
# Why a queue is late. The alerts page someone for each of these but "one_tenant".
LateCause = Literal["no_worker", "stalled", "many_tenants", "own_alert_age", "one_tenant"]
# What tasks wait for, apart from slots. The last two are scheduled, and the others are queued.
WaitCause = Literal["order", "unique", "resource", "member", "debounce", "pushback"]
# A tenant's own `alert_age`, which takes the place of its queue's.
OwnAlertAge = float | Literal["never"] | None
BreakerState = Literal["closed", "open", "half_open"]


class _Figures(BaseModel):
    model_config = ConfigDict(frozen=True)


class Wait(_Figures):
    """Some of a tenant's tasks that wait for one thing.

    Only the oldest few keys of each cause are named. The rest are one `Wait` that names nothing.
    """

    cause: WaitCause
    tasks: int
    held: bool = False
    resource: str | None = None
    key: str | None = None
    # For "unique", the task's name.
    task: str | None = None
    # For "order" and "unique", the state of the task that has the key.
    ahead: Literal["running", "retrying", "waiting"] | None = None
    # For "member", the one that is at `member_max_running`.
    member: str | None = None


class MemberStats(_Figures):
    name: str
    # Leaves out its tasks that wait for a key or a resource.
    queued: int
    running: int
    oldest_age: float
    at_max_running: bool


class TenantStats(_Figures):
    queued: int
    held: int
    scheduled: int
    running: int
    oldest_age: float
    alert_age: OwnAlertAge
    late: bool
    weight: float
    held_by: Literal["pause", "rate"] | None
    held_for: float
    at_max_running: bool
    # It has work that is not held, is below its max_running, and the only free slots are others'.
    kept_back: bool
    resources: list[str]
    waits: list[Wait]
    # Members that have work. `members` has the oldest few that can start, and that are held.
    member_count: int
    members: list[MemberStats]
    shed_level: int
    recent_served: int
    recent_seconds: float
    recent_refused: int


class Histogram(_Figures):
    # Cumulative counts by upper bound; the last bound is "+Inf".
    buckets: dict[str, int]
    sum: float


class Totals(_Figures):
    """Counts since the queue's first task. They balance:

    accepted = queued + scheduled + running + finished + expired + revoked + dead + ejected
    """

    accepted: int
    # Calls that were merged into a waiting task. They are outside `accepted`.
    merged: int
    finished: dict[str, int]
    expired: int
    revoked: int
    dead: int
    ejected: int
    redelivered: int
    evicted: int
    refused: dict[str, int]
    would_refuse: dict[str, int]
    worker_seconds: float
    wait: Histogram
    run: Histogram


class Reservation(_Figures):
    """Slots that a queue keeps free."""

    queue: str
    kind: Literal["headroom", "plan", "tenant"]
    name: str | None = None
    slots: int
    # What the plan or the tenant runs now; for headroom, the tasks that started in it.
    running: int

    @property
    def wanted(self) -> int:
        """How many slots have to stay free for it now."""
        return self.slots if self.kind == "headroom" else max(0, self.slots - self.running)


class QueueStats(_Figures):
    queued: int
    held: int
    scheduled: int
    running: int
    waiting: dict[WaitCause, int]
    queued_bytes: int
    oldest_age: float
    oldest_tenant: str | None
    alert_age: float
    # The tenant that is furthest past the alert age that holds for it, or nearest to that. One that
    # is past an age of its own comes first. Where no tenant has its own, this is the oldest.
    worst_tenant: str | None
    worst_age: float
    worst_alert_age: float
    late: LateCause | None
    late_tenants: int
    # Tenants that have work which ages, and whose `alert_age` is "never".
    never_late_tenants: int
    # How long work has waited with no task starting.
    stalled_for: float
    waiting_tenants: int
    tenant_count: int
    workers: int
    slots: int
    # Those on its workers' slots: its own, and those of the workers' other queues.
    reservations: list[Reservation]
    # The sum of its own; and how many more live slots they need, for everyone else to have one.
    kept_slots: int
    missing_slots: int
    # Free slots of its workers that only a task with a claim on them may take now.
    kept_idle_slots: int
    paused: bool
    # On a Cluster, the shards where it is paused, if a pause or a resume did not reach them all.
    paused_shards: list[int] = []
    patient: bool
    shed_level: int
    unreported: int
    recent_served: int
    recent_seconds: float
    recent_refused: int
    totals: Totals
    tenants: dict[str, TenantStats]


class CopyStats(_Figures):
    """A resource's copy for one key, or its shared copy. Limits and rates are those in force."""

    limit: int | None
    in_use: int
    waiting_callers: int
    # Starts and tokens a second.
    rate: float | None
    tokens: float | None
    # The tokens that it owes. No call starts until its rate has paid them.
    token_debt: float
    pushed_back_for: float
    breaker: BreakerState
    # Those whose work it holds back alone, for their own failures or pushbacks.
    held_tenants: int


class ResourceStats(CopyStats):
    """The shared copy's figures, but that `in_use` and `waiting_callers` cover every copy."""

    # The holders of the busiest copy, which is what `limit` bounds.
    most_in_use: int
    # Keys that are held or waited for, and those that are pushed back or have an open breaker.
    busy_keys: int
    stopped_keys: int


class WorkerStats(_Figures):
    hostname: str
    slots: int
    queues: list[str]
    policy: str


class Stats(_Figures):
    queues: dict[str, QueueStats]
    resources: dict[str, ResourceStats]
    workers: list[WorkerStats]
    dead: int
    # Who runs which policy, by its fingerprint. More than one key means that they disagree.
    policies: dict[str, list[str]]
    # 0 unless the store is a Cluster. The figures leave out the shards that are down.
    shards: int = 0
    shards_down: list[int] = []
