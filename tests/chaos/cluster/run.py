"""The chaos run on a Cluster: three primaries with a replica each, and another Redis as the broker.

Each phase puts one of `faults.py` under `load.py`, and is then drained and checked by itself.
"""

import contextlib
import random
import re
import time

from fairqueue._broker.local import local_server
from tests.chaos.cluster import faults, tasks
from tests.chaos.cluster.load import Load
from tests.chaos.cluster.verdict import Verdict
from tests.support.clusters import local_cluster
from tests.support.fleet import Fleet
from tests.support.servers import PROGRAM
from tests.support.waiting import wait_for

PHASES = faults.reshard, faults.fail_over, faults.kill_primary, faults.kill_with_replica_cut_off
USUAL_TASKS, _SHORT_TASKS = 6000, 2000
_NODE_OPTIONS = (
    *("--cluster-node-timeout", "2000", "--cluster-allow-replica-migration", "no"),
    *("--cluster-replica-validity-factor", "0", "--repl-ping-replica-period", "1"),
)
# What may stay on a shard: state for each queue, resource or process, and usage.
_LASTING = re.compile(
    r"\{fq-[\d-]+\}:(meta|workers|2:(queues|rule.*|senders|lease.*|usage.*|room:\w+|r:\w+"
    r"|q:\w+(:counts|:wake|:news|:(long-)?history|:(served|busy|refused):\d+)?))$"
)
# After a crash, a part of a group waits a minute for its producer.
_SETTLES_S = 90


@contextlib.contextmanager
def servers(folder):
    with (
        local_server(program=PROGRAM) as broker,
        local_cluster(replicas=1, options=_NODE_OPTIONS) as cluster,
        Fleet(broker.url, folder, store=cluster.url) as fleet,
    ):
        yield fleet, cluster


def _leftovers(cluster):
    """A fan-out's results stay until they expire, and have no expiry until it has ended."""
    return [
        key
        for node in cluster.primaries
        for key in map(bytes.decode, node.redis.scan_iter(count=5000))
        if not _LASTING.match(key) and not (":batch:" in key and node.redis.ttl(key) != -1)
    ]


def _abort_reservations(broker):
    """Spares a short run the minute after which workers do this."""
    for shard in broker.shards:
        prefix = f"{shard.keys.shared}2:"
        for name in map(bytes.decode, shard.client.command("ZRANGE", f"{prefix}groups", 0, -1)):
            if b'"reserving"' in (shard.client.command("GET", f"{prefix}g:{name}") or b""):
                shard.run("step_group", name, "abort")


def _settle(fleet, cluster):
    """Returns the queue's totals, and what is stuck."""
    gives_up_at = time.monotonic() + _SETTLES_S
    while (left := _leftovers(cluster)) and time.monotonic() < gives_up_at:
        time.sleep(0.3)
    try:
        return fleet.drained(timeout=5).totals, [f"keys left over: {left[:30]}"] * bool(left)
    except AssertionError as error:
        return fleet.queue().totals, [f"no balance once drained: {error}", f"left: {left[:30]}"]


def _run_phase(fleet, cluster, fault, count, seed):
    before, is_short = fleet.queue().totals.accepted, count < _SHORT_TASKS
    with Load(fleet, fault.__name__, seed) as load:
        wait_for(lambda: load.sent >= count / len(PHASES) / 2, 60 + count)
        happened = fault(cluster, random.Random(f"{seed} {fault.__name__}"), is_short)
        enough = max(load.sent + 50, count / len(PHASES))
        wait_for(lambda: load.sent >= enough, 60 + count)
    stopped_at = time.monotonic()
    if is_short and happened.crash:
        _abort_reservations(fleet.fq._broker)
    totals, stuck = _settle(fleet, cluster)
    verdict = Verdict(load.publishes, fleet.record("end"), happened.crash)
    found = stuck + verdict.faults
    if not happened.crash and totals.accepted - before != verdict.ran:
        found.append(f"the queue accepted {totals.accepted - before}, and {verdict.ran} ran")
    for worker in fleet.processes:
        if worker.popen.poll() is not None or "Traceback" in worker.log:
            found.append(f"{worker.name} failed: {worker.log.partition('Traceback')[2][:2500]}")
    lines = [*verdict.lines, f"settled {time.monotonic() - stopped_at:.1f} s after the load"]
    lines += [f"FAULT: {one}" for one in found[:12]]
    return not found, [happened.story, *(f"  {line}" for line in lines)]


def run(fleet, cluster, count, seed, report):
    """Adds to the report as it goes, and stops at the first phase that fails."""
    tasks.setup(fleet)
    fleet.workers(3, slots=5)
    fleet.app.tasks["early"].delay(name="first")
    fleet.drained()
    for fault in PHASES:
        passed, lines = _run_phase(fleet, cluster, fault, count, seed)
        report += lines
        if not passed:
            return False
    return True
