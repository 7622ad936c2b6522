"""One source runs as a Functions library and through EVALSHA."""

import pytest
import redis

from fairqueue._broker import scripts
from fairqueue._broker.local import local_server
from tests.support.servers import PROGRAM
from tests.support.virtual import World

pytestmark = [pytest.mark.real_redis, pytest.mark.short]
LAYERS = [
    "call", "records", "resources", "limits", "fairness", "flow", "life", "reading", "upkeep",
    "upgrade", "move", "scripts",
]  # fmt: skip


def ways_used(world):
    """Of a task's whole way, once the scripts are loaded."""
    for _ in range(2):
        world.redis.config_resetstat()
        assert world.send() is None
        assert len(world.drain()) == 1
        world.assert_clean()
    stats = world.redis.info("commandstats")
    return {name for name in ("fcall", "evalsha", "eval") if f"cmdstat_{name}" in stats}


def has_functions(server):
    return int(redis.Redis(port=server.port).info()["redis_version"].split(".")[0]) >= 7


@pytest.fixture
def with_functions(server):
    if not has_functions(server):
        pytest.skip("this server has no Functions")
    return server


def test_functions_are_used_where_the_server_has_them(server):
    assert ways_used(World(server.url)) == {"fcall" if has_functions(server) else "evalsha"}


@pytest.mark.parametrize("denied", ["-fcall", "-function", "-function|load"])
def test_an_acl_that_forbids_functions_gets_evalsha(with_functions, denied):
    acl = f"ACL SETUSER u on >secret ~* &* +@all {denied}"
    redis.Redis(port=with_functions.port).execute_command(*acl.split())
    assert ways_used(World(f"redis://u:secret@127.0.0.1:{with_functions.port}")) == {"evalsha"}


@pytest.mark.parametrize("command", ["FCALL", "FUNCTION"])
def test_a_service_that_has_removed_functions_gets_evalsha(with_functions, command):
    with local_server(["--rename-command", command, ""], program=PROGRAM) as server:
        assert ways_used(World(server.url)) == {"evalsha"}


def test_a_flushed_library_is_loaded_again(with_functions):
    world = World(with_functions.url)
    world.send()
    world.redis.function_flush()
    assert len(world.drain()) == 1
    assert ways_used(world) == {"fcall"}


def test_two_releases_libraries_share_a_server(with_functions, monkeypatch):
    world = World(with_functions.url)
    world.send()
    modules = scripts._modules() | {"scripts.new": "return function() end\n"}
    monkeypatch.setattr(scripts, "_modules", lambda: modules)
    monkeypatch.setattr("fairqueue._broker.calling.library", scripts.library.__wrapped__)
    assert len(world.drain()) == 1
    assert len(world.redis.function_list()) == 2


def test_a_lua_module_requires_only_from_its_own_layer_and_those_below():
    for name in scripts._modules():
        needed = (LAYERS.index(other.split(".")[0]) for other in scripts.needed_by(name))
        assert max(needed) == LAYERS.index(name.split(".")[0]), name


def test_the_stand_in_for_struct_packs_the_same_bytes(world):
    source = (scripts._HERE / "lua/call/packing.lua").read_text()
    probe = f"""
        local own = (function() local struct = nil\n{source}end)()
        local format, differences = '<dBHIs', {{}}
        for _, number in ipairs({{0, 1, -1, 0.1, 2^53 - 1, 1.8e15, -2.5e-7, 1e300}}) do
          local packed = struct.pack(format, number, 255, 65535, 2^32 - 1, 'text')
          if own == struct or own.pack(format, number, 255, 65535, 2^32 - 1, 'text') ~= packed
            or own.unpack(format, packed) ~= number
            or select(6, own.unpack(format, packed)) ~= 21 then
            table.insert(differences, tostring(number))
          end
        end
        return differences"""
    assert world.redis.eval(probe, 0) == []
