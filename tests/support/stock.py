"""A producer without fairqueue, and what it has left in the broker."""

import contextlib

from fairqueue.monitoring._watch import Watch
from tests.support.tasks import build


@contextlib.contextmanager
def stock_app(fleet):
    app, _, _ = build(fleet.folder, fleet.settings | {"fair": False})
    fleet._apps.append(app)
    yield app


def waiting_in_broker(fleet, queue="celery"):
    return Watch(fleet.fq).stock_tasks([queue]).get(queue)
