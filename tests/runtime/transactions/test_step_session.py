"""`ctx.session` and `ctx.hero`: a step's writes commit with its checkpoint or not at all."""

import asyncio
import contextlib
import contextvars
import sqlite3

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from orchestrator import Flow, step
from orchestrator_stores.runs import checkpoints
from tests.runtime.transactions.models import Line, Order

only = lambda *kinds: pytest.mark.parametrize("kind", kinds)  # noqa: E731


@pytest.fixture
def begin(flows, shop):
    """Start a flow whose one step is this function of `ctx`, for a new order."""

    def begin(body):
        @flows.register
        class One(Flow):
            @step
            def work(self, ctx):
                return body(ctx)

        return flows.start(One(), hero=shop.order())

    return begin


def write(ctx, text=None):
    ctx.session.add(Line(text=text or f"attempt {ctx.attempt}"))
    ctx.session.flush()


@pytest.mark.parametrize("style", ["def", "async def"])
@pytest.mark.parametrize("fault", ["raise", "crash"])
def test_only_the_attempt_that_is_checkpointed_writes(h, shop, begin, style, fault):
    def work(ctx):
        write(ctx)
        ctx.hero.status += "+"
        if fault == "raise" and ctx.attempt == 1:
            raise ConnectionError

    async def work_later(ctx):
        await asyncio.sleep(0)
        work(ctx)

    run = begin(work if style == "def" else work_later)
    if fault == "crash":
        h.crash_next_step()
    h.drain()
    assert (shop.ledger(), shop.statuses()) == ([], ["new"])
    h.advance(60)
    assert (shop.status(run), shop.ledger(), shop.statuses()) == ("finished", ["attempt 2"], ["new+"])


@pytest.mark.parametrize(("result", "status"), [("fail", "failed"), ("pause", "paused")])
def test_a_returned_result_commits_the_writes(shop, begin, result, status):
    run = begin(lambda ctx: (write(ctx), getattr(ctx, result)())[1])
    assert (shop.status(run), shop.ledger()) == (status, ["attempt 1"])


def test_an_attempt_that_was_taken_over_writes_nothing(flows, shop, begin):
    def work(ctx):
        ctx.session.add(Line(text="late"))
        flows.cancel(ctx.run_id, force=True)

    assert (shop.status(begin(work)), shop.ledger()) == ("cancelled", [])


def test_a_pause_during_the_step_neither_repeats_nor_drops_its_writes(flows, shop, begin):
    def work(ctx):
        ctx.session.add(Line(text="once"))
        flows.pause(ctx.run_id)
        return ctx.stay(60)

    assert (shop.status(begin(work)), shop.ledger()) == ("paused", ["once"])


def test_a_savepoint_keeps_the_rest(shop, begin):
    def work(ctx):
        with ctx.session.begin_nested():
            write(ctx, "kept")
        with contextlib.suppress(sa.exc.IntegrityError), ctx.session.begin_nested():
            write(ctx, "undone")
            ctx.session.add(Line(text=None))
        with ctx.session as session:
            session.add(Line(text="last"))

    assert (shop.status(begin(work)), shop.ledger()) == ("finished", ["kept", "last"])


@pytest.mark.parametrize("how", ["savepoint", "begin", "with-clause"])
def test_no_way_of_writing_commits_early(shop, begin, kind, how):
    def work(ctx):
        if how == "with-clause" and kind != "mysql":
            ctx.session.execute(sa.text("WITH t AS (SELECT 'x' AS x) INSERT INTO ledger (text) SELECT x FROM t"))
        else:
            with ctx.session.begin() if how == "begin" else ctx.session.begin_nested():
                write(ctx)
        raise ConnectionError

    run = begin(work)
    assert (shop.status(run), shop.ledger()) == ("ready", [])


def swallow_a_failed_flush(ctx):
    with contextlib.suppress(sa.exc.IntegrityError):
        ctx.session.add(Line(text=None))
        ctx.session.flush()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda ctx: ctx.session.commit(),
        lambda ctx: ctx.session.rollback(),
        lambda ctx: ctx.session.connection().commit(),
        lambda ctx: ctx.session.connection().rollback(),
        swallow_a_failed_flush,
    ],
    ids=["commit", "rollback", "connection.commit", "connection.rollback", "swallowed"],
)
def test_ending_the_transaction_pauses_the_run_and_says_why(flows, shop, begin, misuse):
    run = begin(lambda ctx: write(ctx) or misuse(ctx))
    assert (shop.status(run), shop.ledger()) == ("paused", [])
    assert "only the engine may end" in flows.get(run.id).reason


@only("mysql")
def test_a_transaction_that_mysql_has_silently_begun_anew_is_not_committed(shop, begin):
    def work(ctx):
        write(ctx, "first half")
        ctx.session.execute(sa.text("ROLLBACK"))  # what InnoDB does to the victim of a deadlock
        write(ctx, "second half")

    assert (shop.status(begin(work)), shop.ledger()) == ("paused", [])


def test_a_constraint_that_fails_at_the_last_flush_is_the_steps_error(flows, h, begin):
    run = begin(lambda ctx: ctx.session.add(Line(text=None)))
    assert (h.speedrun(run.id).status, flows.get(run.id).error_type) == ("paused", "IntegrityError")


@only("postgres", "mysql")
@pytest.mark.parametrize("moment", ["in the step", "at the checkpoint"])
def test_a_lost_connection_is_a_crash_and_its_checkpoint_never_lands_alone(flows, h, shop, begin, engine, kind, moment):
    own, kill = {
        "postgres": ("SELECT pg_backend_pid()", "SELECT pg_terminate_backend({}, 60000)"),
        "mysql": ("SELECT CONNECTION_ID()", "KILL {}"),
    }[kind]

    def work(ctx):
        write(ctx)
        backend = ctx.session.scalar(sa.text(own))

        def cut():
            vars(flows.engine.environment).pop("before_checkpoint", None)
            with engine.connect() as connection:
                connection.exec_driver_sql(kill.format(backend))

        if ctx.attempt == 1 and moment == "in the step":
            cut()
            write(ctx)
        elif ctx.attempt == 1:
            flows.engine.environment.before_checkpoint = cut

    run = begin(work)
    assert (h.speedrun(run.id).status, shop.ledger()) == ("finished", ["attempt 2"])
    assert [entry.outcome for entry in flows.history(run.id)] == ["crashed", "done"]


@only("postgres")
def test_a_commit_whose_answer_is_lost_is_not_run_again(flows, h, shop, begin, monkeypatch):
    dialect = flows.engine.database.engine.dialect
    commit = dialect.do_commit

    def commit_and_lose_the_answer(connection):
        monkeypatch.undo()
        commit(connection)
        connection.dbapi_connection.close()
        raise dialect.loaded_dbapi.OperationalError("server closed the connection unexpectedly")

    run = begin(lambda ctx: write(ctx) or monkeypatch.setattr(dialect, "do_commit", commit_and_lose_the_answer))
    assert (h.speedrun(run.id).status, shop.ledger()) == ("finished", ["attempt 1"])


@only("sqlite")
def test_reading_does_not_lock_sqlite(shop, begin, engine):
    def work(ctx):
        assert ctx.hero.status == ctx.session.scalar(sa.select(Order.status))
        with contextlib.closing(sqlite3.connect(engine.url.database, timeout=0, isolation_level=None)) as other:
            other.execute("INSERT INTO ledger (text) VALUES ('other')")
        write(ctx, "mine")

    assert (shop.status(begin(work)), shop.ledger()) == ("finished", ["mine", "other"])


@only("sqlite")
def test_session_listeners_write_before_the_commit_and_hear_after_it(flows, shop, begin):
    heard = []

    def work(ctx):
        def after(session):
            with flows.engine.database.connect() as connection:
                heard.append(checkpoints.read(connection, ctx.run_id).status)

        sa.event.listen(ctx.session, "before_commit", lambda session: session.add(Line(text="audit")))
        sa.event.listen(ctx.session, "after_commit", after)
        write(ctx)

    assert (shop.status(begin(work)), shop.ledger(), heard) == ("finished", ["attempt 1", "audit"], ["finished"])


@pytest.mark.parametrize("style", ["def", "async def"])
def test_starts_and_signals_from_a_step_happen_exactly_once(flows, h, shop, begin, style):
    waiting = shop.waiting()

    def work(ctx):
        flows.start(shop.Checkout(note=f"attempt {ctx.attempt}"), hero=ctx.hero)
        flows.signal(waiting.id, "paid")

    async def work_later(ctx):
        start = flows.astart(shop.Checkout(note=f"attempt {ctx.attempt}"), hero=ctx.hero)
        await asyncio.gather(start, flows.asignal(waiting.id, "paid"))

    run = begin(work if style == "def" else work_later)
    h.crash_next_step()
    assert (shop.status(waiting), len(flows.runs())) == ("waiting", 2)
    h.speedrun(run.id)
    assert (shop.status(waiting), shop.status(run)) == ("finished", "finished")
    started = flows.runs(flow="Checkout", status="waiting")
    assert [each.state["note"] for each in started] == ["attempt 2"]
    assert shop.started() == [waiting.id, run.id, started[0].id]


def test_a_step_can_signal_its_own_run(flows, shop):
    @flows.register
    class Echo(Flow):
        @step
        def call(self, ctx):
            flows.signal(ctx.run_id, "echo", 7)

        @step(wait_for="echo")
        def hear(self, ctx):
            return ctx.finish(ctx.signal.payload)

    assert shop.status(run := flows.start(Echo())) == "finished"
    assert flows.result(run.id) == 7


@only("postgres")
def test_a_hero_of_another_session_takes_a_steps_start_with_it(flows, shop, begin, engine):
    async def work(ctx):
        with Session(engine) as session, session.begin():
            session.add(order := Order())
            await flows.astart(shop.Checkout(), hero=order)
        raise ConnectionError

    assert shop.status(begin(work)) == "ready"
    assert len(flows.runs(flow="Checkout")) == 1


@only("sqlite")
def test_work_that_outlives_its_step_commits_by_itself(flows, shop, begin):
    left = []
    shop.status(begin(lambda ctx: left.extend([ctx, contextvars.copy_context()])))
    ctx, inherited = left
    assert shop.status(inherited.run(flows.start, shop.Checkout())) == "waiting"
    with pytest.raises(RuntimeError, match="is over"):
        _ = ctx.session
