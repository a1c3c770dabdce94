"""An Orchestrator of the test's own under the harness: on SQLite, or on each database for a test that takes `each`."""

from contextlib import ExitStack
from datetime import UTC, datetime
from functools import cache

import pytest
import sqlalchemy as sa
from celery import Celery
from sqlalchemy.orm import Session

from orchestrator import Orchestrator
from orchestrator.testing import Harness
from orchestrator_stores.db import schema
from tests import rig


@pytest.fixture(scope="module")
def _kept_databases():
    """Making a database takes longer than most of these tests, so a module's tests share one of each kind."""
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context(rig.DATABASES[kind]()))


@pytest.fixture
def flow_settings():
    return {}


@pytest.fixture
def app():
    with Celery("features", broker="memory://", set_as_current=False) as app:
        yield app


@pytest.fixture
def flows(app, flow_settings, tmp_path):
    return Orchestrator(app, f"sqlite:///{tmp_path}/unused.db", **flow_settings)


def _harness(flows, url):
    with Harness(flows, url, now=datetime(2030, 1, 7, 12, tzinfo=UTC)) as harness:
        yield harness
        with flows.engine.database.transaction() as connection:
            for table in schema.metadata.sorted_tables:
                connection.execute(table.delete())


@pytest.fixture
def h(flows, _kept_databases):
    yield from _harness(flows, _kept_databases("sqlite"))


@pytest.fixture(params=list(rig.DATABASES))
def each(request, flows, _kept_databases):
    yield from _harness(flows, _kept_databases(request.param))


@pytest.fixture
def rows(flows):
    """`rows("tickets")` counts the rows of one of the engine's tables."""

    def count(table):
        with flows.engine.database.connect() as connection:
            return connection.scalar(sa.select(sa.func.count()).select_from(getattr(schema, table)))

    return count


@pytest.fixture
def calls():
    return []


@pytest.fixture
def outcomes(flows):
    """The ended attempts of a run, as "step outcome" or "step.hook outcome"."""

    def read(run):
        entries = [entry for entry in flows.history(run.id) if entry.kind == "attempt" and entry.id]
        return [f"{entry.step}{'.' + entry.hook if entry.hook else ''} {entry.outcome}" for entry in entries]

    return read


@pytest.fixture
def callers_session(flows, each):
    """A session of the application's own on the database of `each`."""
    engine = sa.create_engine(flows.engine.database.url)
    with Session(engine) as session:
        yield session
    engine.dispose()
