import signal
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.console.browser.steps import press, started, waiting

HOSTS = "tests.console.browser.hosts"
GUNICORN = "gunicorn --preload --workers 2 --threads 2 --bind fd://{fd} {hosts}:{name}()"
UVICORN = "uvicorn --fd {fd} --factory {hosts}:{name}"
SERVERS = {"django_wsgi": GUNICORN, "django_asgi": UVICORN, "fastapi": UVICORN, "flask": GUNICORN}


@pytest.fixture(params=SERVERS)
def host(request, stage):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        command = SERVERS[request.param].format(fd=fd, hosts=HOSTS, name=request.param).split()
        process = subprocess.Popen(
            [sys.executable, "-m", *command], pass_fds=[fd], env=stage.fleet.env()
        )
    yield request.param, f"http://127.0.0.1:{port}/ops/queues"
    process.send_signal(signal.SIGINT)
    process.wait(60)


def test_it_works_under_a_prefix_and_the_hosts_login(stage, browse, host):
    def sign_in(name):
        page.context.add_cookies([{"name": "user", "value": name, "url": url.split("ops")[0]}])

    name, url = host
    ids = waiting(stage, tenant := f"{name}/../é%2F", 1)
    page = browse(None, base_url=url)
    assert page.goto(url).status == 403

    sign_in("bob")
    page.goto(url)
    assert page.url == f"{url}/"
    expect(page.locator(".top")).to_have_css("display", "flex")
    expect(page.get_by_role("button", name="Live")).to_be_visible()
    page.get_by_label("Find a task").fill(tenant)
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(tenant)
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)

    sign_in("ann")
    page.reload()
    action = page.locator("form", has_text="Resume").evaluate("form => form.action")
    assert page.request.post(action).status == 403
    press(page, "Resume")
    expect(page.get_by_role("status")).to_contain_text("Resumed")
    assert started(stage, ids, 1)
    assert {it["path"] for it in page.context.cookies() if "csrf" in it["name"]} == {"/ops/queues"}
    page.get_by_role("link", name="Changes").click()
    expect(page.locator("tbody .who").first).to_have_text("ann")
    expect(page.get_by_role("status")).to_have_count(0)
