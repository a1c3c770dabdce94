"""`session=`: a call is part of the caller's transaction, and is dispatched only by its real commit."""

import contextlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from celery import Celery
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from orchestrator import Event, Flow, Orchestrator, step
from orchestrator.errors import DuplicateRun, InvalidInput, StaleSignal
from orchestrator.testing import Harness
from orchestrator_stores.errors import ConfigurationError
from tests.runtime.transactions.models import Base, Line, Order

only = lambda *kinds: pytest.mark.parametrize("kind", kinds)  # noqa: E731


@pytest.fixture(params=["Session", "scoped_session", "Connection"])
def caller(request, engine):
    make = {"Session": lambda: Session(engine), "scoped_session": lambda: scoped_session(sessionmaker(engine))}
    with contextlib.closing(make.get(request.param, engine.connect)()) as caller:
        yield caller


def write(caller, text="mine"):
    caller.execute(sa.insert(Line).values(text=text))


def test_a_start_appears_and_is_sent_at_the_commit(flows, h, shop, caller):
    run = flows.start(shop.Checkout(), session=caller)
    assert (flows.runs(), h.messages, h.events) == ([], [], [])
    caller.commit()
    assert [message.run_id for message in h.messages] == shop.started() == [run.id]
    assert shop.status(run) == "waiting"


def test_a_rolled_back_start_is_not_sent_by_the_next_commit(flows, h, shop, caller):
    flows.start(shop.Checkout(), session=caller)
    flows.start_many([shop.Checkout(), shop.Checkout()], session=caller)
    caller.rollback()
    write(caller)
    caller.commit()
    assert (flows.runs(), h.messages, h.events) == ([], [], [])


def test_only_the_savepoints_that_were_kept_are_sent_and_only_at_the_end(flows, h, shop, caller):
    write(caller)
    with caller.begin_nested():
        kept = flows.start(shop.Checkout(), session=caller)
    with caller.begin_nested() as outer:
        with caller.begin_nested():
            flows.start(shop.Checkout(), session=caller)
        outer.rollback()
    assert h.messages == []
    caller.commit()
    assert [run.id for run in flows.runs()] == [message.run_id for message in h.messages] == shop.started() == [kept.id]


@pytest.mark.parametrize("mode", ["rollback_only", "create_savepoint"])
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_session_inside_an_outer_transaction_waits_for_that(flows, h, shop, engine, mode, ending):
    with engine.connect() as outer:
        write(outer)
        with Session(outer, join_transaction_mode=mode) as session:
            flows.start(shop.Checkout(), session=session)
            session.commit()
        assert h.messages == []
        getattr(outer, ending)()
    assert len(h.messages) == len(flows.runs()) == (ending == "commit")


def test_an_autocommit_connection_is_dispatched_at_once(flows, h, shop, engine):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        run = flows.start(shop.Checkout(), session=connection)
        assert [message.run_id for message in h.messages] == [run.id]


def test_a_signal_counts_only_if_committed(flows, h, shop, caller):
    run = shop.waiting()
    assert flows.signal(run.id, "paid", dedupe="once", session=caller)
    caller.rollback()
    assert shop.status(run) == "waiting"
    assert flows.signal(run.id, "paid", dedupe="once", session=caller)
    assert not flows.signal(run.id, "paid", dedupe="once", session=caller)
    assert h.messages == []
    caller.commit()
    assert len(h.messages) == 1
    assert shop.status(run) == "finished"


def test_an_event_counts_only_if_committed(flows, h, shop, caller):
    @flows.register
    class Listen(Flow):
        @step(wait_for=Event("settled", key=lambda flow: 7))
        def settle(self, ctx):
            return ctx.finish(ctx.signal.payload)

    run = flows.start(Listen())
    h.drain()
    write(caller)
    with caller.begin_nested() as savepoint:
        flows.publish("settled", "undone", key=7, dedupe="once", session=caller)
        savepoint.rollback()
    assert flows.publish("settled", "kept", key=7, dedupe="once", session=caller)
    assert h.messages == []
    caller.commit()
    h.drain()
    assert flows.result(run.id) == "kept"


def test_a_run_can_be_signalled_in_the_transaction_that_starts_it(flows, shop, caller):
    run = flows.start(shop.Checkout(), session=caller)
    flows.signal(run.id, "paid", session=caller)
    caller.commit()
    assert shop.status(run) == "finished"


def test_a_commit_whose_process_dies_before_dispatching_is_still_carried_out(flows, h, shop, engine, monkeypatch):
    waiting = shop.waiting()
    with monkeypatch.context() as dying, engine.begin() as connection:
        dying.setattr("orchestrator.runtime.transactions.UnitOfWork.__call__", lambda unit: None)
        started = flows.start(shop.Checkout(), session=connection)
        flows.signal(waiting.id, "paid", session=connection)
    assert h.messages == []
    h.advance(10)
    assert (shop.status(started), shop.status(waiting)) == ("waiting", "finished")


def test_a_failed_dispatch_does_not_look_like_a_failed_commit(flows, h, shop, engine, monkeypatch):
    with monkeypatch.context() as broken, engine.begin() as connection:
        broken.setattr(h, "send_promptly", lambda messages: 1 / 0)
        run = flows.start(shop.Checkout(), session=connection)
    h.advance(10)
    assert shop.status(run) == "waiting"


@only("postgres")
def test_committing_a_failed_transaction_announces_nothing(flows, h, shop, engine):
    with engine.begin() as connection:
        flows.start(shop.Checkout(), session=connection)
        with pytest.raises(sa.exc.DataError):
            connection.exec_driver_sql("SELECT 1 / 0")
    assert (flows.runs(), h.events) == ([], [])


@only("postgres")
def test_a_tenants_schema_map_moves_their_rows_but_not_the_run(flows, shop, engine):
    with engine.connect().execution_options(schema_translate_map={None: "tenant"}) as connection:
        connection.exec_driver_sql("CREATE SCHEMA tenant")
        Line.__table__.create(connection)
        run = flows.start(shop.Checkout(), session=connection)
        write(connection)
        assert connection.exec_driver_sql("SELECT count(*) FROM tenant.ledger").scalar() == 1
        connection.exec_driver_sql("DROP SCHEMA tenant CASCADE")
        connection.commit()
    assert shop.status(run) == "waiting"


@only("postgres", "mysql")
class TestUnderRepeatableRead:
    """The caller's snapshot is older than what happens to the runs."""

    @pytest.fixture
    def snapshot(self, engine):
        with engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:

            def take():
                connection.exec_driver_sql("SELECT count(*) FROM orchestrator_runs").all()
                return connection

            yield take

    def test_a_newer_run_is_a_duplicate(self, flows, shop, snapshot):
        caller = snapshot()
        run = shop.waiting(key="k")
        with pytest.raises(DuplicateRun):
            flows.start(shop.Checkout(), key="k", session=caller)
        assert flows.start(shop.Checkout(), key="k", on_duplicate="ignore", session=caller).id == run.id
        write(caller)
        caller.commit()
        assert shop.ledger() == ["mine"]

    def test_a_run_that_has_since_ended_is_none(self, flows, shop, snapshot):
        old = shop.waiting(key="k")
        caller = snapshot()
        flows.cancel(old.id)
        with pytest.raises(StaleSignal):
            flows.signal(old.id, "paid", session=caller)
        new = flows.start(shop.Checkout(), key="k", session=caller)
        caller.commit()
        assert shop.status(new) == "waiting"

    def test_a_newer_run_takes_a_signal_once(self, flows, shop, snapshot):
        caller = snapshot()
        first, second = shop.waiting(), shop.waiting()
        flows.signal(first.id, "paid", dedupe=1)
        assert not flows.signal(first.id, "paid", dedupe=1, session=caller)
        assert flows.signal(second.id, "paid", dedupe=1, session=caller)
        caller.commit()
        assert shop.status(second) == "finished"


@only("postgres", "mysql")
def test_a_callers_transaction_locks_no_existing_run(flows, shop, engine):
    run = shop.waiting(key="k")
    with engine.connect() as caller, engine.connect() as other:
        flows.signal(run.id, "paid", session=caller)
        flows.start(shop.Checkout(), key="k", on_duplicate="ignore", session=caller)
        flows.start(shop.Checkout(), key="k", on_duplicate="replace", session=caller)
        lock = sa.text("SELECT id FROM orchestrator_runs WHERE id = :id FOR UPDATE NOWAIT")
        assert other.scalar(lock, {"id": run.id}) == run.id


@only("postgres", "mysql")
def test_a_repeat_that_waits_for_an_uncommitted_signal_does_not_lock_the_run(flows, shop, engine):
    run, inserting = shop.waiting(), threading.Event()

    @sa.event.listens_for(flows.engine.database.engine, "before_cursor_execute")
    def notice(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO orchestrator_inbox"):
            inserting.set()

    with ThreadPoolExecutor(1) as pool, engine.connect() as caller:
        flows.signal(run.id, "paid", dedupe="a", session=caller)
        repeat = pool.submit(flows.signal, run.id, "paid", dedupe="a")
        assert inserting.wait(30)
        with engine.connect() as other:
            other.execute(sa.text("SELECT 1 FROM orchestrator_runs WHERE id = :id FOR UPDATE NOWAIT"), {"id": run.id})
        caller.commit()
    assert (repeat.result(), shop.status(run)) == (False, "finished")


@only("sqlite")
@pytest.mark.parametrize("ending", ["close", "rollback", "commit", "raise"])
def test_only_a_forgotten_commit_is_warned_of(flows, shop, engine, caplog, ending):
    with caplog.at_level(logging.WARNING), contextlib.suppress(KeyError), Session(engine) as session:
        session.add(order := Order())
        session.commit()
        flows.start(shop.Checkout(), hero=order)
        with session.begin_nested():
            write(session)
        if ending == "raise":
            raise KeyError
        getattr(session, ending)()
    assert ("closed without a commit" in caplog.text) == (ending == "close")


@only("sqlite", "postgres")
def test_a_session_of_another_database_is_refused(flows, shop, sqlite_url):
    other = sa.create_engine(sqlite_url)
    with Session(other) as session, pytest.raises(ConfigurationError, match="flows are stored in"):
        flows.start(shop.Checkout(), session=session)
    other.dispose()


@only("sqlite")
def test_what_is_no_session_is_refused(flows, shop, engine):
    with pytest.raises(InvalidInput, match="Session, AsyncSession or Connection, not Engine"):
        flows.start(shop.Checkout(), session=engine)
    with Session(binds={Base: engine}) as session:
        with pytest.raises(InvalidInput, match="no default bind"):
            flows.start(shop.Checkout(), session=session)
        session.add(order := Order())
        assert flows.start(shop.Checkout(), hero=order).hero == ("Order", str(order.id))


@only("postgres")
def test_an_error_in_the_callers_transaction_does_not_print_the_state(flows, shop, engine):
    with engine.connect() as connection:
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        with pytest.raises(sa.exc.DBAPIError, match="read-only") as raised:
            flows.start(shop.Checkout(note="card-" + "4242"), session=connection)
    assert "card-4242" not in str(raised.value)


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_new_sqlite_file_gets_its_tables_even_while_the_caller_writes(sqlite_url, ending):
    engine = sa.create_engine(sqlite_url)
    Base.metadata.create_all(engine)
    flows = Orchestrator(database=engine)

    @flows.register
    class Ship(Flow):
        @step
        def ship(self, ctx):
            pass

    with Session(engine) as session:
        session.add(order := Order())
        flows.start(Ship(), hero=order)
        with pytest.raises(DuplicateRun):
            flows.start(Ship(), hero=order)
        getattr(session, ending)()
    assert len(flows.runs()) == (ending == "commit")
    flows.engine.database.close()
    engine.dispose()


@only("postgres")
def test_an_application_with_one_connection_does_not_wait_for_itself(engine):
    narrow = sa.create_engine(engine.url, pool_size=1, max_overflow=0, pool_timeout=1)
    flows = Orchestrator(Celery(broker="memory://", set_as_current=False, fixups=[]), narrow)

    @flows.register
    class Relay(Flow):
        more: bool = True

        @step
        def relay(self, ctx):
            if self.more:
                flows.start(Relay(more=False), key="second")

    with Harness(flows, narrow) as h:
        with narrow.begin() as connection:
            flows.start(Relay(), key="first", session=connection)
        h.drain()
        assert [run.status for run in flows.runs()] == ["finished", "finished"]
    narrow.dispose()
