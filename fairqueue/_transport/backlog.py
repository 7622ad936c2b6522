"""Counts the tasks that wait in a broker which is not the store."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from kombu.transport import virtual

from fairqueue._process import PerProcess

_PATIENCE_S = 3.0


class Backlog:
    """Not every transport has a timeout, so it asks on a thread that it may leave behind."""

    def __init__(self, app: Any) -> None:
        self._app = app
        # Held while the broker is being asked, so that a silent one keeps only one thread.
        self._asking = PerProcess(threading.Lock)

    def count(self, queues: list[str]) -> dict[str, int]:
        """It leaves out those that the broker did not answer for."""
        counts: dict[str, int] = {}
        if queues and self._asking.get().acquire(timeout=_PATIENCE_S):
            thread = threading.Thread(
                target=self._ask, args=(queues, counts), name="fairqueue-backlog", daemon=True
            )
            thread.start()
            thread.join(_PATIENCE_S)
        return dict(counts)

    def _ask(self, queues: list[str], counts: dict[str, int]) -> None:
        try:
            with contextlib.suppress(Exception), self._app.connection_for_read() as connection:
                connection.ensure_connection(max_retries=len(connection.alt), interval_start=0)
                channel = connection.channel()
                # On Redis a passive declaration misses a queue that has a `global_keyprefix`.
                is_passive = not isinstance(channel, virtual.Channel)
                for queue in queues:
                    try:
                        counts[queue] = channel.queue_declare(
                            queue, passive=is_passive
                        ).message_count
                    except connection.channel_errors as error:
                        if "NOT_FOUND" in str(error):
                            counts[queue] = 0
                        channel = connection.channel()
        finally:
            self._asking.get().release()
