"""The async twins, with SQLAlchemy's async sessions."""

import asyncio
import threading

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session

from orchestrator import Event, Flow, step
from orchestrator.errors import DuplicateRun, InvalidInput
from tests.runtime.transactions.models import Order

pytestmark = pytest.mark.parametrize(
    ("kind", "driver"),
    [("sqlite", "sqlite+aiosqlite"), ("postgres", "postgresql+psycopg"), ("postgres", "postgresql+asyncpg")],
)


class AppSession(AsyncSession):
    """Libraries such as SQLModel have a subclass of their own."""


@pytest.fixture
def run_async(engine, driver, h):
    async def with_engine(test):
        async_engine = create_async_engine(engine.url.set(drivername=driver))
        try:
            return await test(async_engine)
        finally:
            await async_engine.dispose()

    return lambda test: asyncio.run(with_engine(test))


@pytest.mark.parametrize("caller", ["session", "scoped", "connection"])
def test_a_start_and_a_signal_follow_the_transaction(flows, h, shop, run_async, caller):
    @run_async
    async def kept(engine):
        if caller == "connection":
            session = await engine.connect()
        else:
            scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
            session = scoped if caller == "scoped" else AppSession(engine)
        await flows.astart(shop.Checkout(), session=session)
        await session.rollback()
        run = await flows.astart(shop.Checkout(), session=session)
        async with session.begin_nested() as savepoint:
            await flows.astart(shop.Checkout(), session=session)
            await savepoint.rollback()
        assert await flows.asignal(run.id, "paid", session=session)
        assert h.messages == []
        await session.commit()
        await session.close()
        return run

    assert [run.id for run in flows.runs()] == shop.started() == [kept.id]
    assert shop.status(kept) == "finished"


def test_a_hero_brings_its_session_and_a_duplicate_leaves_it_usable(flows, h, shop, run_async):
    @run_async
    async def run(engine):
        async with AsyncSession(engine) as session, session.begin():
            session.add(order := Order())
            run = await flows.astart(shop.Checkout(), hero=order)
            with pytest.raises(DuplicateRun):
                await flows.astart(shop.Checkout(), hero=order)
            order.status = "placed"
            assert flows.runs() == []
        return run

    assert (shop.status(run), shop.statuses()) == ("waiting", ["placed"])


def test_the_librarys_own_connections_and_the_broker_never_block_the_loop(flows, h, shop, run_async, monkeypatch):
    @flows.register
    class Listen(Flow):
        @step(wait_for=Event("news"))
        def hear(self, ctx):
            pass

    waiting, listening, threads = shop.waiting(), flows.start(Listen()), set()
    h.drain()

    def noting(call):
        return lambda *arguments: (threads.add(threading.current_thread()), call(*arguments))[1]

    with monkeypatch.context() as watched:
        watched.setattr(h, "send_promptly", noting(h.send_promptly))
        watched.setattr(flows.engine.database, "checkout", noting(flows.engine.database.checkout))

        @run_async
        async def _(engine):
            await flows.astart(shop.Checkout(), key="alone")
            async with AsyncSession(engine) as session, session.begin():
                await flows.astart(shop.Checkout(), key="joined", session=session)
                await flows.asignal(waiting.id, "paid", dedupe=1, session=session)
                await flows.apublish("news", session=session)

    assert threads and threading.current_thread() not in threads
    assert shop.status(waiting) == shop.status(listening) == "finished"


def test_a_blocking_call_with_an_async_session_names_the_remedy(flows, shop, run_async):
    @run_async
    async def _(engine):
        async with AppSession(engine) as session:
            session.add(order := Order())
            for options in ({"session": session}, {"session": session.sync_session}, {"hero": order}):
                with pytest.raises(InvalidInput, match=r"await flows\.astart"):
                    flows.start(shop.Checkout(), **options)
            await session.run_sync(lambda sync: flows.start_many([shop.Checkout()], session=sync))
            await session.commit()

    assert len(flows.runs()) == len(shop.statuses()) == 1


def test_an_async_caller_may_hold_a_blocking_session(flows, shop, engine, run_async):
    @run_async
    async def _(async_engine):
        with Session(engine) as session:
            session.add(order := Order())
            await flows.astart(shop.Checkout(), hero=order)
            assert session.scalar(sa.text("SELECT count(*) FROM orchestrator_runs")) == 1
            session.rollback()

    assert flows.runs() == []


def test_reads_and_actions_join_the_session(flows, h, shop, run_async):
    kept = flows.start(shop.Checkout())

    @run_async
    async def _(engine):
        async with AsyncSession(engine) as session:
            [new] = await flows.astart_many([shop.Checkout()], session=session)
            assert [run.id for run in await flows.aruns(session=session, since=3600)] == [new.id, kept.id]
            assert await flows.acount(session=session) == [{"count": 2}]
            assert (await flows.ahistory(new.id, session=session))[0].outcome == "scheduled"
            await flows.apause(kept.id, session=session)
            assert (await flows.aget(kept.id, session=session)).status == "paused"
            assert (await flows.aget(kept.id)).status == "ready"

    assert [(run.id, run.status) for run in flows.runs()] == [(kept.id, "ready")]
