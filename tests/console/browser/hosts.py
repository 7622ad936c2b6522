"""Apps that mount the console at /ops/queues. A cookie names the user, and Ann may change."""

from fairqueue.web import Console
from tests.support.app import fq

RIGHTS = {"ann": "change", "bob": "read"}
urlpatterns = []


def flask():
    import flask
    from werkzeug.middleware.dispatcher import DispatcherMiddleware

    def user(environ):
        with site.request_context(environ):
            return flask.request.cookies.get("user")

    site = flask.Flask(__name__)
    console = Console(fq, authorize=lambda environ: RIGHTS.get(user(environ)), user=user)
    site.wsgi_app = DispatcherMiddleware(site.wsgi_app, {"/ops/queues": console.wsgi})
    return site


def fastapi():
    from fastapi import FastAPI, Request

    def user(scope):
        return Request(scope).cookies.get("user")

    async def authorize(scope):
        return RIGHTS.get(user(scope))

    site = FastAPI()
    site.mount("/ops/queues", Console(fq, authorize=authorize, user=user).asgi)
    return site


def _configure_django(authorize, route):
    from django.conf import settings
    from django.urls import include, path

    middleware = (
        "security.SecurityMiddleware",
        "common.CommonMiddleware",
        "csrf.CsrfViewMiddleware",
    )
    settings.configure(
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["127.0.0.1"],
        SECRET_KEY="for a test",
        MIDDLEWARE=[f"django.middleware.{name}" for name in middleware],
    )
    console = Console(fq, authorize=authorize, user=lambda request: request.COOKIES["user"])
    urlpatterns.append(path(route, include(console.urls)))


def django_wsgi():
    from django.core.wsgi import get_wsgi_application

    _configure_django(lambda request: RIGHTS.get(request.COOKIES.get("user")), "ops/queues/")
    return get_wsgi_application()


def django_asgi():
    from django.core.asgi import get_asgi_application

    async def authorize(request):
        return RIGHTS.get(request.COOKIES.get("user"))

    _configure_django(authorize, "ops/queues")
    return get_asgi_application()
