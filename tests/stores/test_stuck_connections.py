"""A connection that will never answer is closed, and one that is only slow is not."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from orchestrator_stores.db import watchdog
from orchestrator_stores.db.outages import is_outage
from orchestrator_stores.errors import DatabaseUnavailable
from tests import rig
from tests.rig.drivers import with_driver
from tests.rig.outages import execute

TICK = 0.05
LONGER_THAN_ANY_LIMIT = 2


@pytest.fixture(autouse=True)
def quick_watchdog(monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", TICK)
    monkeypatch.setattr(watchdog, "_GIVE_UP_AFTER", 10_000)  # so that only the server's word ends a wait


@pytest.fixture(params=["postgres", "mysql", "pgbouncer"])
def url(request):
    url = request.getfixturevalue(f"{request.param}_url")
    execute(url, "CREATE TABLE account (total integer)", "INSERT INTO account VALUES (0)")
    return url


@pytest.fixture
def proxy(url):
    with rig.Proxy(url) as proxy:
        yield proxy


@pytest.fixture
def database(proxy, open_database):
    return open_database(with_driver(proxy.url))


@contextlib.contextmanager
def step_transaction(database):
    with database.checkout_for_step("flow:1:1") as connection:
        connection.execution_options(isolation_level="READ COMMITTED").begin()
        if database.is_postgres:
            connection.exec_driver_sql("SET LOCAL application_name = 'flow:1:1'")
        yield connection


def select(database, what="1"):
    with database.reporting_outages(), database.checkout() as connection:
        return connection.exec_driver_sql(f"SELECT {what}").scalar()


def sleep(database):
    return f"{'pg_sleep' if database.is_postgres else 'sleep'}({LONGER_THAN_ANY_LIMIT})"


def test_one_call_fails_with_the_cause_and_the_next_works(proxy, open_database):
    database = open_database(with_driver(proxy.url), ping_after=600)
    with database.checkout(), database.checkout():
        pass
    proxy.silence()

    with pytest.raises(DatabaseUnavailable, match="stopped answering"):
        select(database)
    assert select(database) == 1


@pytest.mark.parametrize("fault", ["silence", "cut"])
def test_a_connection_lost_as_a_transaction_begins_is_an_outage(server_url, open_database, fault):
    with rig.Proxy(server_url) as proxy:
        database = open_database(with_driver(proxy.url), ping_after=600)
        database.migrate()
        getattr(proxy, fault)()

        with pytest.raises(DatabaseUnavailable), database.transaction():
            pass
        with database.transaction() as connection:
            assert connection.scalar(sa.select(1)) == 1


def test_an_idle_connection_is_replaced_before_the_call(proxy, open_database):
    database = open_database(with_driver(proxy.url), ping_after=0)
    select(database)
    proxy.silence()

    assert select(database) == 1


@pytest.mark.parametrize("ending", ["statement", "commit"])
def test_a_stuck_step_is_told_and_its_locks_are_freed(database, proxy, url, ending):
    with step_transaction(database) as connection:
        connection.exec_driver_sql("UPDATE account SET total = total + 1")
        proxy.silence()
        with pytest.raises(sa.exc.DBAPIError) as raised:
            connection.commit() if ending == "commit" else connection.exec_driver_sql("SELECT 1")

    assert is_outage(raised.value)
    assert execute(url, "UPDATE account SET total = total + 10", "SELECT total FROM account") == [(10,)]


def test_slow_statements_and_waits_for_locks_are_left_alone(database):
    def add_ten():
        with database.checkout() as other:
            other.exec_driver_sql("UPDATE account SET total = total + 10")

    with ThreadPoolExecutor() as pool, step_transaction(database) as connection:
        connection.exec_driver_sql("UPDATE account SET total = total + 1")
        blocked = pool.submit(add_ten)
        connection.exec_driver_sql(f"SELECT {sleep(database)}")
        connection.commit()
        blocked.result()

    assert select(database, "total FROM account") == 11


def test_when_the_server_cannot_be_asked_only_the_librarys_own_statements_are_given_up(
    server_url, open_database, monkeypatch
):
    with rig.Proxy(server_url) as proxy, ThreadPoolExecutor() as pool:
        database = open_database(with_driver(proxy.url), ping_after=600)
        with step_transaction(database) as connection:
            select(database)
            monkeypatch.setattr(watchdog, "_GIVE_UP_AFTER", 10)
            proxy.redirect(f"//127.0.0.1:{rig.free_port()}")
            own = pool.submit(select, database, sleep(database))
            assert connection.exec_driver_sql(f"SELECT 7, {sleep(database)}").scalar() == 7
        with pytest.raises(DatabaseUnavailable, match="stopped answering"):
            own.result()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a socket's bytes")
def test_a_large_answer_on_a_slow_network_is_left_alone(server_url, open_database, monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.25)  # the proxy's thread may be held up on a busy machine
    with rig.Proxy(server_url) as proxy:
        database = open_database(with_driver(proxy.url))
        select(database)
        proxy.throttle(bytes_per_second=100_000)

        assert len(select(database, "repeat('x', 250000)")) == 250_000
