"""Chromium, and the console of a fleet with a real worker. Each test has tenants of its own."""

import os
import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from fairqueue._broker.local import local_server
from fairqueue.web._serving import serving
from tests.console.reader import share_no_readings
from tests.support.fleet import Fleet
from tests.support.servers import PROGRAM

POLICY = {
    "plans": {"pro": {"weight": 4, "quota": "1000/month", "rate": "500/s"}},
    "tenants": {"acme": {"plan": "pro"}},
    "queues": {"unserved": {"alert_age": "1ms"}, "side": {}},
    "resources": {"llm": {"limit": 1}},
}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def chromium():
    names = (os.environ.get("FAIRQUEUE_TEST_BROWSER"), "chromium", "chromium-browser")
    if not (program := next(filter(None, map(shutil.which, filter(None, names))), None)):
        reason = "needs chromium on the PATH, or FAIRQUEUE_TEST_BROWSER"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="package")
def stage(chromium, tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        local_server(program=PROGRAM) as server,
        Fleet(server.url, tmp_path_factory.mktemp("console")) as fleet,
    ):
        share_no_readings(patch)
        tasks = fleet.setup(POLICY)
        fleet.worker("-Q", "celery,side", slots=2)
        with serving(fleet.fq, allow_changes=True, show_arguments=True) as url:
            yield SimpleNamespace(fleet=fleet, fq=fleet.fq, tasks=tasks, url=url)


@pytest.fixture
def browse(chromium, stage):
    """Opens a page. The test fails if a script does, or anything is blocked or from elsewhere."""
    contexts, faults = [], []

    def browse(link="", base_url=stage.url, **options):
        contexts.append(context := chromium.new_context(base_url=base_url, **options))
        origin = "/".join(base_url.split("/")[:3]) + "/"
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda it: "Content Security" in it.text and faults.append(it.text))
        page.on("request", lambda it: it.url.startswith(origin) or faults.append(it.url))
        if link is not None:
            page.goto(link or base_url)
        return page

    yield browse
    for context in contexts:
        context.close()
    assert not faults
