"""The console, and middleware that answers refusals and can guard the web process itself."""

from fairqueue.web._asgi import ASGIMiddleware
from fairqueue.web._console import Console
from fairqueue.web._django import DjangoMiddleware
from fairqueue.web._guard import Guard
from fairqueue.web._limiter import GuardStats
from fairqueue.web._wsgi import WSGIMiddleware

__all__ = ["ASGIMiddleware", "Console", "DjangoMiddleware", "Guard", "GuardStats", "WSGIMiddleware"]
