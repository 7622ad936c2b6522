"""What one worker asks of its store about its leases. `across/worker.py` is this on a Cluster."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fairqueue._broker import leasing
from fairqueue._broker.broker import Broker
from fairqueue._broker.figures import Figures
from fairqueue._broker.leasing import Ending, Fetched, Keeping, QueueList, Swept, WorkerInfo


class WorkerCalls:
    """`leasing.py` says what each call does."""

    def __init__(self, broker: Broker, worker_id: str) -> None:
        self.broker, self.worker_id = broker, worker_id

    def fetch(
        self,
        number: int,
        free: int,
        queues: QueueList | Sequence[str],
        endings: Iterable[Ending] = (),
        *,
        strict: bool = False,
        keeping: Keeping | None = None,
    ) -> Fetched:
        return leasing.fetch(
            *(self.broker, self.worker_id, number, free, queues, endings),
            strict=strict,
            keeping=keeping,
        )

    def renew(self, running_us: Sequence[tuple[str, int]]) -> list[str]:
        return leasing.renew(self.broker, self.worker_id, running_us)

    def set_repeatable(self, lease: str, repeatable: bool) -> bool:
        return leasing.set_repeatable(self.broker, lease, repeatable)

    def sweep(
        self,
        info: WorkerInfo,
        lasts_s: float,
        *,
        held: int = 0,
        replaces: WorkerInfo | None = None,
        insisted: Iterable[str] = (),
        queue_list: QueueList | None = None,
        is_regular: bool = True,
    ) -> Swept:
        """One that is not regular was asked for by the last."""
        if info != replaces:
            leasing.recheck(self.broker, info.queues)
        return leasing.sweep(
            *(self.broker, info, lasts_s),
            held=held,
            replaces=replaces,
            insisted=insisted,
            queue_list=queue_list,
        )

    def keep_slots(self, keeping: Keeping, lasts_s: float) -> None:
        leasing.keep_slots(self.broker, self.worker_id, keeping, lasts_s)

    def send_figures(self, figures: Figures) -> None:
        figures.send(self.broker)

    def sign_off(self, info: WorkerInfo) -> None:
        leasing.sign_off(self.broker, info)
