"""The bootstep that puts fairqueue into `celery worker`."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable
from typing import Any

from celery import bootsteps, signals
from celery.utils.functional import maybe_list
from celery.utils.text import str_to_list
from redis import RedisError

from fairqueue._broker import admin
from fairqueue._broker.broker import Broker
from fairqueue._broker.fitness import UnfitServerError
from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.worker.after_task import AfterTask
from fairqueue._celery.worker.intake import Intake
from fairqueue._celery.worker.parts import WorkerParts
from fairqueue._errors import LayoutError, PolicyError
from fairqueue._hooks import check
from fairqueue._hooks.worker import wrap_revoke_commands
from fairqueue._transport.connections import Connections
from fairqueue._transport.server import refuse_cluster_as_broker

logger = logging.getLogger("fairqueue")
# Celery's control commands are shared by the process, and learn only which consumer they act for.
_brokers: weakref.WeakKeyDictionary[Any, Broker] = weakref.WeakKeyDictionary()


def _storing_revokes(command: Callable[..., Any]) -> Callable[..., Any]:
    """A revoke can come from a client that has no fairqueue, such as Flower."""

    def wrapper(state: Any, task_id: Any, *rest: Any, **options: Any) -> Any:
        if broker := state.consumer and _brokers.get(state.consumer):
            with contextlib.suppress(RedisError, OSError):
                admin.revoke(broker, [str(one) for one in maybe_list(task_id) or ()])
        return command(state, task_id, *rest, **options)

    return wrapper


def _check_server(broker: Broker) -> None:
    try:
        broker.shards[0].read()
    except UnfitServerError:
        raise
    except (RedisError, OSError):
        pass  # Celery waits for Redis itself.


def _choose_queues(app: Any, broker: Broker, asked: list[str] | None) -> None:
    patient = {name for name, queue in broker.policy().queues.items() if queue.patient}
    if not asked:
        app.amqp.queues.deselect(sorted(patient))
    elif patient.intersection(asked) and not patient.issuperset(asked):
        logger.warning(
            "This worker mixes patient queues (%s) with urgent ones (%s), so each can take the "
            "other's slots. Give patient queues their own worker: `fairqueue fleet` does",
            *(
                ", ".join(sorted(patient.intersection(asked))),
                ", ".join(sorted(set(asked) - patient)),
            ),
        )


def add_to_workers(
    connections: Connections, catalogue: TaskCatalogue, intake_for: Callable[[Any], Intake]
) -> None:
    """`intake_for` is given a worker's consumer."""
    app, broker, after_task = connections.app, connections.broker, AfterTask(connections, catalogue)
    asked: dict[int, list[str] | None] = {}

    def note_queues(instance: Any, options: dict[str, Any], **_: object) -> None:
        asked[id(instance)] = str_to_list(options.get("queues"))

    def choose_queues(instance: Any, **_: object) -> None:
        if instance.app is app:
            _choose_queues(app, broker, asked.get(id(instance)))

    class FairQueueStep(bootsteps.StartStopStep):  # type: ignore[misc]
        requires = ("celery.worker.consumer.tasks:Tasks",)

        def __init__(self, consumer: Any, **options: Any) -> None:
            super().__init__(consumer, **options)
            try:
                check.require(check.WORKER_HOOKS)
                after_task.prepare()
                refuse_cluster_as_broker(app.connection_for_read())
                _check_server(broker)
            except (PolicyError, LayoutError, UnfitServerError) as error:
                raise SystemExit(f"fairqueue: {error}") from None
            wrap_revoke_commands(_storing_revokes)
            _brokers[consumer] = broker
            self._worker = WorkerParts(consumer, broker, catalogue, intake_for(consumer))

        def start(self, consumer: Any) -> None:
            self._worker.resume()
            if not consumer.hub:
                self._worker.start_pulling()

        def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
            self._worker.start_pulling()

        def stop(self, consumer: Any) -> None:
            self._worker.pause()

        def shutdown(self, consumer: Any) -> None:
            self._worker.close()

    app.steps["consumer"].add(FairQueueStep)
    signals.celeryd_init.connect(note_queues, weak=False)
    signals.celeryd_after_setup.connect(choose_queues, weak=False)
    # A child that is spawned, not forked, has inherited nothing.
    signals.worker_process_init.connect(after_task.prepare, weak=False)
