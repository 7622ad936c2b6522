"""A child that was forked without Python's at-fork hooks, as uWSGI does, shares no state."""

import json
import os

import pytest

# The C library's fork runs none of Python's hooks. The long switch interval keeps another thread
# from asking for the interpreter's lock at that moment, which would hang the child.
PRELUDE = """
import ctypes, json, os, sys, traceback
sys.setswitchinterval(1000)

def in_child(function):
    if pid := ctypes.PyDLL(None).fork():
        os.waitpid(pid, 0)
        return
    try:
        print(json.dumps(function()))
    except BaseException:
        traceback.print_exc()
    os._exit(0)
"""

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def printed_by(fleet, source):
    process = fleet.script(PRELUDE + source)
    assert process.popen.wait(60) == 0 and "Traceback" not in process.log, process.log
    return [json.loads(line) for line in process.log.splitlines()]


def test_each_child_draws_its_own_jitter(fleet):
    fleet.setup()
    source = """
from fairqueue._broker.refusals import with_jitter
from fairqueue.web._limiter import overloaded
for _ in range(4):
    in_child(lambda: [with_jitter(1), overloaded().retry_after])
"""
    assert [len(set(draws)) for draws in zip(*printed_by(fleet, source), strict=True)] == [4, 4]


def test_a_childs_guard_has_none_of_its_parents_requests(fleet):
    fleet.setup()
    source = """
from fairqueue.web import Guard
guard = Guard(limit=1)
guard._limiter.enter("normal", print)
with guard._limiter._lock:
    in_child(lambda: [guard._limiter.enter("bulk", print).state, guard.stats().admitted])
"""
    assert printed_by(fleet, source) == [["running", 1]]


def test_a_child_does_not_count_its_parents_refusals_again(fleet):
    fleet.setup()
    source = """
from fairqueue._broker.refusals import RecentRefusals, Verdict
memory = RecentRefusals(fq._broker)
memory._REMEMBER_S = 3600
for _ in range(8):
    memory.note("a", 1, Verdict("rate", "celery", "a", 3600))
assert memory.recall("celery", "a", 1)
in_child(memory.flush)
memory.flush()
os._exit(0)
"""
    printed_by(fleet, source)
    assert fleet.queue().totals.refused == {"rate": 1}


@pytest.mark.real_redis
def test_a_child_takes_slots_of_its_own_and_leaves_its_parents_held(fleet):
    fleet.setup({"resources": {"llm": {"limit": 2}}})
    source = """
from tests.support.waiting import wait_for

def in_use():
    return fq.stats().resources["llm"].in_use

def child():
    with fq.slot("llm", timeout=5):
        both = in_use()
    slot.__exit__(None, None, None)
    return [both, in_use()]

with (slot := fq.slot("llm")):
    # A thread that is still importing or connecting holds locks of Python's and the C library's.
    wait_for(lambda: b"blocked_clients:1" in fq._broker.client.command("INFO", "clients"))
    in_child(child)
print(in_use())
"""
    assert printed_by(fleet, source) == [[2, 1], 0]


def test_a_child_reads_an_edit_that_its_parent_was_in_the_middle_of(fleet):
    (path := fleet.folder / "fairqueue.toml").write_text("lease = 10")
    fleet.setup(path)
    source = """
with fq._source._reloading.get():
    fq._source.path.write_text("lease = 200")
    fq._source._recheck_at = 0
    in_child(lambda: fq._broker.policy().lease)
"""
    assert printed_by(fleet, source) == [200]
