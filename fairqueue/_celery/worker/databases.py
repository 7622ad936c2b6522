"""What the worker's background threads must know of SQL databases behind the app's own code."""

from __future__ import annotations

import contextlib
import sys


def close_connections() -> None:
    """Closes this thread's Django connections, as Celery does around each task.

    Django never replaces a connection that has broken until it is closed.
    """
    if django_db := sys.modules.get("django.db"):
        with contextlib.suppress(Exception):  # Django may have no settings, or the close may fail.
            django_db.connections.close_all()


def is_connection_error(error: BaseException) -> bool:
    """Django, SQLAlchemy and every driver have their own classes, under the names of PEP 249."""
    names = {kind.__name__ for kind in type(error).__mro__}
    return not names.isdisjoint(("OperationalError", "InterfaceError"))
