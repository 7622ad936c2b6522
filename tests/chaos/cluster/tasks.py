"""The tasks of the chaos run on a Cluster. Each notes its start and its end outside Redis."""

import os
import time

from tests.support.clusters import tenant_on
from tests.support.tasks import note

# One is at home on each of the first three primaries, and a rebalance leaves it there.
HOME_OF = {tenant_on(shard, "api"): shard for shard in (4, 1, 7)}
LIMIT, LEASE_S = 2, 5
OPTIONS = {
    "early": {},
    "late": {"acks_late": True},
    "ordered": {"acks_late": True, "ordered_by": "key"},
    **{name: {"resource": name} for name in HOME_OF},
}


def add_tasks(fq, folder):
    def job(report=None, *, name, key=None, seconds=0):
        began = time.time()
        note(folder, "start", name=name)
        time.sleep(seconds)
        note(folder, "end", name=name, began=began, ok=report and report["ok"])

    for kind, options in OPTIONS.items():
        fq.task(name=kind, shared=False, **options)(job)


def setup(fleet):
    policy = {"lease": LEASE_S, "resources": {name: {"limit": LIMIT} for name in HOME_OF}}
    fleet.setup(policy, imports=[__name__], task_ignore_result=True)
    add_tasks(fleet.fq, fleet.folder)


if "FAIRQUEUE_TEST_FOLDER" in os.environ:  # In one of a fleet's processes.
    from tests.support import app

    add_tasks(app.fq, os.environ["FAIRQUEUE_TEST_FOLDER"])
