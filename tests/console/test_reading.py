import pytest

from fairqueue import QuotaExceeded
from fairqueue._broker import changes, directory, history
from fairqueue._broker.history import Sample
from fairqueue._console.charts import charts
from fairqueue._console.sharing import SharedReadings
from fairqueue._console.store import ROWS
from fairqueue.monitoring._fair_shares import fair_shares
from tests.console.reader import Page, Reader
from tests.support.servers import script_calls


def serve(desk, rounds, slots=4):
    for _ in range(rounds):
        desk.start(slots)
        desk.now += 1
        desk.finish()


def shares(desk):
    found = fair_shares(desk.broker, "celery", desk.fq.stats().queues["celery"])
    return {one.tenant: one for one in found}


def test_the_first_screen_says_whether_anything_is_late_for_whom_and_why(desk, reader):
    desk.setup({"queues": {"celery": {"alert_age": "1m"}}})
    viewer = reader()
    assert viewer.get().texts("#verdict") == ["Nothing is late No task is queued."]

    desk.send("acme", 5)
    desk.now += 20
    (verdict,) = viewer.get().texts("#verdict.warn")
    assert "work has no worker" in verdict
    assert "start celery worker for 'celery'" in verdict

    desk.worker()
    assert "acme in queue celery, which has waited 20s of 1m" in viewer.get().text

    desk.now += 50
    desk.start()
    (verdict,) = viewer.get().texts("#verdict.warn")
    assert verdict.startswith("Work is late for acme A task of acme has waited 1m10s in queue")
    assert "acme has 4 tasks (the oldest for 1m10s) waiting for slots, behind its own" in verdict

    desk.send("globex", 5)
    desk.now += 61
    (verdict,) = viewer.get().texts("#verdict.bad")
    assert "Work is late for 2 tenants in queue celery" in verdict
    assert "1 other tenant is late too: globex." in verdict
    assert "no task has started for 1m01s" in verdict


def test_what_a_quiet_tenant_leaves_is_due_to_the_others_by_weight(desk):
    desk.setup({"tenants": {"big": {"weight": 3}, "quiet": {"weight": 9}}})
    desk.worker(slots=4)
    for tenant, count in (("big", 100), ("small", 100), ("quiet", 8)):
        desk.send(tenant, count)
    serve(desk, 10)
    found = shares(desk)
    assert {name: round(one.due, 2) for name, one in found.items()} == {
        "big": 0.6,
        "small": 0.2,
        "quiet": 0.2,
    }
    assert all(one.got == pytest.approx(one.due, abs=0.03) for one in found.values())
    assert found["quiet"].why == "Gets all that it asks for"
    assert found["small"].why == "Wants more, and gets its share"

    desk.fq.set_tenant("small", weight=9)
    found = shares(desk)
    assert (round(found["small"].due, 2), round(found["big"].due, 2)) == (0.6, 0.2)
    assert found["small"].why == "Wants more, and has had less so far"

    desk.fq.pause(tenant="small")
    assert shares(desk)["small"].why == "Paused"


def test_a_small_backlog_that_stands_wants_more(desk):
    desk.setup()
    desk.worker(slots=4)
    desk.send("acme", 42)
    serve(desk, 10)
    assert shares(desk)["acme"].why == "Wants more, and gets its share"


def test_a_tenant_that_is_refused_is_not_said_to_get_all_that_it_asks_for(desk):
    desk.setup({"defaults": {"quota": "1/month"}})
    desk.worker()
    desk.send("acme")
    serve(desk, 1)
    with pytest.raises(QuotaExceeded):
        desk.send("acme")
    assert shares(desk)["acme"].why == "Keeps up, but had 1 call refused lately"


def test_tenants_that_are_not_listed_count_toward_what_is_due(desk, reader):
    desk.setup()
    desk.worker()
    for number in range(50):
        desk.send(f"t{number}")
    page = reader().get("queue", name="celery")
    assert page.texts("#shares .measure") == ["0% due 2%"] * ROWS
    assert f"{ROWS} of 50 tenants" in page.text


@pytest.mark.parametrize("seconds", [0, 60])
@pytest.mark.parametrize("text", ["", "É", "t1", "/"])
def test_the_directory_gives_each_tenant_once_whatever_knows_of_it(desk, text, seconds):
    in_policy = ["t1", "policy/é"]
    desk.setup({"tenants": {name: {"weight": 2} for name in in_policy}})
    desk.send("last month's T1")
    desk.now += 32 * 86400
    working, overridden = [f"t{n}" for n in range(12)] + ["café"], ["t2", "T1/override"]
    for name in working:
        desk.send(name)
    for name in overridden:
        desk.fq.set_tenant(name, weight=3)
    found, cursor = [], ""
    while cursor is not None:
        names, cursor = directory.page(desk.broker, text, 2, cursor, seconds)
        assert len(names) <= 2
        found += names
    known = {*in_policy, *working, *overridden, "last month's T1"}
    assert sorted(found) == sorted(name for name in known if text.lower() in name.lower())


def test_every_list_is_paged(desk, reader):
    names = [f"n{number:02}" for number in range(ROWS + 3)]
    desk.setup(
        {"queues": {it: {} for it in names[1:]}, "resources": {it: {"limit": 1} for it in names}}
    )
    for name in names:
        desk.send(name)
        desk.worker(name)
        changes.note(desk.broker, "ann", name)
    viewer = reader()
    for page in ("queues", "tenants", "tasks", "resources", "workers", "changes"):
        pages = viewer.all_pages(page, "tbody tr", list="all")
        assert list(map(len, pages)) == [ROWS, 3], page


def test_a_search_that_runs_out_of_time_offers_to_keep_looking(desk, reader, monkeypatch):
    monkeypatch.setattr("fairqueue._console.pages.tasks.SEARCH_S", 0)
    desk.setup()
    desk.send("acme", 3)
    wanted = desk.tasks.add.apply_async((1, 2), countdown=60)
    viewer = reader()
    first = viewer.get("tasks", name="add")
    assert "None found so far" in first.text
    assert not first.soup.main.get("data-source")
    assert [it for it in viewer.all_pages("tasks", "tbody .id", name="add") if it] == [[wanted.id]]


@pytest.mark.parametrize("page", ["tasks", "dead"])
def test_a_search_by_task_name_is_not_repeated_unasked(desk, reader, page):
    desk.setup()
    assert reader().get(page, tenant="acme").soup.main.get("data-source")
    assert not reader().get(page, name="add").soup.main.get("data-source")


def test_a_refresh_is_never_redirected(desk, reader):
    """The script takes that for a login page. A search refreshes if Redis was down."""
    desk.setup()
    desk.send("acme")
    answer = reader().client.get("/find?q=acme", headers={"X-Refresh": "1"})
    assert Page(answer).texts("h1") == ["acme"]


def test_empty_lists_say_so(desk, reader):
    desk.setup()
    for page, words in {
        "tenants": "No tenant to show",
        "tasks": "No task is waiting",
        "dead": "No task is dead",
        "resources": "The policy has no resource",
        "workers": "No worker is running",
        "changes": "Nothing has been changed yet",
    }.items():
        assert words in reader().get(page).text


@pytest.mark.parametrize(
    ("link", "status", "words"),
    [
        ("/queue?name=celeri", 404, "did you mean 'celery'?"),
        ("/queue", 400, "lacks its name"),
        ("/queue?name=celery&range=1y", 400, "one of 10m, 1h, 24h"),
        ("/queues?start=-1", 400, "number of rows"),
        ("/tasks?state=done", 400, "one of queued, held"),
        ("/tasks?after=x", 400, "start from the first page"),
        ("/tenants?list=all&after=1.0.x", 400, "start from its first page"),
        ("/tenant?id=" + "x" * 300, 400, "at most 256 bytes"),
        ("/tenant?id=%ff", 400, "cannot be read as UTF-8"),
        ("/resource?name=llm", 404, "no [resources.llm]"),
        ("/task?id=gone", 404, "has no outcome for it"),
        ("/find?q=gone", 404, "No such task or tenant"),
        ("/purge", 400, "neither a tenant nor a queue"),
        ("/tasks/1/x", 404, "no such page"),
    ],
)
def test_a_bad_address_gets_a_clear_message(desk, reader, link, status, words):
    desk.setup()
    assert words in reader().open(link, status).text


def test_a_change_that_comes_too_late_says_so_and_is_not_logged(desk, reader):
    desk.setup()
    (task,) = desk.send("acme")
    viewer = reader()
    assert "Cancel 1 task?" in viewer.get("cancel", id=task.id).text
    desk.start()
    (notice,) = viewer.post("cancel", id=task.id).texts(".notice.warn")
    assert notice == f"Nothing was cancelled. Task {task.id!r} is running."
    assert not changes.read(desk.broker, 1)
    assert not viewer.get().texts(".notice")


def test_an_old_form_does_not_undo_what_another_has_set_since(desk, reader):
    desk.setup()
    desk.fq.set_tenant("acme", weight=2, max_running=5)
    viewer = reader()
    fields = viewer.get("tenant", id="acme").soup.select("#settings table input")
    form = {field["name"]: field["value"] for field in fields}
    desk.fq.set_tenant("acme", weight=7)
    viewer.post("set-tenant", form=form | {"max_running": "", "rate": "5/s"}, tenant="acme")
    assert desk.json("tenant", "show", "acme")["override"] == {"weight": 7, "rate": "5/s"}


def test_drop_all_spares_tasks_that_died_after_the_question(desk, reader):
    def die():
        (task,) = desk.send("acme")
        desk.start()
        desk.finish("undecodable")
        desk.now += 1
        return task.id

    desk.setup()
    die(), die()
    question = (viewer := reader()).get("drop-all")
    assert "Drop 2 dead tasks?" in question.text
    desk.now += 1
    late = die()
    action = question.soup.select_one("main form")["action"]
    assert viewer.open(action, method="POST", data={"csrf": viewer.token}).texts(".id") == [late]


def test_a_queue_with_no_worker_gets_a_history_that_outlives_the_console(desk, reader):
    desk.setup()
    for _ in range(3):
        desk.send("acme", 2)
        reader().get("queue", name="celery")
        desk.now += 10
    assert [one.queued for one in history.read(desk.broker, "celery", 600)] == [2, 4, 6]
    assert "Queued 6" in reader().get("queue", name="celery").texts(".chart .legend")[1]


def test_a_chart_has_rates_and_leaves_a_gap_where_nothing_was_sampled():
    def sample(at, finished):
        return Sample(at, 5, 1, 30, accepted=0, finished=finished, refused=0, expired=0)

    samples = [sample(700, 0), sample(710, 40), sample(900, 900), sample(995, 9), sample(999, 17)]
    wait, _, flow = charts(samples, 1000, 600, alert_age=45)
    assert (wait.ticks, wait.alert_y) == (["1m", "30s", "0"], 25)
    assert wait.lines[0].path.count("M") == 3
    assert list(flow.tips.values()) == [
        "4m40s ago: finished 4, accepted 0",
        "0s ago: finished 2, accepted 0",
    ]


def test_a_reading_is_shared_for_a_while_and_a_slow_one_for_longer():
    now = [0.0]
    readings = SharedReadings(lambda: now[0])

    def read(at, takes=0):
        def slowly():
            now[0] += takes
            return at

        now[0] = at
        return readings.get("key", slowly, 2, rest=40)

    assert [read(0), read(1.9), read(2, takes=0.1), read(6), read(6.2)] == [0, 0, 2, 2, 6.2]


@pytest.mark.real_redis
def test_a_further_viewer_costs_redis_one_call(desk, monkeypatch):
    monkeypatch.setattr("fairqueue._console.store.SHARED_S", 600)
    monkeypatch.setattr("fairqueue._console.pages.queues.SHARED_S", 600)
    desk.setup()
    desk.send("acme")
    viewer = Reader(desk.fq)
    viewer.get()
    before = script_calls(desk.fleet.redis)
    viewer.get()
    assert script_calls(desk.fleet.redis) == before + 1
    assert "Paused" in viewer.post("pause", queue="celery").texts("#queues .tag")
