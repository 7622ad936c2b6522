"""The bootstep that puts fairqueue into `celery worker`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from celery import bootsteps, signals
from celery.utils.functional import maybe_list
from celery.utils.text import str_to_list
from redis import RedisError

from fairqueue._broker import admin, leasing
from fairqueue._broker.broker import Broker
from fairqueue._broker.fitness import UnfitServerError
from fairqueue._celery.options import TaskCatalogue
from fairqueue._celery.worker.adoption import Adoption
from fairqueue._celery.worker.after_task import AfterTask
from fairqueue._celery.worker.heartbeat import Heartbeat, learn_task_facts
from fairqueue._celery.worker.lease import Lease
from fairqueue._celery.worker.loops import Chore, Intake, Reports, Waiter
from fairqueue._celery.worker.oversight import Oversight
from fairqueue._celery.worker.puller import Puller
from fairqueue._celery.worker.reporting import Reporter
from fairqueue._errors import LayoutError, PolicyError
from fairqueue._hooks import check
from fairqueue._hooks.worker import wrap_revoke_commands
from fairqueue._transport.connections import Connections

logger = logging.getLogger("fairqueue")


class _Worker:
    """fairqueue's parts in one worker. They outlast the consumer's restarts."""

    def __init__(self, consumer: Any, broker: Broker, catalogue: TaskCatalogue, adoption: Adoption):
        self._consumer, self.broker, self._adoption = consumer, broker, adoption
        self.puller = Puller(consumer, broker, catalogue)
        self._reporter = Reporter(consumer.app, broker)
        self._reports = Reports(self.puller, self._reporter)
        self._heartbeat = Heartbeat(consumer, broker, self.puller, self._after_round)
        self._oversight = Oversight(broker, consumer.pool)
        self._chores: dict[str, Chore] = {}
        self._waiter: Waiter | None = None

    def start(self) -> None:
        learn_task_facts(self.broker, self._consumer)
        channel = self._consumer.task_consumer.channel
        channel.on_consume = self._on_consume
        self.puller.resume(channel)
        if self._chores:
            return
        self._warn_of_eviction()
        self._chores["reports"] = Chore("reports", self._reports.step)
        self._chores["intake"] = Chore(
            "intake", Intake(self.broker, self.puller, self._adoption).step
        )
        self._chores["oversight"] = Chore("oversight", self._oversight.step)
        self._chores["heartbeat"] = Chore("heartbeat", self._heartbeat.step)
        self.puller.on_reports = self._chores["reports"].nudge
        self.puller.on_watched_start = self._watch

    def close(self) -> None:
        """Called once the pool has stopped."""
        puller = self.puller
        puller.pause()
        self._reports.is_closing = True
        for lease in list(puller.leases.values()) if puller.pool.has_children else ():
            lease.end("lapsed")
        with contextlib.suppress(RedisError, OSError, LayoutError):
            puller.flush()
        for name, chore in self._chores.items():
            # Threads that a cold shutdown left running keep their leases until the process exits.
            if name != "heartbeat" or not puller.leases:
                chore.stop(wait_s=0 if name == "wait" else 5)
        if self._heartbeat.info:
            with contextlib.suppress(RedisError, OSError):
                leasing.sign_off(self.broker, self._heartbeat.info)

    def _warn_of_eviction(self) -> None:
        with contextlib.suppress(RedisError):  # An ACL may forbid INFO.
            policy = leasing.eviction_policy(self.broker)
            if policy and policy != "noeviction":
                logger.warning(
                    "Redis has maxmemory-policy %s, so when it is full it may evict %s. "
                    "Set maxmemory-policy to noeviction",
                    *(policy, "accepted tasks" if policy.startswith("allkeys") else "quotas"),
                )

    def _watch(self, lease: Lease) -> None:
        if self._oversight.watch(lease):
            self._chores["oversight"].nudge()

    def _on_consume(self) -> None:
        self.puller.alarm.ring()
        for name in ("heartbeat", "intake"):
            self._chores[name].nudge()

    def _after_round(self, reporting: list[str]) -> None:
        dispatcher = self._consumer.event_dispatcher
        sends_events = (
            dispatcher and dispatcher.enabled and "task" in (dispatcher.groups or ["task"])
        )
        self._reporter.event_hostname = self._consumer.hostname if sends_events else None
        if reporting:
            self._reports.elsewhere = reporting
            self._chores["reports"].nudge()
        queues = self.puller.queues()
        if self._waiter and self._waiter.queues != queues:
            self._waiter.retire()
            self._chores["wait"].stop()
            self._waiter = None
        if queues and not self._waiter:
            # Its connection blocks for seconds at a time, so it has a longer timeout of its own.
            self._waiter = Waiter(self.broker.with_timeout(10), self.puller, queues)
            self._chores["wait"] = Chore("wait", self._waiter.step)


def _storing_revokes(command: Callable[..., Any]) -> Callable[..., Any]:
    """A revoke can come from a client that has no fairqueue, such as Flower."""

    def wrapper(state: Any, task_id: Any, *rest: Any, **options: Any) -> Any:
        if worker := getattr(state.consumer, "fairqueue", None):
            with contextlib.suppress(RedisError, OSError):
                admin.revoke(worker.broker, [str(one) for one in maybe_list(task_id) or ()])
        return command(state, task_id, *rest, **options)

    return wrapper


def _check_server(broker: Broker) -> None:
    try:
        broker.read()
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


def add_to_workers(connections: Connections, catalogue: TaskCatalogue, adoption: Adoption) -> None:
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
                _check_server(broker)
            except (PolicyError, LayoutError, UnfitServerError) as error:
                raise SystemExit(f"fairqueue: {error}") from None
            wrap_revoke_commands(_storing_revokes)
            consumer.fairqueue = _Worker(consumer, broker, catalogue, adoption)

        def start(self, consumer: Any) -> None:
            consumer.fairqueue.start()
            if not consumer.hub:
                consumer.fairqueue.puller.alarm.start()

        def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
            consumer.fairqueue.puller.alarm.start()

        def stop(self, consumer: Any) -> None:
            consumer.fairqueue.puller.pause()

        def shutdown(self, consumer: Any) -> None:
            consumer.fairqueue.close()

    app.steps["consumer"].add(FairQueueStep)
    signals.celeryd_init.connect(note_queues, weak=False)
    signals.celeryd_after_setup.connect(choose_queues, weak=False)
    # A child that is spawned, not forked, has inherited nothing.
    signals.worker_process_init.connect(after_task.prepare, weak=False)
