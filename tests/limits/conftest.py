import pytest
from celery import Celery

from fairqueue import FairQueue
from tests.support.virtual import shared_server, world  # noqa: F401


@pytest.fixture
def make_fq():
    """Builds a `FairQueue` on a broker's URL, with a virtual clock if one is given."""
    apps = []

    def make(url, policy=None, clock=None):
        apps.append(Celery("gates", broker=url, set_as_current=False))
        fq = FairQueue(apps[-1], policy)
        fq._broker.clock = clock
        return fq

    yield make
    for app in apps:
        # The embedded broker polls every open connection, so leftovers slow later tests.
        app.fairqueue._broker.client.close()
        app.fairqueue._quick_broker.client.close()
        app.close()
