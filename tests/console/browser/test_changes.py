"""Each change, as a worker sees it. These pages have no JavaScript, to show that none is needed."""

import functools

import pytest
from playwright.sync_api import expect

from fairqueue._broker import changes
from tests.console.browser.steps import dead, press, started, waiting
from tests.support.waiting import wait_for


@pytest.fixture
def browse(browse):
    return functools.partial(browse, java_script_enabled=False)


@pytest.fixture
def done(stage):
    def done(page, words):
        expect(page.get_by_role("status")).to_contain_text(words)
        (change,) = changes.read(stage.fq._broker, 1)
        assert (change.who, words in change.what) == ("someone at 127.0.0.1", True)

    return done


def test_set_and_reset_a_tenant(stage, browse, done):
    page = browse("tenant?id=tuned")
    weight = page.get_by_label("Override weight")
    weight.fill("heavy")
    page.get_by_label("Override max_running").fill("1")
    press(page, "Save")
    expect(page.locator("main [role=alert]")).to_contain_text("weight: 'heavy' is not a number")
    expect(weight).to_have_attribute("aria-invalid", "true")
    weight.fill("3")
    weight.press("Enter")
    done(page, "Set weight = 3, max_running = 1 for tenant 'tuned'")

    ids = [stage.tasks.hold.delay("tuned", "tuned").id for _ in range(2)]
    wait_for(lambda: stage.fq.why("tuned")[0].waits_for == "max_running")
    press(page, "Reset to the policy")
    done(page, "Reset tenant 'tuned', whose override was weight = 3, max_running = 1")
    started(stage, ids, 2)
    stage.fleet.release("tuned")
    page.get_by_role("link", name="Changes").click()
    expect(page.locator("tbody tr").first).to_contain_text("Reset tenant 'tuned'")


def test_set_and_reset_a_resource_and_a_key(stage, browse, done):
    ids = [stage.tasks.ask.delay("asker", until="asked").id for _ in range(2)]
    started(stage, ids, 1)
    page = browse("resource?name=llm")
    page.get_by_label("Override limit").fill("2")
    press(page, "Save")
    done(page, "Set limit = 2 for resource 'llm'")
    started(stage, ids, 2)
    stage.fleet.release("asked")
    press(page, "Reset")
    expect(page.locator("main")).to_contain_text("removes its override (limit = 2)")
    press(page, "Reset")
    done(page, "Reset resource 'llm'")
    assert stage.fq.stats().resources["llm"].limit == 1

    page.get_by_label("A whole key").fill("eu/1")
    press(page, "Open")
    page.get_by_label("Override limit").fill("5")
    press(page, "Save")
    done(page, "Set limit = 5 for key 'eu/1' of resource 'llm'")
    page.get_by_role("link", name="llm").click()
    expect(page.locator("#keys tbody tr", has_text="eu/1")).to_contain_text("0 of 5")


@pytest.mark.parametrize(
    ("link", "subject"), [("tenant?id=a%2Fb", "tenant 'a/b'"), ("queue?name=side", "queue 'side'")]
)
def test_pause_purge_and_resume(stage, browse, done, link, subject):
    def send():
        return stage.tasks.work.apply_async(("a/b",), queue="side")

    page = browse(link)
    press(page, "Pause")
    done(page, f"Paused {subject}")
    purged = [send(), send()]
    press(page, "Purge")
    expect(page.locator("h1")).to_have_text(f"Purge 2 waiting tasks of {subject}?")
    press(page, "Go back")
    press(page, "Purge")
    press(page, "Purge 2 tasks")
    done(page, f"Purged 2 tasks of {subject}")
    kept = send()
    press(page, "Resume")
    done(page, f"Resumed {subject}")
    assert kept.get(30) == "a/b"
    assert [result.state for result in purged] == ["REVOKED"] * 2


def test_bump_and_cancel(stage, browse, done):
    stage.fq.set_tenant("hurried", max_running=1)
    ids = first, second, third = waiting(stage, "hurried", 3)
    page = browse("tasks?tenant=hurried")
    page.get_by_role("button", name=f"Bump {third}").click()
    done(page, f"Bumped task '{third}' (work, of tenant 'hurried')")
    expect(page.locator("tbody .id")).to_have_text([third, first, second])
    page.get_by_role("link", name=first, exact=True).click()
    press(page, "Cancel")
    press(page, "Cancel 1 task")
    done(page, f"Cancelled task '{first}'")
    stage.fq.resume(tenant="hurried")
    assert started(stage, ids, 2) == [third, second]


def test_retry_and_drop(stage, browse, done):
    def deaths():
        return stage.fleet.queue().totals.dead

    retried, dropped, _ = dead(stage, "unlucky", 3)
    page, before = browse(f"task?id={dropped}"), deaths()
    expect(page.locator("#details")).to_contain_text("No worker could decode its message")
    press(page, "Drop")
    press(page, "Drop 1 task")
    done(page, f"Dropped task '{dropped}'")
    page.get_by_role("button", name=f"Retry {retried}").click()
    done(page, f"Retried task '{retried}'")
    wait_for(lambda: deaths() == before + 1)
    press(page, "Retry all")
    press(page, "Retry 2 tasks")
    done(page, "Retried 2 dead tasks")
    wait_for(lambda: deaths() == before + 3)
    page.reload()
    press(page, "Drop all")
    press(page, "Drop 2 tasks")
    done(page, "Dropped 2 dead tasks")
    expect(page.locator("main")).to_contain_text("No task is dead")
