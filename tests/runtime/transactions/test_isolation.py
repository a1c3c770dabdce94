"""`ctx.session` at the application's isolation level, and what follows when the database undoes its transaction."""

import contextlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from celery import Celery

from orchestrator import Flow, Limit, Orchestrator, Retry, Signal, step
from orchestrator.testing import Harness
from orchestrator_stores.application import sessions, step_connections
from tests.rig import eventually
from tests.runtime.transactions.models import Line, Order

pytestmark = pytest.mark.parametrize("kind", ["postgres"])


def orchestrator(target):
    return Orchestrator(Celery(broker="memory://", set_as_current=False, fixups=[]), target)


@pytest.fixture
def flows(engine):
    return orchestrator(sa.create_engine(engine.url, isolation_level="SERIALIZABLE"))


@pytest.fixture
def h(flows, engine):
    with Harness(flows, flows.engine.database.target) as harness:
        yield harness


@pytest.fixture
def begin(flows, shop):
    def begin(body, **options):
        @flows.register
        class One(Flow, retry=Retry(max_retries=0)):
            @step(**options)
            def work(self, ctx):
                return body(ctx)

        return flows.start(One(), hero=shop.order(id=1))

    return begin


def outcomes(flows, run):
    return [entry.outcome for entry in flows.history(run.id) if entry.kind == "attempt"]


def append_elsewhere(engine, text):
    with engine.begin() as connection:
        connection.execute(sa.update(Order).values(status=Order.status + text))


@pytest.mark.parametrize(
    ("make", "level"),
    [
        (lambda url: url, "read committed"),
        (lambda url: sa.create_engine(url, isolation_level="AUTOCOMMIT"), "read committed"),
        (lambda url: sa.create_engine(url).execution_options(isolation_level="REPEATABLE READ"), "repeatable read"),
        (
            lambda url: url.update_query_dict({"options": "-c default_transaction_isolation=serializable"}),
            "serializable",
        ),
    ],
)
def test_a_step_has_the_level_of_the_applications_sessions(engine, make, level):
    flows = orchestrator(target := make(engine.url))

    @flows.register
    class Ask(Flow):
        @step
        def ask(self, ctx):
            return ctx.finish(ctx.session.scalar(sa.text("SHOW transaction_isolation")))

    with Harness(flows, target) as h:
        assert h.speedrun(flows.start(Ask()).id).result == level


def test_a_lost_update_is_rerun_as_often_as_it_takes(flows, h, shop, engine, begin):
    keys = set()

    def work(ctx):
        keys.add(ctx.idempotency_key)
        seen = ctx.hero.status
        if ctx.attempt <= 7:
            append_elsewhere(engine, "x")
        ctx.hero.status = seen + "!"

    run = begin(work)
    h.drain()
    assert "conflicted with another: could not serialize" in flows.get(run.id).reason
    assert (h.speedrun(run.id).status, shop.statuses(), len(keys)) == ("finished", ["newxxxxxxx!"], 1)
    assert outcomes(flows, run) == ["conflict"] * 7 + ["done"]


def test_write_skew_that_shows_only_at_the_commit_is_rerun(flows, h, shop, engine, begin, monkeypatch):
    commit = sessions.StepTransaction.commit
    count = sa.select(sa.func.count()).select_from(Line)

    def commit_after_a_rival(transaction):
        monkeypatch.undo()
        with flows.engine.database.target.begin() as rival:
            rival.execute(sa.insert(Line).values(text=f"rival saw {rival.scalar(count)}"))
        commit(transaction)

    monkeypatch.setattr(sessions.StepTransaction, "commit", commit_after_a_rival)
    run = begin(lambda ctx: ctx.session.add(Line(text=f"step saw {ctx.session.scalar(count)}")))
    assert (h.speedrun(run.id).status, shop.ledger()) == ("finished", ["rival saw 0", "step saw 1"])
    assert outcomes(flows, run) == ["conflict", "done"]


@pytest.mark.parametrize("also_before", [False, True])
def test_signals_during_every_attempt_cost_one_rerun_and_are_kept(flows, h, shop, engine, also_before):
    def signal(ctx):
        with engine.begin() as connection:
            flows.signal(ctx.run_id, "go", session=connection)

    @flows.register
    class Busy(Flow, retry=Retry(max_retries=0)):
        heard: int = 0

        @step
        def work(self, ctx):
            if ctx.attempt == 1 and also_before:
                signal(ctx)
            ctx.session.execute(sa.insert(Line).values(text=f"attempt {ctx.attempt}"))
            signal(ctx)

        @step(wait_for=Signal("go", queue=True))
        def hear(self, ctx):
            self.heard += 1
            return ctx.wait()

    run = flows.start(Busy())
    assert (shop.status(run), shop.ledger()) == ("waiting", ["attempt 2"])
    assert flows.get(run.id).state["heard"] == (3 if also_before else 2)
    assert outcomes(flows, run)[:2] == ["conflict", "done"]


def test_the_checkpoints_of_unrelated_runs_do_not_conflict(flows, h, monkeypatch):
    commit, both_written = sessions.StepTransaction.commit, threading.Barrier(2, timeout=60)

    @flows.register
    class Write(Flow):
        @step
        def write(self, ctx):
            ctx.session.add(Line(text="written"))

    def commit_together(transaction):
        both_written.wait()
        commit(transaction)

    monkeypatch.setattr(sessions.StepTransaction, "commit", commit_together)
    runs = flows.start_many([Write(), Write()])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(h.deliver, h.messages))
    assert [outcomes(flows, run) for run in runs] == [["done"], ["done"]]


def test_a_steps_own_progress_and_limit_never_conflict_with_it(flows, h, shop):
    @flows.register
    class Counted(Flow):
        @step(limit=Limit(concurrency=1))
        def work(self, ctx):
            ctx.hero.status = "counted"
            ctx.progress(3, 4)
            return ctx.pause()

        @work.guard
        def look(self, ctx):
            assert ctx.hero.status == "new"

    run = flows.start(Counted(), hero=shop.order())
    assert (shop.status(run), shop.statuses(), outcomes(flows, run)) == ("paused", ["counted"], ["paused"])
    assert flows.get(run.id).progress.done == 3


def test_on_resume_is_asked_before_the_rerun(flows, h, shop, engine):
    @flows.register
    class Charge(Flow):
        @step
        def charge(self, ctx):
            ctx.hero.status += "!"
            append_elsewhere(engine, "x")

        @charge.on_resume
        def already_charged(self, ctx):
            return ctx.finish("found it")

    assert h.speedrun(flows.start(Charge(), hero=shop.order()).id).result == "found it"


def test_a_step_that_runs_at_most_once_is_not_rerun(flows, h, shop, engine, begin):
    calls = []

    def work(ctx):
        calls.append(ctx.attempt)
        ctx.hero.status += "!"
        if len(calls) == 1:
            append_elsewhere(engine, "x")

    run = h.speedrun(begin(work, recovery="pause").id)
    assert (run.status, run.error_type, len(calls)) == ("paused", "TransactionConflict", 1)
    assert "could not serialize" in run.reason and "at most once" in run.reason
    flows.resume(run.id)
    assert (shop.status(run), shop.statuses()) == ("finished", ["newx!"])


@pytest.mark.parametrize("moment", ["in the step", "at the checkpoint"])
def test_an_idle_transaction_that_the_database_ends_is_named_and_memory_is_not(flows, h, shop, engine, begin, moment):
    def work(ctx):
        backend = ctx.session.scalar(sa.text("SELECT pg_backend_pid()"))

        def idle():
            ctx.session.execute(sa.text("SET LOCAL idle_in_transaction_session_timeout = 1"))
            with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as other:
                eventually(lambda: not other.scalar(sa.text(f"SELECT 1 FROM pg_stat_activity WHERE pid = {backend}")))

        if moment == "in the step":
            idle()
            ctx.hero.status = "late"
        else:
            flows.engine.environment.before_checkpoint = idle

    run = h.speedrun(begin(work).id)
    assert (run.status, run.error_type) == ("paused", "TransactionLost")
    assert "idle_in_transaction_session_timeout" in run.reason
    assert "memory" not in run.reason and "worker" not in run.reason


def test_a_lost_attempts_transaction_is_ended_under_an_assumed_role(engine):
    login, owner = (f"{name}_{uuid.uuid4().hex[:8]}" for name in ("login", "owner"))
    run = SimpleNamespace(id=uuid.uuid4(), fence=1)
    with contextlib.ExitStack() as stack:
        admin = stack.enter_context(engine.connect().execution_options(isolation_level="AUTOCOMMIT"))
        admin.exec_driver_sql(f"CREATE ROLE {owner}; CREATE ROLE {login} LOGIN PASSWORD 'test' IN ROLE {owner}")
        stack.callback(admin.exec_driver_sql, f"DROP ROLE {login}, {owner}")
        url = engine.url.set(username=login, password="test", query={"options": f"-c role={owner}"})
        workers = sa.create_engine(url, poolclass=sa.NullPool)
        frozen = stack.enter_context(workers.connect())
        stack.callback(frozen.invalidate)
        step_connections.tag(frozen, run)
        sweeper = stack.enter_context(workers.connect().execution_options(isolation_level="AUTOCOMMIT"))
        step_connections.evict(sweeper, run)
        eventually(
            lambda: not admin.scalar(sa.text(f"SELECT 1 FROM pg_stat_activity WHERE application_name ~ '{run.id}'"))
        )
        assert sweeper.scalar(sa.text("SELECT current_user")) == owner
