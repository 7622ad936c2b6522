"""Random routes, routers, options, serializers and protocols, sent with and without fairqueue.

Both apps must raise the same error, or put the same messages in the same queues. Real workers must
then give the same results. The differences that `comparable` removes are in the manual.
"""

import itertools
import random
import warnings
from datetime import datetime, timedelta, timezone

import pytest
from celery import Celery, group
from kombu import Exchange, Queue, pools

from fairqueue import FairQueue
from fairqueue._transport import envelope
from tests.support.virtual import scaled

pytestmark = pytest.mark.short
QUEUES = ["celery", "a", "b", "c", "made-on-demand"]
SERIALIZERS = ["json", "msgpack", "pickle", "yaml"]
LATER = datetime(2100, 1, 1, tzinfo=timezone.utc)
ROUTES = [
    "a",
    {"queue": "b"},
    {"queue": "made-on-demand"},
    {"priority": 3},
    {"queue": "a", "priority": 7, "serializer": "msgpack"},
    {"queue": "a", "routing_key": "to.b"},
    {"exchange": "direct"},
    {"routing_key": "to.a"},
    {"exchange": "direct", "routing_key": "to.b"},
    {"exchange": "direct", "routing_key": "nowhere"},
    {"exchange": "topic", "routing_key": "news.eu", "exchange_type": "topic"},
    {"queue": "c"},
    {"delivery_mode": "transient", "compression": "zlib"},
]
OPTIONS = {
    "queue": ["a", "c", "made-on-demand", Queue("b", Exchange("direct"), "to.b")],
    "exchange": ["direct", "topic", Exchange("direct")],
    "routing_key": ["to.a", "news.eu"],
    "priority": [0, 2, 6, 9, 200, -1, None],
    "serializer": [*SERIALIZERS, "no such"],
    "compression": ["gzip", "bzip2"],
    "eta": [LATER, LATER.replace(tzinfo=None)],
    "expires": [LATER + timedelta(days=1)],
    "headers": [{"own": ["é", 1]}, {"lang": "other"}],
    "shadow": ["another name"],
    "time_limit": [30],
    "soft_time_limit": [20.5],
    "ignore_result": [True, False],
    "argsrepr": ["hidden"],
    "retry": [False],
    "delivery_mode": [1, "persistent"],
    "link": [{"task": "echo", "args": [], "kwargs": {}, "options": {}}],
    "own_property": ["kept"],
}
VALUES = [0, -1.5, None, "é\n'", [1, {"k": [True]}], "x" * 2000, b"\xff", {1, 2}]


def some(draw, choices, chance):
    return {key: draw.choice(values) for key, values in choices.items() if draw.random() < chance}


def routers(draw):
    """Made anew for each app, since some keep state."""
    shared, alternating = dict(draw.choice(ROUTES[1:])), itertools.cycle(["a", "b"])

    def alternate(*_, **__):
        queue = next(alternating)
        return {"queue": queue, "routing_key": f"to.{queue}"}

    return draw.choice(
        [
            None,
            {"echo": draw.choice(ROUTES)},
            {"ec*": draw.choice(ROUTES), "unknown": draw.choice(ROUTES)},
            [lambda *_, **__: shared],
            [lambda name, args, kwargs, options, **_: {"queue": "ab"[not options["priority"]]}],
            [lambda *_, **__: None, alternate],
        ]
    )


def echo(*args, **kwargs):
    pass


def make_app(url, seed, fair):
    draw = random.Random(seed)
    app = Celery(broker=url, set_as_current=False)
    direct, topic = Exchange("direct"), Exchange("topic", type="topic")
    settings = {
        "task_protocol": [1, 2],
        "task_serializer": SERIALIZERS,
        "task_compression": ["gzip"],
        "task_default_priority": [5],
        "task_default_queue": ["a"],
        "task_create_missing_queues": [False],
        "task_default_delivery_mode": ["transient"],
        "timezone": ["Asia/Tokyo"],
        "broker_transport_options": [{"priority_steps": list(range(10))}],
    }
    app.conf.update(some(draw, settings, 0.3), task_routes=routers(draw))
    app.conf.task_queues = [
        Queue("celery"),
        Queue("a", direct, "to.a"),
        Queue("b", direct, "to.b"),
        Queue("c", topic, "news.*"),
        Queue("made-on-demand", topic, "*.eu"),
    ][: draw.choice([4, 5])]
    if fair:
        FairQueue(app)
    on_task = {key: OPTIONS[key] for key in ("queue", "priority", "time_limit", "ignore_result")}
    app.task(name="echo", shared=False, **some(draw, on_task, 0.15))(echo)
    app.finalize()
    with app.connection() as connection:
        for queue in app.amqp.queues.values():
            queue(connection.default_channel).declare()
    return app


def send_all(app, seed):
    """What each call returned or raised."""
    draw, outcomes = random.Random(seed), []
    for number in range(12):
        args, kwargs = draw.sample(VALUES[:6], 2), some(draw, {"k": VALUES}, 0.4)
        options = some(draw, OPTIONS, 0.12) | {"task_id": f"id-{number}", "reply_to": "caller"}
        signature = app.signature("echo", args, kwargs, **options)
        send = draw.choice(
            [
                lambda: app.tasks["echo"].apply_async(args, kwargs, **options),  # noqa: B023
                lambda: app.send_task("echo", args, kwargs, **options),  # noqa: B023
                lambda: app.send_task("unknown", args, kwargs, **options),  # noqa: B023
                lambda: group([signature], app=app).apply_async(task_id="group"),  # noqa: B023
            ]
        )
        try:
            outcomes.append(send().id)
        except Exception as error:
            outcomes.append(repr(error))
    return outcomes


def comparable(raw):
    message = envelope.from_stock(raw)
    accept = [message["content-type"]]
    # Compressed bytes may hold the time.
    message["body"] = envelope.decode_body(message, accept)
    message["properties"].pop("fairqueue", None)
    # These are counted from the moment of the call.
    if "expiration" in message["properties"]:
        message["properties"]["expiration"] = "some time"
    if message["headers"].get("expires"):
        at = datetime.fromisoformat(message["headers"]["expires"])
        message["headers"]["expires"] = round(at.timestamp(), -1)
    return message


def stock_lists(app):
    """The messages in each of the broker's lists, by task id."""
    with app.connection() as connection:
        client = connection.default_channel.client
        keys = [
            key for key in client.keys("*") if client.type(key) == b"list" and b"{fq}" not in key
        ]
        return {
            (key, message["properties"]["correlation_id"]): message
            for key in keys
            for message in map(comparable, client.lrange(key, 0, -1))
        }


@pytest.mark.hook("Celery.send_task", "Channel._lookup", "Channel._get_message_priority")
def test_the_same_calls_give_the_same_queues_and_messages(fleet, monkeypatch):
    monkeypatch.setattr("kombu.serialization.registry._disabled_content_types", set())
    warnings.simplefilter("ignore")
    stored = errors = 0
    for seed in range(scaled(60, 8)):
        fleet.redis.flushall()
        with (
            make_app(fleet.url.replace("/0", "/1"), seed, fair=False) as stock,
            make_app(fleet.url, seed, fair=True) as fair,
        ):
            outcomes = send_all(stock, seed)
            assert send_all(fair, seed) == outcomes, seed
            # Only a task that is routed to no queue at all may have gone past the fair broker.
            assert not any(
                key.startswith(tuple(q.encode() for q in QUEUES)) for key, _ in stock_lists(fair)
            )
            stored += sum(fair.fairqueue._adoption.eject(queue) for queue in QUEUES)
            assert stock_lists(fair) == stock_lists(stock), seed
            errors += sum("Error" in outcome for outcome in outcomes)
        pools.reset()
    assert stored > errors > 0


@pytest.mark.parametrize("protocol", [1, 2])
def test_the_same_calls_give_the_same_results(fleet, protocol):
    def results(fair):
        draw, accepted = random.Random(protocol), {"accept_content": SERIALIZERS}
        routes = {"add": {"priority": 3}, "echo": {"queue": "other"}}
        tasks = fleet.setup(fair=fair, task_protocol=protocol, task_routes=routes, **accepted)
        options = {
            **{key: OPTIONS[key] for key in ("priority", "compression", "headers", "shadow")},
            "countdown": [0.01],
            "expires": [600],
        }
        sent = [
            task.apply_async(
                draw.choices(VALUES[:6], k=count),
                serializer=serializer,
                **some(draw, options, 0.3),
            )
            for serializer in SERIALIZERS * 4
            for task, count in ((tasks.add, 2), (tasks.echo, 1))
        ]
        worker = fleet.worker("-Q", "celery,other", slots=2)
        found = [(repr(result.get(60, propagate=False)), result.state) for result in sent]
        worker.stop()
        return found

    on_stock = results(fair=False)
    assert results(fair=True) == on_stock
    assert {state for _, state in on_stock} == {"SUCCESS", "FAILURE"}
