"""What the tests in Chromium share."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect

TOKEN = "a-token-for-these-tests"
PATIENCE = 60_000
expect.set_options(timeout=PATIENCE)


@contextmanager
def watched_page(browser, **options):
    """A tab. A script error, a breach of the CSP or a request to another host, in it or beside it, fails the test."""
    context, troubles = browser.new_context(**options), []
    context.set_default_timeout(PATIENCE)

    def answer(dialog):
        if dialog.type != "beforeunload":
            troubles.append(dialog.message)
        dialog.accept()

    context.on("weberror", lambda error: troubles.append(error.error))
    context.on("dialog", answer)
    context.on("console", lambda line: "Content Security Policy" in line.text and troubles.append(line.text))
    context.on("request", lambda sent: re.match(r"http://(127\.0\.0\.1|localhost):", sent.url) or troubles.append(sent))
    context.on("response", lambda reply: reply.status == 500 and troubles.append(reply))
    context.on("response", lambda reply: reply.status == 404 and "/static/" in reply.url and troubles.append(reply))
    try:
        yield context.new_page()
    finally:
        context.close()
    assert troubles == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)
