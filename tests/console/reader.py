"""Reads the console and sends its forms with no browser, on the desk's virtual clock."""

import pytest
from bs4 import BeautifulSoup
from werkzeug.test import Client

from fairqueue._console.visit import url
from fairqueue.web import Console


def share_no_readings(patch):
    patch.setattr("fairqueue._console.store.Store.shared", lambda _, key, read, *a, **k: read())


class Page:
    def __init__(self, response):
        self.status, self.headers, self.html = response.status_code, response.headers, response.text
        self.soup = BeautifulSoup(self.html, "html.parser")

    def texts(self, selector):
        return [" ".join(node.get_text().split()) for node in self.soup.select(selector)]

    @property
    def text(self):
        return self.texts("main")[0]

    def link(self, label):
        found = (it for it in self.soup.select("main a") if it.get_text().startswith(label))
        return next((it["href"] for it in found), None)


class Reader:
    def __init__(self, fq, access="change", **options):
        self.client = Client(Console(fq, authorize=lambda _: access, **options).wsgi)

    def open(self, link, status=200, **options):
        response = self.client.open(link.removeprefix("."), **options)
        if response.location:
            return self.open(response.location, status)
        assert response.status_code == status, response.text
        return Page(response)

    def get(self, page="", /, status=200, **query):
        return self.open(url(page, **query), status)

    @property
    def token(self):
        self.open("/policy")
        return self.client.get_cookie("fairqueue_csrf").value

    def post(self, change, /, status=200, form=None, **query):
        data = {"csrf": self.token} | (form or {})
        return self.open(url(change, **query), status, method="POST", data=data)

    def all_pages(self, page, /, selector, **query):
        """The texts on each page of a list, to its end."""
        pages = [self.get(page, **query)]
        while link := pages[-1].link("Next") or pages[-1].link("Keep looking"):
            pages.append(self.open(link))
        return [one.texts(selector) for one in pages]


@pytest.fixture
def reader(desk, monkeypatch):
    """Call it once the desk is set up."""
    share_no_readings(monkeypatch)
    return lambda *access, **options: Reader(desk.fq, *access, **options)
