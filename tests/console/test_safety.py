import pickle
import subprocess
import sys

import httpx
import pytest
from celery import Celery
from werkzeug.test import Client

from fairqueue import FairQueue, Use
from fairqueue._broker import changes
from fairqueue._console.changing import CHANGES
from fairqueue._console.pages import PAGES
from fairqueue._console.visit import url
from fairqueue.monitoring._words import printable
from fairqueue.web import Console
from fairqueue.web._serving import only_own_hosts
from tests.cli.desk import ODD_NAMES
from tests.console.reader import Reader
from tests.support.waiting import wait_for

MARKUP = "<img src=x>`<b>`</td>"


def is_paused(desk):
    return desk.json("tenant", "show", "acme")["paused"]


def test_authorize_is_asked_on_every_request(desk):
    desk.setup()
    answers = ["read"]
    client = Client(Console(desk.fq, authorize=lambda _: answers[-1]).wsgi)
    assert client.get("/").status_code == 200
    answers.append(None)
    for path in (*PAGES, *CHANGES, "static/live.js", "nothing"):
        for method in ("GET", "POST"):
            response = client.open(f"/{path}", method=method)
            assert (response.status_code, response.mimetype) == (403, "text/plain")


@pytest.mark.parametrize("answer", [True, "write", "admin", 1])
def test_an_answer_that_is_not_understood_lets_nobody_in(desk, answer):
    desk.setup()
    with pytest.raises(ValueError, match='authorize must return None, "read" or "change"'):
        Reader(desk.fq, answer).get()


def test_console_checks_its_arguments(desk):
    desk.setup()
    with pytest.raises(TypeError, match="authorize"):
        Console(desk.fq)
    with pytest.raises(TypeError, match="authorize is a function"):
        Console(desk.fq, authorize="read")
    with pytest.raises(TypeError, match="user is a function"):
        Console(desk.fq, authorize=print, user="ann")
    with pytest.raises(TypeError, match="FairQueue first, not Celery"):
        Console(desk.fleet.app, authorize=print)


def test_a_reader_is_offered_no_change_and_can_make_none(desk, reader):
    desk.setup({"resources": {"llm": {"limit": 1}}})
    (task,) = desk.send("acme")
    viewer, token = reader("read"), "a" * 64
    viewer.client.set_cookie("fairqueue_csrf", token)
    for page, query in (
        ("tenant", {"id": "acme"}),
        ("queue", {"name": "celery"}),
        ("task", {"id": task.id}),
        ("resource", {"name": "llm"}),
        ("tasks", {}),
    ):
        assert reader().get(page, **query).soup.select("form[method=post]")
        assert not viewer.get(page, **query).soup.select("form[method=post], .danger")
    for change in CHANGES:
        link = url(change, tenant="acme", id=task.id, name="llm")
        assert "not change" in viewer.open(link, 403, method="POST", data={"csrf": token}).text
    assert not is_paused(desk)
    assert desk.fq.find(task.id)


def test_a_get_changes_nothing(desk, reader):
    desk.setup({"resources": {"llm": {"limit": 1}}})
    (task,) = desk.send("acme")
    viewer = reader()
    for change in CHANGES:
        viewer.get(change, tenant="acme", id=task.id, name="llm", weight=3, csrf=viewer.token)
    assert not is_paused(desk)
    assert desk.fq.find(task.id)
    assert not changes.read(desk.broker, 1)


def test_a_form_needs_its_token_and_its_own_origin(desk, reader):
    desk.setup()
    viewer = reader()
    good = {"csrf": viewer.token}

    def send(data, status=403, by=viewer, **headers):
        by.open("/pause?tenant=acme", status, method="POST", data=data, headers=headers)

    send({})
    send({"csrf": "é" * 64})
    send(good, by=reader())
    send({"csrf": ""}, by=reader())
    send(good, Origin="http://localhost:8001")
    send(good, Origin="null")
    send(good, **{"Sec-Fetch-Site": "same-site"})
    assert not is_paused(desk)

    # Another process shares nothing with the one that gave the token.
    (other := reader()).client.set_cookie("fairqueue_csrf", good["csrf"])
    send(good, 200, by=other, Origin="http://localhost")
    assert is_paused(desk)


@pytest.mark.parametrize("back", ["//elsewhere.test/", "https://elsewhere.test", "./purge?queue=q"])
def test_a_change_leads_only_to_a_page_of_the_console(desk, reader, back):
    desk.setup()
    viewer = reader()
    link = url("pause", tenant="acme", back=back)[1:]
    assert viewer.client.post(link, data={"csrf": viewer.token}).location == "./"


@pytest.mark.parametrize("name", [MARKUP, "a/../b%2F?c=d&e#f+ g", "..", "*", *ODD_NAMES])
def test_any_name_stays_text_and_has_a_page(desk, reader, name):
    desk.setup({"resources": {"host": {"limit": 1}}}, backend=False)
    desk.worker()
    job = desk.flow_task(resource=Use("host", key_from="key"))
    for number in range(2):
        job.apply_async((name, name), task_id=name * (number + 1), member=name)
    desk.start(2)
    desk.now += 400
    viewer = reader(show_arguments=True, user=lambda _: name)
    tenant = viewer.open(viewer.get("tenants").soup.select_one("tbody a")["href"])
    assert "1 task (the oldest for 6m40s) waiting" in tenant.text
    viewer.post("pause", tenant=name)
    assert desk.fq.why(name)[0].waits_for == "tenant_pause"
    key = viewer.open(viewer.get("resource", name="host").soup.select_one("#keys tbody a")["href"])
    assert key.texts("h1") == tenant.texts("h1") == [printable(name)]
    pages = [tenant, key, viewer.get("task", id=name), viewer.get("cancel", id=name * 2)]
    pages += [viewer.get(page) for page in ("", "tasks", "changes")]
    pages += [viewer.get("tenants", q=name), viewer.get("queue", 404, name=name)]
    for page in pages:
        assert not page.soup.select("main img, code b")
        assert page.html.replace("\n", "").isprintable()


def test_every_answer_has_a_strict_policy_that_the_pages_keep(desk, reader):
    desk.setup()
    viewer = reader()
    for page in (viewer.get(), viewer.get("nothing", 404), reader(None).get(status=403)):
        policy = page.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert page.headers["Cache-Control"] == "no-store"
        assert not page.soup.select("style, [style], script:not([src])")
        assert "//" not in page.html


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_arguments_are_hidden_unless_asked_for_and_never_unpickled(desk, reader, tmp_path):
    desk.setup(accept_content=["json", "pickle"])
    plain = desk.tasks.echo.delay("a private value")
    assert "a private value" not in reader().get("task", id=plain.id).html
    assert "a private value" in reader(show_arguments=True).get("task", id=plain.id).text

    trap = Touches(tmp_path / "unpickled")
    pickled = desk.tasks.echo.apply_async((trap,), serializer="pickle")
    assert "Not decoded" in reader(show_arguments=True).get("task", id=pickled.id).text
    assert not trap.path.exists()
    pickle.loads(pickle.dumps(trap)).close()
    assert trap.path.exists()


def test_no_page_shows_a_password_from_a_url(desk, reader):
    desk.setup({"resources": {"host": {"limit": 1}}})
    desk.worker()
    job = desk.flow_task(resource=Use("host", key_from="key"))
    waiting = [job.delay("acme", "https://bob:hunter2@hooks.test/in") for _ in range(2)][1]
    desk.start(2)
    desk.now += 400
    viewer = reader(show_arguments=True)
    for page in (
        viewer.get(),
        viewer.get("tenant", id="acme"),
        viewer.get("resource", name="host"),
        viewer.get("task", id=waiting.id),
    ):
        assert "bob:**@hooks.test" in page.text
        assert "hunter2" not in page.html


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("smtp://bob@corp.test:hunter2@mail.test", "smtp://bob@corp.test:**@mail.test"),
        ("https://bob:hunter;2@hooks.test/in", "https://bob:**@hooks.test/in"),
        ("postgres://db:5432/a?password=hun@ter2", "postgres://db:5432/a?password=**"),
        ("redis://a?password=hunter;2&db=1", "redis://a?password=**&db=1"),
        ("mssql://db/a?uid=bob&pwd=hunter2", "mssql://db/a?uid=bob&pwd=**"),
        ("redis://a:1;sentinel://:hunter2@b:2", "redis://a:1;sentinel://:**@b:2"),
    ],
)
def test_a_password_is_hidden_whatever_signs_the_login_has(desk, reader, given, shown):
    desk.setup()
    task = desk.tasks.echo.delay(given)
    assert repr(shown) in reader(show_arguments=True).get("task", id=task.id).text


def test_the_log_stores_no_password_from_the_console_or_a_command(desk, reader):
    desk.setup({"resources": {"host": {"limit": 1}}})
    key = "https://bob:hunter2@hooks.test"
    desk.run("resource", "set", "host", "--key", key, "limit=2")
    reader().post("reset-resource", name="host", key=key)
    assert ["bob:**@hooks.test" in it.what for it in changes.read(desk.broker, 9)] == [True, True]


def test_a_redis_that_is_down_is_named_without_its_password(server):
    server.kill()
    app = Celery(broker=server.url.replace("//", "//bob:hunter2@"))
    page = Reader(FairQueue(app)).get("tasks", 503)
    assert f"Cannot reach Redis at redis://127.0.0.1:{server.port}" in page.text
    assert "hunter2" not in page.html


def test_a_broker_url_that_cannot_be_read_is_not_quoted():
    fq = FairQueue(Celery(broker="redis://bob:hunter2/x@127.0.0.1"))
    page = Reader(fq).get(status=400)
    assert "Percent-encode" in page.text
    assert "hunter2" not in page.html


@pytest.mark.parametrize(
    ("bind", "host", "is_answered"),
    [
        ("127.0.0.1", "localhost:9819", True),
        ("127.0.0.1", "[::1]:9819", True),
        ("127.0.0.1", "Ops.Test", True),
        ("127.0.0.1", "localhost.elsewhere.test", False),
        ("127.0.0.1", "192.0.2.1", False),
        ("127.0.0.1", "[", False),
        ("127.0.0.1", "", False),
        ("0.0.0.0", "192.0.2.1:9819", True),
        ("0.0.0.0", "elsewhere.test", False),
    ],
)
def test_by_itself_it_answers_only_to_its_own_hosts(bind, host, is_answered):
    app = only_own_hosts(lambda environ, start: "answered", bind, ["ops.test"])
    assert (app({"HTTP_HOST": host}, lambda *_: None) == "answered") == is_answered


def test_the_command_is_on_loopback_and_read_only(fleet):
    fleet.setup()
    process = fleet.spawn("-m", "fairqueue", "-A", "tests.support.app", "console", "--port", "0")
    address = wait_for(lambda: "/ (" in process.log and process.log.split(" at ")[1].split()[0])
    assert address.startswith("http://127.0.0.1:")
    with httpx.Client(base_url=address, trust_env=False) as client:
        assert "Nothing is late" in client.get("/").text
        assert "not change anything" in client.post("/pause?tenant=acme").text
        assert client.get("/", headers={"Host": "elsewhere.test"}).status_code == 403
        taken = fleet.run("fairqueue", "console", "--port", str(client.base_url.port))
    assert taken.returncode == 1
    assert "Address already in use. Give another --port" in taken.stderr
    assert process.stop() == 0


def test_without_the_extra_the_rest_of_web_works_and_the_console_says_what_to_install():
    source = """
import sys
sys.modules.update(dict.fromkeys(["a2wsgi", "jinja2", "markupsafe", "waitress", "werkzeug"]))
from celery import Celery
from fairqueue import FairQueue, _cli
from fairqueue.web import Console
try:
    Console(FairQueue(Celery(broker="redis://")), authorize=print)
except ImportError as error:
    print(error)
_cli.main(["console"])
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 1
    assert "pip install 'fairqueue[console]'" in done.stdout
    assert done.stderr == f"Error: {done.stdout}"
