"""A page keeps itself current. The browser's clock is the test's."""

import pytest
from celery import Celery
from playwright.sync_api import expect

from fairqueue import FairQueue
from fairqueue.web._serving import serving
from tests.console.browser.steps import waiting


@pytest.fixture
def watch(browse):
    def watch(link, **options):
        page = browse(None, **options)
        page.clock.install(time=0)
        page.clock.pause_at(60)
        page.goto(link)
        return page

    return watch


def refresh(page):
    """Returns once the page has taken in the answer."""
    page.clock.run_for(3000)
    while page.evaluate("isFetching"):
        pass


def test_a_refresh_keeps_the_place_the_focus_and_the_typing(stage, watch):
    waiting(stage, "watched", 1)
    page = watch("tenant?id=watched")
    page.get_by_text("By day").click()
    field = page.get_by_label("Override alert_age")
    field.fill("1m30")
    field.press("ArrowLeft")
    place = field.bounding_box()
    assert page.evaluate("scrollY") > 0

    # This adds a row and a section above the field.
    stage.tasks.work.apply_async(("watched",), queue="side", member="ann")
    refresh(page)
    expect(page.locator("main")).to_contain_text("Members in side")
    page.keyboard.type("5")
    expect(field).to_have_value("1m350")
    assert field.bounding_box() == pytest.approx(place, abs=1)
    expect(page.locator("#days table")).to_be_visible()
    stage.fq.purge(tenant="watched")


def test_the_focus_stays_with_its_task_as_rows_move_and_go(stage, watch):
    first, second, third = waiting(stage, "moving", 3)
    page = watch("tasks?tenant=moving")
    (button := page.get_by_role("button", name=f"Bump {second}")).focus()
    stage.fq.bump(third)
    stage.fq.bump(second)
    refresh(page)
    expect(page.locator("tbody .id")).to_have_text([second, third, first])
    expect(button).to_be_focused()

    stage.fq.cancel(second)
    refresh(page)
    expect(button).to_be_focused()
    expect(page.locator(".is-gone .id")).to_have_text(second)
    button.blur()
    refresh(page)
    expect(page.locator("tbody .id")).to_have_text([third, first])


def test_a_hidden_or_frozen_page_asks_for_nothing(stage, watch):
    def hide(is_hidden):
        page.evaluate(
            """value => {
                Object.defineProperty(document, "hidden", {value, configurable: true});
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )

    page, asked = watch("tasks?tenant=unseen"), []
    page.on("request", lambda it: it.resource_type == "fetch" and asked.append(it))
    (task_id,) = waiting(stage, "unseen", 1)
    hide(True)
    refresh(page)
    page.get_by_role("button", name="Live").click()
    hide(False)
    refresh(page)
    assert not asked
    page.get_by_role("button", name="Frozen").click()
    expect(page.locator("tbody .id")).to_have_text([task_id])


def test_a_page_outlasts_an_outage_of_redis(server, watch):
    with serving(FairQueue(Celery(broker=server.url, set_as_current=False))) as url:
        page = watch("tasks", base_url=url)
        page.get_by_label("Tenant", exact=True).fill("half a na")
        server.kill()
        refresh(page)
        expect(page.get_by_role("alert")).to_contain_text("Cannot reach Redis at")
        expect(page.locator("#live")).to_have_text("Stale")
        expect(page.locator("#content")).to_have_css("filter", "grayscale(1)")
        opened_then = watch("tasks", base_url=url)
        expect(opened_then.locator("h1")).to_have_text("Redis is not answering")

        server.start()
        refresh(page)
        expect(page.locator("#stale")).to_be_empty()
        expect(page.get_by_label("Tenant", exact=True)).to_have_value("half a na")
        refresh(opened_then)
        expect(opened_then.locator("h1")).to_have_text("Tasks")
    refresh(page)
    expect(page.get_by_role("alert")).to_contain_text("The console's server does not answer")
