from tests.support.waiting import wait_for

PHONE = {"width": 360, "height": 740}


def press(page, name):
    """A button, or a link that looks like one, whose name starts so."""
    page.locator("main").locator("button, .button", has_text=name).first.click()


def waiting(stage, tenant, count):
    """The ids of tasks that wait until their tenant is resumed."""
    stage.fq.pause(tenant=tenant)
    return [stage.tasks.work.delay(tenant).id for _ in range(count)]


def dead(stage, tenant, count=1):
    """The worker accepts no pickle, so it gives these up at once."""
    ids = [stage.tasks.work.apply_async((tenant,), serializer="pickle").id for _ in range(count)]
    wait_for(lambda: len(stage.fq.tasks(tenant, state="dead")) == count)
    return ids


def started(stage, ids, count):
    """Those of the tasks that have started, in order, once there are that many."""

    def found():
        return [row["id"] for row in stage.fleet.record("start") if row["id"] in ids]

    wait_for(lambda: len(found()) >= count)
    return found()
