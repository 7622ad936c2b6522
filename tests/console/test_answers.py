"""What the console answers when someone asks after one task or one tenant."""

import pytest
from celery.exceptions import TaskRevokedError

from tests.cli.test_tasks import TRIPPED, Tripwire
from tests.console.test_reading import serve


def test_a_task_that_has_ended_is_shown_with_its_outcome(desk, reader):
    desk.setup()
    backend = desk.fleet.app.backend
    backend.mark_as_done("done", "a secret")
    backend.mark_as_failure("broke", KeyError("<b>a secret</b>"))
    backend.mark_as_failure("late", TaskRevokedError("expired"), state="REVOKED")
    (task,) = desk.send("acme")
    desk.fq.cancel(task.id)
    for task_id, words in {
        "done": "It succeeded.",
        "broke": "It failed with KeyError.",
        "late": "It expired",
        task.id: "It was cancelled",
    }.items():
        page = reader().get("find", q=task_id)
        assert words in page.text
        assert "secret" not in page.html
        assert words in desk.run("why", task_id)
        assert words in desk.run("tasks", "show", task_id, code=1)
    assert "<b>a secret</b>" in reader(show_arguments=True).get("task", id="broke").text


def test_a_result_is_never_unpickled(desk, reader):
    desk.setup(result_serializer="pickle", result_accept_content=["pickle"])
    desk.fleet.app.backend.mark_as_done("done", Tripwire())
    TRIPPED.clear()
    assert "from your own code" in reader().get("task", id="done", status=404).text
    assert not TRIPPED


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        (False, "no result backend"),
        ("rpc://", "from your own code"),
        ("nonsense://", "The result backend failed"),
    ],
)
def test_a_backend_that_cannot_tell_the_outcome_is_named(desk, reader, backend, words):
    desk.setup()
    desk.fleet.app.conf.result_backend = backend or None
    assert words in reader().get("task", id="gone", status=404).text
    desk.fleet.app.conf.result_backend = None


def test_a_task_that_cannot_meet_its_deadline_is_promised_no_start(desk, reader):
    desk.setup()
    desk.worker(slots=1)
    desk.send("acme", 60)
    serve(desk, 10, slots=1)
    (task,) = desk.send("acme", deadline="5s")
    assert "After its deadline" in reader().get("task", id=task.id).text
    desk.now += 6
    found = desk.fq.find(task.id)
    assert (found.starts_in, found.message[:23]) == (None, "Its deadline has passed")
    assert "Expected start Never" in " ".join(reader().get("task", id=task.id).texts("dt, dd"))


def test_a_paused_tenant_is_on_the_first_screen_among_busier_ones(desk, reader):
    desk.setup()
    desk.worker(slots=8)
    desk.fq.pause(tenant="vip")
    desk.send("vip", 10)
    for number in range(7):
        desk.send(f"t{number}")
    serve(desk, 1, slots=8)
    page = reader().get()
    assert "Tenant 'vip' is paused, with 10 tasks waiting." in page.text
    assert page.texts(".shares tbody th")[0] == "vip"
    assert reader().get("tenants").texts("tbody .name")[0] == "vip"


def test_with_no_worker_the_largest_backlogs_come_first(desk, reader):
    desk.setup()
    backlogs = {"zeta": 3, " zeta": 2} | {f"a{number}": 1 for number in range(7)}
    for tenant, count in backlogs.items():
        desk.send(tenant, count)
    assert reader().get().texts(".shares tbody th")[:2] == ["zeta", "␣zeta"]


def test_a_tenants_page_counts_its_dead_tasks(desk, reader):
    desk.setup()
    desk.send("crashy", 3)
    desk.send("other")
    desk.start(4)
    desk.finish("undecodable")
    page = reader().get("tenant", id="crashy")
    assert "It has 3 dead tasks" in page.text
    assert len(reader().open(page.link("See its dead tasks")).texts("tbody tr")) == 3


def test_the_last_part_of_a_task_name_finds_it(desk, reader):
    def export(): ...

    desk.setup()
    task = desk.fq.task(name="shop.export", shared=False)(export).delay()
    desk.send("acme")
    assert reader().get("tasks", name="export").texts("tbody .id") == [task.id]
