"""What the scheduler's commands alone cost Redis, with none of its Lua.

It records a real run with `MONITOR`. It then sends the same calls at the same pace to a function
that decides nothing, and only repeats the commands that each call made.
"""

import argparse
import codecs
import json
import re
import socket
import threading
import time
from typing import NamedTuple

import redis

from benchmarks.cost import POOLS, TASKS, microseconds_per_task, spent_us
from benchmarks.peers import FAIRQUEUE, STOCK
from benchmarks.rig import compare, real_server

ALONE = "its commands alone"
_LINE = re.compile(rb"\+([\d.]+) \[\d+ (\S+)\] (.*)")
_WORD = re.compile(rb'"((?:[^"\\]|\\.)*)"')
_LIBRARY = """#!lua name=replay
local calls, at = {}, 0
redis.register_function('learn', function(_, words)
  local commands, from = {}, 1
  while from < #words do
    commands[#commands + 1] = { unpack(words, from + 1, from + words[from]) }
    from = from + words[from] + 1
  end
  calls[#calls + 1] = commands
end)
redis.register_function('replay', function()
  at = at + 1
  for _, command in ipairs(calls[at]) do
    redis.call(unpack(command))
  end
end)
"""


class Call(NamedTuple):
    at_s: float
    arguments: list[bytes]
    commands: list[list[bytes]]


def record(server, pool):
    """Every script call of one run of the cost benchmark."""
    lines = []
    with socket.create_connection(("127.0.0.1", server.port)) as monitor:
        monitor.sendall(b"MONITOR\r\n")
        reader = threading.Thread(target=lambda: lines.extend(monitor.makefile("rb")))
        reader.start()
        microseconds_per_task(server, FAIRQUEUE, pool)
        monitor.shutdown(socket.SHUT_RDWR)
        reader.join()
    calls = []
    for at_s, source, text in (found.groups() for found in map(_LINE.match, lines) if found):
        words = [codecs.escape_decode(word)[0] for word in _WORD.findall(text)]
        if source == b"lua" and calls:
            calls[-1].commands.append(words)
        elif words[0] == b"FCALL":
            calls.append(Call(float(at_s), words[2:], []))
    return calls


def replay(server, calls):
    """Redis's CPU for a task, without Celery's own traffic."""
    client = redis.Redis.from_url(server.url)
    client.flushall()
    client.function_load(_LIBRARY, replace=True)
    for call in calls:
        client.fcall("learn", 0, *(word for one in call.commands for word in (len(one), *one)))
    before_us, last_s = spent_us(client)[0], calls[0].at_s
    for call in calls:
        # Busy, as Celery is between its calls. Redis takes far longer on cold caches.
        until = time.perf_counter() + min(0.01, call.at_s - last_s)
        while time.perf_counter() < until:
            json.loads(json.dumps({str(number): [number] * 5 for number in range(30)}))
        client.execute_command("FCALL", "replay", *call.arguments)
        last_s = call.at_s
    return (spent_us(client)[0] - before_us) / TASKS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with real_server() as server:
        for pool, slots in POOLS.items():

            def measure(name, pool=pool, calls=record(server, pool)):  # noqa: B008
                if name == ALONE:
                    return replay(server, calls)
                return sum(cpu for cpu, _ in microseconds_per_task(server, name, pool))

            title = f"{slots} slots of {pool}: Redis's CPU for a task, µs"
            compare(title, measure, [ALONE, STOCK, FAIRQUEUE], rounds)


if __name__ == "__main__":
    main()
