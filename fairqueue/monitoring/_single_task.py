"""Where one task stands, what it waits for, and about when it will start."""

from __future__ import annotations

from dataclasses import dataclass

from fairqueue._broker import finding, history, inspector, records, resource_figures
from fairqueue._broker.asking import Survey
from fairqueue._broker.finding import Standing
from fairqueue._broker.listing import TaskInfo, fields_of
from fairqueue._broker.stats import Wait
from fairqueue.monitoring import _obstacles, _shards, _why
from fairqueue.monitoring._estimate import Surroundings, starts_in
from fairqueue.monitoring._watch import Watch
from fairqueue.monitoring._words import counted, span


@dataclass(frozen=True)
class FoundTask(TaskInfo):
    """`position` is how many of its tenant's tasks in its queue are to start first.

    `starts_in` is an estimate in seconds. `message` says all of it in plain words.
    """

    position: int | None
    waits_for: str | None
    starts_in: float | None
    message: str


def _surroundings(watch: Watch, task: Standing) -> Surroundings | None:
    """None if the task has ended since it was found."""
    broker, stored = watch.broker, task.stored
    stats = inspector.inspect(broker, most=1, named=[stored.tenant], only=stored.queue)
    queue = stats.queues[stored.queue]
    _shards.require_tenant(broker, stats, stored.tenant)
    if stored.tenant not in queue.tenants:
        return None
    known = (copy for copy in stored.copies if copy.resource in broker.policy().resources)
    lost = {copy: _shards.lost_copy(broker, copy, stats.shards_down) for copy in known}
    needed = (copy for copy in lost if not lost[copy])
    is_shared = any(stored.queue in one.queues and one.queues[1:] for one in stats.workers)
    (record,) = records.read_tenants(broker, stored.queue, [stored.tenant])
    is_lifo = broker.policy()._queue(stored.queue).order == "adaptive_lifo"
    return Surroundings(
        queue,
        queue.tenants[stored.tenant],
        watch.settings(stored.tenant),
        records.survey_queue(Survey(broker), stored.queue),
        record,
        {one.resource: resource_figures.read_copy(broker, one, stored.tenant) for one in needed},
        history.read(broker, stored.queue, 60) if is_shared else None,
        is_newest_first=is_lifo and bool(record["above"]),
        lost_copy=next(filter(None, lost.values()), None),
    )


def _not_due(task: Standing) -> tuple[str, str]:
    flow = task.stored.flow or {}
    for cause, field in (("pushback", "pushbacks"), ("debounce", "debounce")):
        if field in flow:
            return cause, _obstacles.of_wait(Wait.model_validate({"cause": cause, "tasks": 1}), {})
    return "schedule", f"its time, which is in {span((task.due_ms - task.now_ms) / 1000)}."


def _at_key(task: Standing, cause: str) -> str:
    keyword, key = "ordered_by" if cause == "order" else "unique_by", task.stored.key(cause)
    return f"an earlier task with {keyword} key {key!r} to end."


def _obstacle(task: Standing, around: Surroundings) -> tuple[str, str]:
    """A name for what the task waits for, and words to follow "It waits for"."""
    stored, cause = task.stored, task.lane.partition(":")[2]
    if task.state == "scheduled":
        return _not_due(task)
    if stop := _why.stop_of_all(stored.queue, around.queue, around.tenant, around.settings):
        return stop
    if cause in ("order", "unique"):
        return cause, _at_key(task, cause)
    if cause == "member":
        wait = Wait(cause="member", tasks=1, member=stored.member)
        return cause, _obstacles.of_member(wait, stored.tenant, around.settings.member_max_running)
    if around.lost_copy:
        return "resource", around.lost_copy
    if copy := task.waits_at:
        state = around.copies.get(copy.resource)
        known = {copy: state} if state else {}
        return cause, _obstacles.of_wait(Wait(cause="resource", tasks=1, **copy._asdict()), known)
    return _why.for_slot(stored.queue, around.queue, around.tenant, (task.position or 0) + 1)


def _place(task: Standing) -> str:
    if task.position is None:
        return ""
    if not task.position:
        return "It is next in its tenant's line. "
    return f"It is behind {counted(task.position, 'task')} of its own tenant. "


def _forecast(task: Standing, seconds: float | None) -> str:
    if seconds is None:
        return "There is no estimate of when it will start."
    start = f"It should start {'at any moment' if seconds < 0.1 else f'in about {span(seconds)}'}"
    if 0 < task.stored.deadline_ms < task.now_ms + seconds * 1000:
        return f"{start}, which is after its deadline, so it is likely to expire."
    return f"{start}."


def _describe(watch: Watch, task: Standing) -> FoundTask | None:
    fields = fields_of(task.stored, task.state, task.due_ms, task.now_ms)
    if task.state in ("running", "dead"):
        given_up = "It was given up on, and is on the dead list, from where it can be retried."
        message = "It is running." if task.state == "running" else given_up
        return FoundTask(**fields, position=None, waits_for=None, starts_in=None, message=message)
    if not (around := _surroundings(watch, task)):
        return None
    task = task._replace(turn=finding.turn_in_queue(watch.broker, task))
    (waits_for, words), seconds = _obstacle(task, around), starts_in(task, around)
    message = f"{_place(task)}It waits for {words} {_forecast(task, seconds)}"
    if 0 < task.stored.deadline_ms < task.now_ms:
        seconds, message = None, "Its deadline has passed, so it will expire without running."
    return FoundTask(
        **fields, position=task.position, waits_for=waits_for, starts_in=seconds, message=message
    )


def find(watch: Watch, task_id: str) -> FoundTask | None:
    task = finding.find(watch.broker, task_id)
    return task and _describe(watch, task)
