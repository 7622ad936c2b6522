import contextlib
import os
import shutil

import redis

_ASKED = os.environ.get("FAIRQUEUE_TEST_SERVER", "redis-server")
# The server program that tests run, or None for the embedded broker.
PROGRAM = None if _ASKED == "embedded" else shutil.which(_ASKED)


def flush_scripts(client):
    client.script_flush()
    with contextlib.suppress(redis.ResponseError):  # Redis 6.2 has no Functions.
        client.function_flush()


def script_calls(client):
    stats = client.info("commandstats")
    return sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("fcall", "evalsha"))
