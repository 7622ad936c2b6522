"""The guard's options, and the importance that it gives each request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fairqueue._control import CoDel, Kind, make_controller
from fairqueue._policy.units import (
    IMPORTANCES,
    Duration,
    Importance,
    parse_duration,
    parse_importance,
)
from fairqueue._process import PerProcess
from fairqueue.web._limiter import GuardStats, RouteLimiter


class Guard:
    """A limit on the requests that one web process serves at once. It needs no Redis.

    Pass it to `ASGIMiddleware` or `WSGIMiddleware`. `routes` maps path prefixes to importances,
    and `importance`, a callable of the ASGI scope or WSGI environ, overrides it unless it returns
    None. Critical requests and the `health_checks` paths pass at once, and hold no slot.
    """

    def __init__(
        self,
        *,
        limit: int,
        adaptive: Kind | None = None,
        min_limit: int | None = None,
        max_limit: int | None = None,
        slow: Duration | None = None,
        waiting_room: int | None = None,
        max_wait: Duration = "1s",
        target_wait: Duration = "5ms",
        interval: Duration = "100ms",
        routes: Mapping[str, Importance] | None = None,
        importance: Callable[[Any], Importance | None] | None = None,
        health_checks: Iterable[str] = ("/health", "/healthz", "/livez", "/readyz"),
    ) -> None:
        _check_count("limit", limit, least=1)
        waiting_room = limit if waiting_room is None else waiting_room
        _check_count("waiting_room", waiting_room, least=0)
        slow_s = None if slow is None else _seconds("slow", slow)
        if adaptive is None:
            if (min_limit, max_limit, slow) != (None, None, None):
                raise ValueError("min_limit, max_limit and slow have no effect without adaptive")
            min_limit = max_limit = limit
        elif adaptive == "aimd" and slow is None:
            raise ValueError('adaptive="aimd" needs slow: try twice the normal latency')
        else:
            min_limit = min(4, limit) if min_limit is None else min_limit
            max_limit = 4 * limit if max_limit is None else max_limit

        def make_limiter() -> RouteLimiter:
            controller = None
            if adaptive is not None:
                controller = make_controller(
                    adaptive, limit=limit, min_limit=min_limit, max_limit=max_limit, slow_s=slow_s
                )
            return RouteLimiter(
                max_limit=max_limit,
                controller=controller,
                slow_s=slow_s,
                codel=CoDel(_seconds("target_wait", target_wait), _seconds("interval", interval)),
                waiting_room=waiting_room,
                max_wait_s=_seconds("max_wait", max_wait),
            )

        self._limiters = PerProcess(make_limiter)
        self._limiters.get()  # Raises now if an option is wrong.
        if importance is not None and not callable(importance):
            raise TypeError(f"importance is a callable, not {importance!r}; for paths, use routes")
        if isinstance(health_checks, str):
            raise TypeError(f"health_checks is a list of paths; write [{health_checks!r}]")
        self._callable = importance
        self._health_checks = {_as_folder(path) for path in health_checks}
        self._routes = sorted(
            ((_as_folder(path), _checked(value)) for path, value in (routes or {}).items()),
            key=lambda route: -len(route[0]),
        )

    def stats(self) -> GuardStats:
        """The present limit and load, and the counts so far, for this process."""
        return self._limiter.stats()

    @property
    def _limiter(self) -> RouteLimiter:
        return self._limiters.get()

    def _classify(self, path: str, request: Any) -> Importance:
        path = path.rstrip("/") + "/"
        if path in self._health_checks:
            return "critical"
        if self._callable and (chosen := self._callable(request)) is not None:
            return _checked(chosen)
        return next((value for prefix, value in self._routes if path.startswith(prefix)), "normal")


def check_guard(guard: object) -> Guard | None:
    if guard is None or isinstance(guard, Guard):
        return guard
    raise TypeError(f"guard is a Guard, such as Guard(limit=32), not {guard!r}")


def _check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} is a whole number, {least} or more, not {value!r}")


def _seconds(name: str, value: Duration) -> float:
    try:
        seconds = parse_duration(value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if seconds == 0:
        raise ValueError(f"{name} must be more than 0 seconds")
    return seconds


def _checked(importance: object) -> Importance:
    return IMPORTANCES[parse_importance(importance)]


def _as_folder(path: object) -> str:
    """With one closing slash, so that a prefix matches whole segments only."""
    if not isinstance(path, str) or not path.startswith("/") or set(path) & set("*{<"):
        raise ValueError(f'a path starts with "/" and has no pattern in it, unlike {path!r}')
    return path.rstrip("/") + "/"
