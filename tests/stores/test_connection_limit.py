"""A process holds a bounded number of connections, and never waits for itself."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from orchestrator_stores.db import slots
from orchestrator_stores.errors import DatabaseUnavailable
from tests import rig


def count_connections(database):
    """Return a list that gets the number of open connections each time that one is opened."""
    opened, counts = set(), []

    @sa.event.listens_for(database.engine, "connect")
    def add(raw, _):
        opened.add(id(raw))
        counts.append(len(opened))

    sa.event.listen(database.engine, "close", lambda raw, _: opened.discard(id(raw)))
    return counts


@pytest.mark.parametrize(("pool", "limit"), [({"pool_size": 4, "max_overflow": 2}, 6), ({"pool_size": 1}, 11)])
def test_steps_that_each_need_three_connections_share_a_lent_engines_limit(server_url, open_database, pool, limit):
    database = open_database(sa.create_engine(server_url, **pool))
    counts, together = count_connections(database), threading.Barrier(40)

    def step(number):
        together.wait()
        with database.checkout_for_step("step"), database.checkout(), database.checkout() as third:
            return third.scalar(sa.select(sa.literal(number)))

    with ThreadPoolExecutor(40) as threads:
        assert list(threads.map(step, range(40))) == list(range(40))
    assert 3 <= max(counts) <= limit


def test_a_step_waits_for_its_session_while_other_calls_go_on(postgres_url, open_database, monkeypatch, caplog):
    monkeypatch.setattr(slots, "WAIT_SECONDS", 0.05)
    database = open_database(postgres_url)

    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as held:
        sessions = [held.enter_context(database.checkout_for_step("step")) for _ in range(15)]
        waiting = thread.submit(lambda: database.checkout_for_step("late").close())
        rig.eventually(lambda: "max_connections" in caplog.text)
        database.checkout().close()
        assert not waiting.done()

        sessions[0].invalidate()
        waiting.result(60)


def test_a_call_that_finds_no_connection_names_the_setting(postgres_url, open_database, monkeypatch):
    monkeypatch.setattr(slots, "WAIT_SECONDS", 0.05)
    database = open_database(postgres_url, max_connections=3)

    refused = pytest.raises(DatabaseUnavailable, match=r"3 database connections.*max_connections")
    with database.checkout(), database.checkout(), database.checkout(), refused:
        database.checkout()
    database.checkout().close()


def test_failures_to_connect_use_up_nothing(postgres_url, open_database):
    with rig.Proxy(postgres_url) as proxy:
        database = open_database(proxy.url, max_connections=3)
        proxy.redirect(f"//127.0.0.1:{rig.free_port()}")
        for _ in range(5):
            with pytest.raises(DatabaseUnavailable, match="connection"):
                database.checkout_for_step("step")
        proxy.redirect(postgres_url)

        with database.checkout_for_step("step") as connection:
            assert connection.scalar(sa.select(1)) == 1
