"""Serves the console by itself, where it has no host and so no login."""

from __future__ import annotations

import contextlib
import ipaddress
import logging
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

from fairqueue._app import FairQueue
from fairqueue.web._console import Console

_FOREIGN_HOST = (
    b"This console does not answer to that host name. Open it by its address, or start it with "
    b"--allow-host NAME.\n"
)


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := _address(host)) and address.is_loopback)


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def only_own_hosts(app: Callable[..., Any], bind: str, names: Iterable[str]) -> Callable[..., Any]:
    """Another site can point a name of its own at this address. It cannot borrow an address."""
    own = {_host_name(name) for name in (bind, *names)} - {""}

    def guarded(environ: dict[str, Any], start_response: Any) -> Any:
        host = _host_name(environ.get("HTTP_HOST", ""))
        if is_loopback(host) or host in own or (_address(host) and not is_loopback(bind)):
            return app(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "text/plain; charset=utf-8")])
        return [_FOREIGN_HOST]

    return guarded


@contextlib.contextmanager
def serving(
    fq: FairQueue,
    *,
    port: int = 0,
    bind: str = "127.0.0.1",
    allow_changes: bool = False,
    show_arguments: bool = False,
    hosts: Iterable[str] = (),
) -> Iterator[str]:
    """Serves on threads of its own until the block ends, and gives the URL. Port 0 is any port."""
    console = Console(
        fq, authorize=lambda _: "change" if allow_changes else "read", show_arguments=show_arguments
    )
    from waitress import create_server, wasyncore

    from fairqueue._console.rendering import compile_templates

    compile_templates()
    # It warns whenever a request has to wait for a thread.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    family = socket.AF_INET6 if ":" in bind else socket.AF_INET
    with socket.create_server((bind, port), family=family) as listener:
        app, channels = only_own_hosts(console.wsgi, bind, hosts), dict[int, Any]()
        server = create_server(app, channels, sockets=[listener], threads=8, ident="fairqueue")
        thread = threading.Thread(target=server.run, name="fairqueue-console", daemon=True)
        thread.start()
        try:
            host = f"[{bind}]" if ":" in bind else bind
            yield f"http://{host}:{listener.getsockname()[1]}/"
        finally:
            server.task_dispatcher.shutdown()
            # Its loop ends once it has nothing to watch, and only its own thread may close those.
            server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))
            thread.join(5)
