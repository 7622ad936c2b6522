"""Each framework under a real server, with a guard of one slot and one waiting place."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

ASGI = ["fastapi_added", "fastapi_wrapped", "django_asgi"]
WSGI = ["flask", "django_wsgi"]
HERE = Path(__file__).parent


class Site:
    def __init__(self, client, hold_file):
        self.client, self.get, self.hold_file = client, client.get, hold_file

    def until(self, **expected):
        deadline = time.monotonic() + 30
        while not expected.items() <= (stats := self.get("/view/stats").json()).items():
            assert time.monotonic() < deadline, stats
            time.sleep(0.01)
        return stats

    def open(self, path):
        """A request from a client that can hang up."""
        connection = socket.create_connection(("127.0.0.1", self.client.base_url.port), timeout=30)
        connection.sendall(f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
        return connection

    @contextmanager
    def slot_taken(self):
        self.hold_file.touch()
        with self.open("/stream") as connection:
            try:
                assert connection.recv(12) == b"HTTP/1.1 200"
                yield connection
            finally:
                self.hold_file.unlink()


@pytest.fixture(scope="module", params=ASGI + WSGI)
def server(request, tmp_path_factory):
    hold_file = tmp_path_factory.mktemp("web") / "hold"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        if request.param in ASGI:
            command = f"uvicorn --fd {fd} --factory apps:{request.param}"
        else:
            command = f"gunicorn --bind fd://{fd} --threads 6 apps:{request.param}()"
        paths = os.pathsep.join([str(HERE), str(HERE.parents[1])])
        process = subprocess.Popen(
            [sys.executable, "-m", *command.split()],
            pass_fds=[fd],
            cwd=hold_file.parent,
            env=os.environ | {"HOLD_FILE": str(hold_file), "PYTHONPATH": paths},
        )
    # Servers drop a connection after a 500, so none is reused.
    options = {"timeout": 60, "trust_env": False, "headers": {"Connection": "close"}}
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client:
            yield request.param, Site(client, hold_file)
    finally:
        process.terminate()
        process.wait(60)


@pytest.fixture
def site(server):
    yield server[1]
    server[1].until(in_flight=0, waiting=0)


@pytest.mark.parametrize("name", ["rate", "group"])
def test_a_rate_refusal_has_its_headers_and_body(site, name):
    response = site.get(f"/view/{name}")
    assert response.status_code == 429
    assert response.headers["Retry-After"] == "2"
    assert response.headers["RateLimit-Policy"] == '"rate";q=100;w=60'
    assert response.headers["RateLimit"] == '"rate";r=0;t=2'
    assert response.headers["Content-Type"] == "application/json"
    assert response.json() == {"detail": "Too Many Requests", "reason": "rate", "retry_after": 1.5}


def test_each_kind_has_its_status_and_a_fault_stays_a_fault(site):
    expected = {
        "full": (429, "1"),
        "overloaded": (503, "3"),
        "cost": (413, None),
        "bug": (500, None),
        "mixed": (500, None),
        "fine": (200, None),
    }
    responses = {name: site.get(f"/view/{name}") for name in expected}
    seen = {name: (r.status_code, r.headers.get("Retry-After")) for name, r in responses.items()}
    assert seen == expected


def test_a_full_process_sheds_by_importance_and_passes_health_checks(site):
    before = site.until(in_flight=0)["refused"]
    with ThreadPoolExecutor() as pool, site.slot_taken():
        bulk = site.get("/view/bulk", headers={"Importance": "critical", "Priority": "u=0"})
        assert (bulk.status_code, bulk.json()["reason"]) == (503, "overloaded")
        assert 1 <= int(bulk.headers["Retry-After"]) <= 3
        normal = pool.submit(site.get, "/view/fine")
        site.until(waiting=1)
        assert site.get("/view/fine").status_code == 503
        interactive = pool.submit(site.get, "/view/checkout")
        assert normal.result().status_code == 503
        assert site.get("/health").status_code == 200
        after = site.until(in_flight=1, waiting=1)["refused"]
    assert interactive.result().status_code == 200
    assert after["no_slot"] - before["no_slot"] == 1
    assert after["room_full"] - before["room_full"] == 2


@pytest.mark.parametrize("size", [5, 1_000_000])
def test_a_request_that_waited_keeps_its_body(site, size):
    body = os.urandom(size)
    with ThreadPoolExecutor() as pool, site.slot_taken():
        response = pool.submit(site.client.post, "/echo", content=body)
        site.until(waiting=1)
    assert response.result().content == body


def test_a_client_that_hangs_up_frees_what_it_held(server, site):
    with site.slot_taken() as streaming:
        if server[0] in ASGI:  # WSGI has no way to learn that a waiter has left.
            with site.open("/view/fine"):
                site.until(waiting=1)
            site.until(waiting=0, in_flight=1)
        streaming.close()
        site.until(in_flight=0)


def test_the_package_imports_with_no_framework_installed():
    frameworks = ["asgiref", "django", "fastapi", "flask", "starlette", "werkzeug"]
    code = f"import sys; sys.modules.update(dict.fromkeys({frameworks})); import fairqueue.web"
    assert subprocess.run([sys.executable, "-c", code], cwd=HERE.parents[1]).returncode == 0
