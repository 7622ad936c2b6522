"""Lists single tasks in pages: running, then queued and held, then scheduled, and then dead."""

from __future__ import annotations

import base64
import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from fairqueue._broker import records
from fairqueue._broker.asking import Survey, time_ms
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape_once, unescape
from fairqueue._broker.tasks import StoredTask
from fairqueue._errors import utc_time

T = TypeVar("T")
State = Literal["queued", "held", "scheduled", "running", "dead"]
STATES: tuple[State, ...] = get_args(State)
_WORKERS_A_CALL = 50


@dataclass(frozen=True)
class TaskInfo:
    """One task in the store. `age` is seconds since `due_at`, which for a dead task is its end."""

    id: str
    name: str
    tenant: str
    member: str | None
    queue: str
    state: State
    age: float
    cost: float
    deadline: datetime | None
    due_at: datetime
    # Where the list that it came from goes on.
    _after: _Place | None = field(default=None, repr=False, compare=False, kw_only=True)


class Wanted(NamedTuple):
    tenant: str | None = None
    queue: str | None = None
    state: State | None = None
    name: str | None = None


class Page(NamedTuple):
    tasks: list[TaskInfo]
    # None at the end.
    cursor: str | None


class _Part(NamedTuple):
    script: str
    states: tuple[State, ...]
    is_by_queue: bool
    # 1 or -1 if it is in order of time, up or down. With 0 it goes shard after shard.
    order: int
    # The form of its script's places. Lua relies on that, and a cursor may come from a URL.
    places: str


_NAME, _NUMBER, _INDEX = r"[\w.@%#-]+", r"\d{1,15}", r"\d{1,9}"
_ROW = rf"{_NUMBER},[\w.@%!/:+~-]+"
_NAMES, _MARK = rf"{_NAME}(,{_NAME})*", rf"({_NUMBER}\.{_NUMBER})?"
_SCAN, _BLOCK = rf"\d{{0,19}},({_NAMES})?", rf"{_INDEX},{_MARK}(,{_MARK})?"
_PATH = (_SCAN, _NAME, "[01]", _ROW, _NAMES, _SCAN, _NAME, _ROW, _BLOCK, _NUMBER, _INDEX)
_ELEMENT = rf"({_NUMBER},){{3}}{_NAME}"
_PARTS = (
    _Part("list_running", ("running",), False, 0, rf"{_NAME} -?{_NUMBER}"),
    _Part(
        "list_queued", ("queued", "held"), True, 0, " ".join(f"({w})?" for w in (*_PATH, _ELEMENT))
    ),
    _Part("list_scheduled", ("queued", "held", "scheduled"), True, 1, rf"{_NUMBER}( {_NAME}){{3}}"),
    _Part("list_dead", ("dead",), False, -1, rf"{_NUMBER} {_NAME}"),
)


class _Place(NamedTuple):
    part: int = 0
    queue: str = ""
    # As the part's script gave it, or empty for its start.
    inside: str = ""
    # For a part that goes shard after shard.
    shard: int = 0

    @property
    def cursor(self) -> str:
        text = json.dumps(self if self.shard else self[:3])
        return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")

    @classmethod
    def parse(cls, cursor: str, shards: int) -> _Place:
        try:
            part, queue, inside, *shard = json.loads(base64.urlsafe_b64decode(cursor + "=="))
            place, pattern = cls(part, queue, inside, *shard), f"({_PARTS[part].places})?"
            is_on_a_shard = type(place.shard) is int and 0 <= place.shard < shards
            is_in_a_part = part >= 0 and isinstance(queue, str) and is_on_a_shard
            if is_in_a_part and re.fullmatch(pattern, inside, re.ASCII):
                return place
        except (ValueError, TypeError, IndexError, RecursionError):
            pass
        raise ValueError("that is not a place in the list of tasks; start from the first page")


def fields_of(stored: StoredTask, state: State, due_ms: float, now_ms: float) -> dict[str, Any]:
    """Those of a `TaskInfo`."""
    return {
        "id": stored.task_id,
        "name": stored.name,
        "tenant": stored.tenant,
        "member": stored.member,
        "queue": stored.queue,
        "state": state,
        "age": max(0, now_ms - due_ms) / 1000,
        "cost": stored.cost,
        "deadline": utc_time(stored.deadline_ms / 1000) if stored.deadline_ms else None,
        "due_at": utc_time(due_ms / 1000),
    }


def _parse(reply: list[Any], start: _Place) -> Iterator[TaskInfo]:
    for at in range(2, len(reply), 5):
        state, ref, record, due_ms, inside = reply[at : at + 5]
        if state == b"dead":
            stored = StoredTask.parse_text(record.split(b" ", 2)[2])._replace(task_id=unescape(ref))
        else:
            stored = StoredTask.parse(ref, record, b"")
        after = start._replace(inside=inside.decode())
        yield TaskInfo(**fields_of(stored, state.decode(), due_ms, reply[0]), _after=after)


def _in_time(place: _Place) -> tuple[int, str]:
    """A place in a part that is in order of time is "score member", and holds on any shard."""
    score, _, member = place.inside.partition(" ")
    return int(score), member


class _Search:
    def __init__(self, survey: Survey, wanted: Wanted, limit: int, *, may_skip: bool) -> None:
        self.found: list[TaskInfo] = []
        self._survey, self._wanted, self._limit, self._may_skip = survey, wanted, limit, may_skip

    def _ask(self, shard: Broker, question: Callable[[Broker], T]) -> T | None:
        answer = self._survey.ask(shard, question)
        if self._survey.down and not self._may_skip:
            self._survey.each(time_ms)  # So that the error names all that are down.
            self._survey.require_all()
        return answer

    def _call(
        self, shard: Broker, place: _Place, *more: str
    ) -> tuple[list[TaskInfo], _Place | None]:
        """Some tasks, and where the shard's part goes on, or None at its end."""
        tenant, queue, state, name = self._wanted
        filters = (escape_once(word or "") for word in (place.queue or queue, tenant, state, name))
        words = (*filters, str(self._limit - len(self.found)), place.inside, *more)
        if not (reply := self._ask(shard, lambda it: it.run(_PARTS[place.part].script, *words))):
            return [], None
        following = place._replace(inside=reply[1].decode()) if reply[1] else None
        return list(_parse(reply, place)), following

    def _step(self, shards: list[Broker], place: _Place, *more: str) -> _Place | None:
        """Of several shards' tasks, it keeps those up to where the slowest has got."""
        pages = [self._call(shard, place, *more) for shard in shards]
        if not pages[1:]:
            self.found += pages[0][0]
            return pages[0][1]
        rows = [(task._after or place, task) for tasks, _ in pages for task in tasks]
        ends = [(end, None) for _, end in pages if end]
        is_falling = _PARTS[place.part].order < 0
        # The sort is stable, so a task comes before an end that is at the same place.
        for at, task in sorted([*rows, *ends], key=lambda it: _in_time(it[0]), reverse=is_falling):
            if task is None:
                return at
            self.found.append(task)
        return None

    def _running(self, shards: list[Broker], start: _Place) -> Iterator[_Place]:
        all_ids = self._ask(
            shards[0], lambda it: it.read(("ZRANGE", it.keys.lease_times, 0, -1))[1]
        )
        ids = sorted(one.decode() for one in all_ids or ())
        place: _Place | None = start
        while place:
            ids = [one for one in ids if one >= place.inside.partition(" ")[0]]
            if not ids:
                return
            yield place
            place = self._step(shards, place, *ids[:_WORKERS_A_CALL])
            if not place and ids[_WORKERS_A_CALL:]:
                place = start._replace(inside=f"{ids[_WORKERS_A_CALL]} -1")

    def _through(self, shards: list[Broker], start: _Place) -> Iterator[_Place]:
        place: _Place | None = start
        while place:
            yield place
            place = self._step(shards, place)

    @cached_property
    def _queues(self) -> dict[str, list[Broker]]:
        """The shards that have each."""
        found = defaultdict(list)
        for shard in self._survey.shards:
            named = self._wanted.queue
            for queue in [named] if named else self._ask(shard, records.queue_names) or ():
                found[queue].append(shard)
        return dict(sorted(found.items()))

    def _stretches(self) -> Iterator[tuple[_Place, list[Broker]]]:
        """Where each starts, and the shards that it is on."""
        for number, part in enumerate(_PARTS):
            if self._wanted.state in (None, *part.states):
                queues = self._queues if part.is_by_queue else {"": self._survey.shards}
                for queue, shards in queues.items():
                    if part.order:
                        yield _Place(number, queue), shards
                    else:
                        yield from ((_Place(number, queue, "", it.number), [it]) for it in shards)

    def steps(self, start: _Place) -> Iterator[_Place]:
        """Gives the place that it stands at before each call to Redis."""
        for first, shards in self._stretches():
            if first >= (start_of_stretch := start._replace(inside="")):
                place = start if first == start_of_stretch else first
                yield from (self._through if first.part else self._running)(shards, place)


def page(
    broker: Broker,
    wanted: Wanted,
    limit: int,
    cursor: str = "",
    seconds: float | None = None,
    *,
    may_skip: bool = False,
) -> Page:
    """With `seconds` it stops looking after that long, and its cursor goes on from there.

    A shard that is down is an error, unless it `may_skip` those.
    """
    start = _Place.parse(cursor, len(broker.shards)) if cursor else _Place()
    survey = Survey(
        broker.of_tenant(wanted.tenant) if wanted.tenant else broker, patient=not may_skip
    )
    search, began_at = _Search(survey, wanted, limit + 1, may_skip=may_skip), time.monotonic()
    for number, place in enumerate(search.steps(start)):
        if len(search.found) > limit:
            break
        if number and seconds is not None and time.monotonic() - began_at > seconds:
            return Page(search.found, place.cursor)
    tasks = search.found[:limit]
    return Page(tasks, cursor_after(tasks[-1]) if search.found[limit:] else None)


def cursor_after(task: TaskInfo) -> str | None:
    """None for a task that came from no list."""
    return task._after.cursor if task._after else None


def look_for(broker: Broker, wanted: Wanted, task_id: str) -> str | None:
    """The cursor after a task, by going through the list from its start."""
    cursor: str | None = ""
    while cursor is not None:
        tasks, cursor = page(broker, wanted, 1000, cursor)
        if task := next((one for one in tasks if one.id == task_id), None):
            return cursor_after(task)
    return None
