"""Waiting for runs outside the harness. A second Orchestrator ends them, as another process would."""

import asyncio
import math
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import sqlalchemy as sa
from celery import Celery

from orchestrator import Flow, Orchestrator, RunCancelled, RunNotFound, step
from orchestrator.client import waiting
from orchestrator_stores.errors import DatabaseUnavailable
from tests import rig


class Idle(Flow):
    @step(delay=3600)
    def rest(self, ctx):
        pass


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(url):
            flows = Orchestrator(stack.enter_context(Celery(broker="memory://", set_as_current=False)), url)
            flows.register(Idle)
            stack.callback(flows.engine.database.close)
            return flows

        yield connect


def pair(connect, url, waiters_url=None):
    other = connect(url)
    other.migrate()
    return connect(waiters_url or url), other


def is_waiting(flows):
    """Whether anyone has subscribed, and a poll has seen their run."""
    return any(waiter.seen for waiter in flows.engine.environment._poller()._waiters.copy())


def hears_of_the_end(flows, other):
    """One blocking waiter, and two on event loops of their own."""
    run = other.start(Idle())
    with ThreadPoolExecutor(3) as pool:
        waits = [pool.submit(flows.result, run.id, 30)]
        waits += [pool.submit(asyncio.run, flows.aresult(run.id, 30)) for _ in range(2)]
        rig.eventually(lambda: is_waiting(flows))
        other.cancel(run.id, force=True)
        assert [type(wait.exception(10)) for wait in waits] == [RunCancelled] * 3


def test_waiters_hear_of_an_end_in_another_process(connect, database_url):
    hears_of_the_end(*pair(connect, database_url))


def test_behind_a_pooler_waiters_poll(connect, pgbouncer_url):
    hears_of_the_end(*pair(connect, pgbouncer_url))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_waits_by_itself(connect, postgres_url):
    flows, other = pair(connect, postgres_url)
    hears_of_the_end(flows, other)
    child = multiprocessing.get_context("fork").Process(target=hears_of_the_end, args=(flows, other))
    child.start()
    child.join(40)
    child.kill()
    assert child.exitcode == 0


def test_a_thousand_waiters_share_two_threads_two_connections_and_one_query(connect, postgres_url):
    flows, other = pair(connect, postgres_url)
    runs = other.start_many([Idle() for _ in range(1000)])
    opened, polled = [], []
    engine = flows.engine.database.engine
    sa.event.listen(engine, "connect", lambda *_: opened.append(1))
    sa.event.listen(engine, "before_cursor_execute", lambda *given: polled.append(len(given[3])))

    async def main():
        before = set(threading.enumerate())
        waits = [asyncio.create_task(flows.aresult(run.id, None)) for run in runs]
        async with asyncio.timeout(60):
            while 1000 not in polled:
                await asyncio.sleep(0.02)
        threads = {thread.name for thread in set(threading.enumerate()) - before if "watchdog" not in thread.name}
        assert threads == {"orchestrator-waiting", "orchestrator-listener"}
        assert len(opened) <= 2
        assert (await flows.astart(Idle())).status == "ready"
        other.cancel(runs[500].id, force=True)
        with pytest.raises(RunCancelled):
            await asyncio.wait_for(waits.pop(500), 30)
        assert not any(wait.done() for wait in waits)
        for wait in waits:
            wait.cancel()
        await asyncio.wait(waits)

    asyncio.run(main())
    assert not flows.engine.database.notifications._waiters
    rig.eventually(lambda: not flows.engine.environment._poller()._running)


def test_a_wait_outlasts_an_outage_but_does_not_begin_in_one(connect, postgres_server):
    flows, other = pair(connect, postgres_server.url)
    run = other.start(Idle())
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(flows.result, run.id, 60), pool.submit(asyncio.run, flows.aresult(run.id, 60))]
        rig.eventually(lambda: sum(bool(each.seen) for each in flows.engine.environment._poller()._waiters.copy()) == 2)
        postgres_server.kill()
        flows.engine.database.notifications.notify(run.id, other_processes=False)
        with pytest.raises(DatabaseUnavailable):
            asyncio.run(flows.aresult(run.id, 30))
        postgres_server.start()
        connect(postgres_server.url).cancel(run.id, force=True)
        assert [type(wait.exception(30)) for wait in waits] == [RunCancelled] * 2


def test_an_async_wait_has_the_errors_of_a_blocking_one(connect, sqlite_url):
    flows, _ = pair(connect, sqlite_url)
    run = flows.start(Idle())
    with pytest.raises(TimeoutError, match="is still ready at rest"):
        asyncio.run(flows.aresult(run.id, 0.02))
    with pytest.raises(RunNotFound):
        asyncio.run(flows.aresult("00000000-0000-0000-0000-000000000000"))


@pytest.mark.parametrize("until", [waiting.until, lambda *args, **kw: asyncio.run(waiting.auntil(*args, **kw))])
def test_the_harness_drives_only_as_far_as_the_check_needs(flows, h, until):
    @flows.register
    class Three(Flow):
        @step
        def one(self, ctx): ...

        @step
        def two(self, ctx): ...

        @step(delay=60)
        def three(self, ctx): ...

    run = flows.start(Three())

    def at(name):
        return lambda: name if flows.get(run.id).step == name else None

    assert until(flows.engine, run.id, at("two"), math.inf) is None
    assert until(flows.engine, run.id, at("two"), math.inf, drives=True) == "two"
    assert until(flows.engine, run.id, at("four"), math.inf, drives=True) is None
    assert flows.get(run.id).step == "three"
