"""What `fq.stats()` returns. Times are seconds."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict

# The figures named `recent_` cover this minute and the four before it.
RECENT_MINUTES = 5
# Why a queue is late. The alerts page someone for each of these but "one_tenant".
LateCause = Literal["no_worker", "stalled", "many_tenants", "one_tenant"]
# What tasks wait for, apart from slots. The last two are scheduled, and the others are queued.
WaitCause = Literal["order", "unique", "resource", "member", "debounce", "pushback"]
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


class TenantStats(_Figures):
    queued: int
    held: int
    scheduled: int
    running: int
    oldest_age: float
    weight: float
    held_by: Literal["pause", "rate"] | None
    held_for: float
    at_max_running: bool
    resources: list[str]
    waits: list[Wait]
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
    late: LateCause | None
    late_tenants: int
    # How long work has waited with no task starting.
    stalled_for: float
    waiting_tenants: int
    tenant_count: int
    workers: int
    slots: int
    paused: bool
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
