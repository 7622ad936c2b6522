"""Who sends what, and how often.

Two tenants keep a backlog, so that their shares follow their weights. Each flood is late for a
while, and is gone before the next. The periods differ, so that the mix keeps changing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple

from fairqueue._demo.live import app

_SMALL = (
    *("alderwick", "bluefinch-media", "cobblewren", "dunmarrow", "emberlane-studio", "foxhollow"),
    *("glimmerdock", "hartsmere-legal", "inkwhistle", "junipergate", "larkmoor-dental"),
)
_MEMBERS = ("billing", "sales", "support")
_EVENTS = ("invoice.paid", "invoice.sent", "report.ready")
_STEPS = ("created", "paid", "packed", "shipped", "delivered")


class Call(NamedTuple):
    task: str
    tenant: str
    kwargs: dict[str, Any]
    member: str | None = None
    countdown: float | None = None


class Stream(NamedTuple):
    """Sends `calls`, `times` over, at the start and then about every `every_s`."""

    every_s: float
    times: int
    calls: Callable[[Random], Iterator[Call]]
    # A tenant and a count: it skips its turn while the tenant has that many documents queued.
    unless_queued: tuple[str, int] | None = None


def _number(draw: Random) -> int:
    return draw.randrange(10_000, 100_000)


def _invoices(*tenants: str, members: tuple[str, ...] = ()) -> Callable[[Random], Iterator[Call]]:
    def calls(draw: Random) -> Iterator[Call]:
        tenant, member = draw.choice(tenants), draw.choice(members) if members else None
        yield Call("documents.render_invoice", tenant, {"invoice": _number(draw)}, member)

    return calls


def _import_row(draw: Random) -> Iterator[Call]:
    yield Call("documents.import_row", app.FLOOD, {"row": _number(draw)}, "bulk-import")


def _preview(draw: Random) -> Iterator[Call]:
    # Behind a flood of the same member, it misses its deadline.
    yield Call("documents.draw_preview", app.FLOOD, {"invoice": _number(draw)}, "bulk-import")


def _report(draw: Random) -> Iterator[Call]:
    yield Call("documents.export_report", app.ON_QUOTA, {"report": _number(draw)})


def _reminder(draw: Random) -> Iterator[Call]:
    tenant, in_s = draw.choice((app.ENTERPRISE, app.PRO, app.QUIET)), draw.uniform(60, 900)
    yield Call("documents.send_reminder", tenant, {"invoice": _number(draw)}, countdown=in_s)


def _scans(draw: Random) -> Iterator[Call]:
    tenant = draw.choice(_SMALL)
    for megapixels in (draw.randrange(8, 50), draw.randrange(600, 2000)):
        scan = {"file": f"scan-{_number(draw)}.tiff", "megapixels": megapixels}
        yield Call("documents.read_scan", tenant, scan)


def _webhooks(*tenants: str) -> Callable[[Random], Iterator[Call]]:
    def calls(draw: Random) -> Iterator[Call]:
        tenant, event = draw.choice(tenants), draw.choice(_EVENTS)
        yield Call("webhooks.deliver", tenant, {"host": app.host_of(tenant), "event": event})

    return calls


def _order(draw: Random) -> Iterator[Call]:
    order = f"order-{_number(draw)}"
    for step in _STEPS:
        yield Call("webhooks.sync_order", app.ENTERPRISE, {"order": order, "step": step})


STREAMS = (
    Stream(420, 3, _scans),
    Stream(4, 30, _invoices(app.ENTERPRISE), unless_queued=(app.ENTERPRISE, 30)),
    Stream(5, 15, _invoices(app.PRO), unless_queued=(app.PRO, 15)),
    Stream(110, 45, _webhooks(app.SLOW)),
    Stream(360, 300, _import_row),
    Stream(17, 3, _invoices(app.FLOOD, members=_MEMBERS)),
    Stream(20, 1, _preview),
    Stream(7, 1, _invoices(app.QUIET)),
    Stream(3, 1, _invoices(*_SMALL)),
    Stream(130, 25, _invoices(app.ON_RATE)),
    Stream(25, 3, _report),
    Stream(45, 5, _reminder),
    Stream(2, 3, _webhooks(app.ENTERPRISE, app.PRO, app.FLOOD, *_SMALL[:3])),
    Stream(13, 2, _order),
)


class Load:
    def __init__(self, draw: Random, queued: Callable[[str], int]) -> None:
        self._draw, self._queued = draw, queued
        self._next_at = dict.fromkeys(STREAMS, 0.0)

    def due(self, now_s: float) -> Iterator[Call]:
        """`now_s` counts from the start. Turns that were missed are not made up."""
        for stream, at_s in self._next_at.items():
            if at_s <= now_s:
                self._next_at[stream] = now_s + stream.every_s * self._draw.uniform(0.8, 1.2)
                for _ in range(0 if self._has_enough(stream) else stream.times):
                    yield from stream.calls(self._draw)

    def _has_enough(self, stream: Stream) -> bool:
        enough = stream.unless_queued
        return enough is not None and self._queued(enough[0]) >= enough[1]
