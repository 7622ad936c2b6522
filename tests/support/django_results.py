"""Django settings for django-celery-results, with a database that fails when a test says so."""

import os
from pathlib import Path

from django.db import OperationalError
from django.db.backends.signals import connection_created

FOLDER = Path(os.environ["FAIRQUEUE_TEST_FOLDER"])
INSTALLED_APPS = ["django_celery_results"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": FOLDER / "results.db"}}
SECRET_KEY = "test"


def _fail_on_demand(execute, sql, parameters, many, context):
    """The first query for the task that `drop` names breaks the connection. `down` keeps it so."""
    drop = FOLDER / "drop"
    if drop.exists() and drop.read_text() in (parameters or ()):
        drop.rename(FOLDER / "dropped")
    elif not ((FOLDER / "dropped").exists() and (FOLDER / "down").exists()):
        return execute(sql, parameters, many, context)
    with open(FOLDER / "failures", "a") as failures:
        failures.write(".")
    context["connection"].connection.close()
    raise OperationalError("server closed the connection unexpectedly")


def _watch(connection, **_):
    connection.execute_wrappers[:] = [_fail_on_demand]


connection_created.connect(_watch)
