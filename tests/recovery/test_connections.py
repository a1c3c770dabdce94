import os
import socket
import sys
import threading

import pytest
import sqlalchemy as sa

from orchestrator_stores.database import Database
from orchestrator_tasks.forks import between_forks


@pytest.mark.skipif(sys.platform != "linux", reason="the socket option is Linux's")
@pytest.mark.parametrize("url", ["postgres_url", "mysql_url"])
def test_a_server_that_vanishes_is_given_up_on_within_the_lease(request, url):
    database = Database(request.getfixturevalue(url))
    with database.checkout() as connection:
        raw = connection.connection.driver_connection
        with socket.socket(fileno=os.dup((raw if database.is_postgres else raw._sock).fileno())) as link:
            assert 0 < link.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) <= 10_000
    database.close()


@pytest.mark.parametrize(("url", "prepares"), [("postgres_url", True), ("pgbouncer_url", False)])
def test_statements_are_prepared_except_behind_a_pooler(request, url, prepares):
    database = Database(request.getfixturevalue(url))
    with database.checkout() as connection:
        for number in range(20):
            connection.execute(sa.select(sa.literal(number)))
        assert bool(connection.scalar(sa.text("SELECT count(*) FROM pg_prepared_statements"))) is prepares
    database.close()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_a_sweep_hangs_has_its_own_connection_and_no_held_lock(postgres_url):
    database, sweeping, done = Database(postgres_url), threading.Event(), threading.Event()

    def backend():
        with database.checkout() as connection:
            return connection.scalar(sa.text("SELECT pg_backend_pid()"))

    def sweep():
        with between_forks():
            sweeping.set()
            done.wait()

    parents = backend()
    threading.Thread(target=sweep, daemon=True).start()
    sweeping.wait()
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if between_forks().lock.acquire(timeout=30) and backend() != parents else 1)
        finally:
            os._exit(2)
    done.set()

    assert os.waitpid(child, 0)[1] == 0
    assert backend() == parents
    database.close()


def test_an_applications_engine_lends_its_setup_but_not_its_connections(postgres_url):
    lender = sa.create_engine(
        postgres_url, pool_size=1, max_overflow=0, pool_timeout=1, connect_args={"application_name": "shop"}
    )
    database = Database(lender)

    with lender.connect() as own, database.checkout(), database.checkout() as second:
        assert second.scalar(sa.text("SHOW application_name")) == "shop"
        assert not own.connection.driver_connection.autocommit
    database.close()
    lender.dispose()
