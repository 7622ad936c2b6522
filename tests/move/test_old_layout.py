"""A move straight from what the release before layout 2 left in Redis."""

import base64
import json

import pytest

from fairqueue import Policy
from fairqueue._broker import admin, usage
from fairqueue._broker.tasks import NO_ITEM
from tests.move.moving import begun, catch_up, finish
from tests.support.fleet import ROOT
from tests.support.virtual import EPOCH


@pytest.mark.real_redis
def test_layout_1_is_upgraded_on_the_way(world, other):
    dump = json.loads((ROOT / "tests/stored/layout-1.json").read_text())
    for command in dump["commands"]:
        words = (it if isinstance(it, str) else base64.b64decode(it["base64"]) for it in command)
        world.redis.execute_command(*words)
    world.policy, world.t = Policy(**dump["policy"]), dump["written_at"] - EPOCH + 0.5
    move, early = begun(world, other), []
    assert move.left.running == 1
    for _ in range(10):
        world.t += 0.1
        early += world.drain("celery")
        catch_up(move)
    places = [task.stored.item for task in early if task.stored.item != NO_ITEM]
    assert places == [f"{dump['run']}/{n}" for n in (1, 2, 3)]
    assert [kind for kind, _ in world.reports("celery")] == ["then"]
    while move.left and world.t < dump["written_at"] - EPOCH + 50:
        world.t += 0.5
        catch_up(move)
    finish(move)
    late = other.drain("celery")
    ran = {task.id for task in early + late}
    assert len(ran) == len(early + late)
    assert "leased" in [task.id for task in late]
    assert ran >= {"leased", "queued", "metered"}
    assert not ran & {"paused", "revoked"}
    assert [dead.dead_id for dead in admin.list_dead(other.broker)] == ["dead"]
    assert usage.read(other.broker, "metered", None, None).quota.remaining == 1
