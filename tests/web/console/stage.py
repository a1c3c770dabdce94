"""A console on a real port, with a real worker behind it, and Chromium to look at it."""

import threading
from contextlib import contextmanager

import uvicorn
from celery import Celery
from playwright.sync_api import sync_playwright

from orchestrator import Orchestrator
from tests import rig
from tests.display import reacting
from tests.web.console import shop

FLOWER = "http://127.0.0.1:5555/"  # only ever a link's address
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    program = rig.require_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def serving(app, port=None):
    """Yield the address of this ASGI application."""
    port = port or rig.free_port()
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None, access_log=False, ws="none"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        rig.eventually(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def working_shop(**env):
    """Yield the shop's Orchestrator, with a prefork worker on Redis and PostgreSQL."""
    with (
        rig.redis_broker() as broker,
        rig.postgres_database() as database,
        rig.Setup("tests.web.console.app", broker, database, env=env) as setup,
        Celery("shop", broker=broker.url, set_as_current=False) as app,
    ):
        flows = shop.register(Orchestrator(app, database, flower_url=FLOWER))
        reacting.register(flows).migrate()
        setup.start_worker()
        yield flows
        flows.engine.database.close()
