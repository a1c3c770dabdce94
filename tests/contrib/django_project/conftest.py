import contextlib

import pytest
from django.db import connection
from store.celery import flows

from orchestrator import Flow, step
from orchestrator.contrib.django import databases
from orchestrator.testing import Harness
from orchestrator_stores.db.database import Database

collect_ignore = ["with_admin"]  # a project of its own, since this one must work without the admin


@pytest.fixture(params=["plain", "transactional", "deployed"])
def mode(request):
    """pytest-django's two kinds of test; and `deployed`, where the library has its own connections as in production."""
    return request.param


@pytest.fixture
def h(mode, db, monkeypatch):
    assert connection.in_atomic_block == (mode == "plain")
    monkeypatch.setattr(flows.engine.registry, "flows", dict(flows.engine.registry.flows))
    if mode == "deployed":

        def own(target, scratch, **options):
            return contextlib.closing(Database(databases.target_of("default"), **options))

        monkeypatch.setattr(flows.engine.integration, "testing", own)
    with Harness(flows) as harness:
        yield harness


@pytest.fixture
def begin(h):
    """Start a flow whose one step is this function of `ctx`."""

    def begin(body, hero=None, **options):
        @flows.register
        class One(Flow):
            @step(**options)
            def work(self, ctx):
                return body(ctx)

        return flows.start(One(), hero=hero)

    return begin


@pytest.fixture
def status(h):
    return lambda run: (h.drain(), flows.get(run.id).status)[1]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        mode = item.callspec.params.get("mode") if hasattr(item, "callspec") else None
        item.add_marker(pytest.mark.django_db(transaction=mode in ("transactional", "deployed")))
        only = item.get_closest_marker("only_on")
        if only and connection.vendor not in only.args:
            item.add_marker(pytest.mark.skip(f"only on {only.args}"))


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on: the databases on which a test means something")
