"""fairqueue's keywords on calls and on task classes that were written without it in mind."""

from datetime import datetime, timezone

import pytest
from celery import Task, group
from pydantic import BaseModel

from fairqueue import PolicyError, QuotaExceeded
from fairqueue._celery import lineage

pytestmark = pytest.mark.short


class Order(BaseModel):
    account: str
    lines: int = 1


def tenants(fleet):
    return {name: tenant.queued for name, tenant in fleet.queue().tenants.items() if tenant.queued}


@pytest.mark.parametrize(
    "own",
    [
        {"resource": "s3"},
        {"cost": "high", "importance": 99, "retry_budget": "tight"},
        {"deadline": "friday", "tenant": object(), "tenant_from": "no such argument"},
    ],
)
def test_a_task_classs_own_attributes_are_left_alone(fleet, caplog, own):
    fleet.setup()
    base = type("Upload", (Task,), own)
    task = fleet.app.task(base=base, shared=False, name="upload")(tenants)
    for _ in range(2):
        task.delay(1)
    assert tenants(fleet) == {"default": 2}
    assert caplog.text.count("taken to be the class's own") == len(own)


def test_the_same_value_in_a_decorator_is_still_an_error(fleet):
    fleet.setup()
    with pytest.raises(PolicyError, match="s3"):
        fleet.app.task(resource="s3", shared=False)(tenants).delay(1)


@pytest.mark.hook("celery.app.base.pydantic_wrapper")
@pytest.mark.parametrize("bind", [False, True])
@pytest.mark.parametrize("more", [{}, {"autoretry_for": [KeyError]}])
def test_callables_get_the_models_that_a_pydantic_task_gets(fleet, bind, more):
    fleet.setup({"defaults": {"quota": "10/day"}})

    def bill(order: Order, note=""):
        raise AssertionError("it must not run here")

    def bound_bill(self, order: Order, note=""):
        raise AssertionError("it must not run here")

    task = fleet.fq.task(
        tenant_from=lambda order, note="": order.account,
        cost=lambda *args, **kwargs: (args or [kwargs["order"]])[0].lines,
        **{"pydantic": True, "bind": bind, "shared": False, **more},
    )(bound_bill if bind else bill)
    task.delay({"account": "acme", "lines": 5})
    task.delay(order={"account": "acme", "lines": "5"}, note="by keyword")
    assert tenants(fleet) == {"acme": 2}
    with pytest.raises(Exception, match="spent its quota"):
        task.delay({"account": "acme"})
    with pytest.raises(ValueError, match="account\n  Field required"):
        task.delay({"lines": 1})


def test_a_callable_that_reads_a_pydantic_tasks_dict_still_works(fleet):
    fleet.setup()

    @fleet.fq.task(tenant_from=lambda order: order["account"], pydantic=True, shared=False)
    def bill(order: Order): ...

    bill.delay({"account": "acme"})
    assert tenants(fleet) == {"acme": 1}


@pytest.mark.parametrize("keyword", ["resource", "tenant_from", "retry_budget"])
def test_a_keyword_of_the_task_is_an_error_on_a_call(fleet, keyword):
    with pytest.raises(TypeError, match=rf"@fq.task\({keyword}=...\)"):
        fleet.setup().echo.apply_async(**{keyword: "x"})
    assert fleet.redis.keys() == []


def test_it_is_an_error_on_a_later_step_too_before_anything_is_written(fleet):
    tasks = fleet.setup(backend=False)
    first, later = tasks.echo.s(), tasks.echo.s().set(resource="x")
    for send in (
        (first | later).delay,
        (first | group(first, later)).delay,
        first.clone().on_error(later).delay,
        lambda: fleet.fq.fan_out([first], then=later),
    ):
        with pytest.raises(TypeError, match="resource cannot be set on a call"):
            send()
    assert fleet.redis.keys("{fq}*") == []


def test_a_canvas_that_has_started_with_it_goes_on_without_it(fleet, caplog):
    tasks = fleet.setup(backend=False)
    with lineage.noting(kind="link"):
        tasks.echo.apply_async(resource="x", link=tasks.echo.s().set(resource="x"))
    assert (fleet.queue().queued, caplog.text.count("resource cannot be set")) == (1, 1)


@pytest.mark.parametrize("name", ["", None, b"job", 5])
def test_a_task_needs_a_name(fleet, name):
    fleet.setup()
    with pytest.raises(ValueError, match="sent by its name"):
        fleet.app.send_task(name)
    assert fleet.redis.keys() == []


@pytest.mark.parametrize(("barrier", "waits"), [(None, False), (0, False), (1, True)])
def test_a_barrier_has_its_plain_meaning(fleet, barrier, waits):
    tasks = fleet.setup()
    run = fleet.fq.fan_out([tasks.echo.s()], barrier=barrier)
    state = fleet.redis.get(fleet.fq._broker.keys.run(run.id))
    assert (b'"barrier":true' in state) == waits


@pytest.mark.parametrize(
    "options",
    [
        *({"barrier": value} for value in (float("nan"), "no", 2)),
        *({"width": value} for value in (float("nan"), None, 0, 2.5)),
        *({key: value} for key in ("timeout", "deadline") for value in (float("nan"), -1, "x")),
    ],
    ids=str,
)
def test_a_fan_outs_bad_option_is_named_before_anything_is_written(fleet, options):
    tasks = fleet.setup()
    with pytest.raises(ValueError, match=r"barrier|width|duration|timeout"):
        fleet.fq.fan_out([tasks.echo.s()], **options)
    assert fleet.redis.keys() == []


@pytest.mark.parametrize(
    "options",
    [{key: float("nan")} for key in ("cost", "deadline", "block", "countdown", "expires")],
    ids=str,
)
def test_a_calls_bad_number_is_an_error_before_anything_is_stored(fleet, options):
    with pytest.raises(ValueError, match=r"(?i)nan"):
        fleet.setup(backend=False).echo.apply_async(**options)
    assert fleet.redis.keys("{fq}*") == []


def test_a_routes_tenant_is_warned_of_once_and_a_stamp_is_not(fleet, caplog):
    tasks = fleet.setup(task_routes={"echo": {"queue": "celery", "tenant": "routed"}})
    stamped = tasks.add.s(1, 1)
    stamped.stamp(tenant="a stamp")
    for signature in (tasks.echo.s(), tasks.echo.s(), stamped):
        signature.delay()
    assert (tenants(fleet), caplog.text.count("has no effect")) == ({"default": 3}, 1)


def test_a_long_wait_is_given_as_a_date(fleet):
    tasks = fleet.setup({"defaults": {"quota": "1/month"}})
    fleet.fq._broker.clock = datetime(2026, 12, 25, tzinfo=timezone.utc).timestamp
    tasks.work.delay("acme")
    with pytest.raises(QuotaExceeded, match="quota of 1; retry after 2027-01-01 00:00:00 UTC"):
        tasks.work.delay("acme")
