"""A WSGI app that sends a task as it is imported, and one for each request."""

import os

from tests.support.app import tasks

tasks.work.delay("import")


def application(environ, start_response):
    tasks.work.delay("request", 0)
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [str(os.getpid()).encode()]
