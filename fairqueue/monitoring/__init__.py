"""Prometheus metrics for an app's own registry."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fairqueue.monitoring._collector import Collector

__all__ = ["Collector"]


def __getattr__(name: str) -> object:
    # Every app imports this package, and prometheus_client fixes its mode when it is imported.
    if name != "Collector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fairqueue.monitoring._collector import Collector

    return Collector
