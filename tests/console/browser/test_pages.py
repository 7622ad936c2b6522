import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from fairqueue._console.pages import PAGES
from tests.console.browser.steps import PHONE, dead, press, waiting

LONG = "a-tenant-with-a-very-long-name-" * 8
# What each page must say.
VIEWS = {
    "": "Work is late for stranded",
    "queues": "No worker",
    "queue?name=celery": "Longest wait",
    "tenants": "of 1,000",
    "tenant?id=acme": "Members in celery",
    "members?tenant=acme&queue=celery": "ann",
    "tasks?queue=unserved": "stranded",
    "task?id=the-export": "No estimate",
    "dead": "doomed",
    "find?q=nothing": "No such task or tenant",
    "resources": "llm",
    "resource?name=llm": "In use",
    "workers": "w0@test",
    "policy": "1,000/month",
    "changes": "Who changed what",
    "purge?tenant=stranded": "Purge 1 waiting task",
}


@pytest.fixture(scope="module")
def scene(stage):
    stage.tasks.work.delay("acme").get(30)
    stage.fq.pause(tenant="acme")
    stage.tasks.work.apply_async(("acme",), member="ann")
    stage.tasks.work.apply_async(("stranded",), queue="unserved", task_id="the-export")
    waiting(stage, LONG, 1)
    (dead_id,) = dead(stage, "doomed")
    yield
    stage.fq.drop_dead(dead_id)
    for tenant in ("acme", "stranded", LONG):
        stage.fq.purge(tenant=tenant)
        stage.fq.resume(tenant=tenant)


def test_no_page_is_left_out():
    assert {link.partition("?")[0] for link in VIEWS} >= set(PAGES)


@pytest.mark.parametrize(
    "options",
    [{"color_scheme": "light"}, {"color_scheme": "dark", "viewport": PHONE}],
    ids=["desktop-light", "phone-dark"],
)
def test_each_page_shows_its_subject_fits_and_passes_axe(scene, browse, options):
    page, axe = browse(None, **options), Axe()
    page.add_init_script("document.addEventListener('DOMContentLoaded', () => live.click())")
    for link, words in VIEWS.items():
        page.goto(f"./{link}")
        expect(page.locator("main")).to_contain_text(words)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), link
        results = axe.run(page)
        assert not results.violations_count, f"{link}: {results.generate_report()}"
    is_dark = page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 18, 24)"
    assert is_dark == (options["color_scheme"] == "dark")


def test_a_task_is_found_and_bumped_from_the_keyboard(stage, browse):
    *_, last = waiting(stage, "typist", 3)
    page = browse()
    page.keyboard.press("/")
    page.keyboard.type(f" {last}\n")
    expect(page.locator("#stats")).to_contain_text("3rd")
    page.wait_for_load_state()
    for key in ("Tab", "Enter", "Tab"):  # The first stop skips to the content.
        page.keyboard.press(key)
    expect(page.locator(":focus")).to_have_text("Bump to the front")
    page.keyboard.press("Enter")
    expect(page.locator("#stats")).to_contain_text("Next")


def test_searches_and_filters_have_urls(stage, browse):
    (task_id,) = waiting(stage, "Filtered/1", 1)
    page = browse("tenants")
    page.get_by_label("Part of a tenant id").fill("filtered")
    press(page, "Search")
    page.get_by_role("link", name="Filtered/1").click()
    press(page, "See its tasks")
    page.get_by_label("State").select_option("running")
    press(page, "Filter")
    expect(page.locator("main")).to_contain_text("No task matches")
    page.get_by_label("State").select_option("held")
    press(page, "Filter")
    page.wait_for_url("**state=held**")
    expect(browse(page.url).locator("tbody .id")).to_have_text([task_id])
