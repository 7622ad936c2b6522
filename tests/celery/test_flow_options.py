"""Flow control as a user writes it: its errors, in eager mode, and on the fake broker."""

import json
import pickle
import uuid
from datetime import datetime, timedelta, timezone
from email.utils import format_datetime

import pytest
from celery import Celery, Task, chain, group

from fairqueue import CostTooHigh, FairQueue, PolicyError, Pushback, QuotaExceeded, Use
from fairqueue._limits.outcomes import warn_of_unknown_errors
from fairqueue.testing import FakeBroker

pytestmark = pytest.mark.short
POLICY = {
    "tenants": {"metered": {"quota": "100/day"}},
    "resources": {
        "host": {"limit": 1},
        "llm": {"tokens": "100/s"},
        "api": {"breaker": {"min_calls": 2, "errors": ["json.JSONDecodeError", OSError]}},
        **{name: {"limit": 1} for name in "abc"},
    },
}


@pytest.fixture
def app():
    return Celery(broker="redis://127.0.0.1:1", backend="cache+memory://", set_as_current=False)


@pytest.fixture
def fq(app):
    return FairQueue(app, POLICY)


@pytest.fixture
def broker(fq):
    with FakeBroker(fq) as fake:
        yield fake


@pytest.fixture
def task(fq):
    def make(body=lambda *arguments: arguments[-1], **options):
        def job(org="acme", key=None, value=None):
            return body(org, key, value)

        return fq.task(name=str(uuid.uuid4()), shared=False, tenant_from="org", **options)(job)

    return make


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"resource": ["host", "llm", "a", "b", "c"]}, "at most 4 resources, not 5"),
        ({"resource": ["host", Use("host", "key")]}, "'host' is named twice"),
        ({"resource": [Use("hots")]}, "did you mean 'host'"),
        ({"resource": Use("host", key_from="kye")}, "did you mean 'key'"),
        ({"resource": Use("host", tokens=5)}, r"\[resources.host\] has no tokens"),
        ({"resource": Use("llm", tokens=-1)}, "tokens is a number from 0"),
        ({"resource": Use("llm", tokens="value")}, "tokens is a number, not str"),
        ({"ordered_by": True}, "ordered_by: give an argument's name"),
        ({"ordered_by": ("key", "nope")}, "'nope' names no argument"),
        ({"unique_by": ()}, "unique_by: give an argument's name"),
        ({"debounce": 5}, "debounce: it needs unique_by"),
        ({"unique_by": True, "debounce": 0}, "too short"),
        ({"unique_by": True, "max_debounce": 5}, "it needs a debounce"),
        ({"unique_by": True, "debounce": 5, "max_debounce": 4}, "less than the debounce"),
        ({"unique_by": True, "debounce": 5, "deadline": 5}, "within its debounce"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(task, options, problem):
    with pytest.raises(PolicyError, match=problem):
        task(**options)


@pytest.mark.parametrize(
    "option",
    [
        lambda key: {"ordered_by": key},
        lambda key: {"unique_by": key},
        lambda key: {"resource": Use("host", key)},
    ],
    ids=["ordered_by", "unique_by", "key_from"],
)
@pytest.mark.parametrize(
    ("reader", "key", "error", "problem"),
    [
        ("key", "é" * 129, ValueError, "at most 256 bytes, not 258"),
        (("org", "key"), "x" * 250, ValueError, "at most 256 bytes"),
        ("key", 1.5, TypeError, "a key is a str, int or UUID, not float"),
        (lambda org, key: key["id"], {}, ValueError, "cannot be computed: KeyError"),
    ],
)
def test_a_bad_key_is_refused_before_anything_is_written(
    fq, broker, task, option, reader, key, error, problem
):
    job = task(**option(reader))
    for send in (lambda: job.delay("acme", key), group(job.s("acme", key) for _ in "ab").delay):
        with pytest.raises(error, match=f"task {job.name}: .*{problem}"):
            send()
    assert fq.stats().queues["celery"].totals.accepted == 0


def test_a_later_step_whose_key_cannot_be_computed_still_runs(broker, task, caplog):
    result = chain(task().s(value=1), task(ordered_by="key").si(key=1.5, value=2)).delay()
    broker.run()
    assert result.get() == 2
    assert "ordered_by: a key is a str" in caplog.text


def plain(key):
    return key


def test_flow_keywords_belong_on_the_task(broker, task):
    with pytest.raises(TypeError, match="ordered_by cannot be set on a call"):
        task().apply_async(ordered_by="x")
    with pytest.raises(ValueError, match="within its debounce"):
        task(unique_by=True, debounce=5).apply_async(deadline=2)


def test_a_base_class_may_set_them_or_mean_something_else(broker, task, caplog):
    job = task(base=type("Base", (Task,), {"unique_by": "key", "debounce": 5}))
    assert job.delay(key=1).id == job.delay(key=1).id
    task(base=type("Own", (Task,), {"debounce": 5})).delay()
    assert len(broker.run()) == caplog.text.count("the class's own") == 1


@pytest.mark.parametrize(
    "own",
    [
        {"debounce": 10},
        {"unique_by": ["nope"], "max_debounce": "long"},
        {"ordered_by": "-created"},
    ],
)
def test_another_decorator_may_mean_something_else_too(app, broker, caplog, own):
    job = app.task(name="job", shared=False, **own)(plain)
    job.delay(1), job.delay(1)
    assert len(broker.run()) == 2
    assert caplog.text.count("the class's own") == len(own)


@pytest.mark.parametrize(
    ("options", "likely"),
    [
        ({"order_by": "key"}, "ordered_by="),
        ({"unique": True}, "unique_by="),
        ({"resource": "host", "key_from": "key"}, "resource=Use(NAME, key_from=...)"),
        ({"resource": "llm", "tokens": 5}, "resource=Use(NAME, tokens=...)"),
        ({"retry_backoff": True, "max_retries": 1, "tokens": 5}, None),
        ({"base": type("Own", (Task,), {"unique": False}), "unique": True}, None),
    ],
)
def test_a_near_miss_of_a_keyword_is_warned_of(app, task, caplog, options, likely):
    task(**options)
    app.task(shared=False, **options)(plain)
    hints = [message.partition("did you mean ")[2] for message in caplog.messages]
    assert hints == ([f"{likely}?"] if likely else [])


@pytest.mark.parametrize("key", ["", (), (None, "")])
def test_an_empty_key_does_not_change_the_whole_resource(fq, key):
    with pytest.raises(ValueError, match="cannot be empty"):
        fq.set_resource("host", key=key, limit=9)
    with pytest.raises(ValueError, match="cannot be empty"):
        fq.reset_resource("host", key=key)


def test_equal_arguments_merge_however_they_are_passed(broker, task):
    job = task(unique_by=True)
    same = [job.delay("acme", 1, {"a": 1, "b": 2}), job.delay(value={"b": 2, "a": 1}, key=1)]
    assert len({result.id for result in (*same, job.delay("acme", 1, {"a": 2}))}) == 2
    with pytest.raises(ValueError, match="unique_by cannot be computed"):
        job.delay(value=object())


@pytest.mark.parametrize("value", [(), {2: 0, 10: 0}, {1: 0, "a": 0}])
def test_a_retry_has_the_unique_key_of_its_first_try(fq, broker, value):
    @fq.task(bind=True, shared=False, unique_by=True)
    def job(self, value=()):
        if not self.request.retries:
            self.retry(countdown=30)

    first = job.delay(value)
    broker.run()
    job.delay(value)
    assert broker.run() == []
    assert broker.drain()[0].id == first.id


def test_parts_of_a_key_are_kept_apart_and_none_is_no_key(broker, task):
    job = task(unique_by=("key", "value"))
    keys = [("a", "b,c"), ("a,b", "c"), ("a", None), (None, "a"), (None, None), (None, None)]
    assert len({job.delay("acme", *key).id for key in keys}) == 6
    assert job.delay("acme", 7, "x").id == job.delay("acme", "7", "x").id


@pytest.mark.parametrize("options", [{}, {"block": 1}], ids=["plain", "block"])
def test_every_caller_gets_the_last_calls_result(fq, broker, task, options):
    job = task(unique_by="key", debounce="5s")
    results = []
    for value in range(3):
        results.append(job.apply_async(("acme", "k", value), **options))
        broker.advance(4)
        assert broker.run() == []
    (ran,) = broker.drain()
    assert [(result.id, result.get()) for result in results] == [(ran.id, 2)] * 3


def test_no_event_says_that_a_merged_call_was_sent(app, broker, task, monkeypatch):
    app.conf.task_send_sent_event = True
    sent = []
    monkeypatch.setattr(
        "fairqueue._transport.channel.FairChannel._put_fanout", lambda *a, **_: sent.append(a)
    )
    job = task(unique_by=True)
    for _ in range(3):
        job.delay()
    assert len(sent) == 1


def test_a_call_that_others_know_by_its_id_is_not_merged(fq, broker, task):
    job, other = task(unique_by="key"), task()
    first = job.delay(key=1)
    job.apply_async(kwargs={"key": 1}, task_id="own")
    job.apply_async(kwargs={"key": 1}, link=other.si())
    job.apply_async(kwargs={"key": 1}, link_error=other.si())
    chain(job.si(key=1), job.si(key=1)).delay()
    group([job.s(key=1)]).delay()
    fq.fan_out([job.s(key=1)])
    assert job.delay(key=1).id == first.id
    assert sum(ran.name == job.name for ran in broker.run()) == 8


def test_a_retry_keeps_its_place_in_the_order(broker, task):
    def deliver(org, key, value):
        if value == 1 and not job.request.retries:
            job.retry(countdown=30)

    job = task(deliver, ordered_by="key")
    for value in range(4):
        job.delay("acme", "k", value)
    assert [ran.args[2] for ran in broker.drain()] == [0, 1, 1, 2, 3]


def test_the_running_task_knows_itself_and_settles(fq, broker, task, caplog):
    def embed(org, key, value):
        fq.current.settle(cost=value, tokens=value)
        fq.current.settle(cost=0)
        return fq.current.tenant, fq.current.member, fq.current.deadline

    job = task(embed, resource=["host", Use("llm", tokens=10)], deadline=60)
    job.delay("metered", value=100)
    job.delay("acme", value=0)
    (first,) = broker.run()
    assert first.result == ("metered", None, datetime(2030, 1, 1, 0, 1, tzinfo=timezone.utc))
    assert "has settled its cost already" in caplog.text
    with pytest.raises(QuotaExceeded):
        job.delay("metered")
    broker.advance(0.99)
    assert (len(broker.run()), len(broker.drain())) == (0, 1)
    with pytest.raises(RuntimeError, match="inside a task"):
        fq.current.settle(cost=1)


@pytest.mark.parametrize(
    ("options", "amounts", "problem"),
    [
        ({}, {"tokens": 5}, "has no resource"),
        ({"resource": "llm"}, {"tokens": {"lm": 5}}, "did you mean 'llm'"),
        ({}, {"cost": -1}, "a cost is a number from 0"),
    ],
)
def test_a_wrong_settle_says_why(fq, task, options, amounts, problem):
    with pytest.raises(ValueError, match=problem):
        task(lambda *_: fq.current.settle(**amounts), **options)()


def test_too_many_tokens_are_refused_for_a_task_and_for_a_slot(fq, broker, task):
    job = task(resource=Use("llm", "key", tokens=lambda org, key: 500))
    with pytest.raises(CostTooHigh, match="500 tokens can never pass"):
        job.delay("acme", "own")
    with pytest.raises(CostTooHigh, match="500 tokens can never pass"), fq.slot("llm", tokens=500):
        pass
    fq.set_resource("llm", "own", tokens="1000/s")
    with fq.slot("llm", key="own", tokens=500) as slot:
        slot.settle(tokens=0)
    job.delay("acme", "own")
    assert len(broker.run()) == 1
    fq.reset_resource("llm", "own")
    with pytest.raises(CostTooHigh):
        job.delay("acme", "own")


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"limit": 0}, "limit: 0 is too small"),
        ({"limt": 1}, "did you mean 'limit'"),
        ({"adaptive": "aimd"}, "adaptive: this cannot be overridden"),
        ({"breaker": {"cooldown": "soon"}}, "breaker.cooldown: 'soon' is not a duration"),
        ({"breaker": {"errors": ["OSError"]}}, "breaker.errors: this cannot be overridden"),
    ],
)
def test_a_wrong_override_says_why(fq, keys, problem):
    with pytest.raises(PolicyError, match=problem):
        fq.set_resource("host", **keys)


@pytest.mark.parametrize(
    ("error", "opens"),
    [(ConnectionError(), True), (KeyError(), False), (json.JSONDecodeError("", "", 0), True)],
)
@pytest.mark.parametrize("is_retried", [False, True])
def test_a_breaker_counts_only_the_errors_that_it_lists(broker, task, error, opens, is_retried):
    def fail(*_):
        raise job.retry(exc=error, countdown=99) if is_retried else error

    job = task(fail, resource="api")
    for _ in range(3):
        job.delay()
    assert len(broker.run()) == (2 if opens else 3)


def test_a_misspelt_error_is_logged(caplog):
    policy = {"resources": {"api": {"breaker": {"errors": ["OSError", "json.JSONError"]}}}}
    warn_of_unknown_errors(FairQueue(Celery(broker="redis://"), policy)._broker.policy())
    assert [record.args for record in caplog.records] == [("api", "json.JSONError")]


def test_a_pushback_takes_either_form_of_retry_after():
    date = format_datetime(datetime.now(timezone.utc) + timedelta(hours=1), usegmt=True)
    assert Pushback(date).retry_after == pytest.approx(3600, abs=60)
    assert [Pushback(one).retry_after for one in (" 7 ", "Sun Nov  6 08:49:37 1994", None)] == [
        7,
        0,
        None,
    ]
    assert pickle.loads(pickle.dumps(Pushback(2, "llm"))).resource == "llm"


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ("6m0s", 360),
        ("250ms", 0.25),
        (b"7", 7),
        (timedelta(minutes=2), 120),
        (timedelta(seconds=-1), 0),
        *((text, None) for text in ("", "soon", "-1", "2, 2", "120,120", "nan", "1e999s")),
        pytest.param("9" * 5000, None, id="long"),
        ("Sun, 06 Nov 99999999999999999999 08:49:37 GMT", None),
    ],
)
def test_no_retry_after_header_makes_a_pushback_raise(caplog, given, seconds):
    assert Pushback(given).retry_after == seconds
    assert ("pauses for the default" in caplog.text) == (seconds is None)


@pytest.mark.parametrize(
    ("given", "is_blamed"),
    [("1800000000", True), (7200, False), ("Fri, 01 Jan 2100 00:00:00 GMT", False)],
)
def test_only_a_unix_time_is_called_one(broker, task, caplog, given, is_blamed):
    def push_back(*_):
        raise pickle.loads(pickle.dumps(Pushback(given)))

    task(push_back, resource="host").delay()
    broker.run()
    assert "capped" in caplog.text and ("Unix time" in caplog.text) == is_blamed


def test_a_pushback_is_logged_without_its_key(broker, task, caplog):
    def push_back(*_):
        raise Pushback(30, resource="host")

    caplog.set_level("INFO", "fairqueue")
    job = task(push_back, resource=["a", Use("host", "key")])
    sent = job.delay(key="secret")
    broker.run()
    assert [record.message for record in caplog.records if record.name == "fairqueue"] == [
        f"Task {job.name}[{sent.id}] pushed back, asking resource 'host' to wait 30s"
    ]


def test_a_pushback_of_a_unix_time_is_capped_and_logged(fq, broker, task, caplog):
    def push_back(*_):
        raise Pushback(1_800_000_000, resource="host")

    task(push_back, resource=["a", "host"]).delay()
    broker.run()
    assert "capped at max_pushback (3600s)" in caplog.text
    assert [fq.stats().resources[name].pushed_back_for for name in ("a", "host")] == [0, 3600]
    fq.reset_resource("host")
    assert len(broker.run()) == 1


def test_eager_mode_runs_all_of_it_with_no_redis(app, fq, task):
    def work(org, key, value):
        fq.current.settle(cost=1, tokens={"llm": 5})
        with fq.slot("llm", key=key, tokens=5) as slot:
            slot.settle(tokens=1)
        return fq.current.tenant, fq.current.deadline is not None

    app.conf.task_always_eager = True
    job = task(work, resource=Use("llm", "key", 5), ordered_by="key", unique_by=True, debounce=5)
    assert job.delay("org", "k").get() == job("org", "k") == ("org", False)
    assert job.apply_async(("org", "k"), tenant="given", deadline=60).get() == ("given", True)
    fq.set_resource("llm", "k", limit=1)
    fq.reset_resource("llm")
