"""Prometheus metrics for a fairqueue app."""
