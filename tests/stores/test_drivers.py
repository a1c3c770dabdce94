"""The URLs, Engines and encodings that applications really have."""

import os
import socket
import subprocess
import sys

import pytest
import sqlalchemy as sa

from orchestrator_stores.db import drivers
from orchestrator_stores.db.connections import url_of
from orchestrator_stores.errors import ConfigurationError, DatabaseUnavailable
from tests import rig
from tests.rig.drivers import OTHERS, with_driver
from tests.rig.outages import execute

TEXT = "€ 5 \U0001f4b8"


def lend(url, **options):
    """An Engine whose URL names no driver, if SQLAlchemy's own choice is the one under test."""
    url = with_driver(url)
    bare = url.set(drivername=url.get_backend_name())
    return sa.create_engine(bare if bare.get_driver_name() == url.get_driver_name() else url, **options)


def test_a_lent_engine_keeps_its_driver(server_url, open_database):
    lent = lend(server_url)
    database = open_database(lent)
    database.migrate()

    with database.transaction() as connection:
        assert connection.dialect.driver == lent.driver
    assert database.now().year >= 2025
    assert (lent.driver in ("psycopg2", "mysqldb")) is OTHERS


def test_a_lent_engines_isolation_level_does_not_roll_writes_back(server_url, open_database):
    execute(server_url, "CREATE TABLE notes (n integer)")
    with open_database(lend(server_url).execution_options(isolation_level="SERIALIZABLE")).checkout() as connection:
        connection.exec_driver_sql("INSERT INTO notes VALUES (1)")

    assert execute(server_url, "SELECT n FROM notes") == [(1,)]


@pytest.mark.skipif(sys.platform != "linux", reason="the socket options are Linux's")
def test_a_lent_engine_gets_keepalives_on_the_librarys_connections_alone(server_url, open_database):
    def patience(connection):
        descriptor = drivers.descriptor_of(connection.connection.dbapi_connection, lent.driver)
        with socket.socket(fileno=os.dup(descriptor)) as link:
            return link.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)

    lent = lend(server_url, poolclass=sa.NullPool)
    with open_database(lent).checkout() as ours, lent.connect() as theirs:
        assert (patience(ours), patience(theirs)) == (8000, 0)


@pytest.mark.parametrize("scheme", ["postgresql+psycopg", "mysql+pymysql"])
@pytest.mark.parametrize("target", [with_driver, lend])
def test_a_server_that_never_greets_is_given_up_on(scheme, target, silent_port, open_database, monkeypatch):
    url = f"{scheme}://shop@127.0.0.1:{silent_port}/shop"
    arguments = drivers.CONNECT_ARGUMENTS[with_driver(url).get_driver_name()]
    for name in {"connect_timeout", "read_timeout"} & set(arguments):
        monkeypatch.setitem(arguments, name, type(arguments[name])(1))

    with pytest.raises(DatabaseUnavailable):
        open_database(target(url)).checkout()


@pytest.mark.skipif(OTHERS, reason="the option is PyMySQL's")
@pytest.mark.parametrize(("options", "kept"), [({}, None), ({"read_timeout": 5}, 5)])
def test_only_the_applications_own_read_timeout_outlasts_the_login(mysql_url, open_database, options, kept):
    with open_database(lend(mysql_url, connect_args=options)).checkout() as connection:
        assert connection.connection.dbapi_connection._read_timeout == kept


@pytest.mark.parametrize(
    ("given", "query"),
    [
        ("ssl=require", {"sslmode": "require"}),
        ("ssl=verify-full&timeout=3", {"sslmode": "verify-full", "connect_timeout": "3"}),
        ("ssl=True", {"sslmode": "verify-full"}),
        ("ssl=false&prepared_statement_cache_size=0", {"sslmode": "disable"}),
    ],
)
def test_asyncpgs_options_are_translated(given, query):
    assert url_of(f"postgresql+asyncpg://shop@db/shop?{given}").query == query


@pytest.mark.skipif(OTHERS, reason="an async URL always gets psycopg")
def test_an_asyncpg_url_connects_and_never_with_less_tls_than_it_asks_for(postgres_server, open_database):
    url = postgres_server.url.replace("psycopg", "asyncpg")
    open_database(f"{url}?ssl=prefer&prepared_statement_cache_size=0").checkout().close()

    with pytest.raises(DatabaseUnavailable, match="SSL was required"):
        open_database(f"{url}?ssl=require").checkout()


@pytest.fixture(params=["LATIN1", "SQL_ASCII"])
def narrow_database(request):
    with rig.postgres_database(encoding=request.param) as url:
        yield url, request.param


@pytest.mark.parametrize("target", [with_driver, lend])
def test_a_postgres_database_that_cannot_hold_all_text_is_refused_by_name(narrow_database, target, open_database):
    url, encoding = narrow_database
    database = open_database(target(url))

    for use in (database.migrate, database.check_schema):
        with pytest.raises(ConfigurationError, match=f"has the encoding {encoding}, and flows need UTF8"):
            use()


def test_a_narrow_connection_to_a_good_database_carries_all_text(server_url, open_database):
    narrow = "client_encoding=LATIN1" if server_url.startswith("postgres") else "charset=latin1"
    with open_database(with_driver(f"{server_url}?{narrow}")).checkout() as connection:
        assert connection.scalar(sa.select(sa.literal(TEXT))) == TEXT


def test_a_postgres_process_imports_no_other_servers_dialect(postgres_url, open_database):
    open_database(postgres_url).migrate()
    script = """
import sys, celery, orchestrator
flows = orchestrator.Orchestrator(celery.Celery(broker="memory://"), sys.argv[1])
@flows.register
class Order(orchestrator.Flow):
    @orchestrator.step
    def charge(self, ctx): pass
flows.get(flows.start(Order(), key="one").id)
print(*{name.split(".")[2] for name in sys.modules if name.startswith("sqlalchemy.dialects.")})
"""
    loaded = subprocess.run([sys.executable, "-c", script, postgres_url], capture_output=True, text=True)

    assert "postgresql" in loaded.stdout, loaded.stderr
    assert not {"mysql", "oracle"} & set(loaded.stdout.split())


def test_a_postgresql_process_imports_no_other_dialect(postgres_url, open_database):
    open_database(postgres_url).migrate()  # here, since Alembic imports every dialect
    code = """if True:
        import sys
        from orchestrator import Flow, Limit, Orchestrator, step

        flows = Orchestrator(database=sys.argv[1])

        @flows.register
        class Limited(Flow):
            @step(limit=Limit(concurrency=1))
            def work(self, ctx): ...

        with flows.worker():
            flows.result(flows.start(Limited(), key="one", dedupe="once").id, timeout=60)
        print(*sys.modules)
    """
    modules = subprocess.run([sys.executable, "-c", code, postgres_url], capture_output=True, text=True, check=True)
    imported = set(modules.stdout.split())
    assert "sqlalchemy.dialects.postgresql" in imported
    assert not imported & {"sqlalchemy.dialects.mysql", "sqlalchemy.dialects.oracle", "pymysql"}
