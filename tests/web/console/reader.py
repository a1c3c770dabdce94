"""Reads the console's pages without a browser."""

import html
import re

from starlette.testclient import TestClient

from orchestrator.web import Loopback, create_app


class Reader(TestClient):
    def __init__(self, flows, **options):
        super().__init__(create_app(flows, auth=Loopback(), **options), "http://localhost", client=("127.0.0.1", 1))

    def read(self, path, **query):
        reply = self.get(path, params=query or None)
        assert reply.status_code == 200, words(reply.text)
        return reply.text


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def section(page, name):
    return re.search(rf'<section class="card" id="{name}">.*?</section>', page, re.DOTALL)[0]


def dialog(page, action):
    return re.search(rf'<dialog [^>]*id="{action}\b.*?</dialog>', page, re.DOTALL)[0]


def listed(page):
    """The ids of the runs in the page's table."""
    return re.findall(r'<tr id="run-([^"]+)"', page)


def link(page, text):
    found = re.search(rf'<a [^>]*?href="([^"]*)"[^>]*>\s*(?:<span[^>]*>)?{re.escape(text)}\s*</', page)
    return found and html.unescape(found[1])


def hidden(page):
    """The hidden fields of a page with one form."""
    pairs = re.findall(r'<input type="hidden" name="([^"]*)" value="([^"]*)"', page)
    return {name: html.unescape(value) for name, value in pairs}


def steps(page):
    """What the graph says under each step."""
    pairs = re.findall(r'data-step="([^"]*)".*?<text class="under"[^>]*>([^<]*)', page, re.DOTALL)
    return {html.unescape(name): html.unescape(text) for name, text in pairs}
