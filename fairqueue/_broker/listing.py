"""Lists single tasks in pages: running, then queued and held, then scheduled, and then dead."""

from __future__ import annotations

import base64
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, get_args

from fairqueue._broker import records
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import escape_once, unescape
from fairqueue._broker.tasks import StoredTask
from fairqueue._errors import utc_time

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
    # The form of its script's places. Lua relies on that, and a cursor may come from a URL.
    places: str


_NAME, _NUMBER, _INDEX = r"[\w.@%#-]+", r"\d{1,15}", r"\d{1,9}"
_ROW = rf"{_NUMBER},[\w.@%!/:+~-]+"
_NAMES, _MARK = rf"{_NAME}(,{_NAME})*", rf"({_NUMBER}\.{_NUMBER})?"
_SCAN, _BLOCK = rf"\d{{0,19}},({_NAMES})?", rf"{_INDEX},{_MARK}(,{_MARK})?"
_PATH = (_SCAN, _NAME, "[01]", _ROW, _NAMES, _SCAN, _NAME, _ROW, _BLOCK, _NUMBER, _INDEX)
_ELEMENT = rf"({_NUMBER},){{3}}{_NAME}"
_PARTS = (
    _Part("list_running", ("running",), False, rf"{_NAME} -?{_NUMBER}"),
    _Part("list_queued", ("queued", "held"), True, " ".join(f"({w})?" for w in (*_PATH, _ELEMENT))),
    _Part("list_scheduled", ("queued", "held", "scheduled"), True, rf"{_NUMBER}( {_NAME}){{3}}"),
    _Part("list_dead", ("dead",), False, rf"{_NUMBER} {_NAME}"),
)


class _Place(NamedTuple):
    part: int = 0
    queue: str = ""
    # As the part's script gave it, or empty for its start.
    inside: str = ""

    @property
    def cursor(self) -> str:
        return base64.urlsafe_b64encode(json.dumps(self).encode()).decode().rstrip("=")

    @classmethod
    def parse(cls, cursor: str) -> _Place:
        try:
            part, queue, inside = json.loads(base64.urlsafe_b64decode(cursor + "=="))
            pattern = f"({_PARTS[part].places})?"
            if part >= 0 and isinstance(queue, str) and re.fullmatch(pattern, inside, re.ASCII):
                return cls(part, queue, inside)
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


class _Search:
    def __init__(self, broker: Broker, wanted: Wanted, limit: int) -> None:
        self.found: list[TaskInfo] = []
        self._broker, self._wanted, self._limit = broker, wanted, limit

    def _step(self, place: _Place, *more: str) -> _Place | None:
        """Where its part goes on, or None at the end."""
        tenant, queue, state, name = self._wanted
        filters = (escape_once(word or "") for word in (place.queue or queue, tenant, state, name))
        most = self._limit - len(self.found)
        reply = self._broker.run(_PARTS[place.part].script, *filters, most, place.inside, *more)
        self.found += _parse(reply, place)
        return place._replace(inside=reply[1].decode()) if reply[1] else None

    def _running(self, start: _Place) -> Iterator[_Place]:
        _, all_ids = self._broker.read(("ZRANGE", self._broker.keys.lease_times, 0, -1))
        ids = sorted(one.decode() for one in all_ids)
        place: _Place | None = start
        while place:
            ids = [one for one in ids if one >= place.inside.partition(" ")[0]]
            if not ids:
                return
            yield place
            place = self._step(place, *ids[:_WORKERS_A_CALL])
            if not place and ids[_WORKERS_A_CALL:]:
                place = start._replace(inside=f"{ids[_WORKERS_A_CALL]} -1")

    def _through(self, start: _Place) -> Iterator[_Place]:
        place: _Place | None = start
        while place:
            yield place
            place = self._step(place)

    def steps(self, start: _Place) -> Iterator[_Place]:
        """Gives the place that it stands at before each call to Redis."""
        wanted = self._wanted
        queues = [wanted.queue] if wanted.queue else records.queue_names(self._broker)
        for number, part in enumerate(_PARTS):
            if wanted.state not in (None, *part.states):
                continue
            for queue in queues if part.is_by_queue else [""]:
                if (number, queue) >= start[:2]:
                    first = start if (number, queue) == start[:2] else _Place(number, queue)
                    yield from (self._through if number else self._running)(first)


def page(
    broker: Broker, wanted: Wanted, limit: int, cursor: str = "", seconds: float | None = None
) -> Page:
    """With `seconds` it stops looking after that long, and its cursor goes on from there."""
    search, began_at = _Search(broker, wanted, limit + 1), time.monotonic()
    start = _Place.parse(cursor) if cursor else _Place()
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
