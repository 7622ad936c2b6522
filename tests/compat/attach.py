"""Copied beside Celery's own tests as their conftest: it gives every app a FairQueue."""

import os

from celery import Celery

from fairqueue import FairQueue

_init = Celery.__init__


def _attach(sender, **_):
    if not hasattr(sender, "fairqueue"):
        FairQueue(sender, store=os.environ.get("TEST_STORE"))


def _init_with_fairqueue(app, *arguments, **options):
    _init(app, *arguments, **options)
    app.on_after_configure.connect(_attach, weak=False)


Celery.__init__ = _init_with_fairqueue
