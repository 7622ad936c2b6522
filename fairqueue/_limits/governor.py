"""Moves an adaptive resource's limit. Any process that holds its slots takes a turn at this."""

from __future__ import annotations

from fairqueue._broker import limits
from fairqueue._broker.broker import Broker
from fairqueue._broker.names import Copy
from fairqueue._control import Sample, make_controller

GOVERN_EVERY_S = 0.1


def govern(broker: Broker, copy: Copy) -> None:
    resource = broker.policy().resources.get(copy.resource)
    if not (resource and resource.adaptive):
        return
    samples = limits.read_samples(broker, copy)
    if not samples.rows:
        return
    controller = make_controller(
        resource.adaptive,
        limit=resource._first_limit,
        min_limit=resource.min_limit,
        max_limit=resource._ceiling,
        slow_s=resource.slow,
    )
    if samples.controller:
        controller.restore(samples.controller)
    for row in samples.rows:
        controller.observe(Sample(*row))
    limits.write_limit(broker, copy, samples, controller.state(), controller.limit)
