"""Web servers that fork from a master which has already published."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from fairqueue._broker.local import free_port
from tests.support.fleet import Process
from tests.support.waiting import wait_for

SITE = "tests.support.site:application"
COMMANDS = {
    "uwsgi": f"uwsgi --master --processes 4 --module {SITE} -H {sys.prefix} --http-socket ADDRESS",
    "gunicorn": f"gunicorn --preload --workers 4 {SITE} --bind ADDRESS",
}


@pytest.mark.parametrize("backend", [False, True], ids=["no results", "results"])
@pytest.mark.parametrize("name", COMMANDS)
def test_forked_servers_lose_none_of_200_tasks(fleet, name, backend):
    fleet.setup(backend=backend)
    address = f"127.0.0.1:{free_port()}"
    program, *arguments = COMMANDS[name].replace("ADDRESS", address).split()
    command = [Path(sys.executable).with_name(program), *arguments]
    fleet.processes.append(Process(command, fleet.env(), fleet.folder / "site.log"))

    def request(_=None):
        with build_opener(ProxyHandler({})).open(f"http://{address}/", timeout=60) as reply:
            return reply.read()

    def first_request():
        with contextlib.suppress(OSError):
            return request()

    wait_for(first_request, 60)
    with ThreadPoolExecutor(8) as pool:
        answered_by = set(pool.map(request, range(199)))
    assert len(answered_by) > 1
    fleet.worker(slots=2)
    fleet.drained()
    assert len({row["id"] for row in fleet.starts(args="['request', 0]")}) == 200
