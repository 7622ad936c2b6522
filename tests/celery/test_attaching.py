"""`FairQueue(app)` and the app's broker settings."""

import pytest
from celery import Celery, chord

from fairqueue import FairQueue, PolicyError, Pushback
from fairqueue._broker.local import free_port

pytestmark = pytest.mark.short


def make_app(**options):
    return Celery(set_as_current=False, **options)


def test_a_broker_that_is_not_redis_is_refused_without_its_password():
    with pytest.raises(PolicyError, match="needs a Redis broker") as error:
        FairQueue(make_app(broker="amqp://guest:secret@localhost"))
    assert "secret" not in str(error.value)


@pytest.mark.hook("Celery._preconf", "AMQP.Connection")
def test_settings_that_are_loaded_later_are_used_and_checked(server):
    class Good:
        broker_url = server.url
        broker_transport_options = {"global_keyprefix": "late:"}  # noqa: RUF012

    good, bad = make_app(), make_app()
    fq = FairQueue(good)
    FairQueue(bad)
    assert not good.configured
    good.config_from_object(Good)
    good.send_task("job", tenant="acme")
    assert fq.stats().queues["celery"].tenants["acme"].queued == 1
    assert fq._broker.keys.meta == "late:{fq}:meta"
    with pytest.raises(PolicyError, match="broker_url is not set"):
        bad.send_task("job")


def test_an_app_without_fairqueue_in_the_same_process_stays_stock(fleet):
    fleet.setup()
    make_app(broker=fleet.url).send_task("job")
    assert (fleet.redis.llen("celery"), fleet.queue().queued) == (1, 0)


def test_a_failover_list_moves_on_to_the_server_that_is_up(server):
    app = make_app(broker=f"redis://127.0.0.1:{free_port()}/0;{server.url}")
    fq = FairQueue(app)
    app.send_task("job")
    assert fq.stats().queues["celery"].queued == 1


def test_one_app_has_one_fairqueue():
    app = make_app(broker="redis://")
    FairQueue(app)
    with pytest.raises(PolicyError, match="already"):
        FairQueue(app)


@pytest.mark.parametrize(
    "broker", ["memory://", f"redis://127.0.0.1:{free_port()}"], ids=["memory", "down"]
)
def test_eager_mode_needs_no_redis(broker):
    app = make_app(broker=broker, backend="cache+memory://")
    app.conf.task_always_eager = True
    fq = FairQueue(app, {"resources": {"llm": {"limit": 1}}})

    @fq.task(tenant_from="account", deadline="1s", resource="llm", shared=False)
    def halve(account, number):
        with fq.slot("llm"):
            return 2 / number

    @fq.task(shared=False)
    def total(values):
        return sum(values)

    assert halve.apply_async(("acme", 1), tenant="x", cost=2).get() == 2
    assert chord([halve.s("a", 1), halve.s("a", 2)], total.s()).apply_async(deadline=5).get() == 3
    report = fq.fan_out([halve.s("a", 1), halve.s("a", 0)]).get()
    assert [item.status for item in report.items] == ["ok", "failed"]
    limiter = fq.limiter("api", rate="1/h", on_error="closed")
    assert [bool(limiter.allow()), bool(limiter.allow()), limiter.reserve().delay] == [1, 1, 0]
    fq.set_tenant("acme", weight=2)
    fq.reset_tenant("acme")
    with pytest.raises(PolicyError, match="weight"):
        fq.set_tenant("acme", weight=-1)


def test_stats_in_eager_mode_with_no_redis_says_what_to_use():
    app = make_app(broker="memory://")
    app.conf.task_always_eager = True
    with pytest.raises(PolicyError, match=r"use fairqueue\.testing"):
        FairQueue(app).stats()


@pytest.mark.hook("Task.apply")
def test_pushback_in_a_task_that_runs_in_place_is_its_failure():
    app = make_app(broker="memory://")
    app.conf.task_always_eager = True
    fq = FairQueue(app)

    @fq.task(shared=False)
    def call():
        raise Pushback(5)

    assert (call.delay().state, call.delay().result.retry_after) == ("FAILURE", 5)
    assert [item.status for item in fq.fan_out([call.s()]).get().items] == ["failed"]
    for run in (call.delay().get, lambda: call.apply(throw=True)):
        with pytest.raises(Pushback):
            run()
    app.conf.task_eager_propagates = True
    with pytest.raises(Pushback):
        call.delay()
