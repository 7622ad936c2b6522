"""A queue's history as the shapes of SVG charts."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fairqueue._broker.history import Sample
from fairqueue._console.words import number
from fairqueue.monitoring._words import span

# The size of the drawing, which the page stretches.
WIDTH, HEIGHT = 600, 100
STEPS = 60
RANGES = {"10m": 600, "1h": 3600, "24h": 86400}
_ROUND_SECONDS = (1, 2, 4, 10, 20, 30, 60, 120, 240, 360, 600, 1200, 1800, 3600, 7200, 14400)

# A value for each step of time, the oldest first. None is a step with no sample.
Values = list[float | None]


class Line(NamedTuple):
    label: str
    # Its value now, if it has one.
    latest: str | None
    path: str
    area: str


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    # From the top down.
    ticks: list[str]
    # The height of the alert line, if it is within the chart.
    alert_y: float | None
    # What each step that has samples says when it is pointed at.
    tips: dict[int, str]
    summary: str


def _round_top(most: float) -> float:
    """The next of 2, 4, 6, 10, 20 and so on, whose halves are round too."""
    power = 10 ** math.floor(math.log10(max(most, 1)))
    return float(next(step * power for step in (2, 4, 6, 10) if step * power >= most))


def _round_seconds(most: float) -> float:
    return next((top for top in _ROUND_SECONDS if top >= most), 0) or _round_top(most / 3600) * 3600


def _y(value: float, top: float) -> float:
    return round(HEIGHT * (1 - value / top), 1)


def _line(label: str, values: Values, top: float, write: Callable[[float], str]) -> Line:
    path = area = ""
    for is_known, run in itertools.groupby(enumerate(values), lambda it: it[1] is not None):
        if is_known:
            points = [((at + 0.5) * WIDTH / STEPS, _y(value or 0, top)) for at, value in run]
            # Each run reaches the edges of its steps, so that a lone sample shows too.
            left, right = points[0][0] - WIDTH / STEPS / 2, points[-1][0] + WIDTH / STEPS / 2
            points = [(left, points[0][1]), *points, (right, points[-1][1])]
            through = "L".join(f"{x:g} {y:g}" for x, y in points)
            path += f"M{through}"
            area += f"M{left:g} {HEIGHT}L{through}L{right:g} {HEIGHT}Z"
    return Line(label, None if values[-1] is None else write(values[-1]), path, area)


def _chart(
    title: str, series: dict[str, Values], step_s: float, alert_age: float | None = None
) -> Chart:
    """With an `alert_age`, the values are seconds."""
    write: Callable[[float], str] = span if alert_age else number
    peaks = {label: max(filter(None, values), default=0) for label, values in series.items()}
    most = max(peaks.values())
    # A line that is far above the data would flatten it.
    alert = alert_age if alert_age and alert_age <= 5 * most else 0
    top = _round_seconds(max(most, alert * 1.1)) if alert_age else _round_top(most)
    tips = {}
    for at in range(STEPS):
        known = ((label, it) for label, values in series.items() if (it := values[at]) is not None)
        if said := ", ".join(f"{label.lower()} {write(value)}" for label, value in known):
            tips[at] = f"{span((STEPS - at - 1) * step_s)} ago: {said}"
    return Chart(
        title,
        [_line(label, values, top, write) for label, values in series.items()],
        [write(top), write(top / 2), "0"],
        _y(alert, top) if alert else None,
        tips,
        "; ".join(f"{label}: at most {write(peak)}" for label, peak in peaks.items()),
    )


def _highest(steps: Iterable[Sequence[Sample]], figure: str) -> Values:
    return [max((getattr(one, figure) for one in step), default=None) for step in steps]


def _rates(steps: Iterable[Sequence[Sample]], total: str) -> Values:
    """Each step's gain a second, from the last sample of the step before, if that has one."""
    values: Values = []
    before: Sequence[Sample] = ()
    for step in steps:
        run = [*before[-1:], *step]
        if step and (took_s := run[-1].at - run[0].at) > 0:
            # The totals start again when an idle queue is forgotten.
            values.append(max(0, getattr(run[-1], total) - getattr(run[0], total)) / took_s)
        else:
            values.append(None)
        before = step
    return values


def charts(samples: Sequence[Sample], now: float, seconds: int, alert_age: float) -> list[Chart]:
    if not samples:
        return []
    step_s = seconds / STEPS
    by_step = defaultdict(list)
    for sample in samples:
        by_step[int(sample.at // step_s)].append(sample)
    # Steps start at round times, so that the line keeps its shape. The newest may be empty yet.
    last = max(int(now // step_s) - 1, *by_step)
    steps = [by_step[at] for at in range(last - STEPS + 1, last + 1)]
    flows = {name: _rates(steps, name.lower()) for name in ("Finished", "Accepted")}
    for name in ("Refused", "Expired"):
        if any(values := _rates(steps, name.lower())):
            flows[name] = values
    tasks = {name: _highest(steps, name.lower()) for name in ("Queued", "Running")}
    return [
        _chart("Longest wait", {"Oldest": _highest(steps, "oldest_age")}, step_s, alert_age),
        _chart("Tasks", tasks, step_s),
        _chart("Tasks a second", flows, step_s),
    ]
