"""The compact envelope gives back exactly the message that went in."""

from datetime import datetime, timezone

import pytest
from celery import Celery

from fairqueue._broker.tasks import NewTask, StoredTask
from fairqueue._transport import envelope


def message_of(**options):
    headers, properties, _, _ = Celery(set_as_current=False).amqp.as_task_v2(
        "id1", "job", **options
    )
    route = {
        "delivery_mode": 2,
        "priority": 0,
        "delivery_info": {"exchange": "", "routing_key": "q"},
    }
    return {
        "body": b"\x00\n\xff",
        "content-type": "application/json",
        "content-encoding": "utf-8",
        "headers": headers,
        "properties": properties | route,
    }


def stored_form(message, deadline_ms=0):
    envelope.pack(message, task := NewTask("q", "acme", "id1", "job"))
    return StoredTask("q", "acme", 0, "", 1, deadline_ms, 2, 0, "-", "id1", "job", task.payload)


def unusual():
    message = message_of(retries=2, group_id="g", time_limit=5, countdown=3)
    message["headers"] |= {"when": datetime(2030, 1, 1, tzinfo=timezone.utc), "note": "a\nb"}
    del message["headers"]["stamps"]
    return message | {"content-type": "application/x-msgpack", "content-encoding": "binary"}


@pytest.mark.parametrize("message", [message_of(), unusual(), message_of() | {"headers": {}}])
def test_a_message_survives_the_lanes_and_the_stock_lists(message):
    stored = stored_form(message)
    for restored in (envelope.unpack(stored), envelope.from_stock(envelope.to_stock(stored))):
        assert restored["properties"].pop("fairqueue") == {"tenant": "acme", "cost": 2}
        assert restored == message


def test_usual_values_are_not_stored():
    assert not any(word in stored_form(message_of()).payload for word in (b"lang", b"id1", b"null"))


def test_a_deadline_goes_to_a_stock_list_as_expires():
    stock = envelope.from_stock(envelope.to_stock(stored_form(message_of(), 1_893_456_000_000)))
    assert stock["headers"]["expires"] == "2030-01-01T00:00:00+00:00"
