"""Prometheus metrics for an app's own registry."""

from fairqueue.monitoring._collector import Collector

__all__ = ["Collector"]
