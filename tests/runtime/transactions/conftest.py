"""One database of each kind for the whole session, emptied after each test."""

import contextlib
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from celery import Celery
from sqlalchemy.orm import Session

from orchestrator import Flow, Orchestrator, step
from orchestrator.testing import Harness
from orchestrator_stores.application import borrowed
from orchestrator_stores.db.database import Database
from tests import rig
from tests.runtime.transactions.models import Base, Line, Order


class Checkout(Flow):
    note: str = ""

    @step(wait_for="paid")
    def pay(self, ctx):
        pass


@pytest.fixture(scope="session")
def engines():
    made = {}
    with contextlib.ExitStack() as stack:

        def engine_for(kind):
            if kind not in made:
                url = stack.enter_context(rig.DATABASES[kind]())
                with contextlib.closing(Database(url)) as database:
                    database.migrate()
                made[kind] = sa.create_engine(url)
                stack.callback(made[kind].dispose)
                Base.metadata.create_all(made[kind])
            return made[kind]

        yield engine_for


@pytest.fixture(params=["sqlite", "postgres", "mysql"])
def kind(request):
    """Parametrize `kind` to run a test on fewer databases."""
    return request.param


@pytest.fixture
def engine(engines, kind):
    engine = engines(kind)
    yield engine
    with engine.begin() as connection:
        borrowed.empty(connection)
        for table in Base.metadata.sorted_tables:
            connection.execute(table.delete())


@pytest.fixture
def flows(engine):
    flows = Orchestrator(Celery("shop", broker="memory://", set_as_current=False, fixups=[]), engine)
    flows.register(Checkout)
    return flows


@pytest.fixture
def h(flows, engine):
    with Harness(flows, engine) as harness:
        yield harness


@pytest.fixture
def shop(flows, engine, h):
    """Shorthands for what a test sets up and looks at."""

    def order(**values):
        with Session(engine, expire_on_commit=False) as session, session.begin():
            session.add(row := Order(**values))
        return row

    def column(attribute):
        with engine.connect() as connection:
            return sorted(connection.scalars(sa.select(attribute)))

    def waiting(**options):
        run = flows.start(Checkout(), **options)
        h.drain()
        return run

    def status(run):
        h.drain()
        return flows.get(run.id).status

    return SimpleNamespace(
        Checkout=Checkout,
        order=order,
        waiting=waiting,
        status=status,
        ledger=lambda: column(Line.text),
        statuses=lambda: column(Order.status),
        started=lambda: [event.run_id for event in h.events if event.kind == "run_started"],
    )
