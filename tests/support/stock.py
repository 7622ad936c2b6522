"""A producer without fairqueue, and what it has left in the broker."""

from fairqueue.monitoring._watch import Watch
from tests.support.tasks import build


def stock_app(fleet):
    app, _, _ = build(fleet.folder, fleet.settings | {"fair": False})
    fleet._apps.append(app)
    return app


def waiting_in_broker(fleet, queue="celery"):
    return Watch(fleet.fq).stock_tasks([queue]).get(queue)
