"""A result backend in memory."""

from __future__ import annotations

from typing import Any

from celery import exceptions, states
from celery.backends.cache import CacheBackend, DummyClient


class MemoryBackend(CacheBackend):  # type: ignore[misc]
    """Nothing runs while a test waits, so waiting for a result fails at once."""

    def __init__(self, app: Any) -> None:
        super().__init__(app, backend="memory")
        self.client = DummyClient()
        # Celery's own is shared by the whole process, and forgets old results.
        self.client.cache = _Store()

    def wait_for(self, task_id: str, *arguments: Any, **options: Any) -> Any:
        self._require_ready(task_id)
        return super().wait_for(task_id, *arguments, **options)

    def get_many(self, task_ids: Any, *arguments: Any, **options: Any) -> Any:
        for task_id in task_ids:
            self._require_ready(task_id)
        return super().get_many(task_ids, *arguments, **options)

    def _require_ready(self, task_id: str) -> None:
        if (state := self.get_state(task_id)) not in states.READY_STATES:
            raise exceptions.TimeoutError(
                f"task {task_id} is {state}, and nothing runs by itself in a test: "
                "call the fake broker's run() or drain() first"
            )


class _Store(dict[Any, Any]):
    def incr(self, key: Any, delta: int = 1) -> int:
        count = int(self[key]) + delta
        self[key] = str(count)
        return count
