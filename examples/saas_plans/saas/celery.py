import os
from pathlib import Path

from celery import Celery

from fairqueue import FairQueue

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "saas.settings")
app = Celery("saas")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
fq = FairQueue(app, Path(__file__).parents[1] / "fairqueue.toml")
