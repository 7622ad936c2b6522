import subprocess
import sys

import pytest

from tests.docs.test_samples import samples

PLANS = 'plans.gold = {}\ntenants.acme.plan = "gold"\n'
KEEPING = PLANS + "[queues.celery]\nheadroom = 1\nreserved_for_plans = { gold = 2 }"
FLOOD = ["0,flood,100"] * 12


def longest_waits(run):
    return {tenant: own["wait"]["max"] for tenant, own in run["tenants"].items()}


def test_what_a_reservation_costs_and_who_gains(runs):
    fifo, fair = runs([*FLOOD, "10,acme,5", "10,acme,5", "20,new,5"], KEEPING, slots=6)
    assert longest_waits(fifo) == {"flood": 100, "acme": 190, "new": 180}
    assert longest_waits(fair) == {"flood": 300, "acme": 0, "new": 0}
    # Three slots for as long as the flood waits, less the three tasks that used them.
    assert fair["idle"] == {"slot_seconds": 3 * 300 - 15, "share": 0.36875}
    kept = fair["kept"]
    assert (fifo["kept"], fifo["idle"]["slot_seconds"]) == (None, 0)
    assert (kept["slots"], kept["idle_before"]["slot_seconds"]) == (3, 0)
    assert [own["name"] for own in kept["gained"]] == ["acme", "new"]
    assert [own["name"] for own in kept["worse_off"]] == ["flood"]
    gold, others = kept["groups"]
    assert (gold["name"], gold["before"]["wait"]["max"], others["tenants"]) == ("gold", 90, 2)


def test_a_slot_that_idles_for_a_cap_is_not_blamed_on_the_reservation(runs):
    policy = "defaults.max_running = 1\nqueues.celery.reserved_for_tenants.acme = 1"
    _, fair = runs(["0,a,10"] * 2, policy, slots=4)
    assert fair["idle"]["slot_seconds"] == fair["kept"]["idle_before"]["slot_seconds"] == 10
    assert fair["kept"]["gained"] == fair["kept"]["worse_off"] == []


def test_a_tenant_whose_tasks_expire_has_not_gained(runs):
    rows = ["0,a,10,,15"] * 4
    _, fair = runs(rows, "queues.celery.reserved_for_tenants.acme = 1", slots=2)
    (change,) = fair["kept"]["worse_off"]
    assert (change["before"]["expired"], change["after"]["expired"]) == (0, 2)


@pytest.mark.parametrize(("other", "wait"), [("", 10), ("queues.other.enabled = false", 0)])
def test_only_a_stock_list_takes_another_queues_slots(runs, other, wait):
    policy = f"queues.celery.headroom = 1\n{other}"
    assert longest_waits(runs(["0,a,10,,,other"] * 2, policy, slots=2)[1]) == {"a": wait}


def test_a_patient_queue_keeps_its_own_slots(runs):
    policy = "[queues.bulk]\npatient = true\nconcurrency = 2\nheadroom = 1"
    rows = ["0,a,10,,,bulk", "0,a,10,,,bulk", "1,b,1,,,bulk", "0,c,10", "0,c,10"]
    assert longest_waits(runs(rows, policy, slots=2)[1]) == {"a": 10, "b": 0, "c": 0}


@pytest.mark.parametrize(
    ("row", "slots", "warning"),
    [
        ("0,acme,1", 4, None),
        ("0,acme,1", 3, "do not fit: it asks for 3 of 3"),
        ("0,other,1", 4, "plan gold has slots in queue celery, and no task there"),
        ("0,acme,1,,,mail", 4, "queue celery keeps slots, and the trace has no task in it"),
    ],
)
def test_warnings(command, row, slots, warning):
    done = command([row] * 3, KEEPING, slots=slots)
    assert warning in done.stderr if warning else not done.stderr
    assert "Warning" not in done.stdout


def test_the_table_and_the_plot(command, tmp_path):
    rows = [*FLOOD, "10,acme,5,,,,ann", "10,[red]$a$,5"]
    options = ["--plot", str(tmp_path / "waits.svg")]
    table = command(rows, PLANS, KEEPING, slots=6, options=options).output
    _, cost = table.split("p1 keeps 3 of 6 slots.")
    for words in ("plan gold", "90.0s -> 0", "2 gained", "[red]$a$", "0 (0.0%) -> 14.8m (37.1%)"):
        assert words in cost
    assert "37.1% of slot time" in (tmp_path / "waits.svg").read_text()


def test_the_how_to_shows_what_the_command_prints(command, tmp_path):
    (script,), (policy,), (shown,) = (
        samples("docs/how-to/simulate.md", language) for language in ("python", "toml", "text")
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    printed = command(None, policy, slots=8, options=()).stdout.replace("p0", "sold")
    assert " ".join(printed.split()).endswith(" ".join(shown.split()))
