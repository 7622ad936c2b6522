"""Answers one request, for a viewer whom the host has already judged."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from urllib.parse import quote

from kombu.exceptions import OperationalError
from redis import RedisError
from werkzeug import exceptions
from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

from fairqueue._app import FairQueue
from fairqueue._console import changing, notices, safety, words
from fairqueue._console.changing.change import BadForm
from fairqueue._console.pages import PAGES
from fairqueue._console.rendering import ASSETS, TEMPLATES
from fairqueue._console.store import Store
from fairqueue._console.visit import Redirect, View, Viewer, Visit, parse_query
from fairqueue._errors import LayoutError, PolicyError
from fairqueue.monitoring._words import redis_trouble

_TITLES = {400: "That cannot be done", 403: "Not allowed", 404: "Not found"}


class _Request(Request):
    max_content_length = 64 * 1024


def _problem(status: int, title: str, message: str) -> View:
    values = {"title": title, "message": message}
    return View("problem.html", values, is_live=status == 503, status=status)


def _redirect(request: Request, link: str, status: int = 303) -> Response:
    """Under a prefix that is known, to a whole path: Flask's test client follows no other."""
    prefix = quote(request.script_root)
    is_known = prefix.startswith("/") and not prefix.startswith("//")
    return redirect(prefix + link.removeprefix(".") if is_known else link, status)


def _following(visit: Visit, link: str) -> Visit:
    """The same viewer at another page, or at the overview if the link is to none."""
    page, _, query = link.removeprefix("./").partition("?")
    if page not in PAGES:
        page, query = "", ""
    return replace(visit, page=page, query=parse_query(query))


def _page_to_return_to(visit: Visit) -> Visit:
    return _following(visit, visit.query.get("back", ""))


class Site:
    def __init__(self, fq: FairQueue, *, show_arguments: bool) -> None:
        self._store, self._show_arguments = Store(fq), show_arguments

    def answer(self, environ: dict[str, Any], viewer: Viewer | None) -> Response:
        request = _Request(environ, populate_request=False)
        if viewer:
            response = self._route(request, viewer)
        else:
            response = Response("You may not see this console. Sign in first.\n", 403)
        response.headers.update(safety.HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def _route(self, request: Request, viewer: Viewer) -> Response:
        if not request.environ.get("PATH_INFO") and request.script_root:
            # Relative links need the slash that ends the prefix.
            return _redirect(request, "./", 308)
        page = request.path.removeprefix("/")
        if page.startswith("static/") and (asset := ASSETS.get(page.removeprefix("static/"))):
            headers = {"Cache-Control": "private, max-age=31536000, immutable"}
            return Response(asset.content, headers=headers, mimetype=asset.mimetype)
        visit = Visit(self._store, request, viewer, self._show_arguments, page, {})
        try:
            visit.query = parse_query(request.query_string.decode(errors="replace"))
            return self._serve(visit)
        except exceptions.HTTPException as error:
            status = error.code or 400
            view = _problem(status, _TITLES.get(status, error.name), error.description or "")
        except (RedisError, OperationalError, OSError) as error:
            where = f"Redis at {self._store.address()}"
            setting = "store" if self._store.fq._has_store else "broker_url"
            view = _problem(503, "Redis is not answering", redis_trouble(where, error, setting))
        except LayoutError as error:
            view = _problem(503, "This release cannot read the store", str(error))
        except (PolicyError, ValueError) as error:
            view = _problem(400, _TITLES[400], words.sentence(str(error)))
        response = self._render(visit, view)
        if view.status == 405:
            response.allow.update(["GET", "HEAD"])
        return response

    def _serve(self, visit: Visit) -> Response:
        request, is_change = visit.request, visit.page in changing.CHANGES
        if not is_change and visit.page not in PAGES:
            raise exceptions.NotFound("The console has no such page.")
        if request.method not in ("GET", "HEAD") and not (is_change and request.method == "POST"):
            raise exceptions.MethodNotAllowed(description="This page can only be read.")
        if is_change and not visit.viewer.may_change:
            raise exceptions.Forbidden("You may read this console, but not change anything.")
        if request.method == "POST":
            safety.check_form(request)
        visit.now = self._store.now()
        if self._store.broker.is_sharded:
            visit.shards, visit.outage = len(self._store.broker.shards), self._store.outage()
        if request.method == "POST":
            return self._change(visit)
        if is_change:
            return self._render(visit, changing.ask(visit, _page_to_return_to(visit).here()))
        if notices.read(request):
            self._store.forget()  # Another process may have made the change.
        return self._render(visit, PAGES[visit.page](visit))

    def _change(self, visit: Visit) -> Response:
        back = _page_to_return_to(visit)
        try:
            outcome = changing.make(visit)
        except BadForm as error:
            back.errors = str(error).splitlines()
            view = PAGES[back.page](back)
            return self._render(back, view._replace(status=422) if type(view) is View else view)
        finally:
            self._store.forget()
        response = _redirect(visit.request, outcome.then or back.here())
        notices.leave(visit.request, response, outcome)
        return response

    def _render(self, visit: Visit, view: View | Redirect) -> Response:
        if isinstance(view, Redirect):
            if not visit.is_refresh:
                return _redirect(visit.request, view.to)
            # To the page's script, a redirect means the host's login.
            there = _following(visit, view.to)
            return self._render(there, PAGES[there.page](there))
        request, token = visit.request, safety.token_for(visit.request)
        # A page that refreshes itself must not take the notice that is meant for the next one.
        notice = None if visit.is_refresh else notices.read(request)
        html = TEMPLATES.get_template(view.template).render(
            view.values,
            visit=visit,
            view=view,
            csrf=token,
            notice=notice,
            root="../" * visit.page.count("/") or "./",
        )
        response = Response(html, view.status, mimetype="text/html")
        if visit.viewer.may_change and "/" not in visit.page:
            safety.keep_token(request, response, token)
        if notice:
            notices.clear(request, response)
        return response
