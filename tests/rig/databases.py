"""Empty databases on the machine's shared servers, removed after use."""

import os
import tempfile
import uuid
from contextlib import contextmanager, suppress
from functools import cache

from sqlalchemy import MetaData, NullPool, create_engine, inspect, make_url, text
from sqlalchemy.exc import DBAPIError

from tests.rig.drivers import with_driver
from tests.rig.requirements import require

_SERVERS = {
    "TEST_POSTGRES_URL": ("postgresql+psycopg", "postgresql://postgres@127.0.0.1:5432/postgres"),
    "TEST_MYSQL_URL": ("mysql+pymysql", "mysql://root@127.0.0.1:3306"),
}


@cache
def _reach(variable):
    driver, default = _SERVERS[variable]
    url = make_url(os.environ.get(variable) or default).set(drivername=driver)
    try:
        engine = create_engine(
            url, isolation_level="AUTOCOMMIT", poolclass=NullPool, connect_args={"connect_timeout": 30}
        )
        engine.connect().close()
    except (DBAPIError, ImportError) as error:
        return None, f"Cannot use {url} ({str(error).splitlines()[0]}); start it, or set {variable}"
    return engine, ""


def _execute(server, statement):
    with server.connect() as connection:
        connection.execute(text(statement))


def _unique_name():
    return f"rig_{uuid.uuid4().hex[:16]}"


def _url(server, name):
    return with_driver(server.url).set(database=name).render_as_string(hide_password=False)


@contextmanager
def postgres_database(encoding="UTF8"):
    """Yield the URL of a new PostgreSQL database: `with postgres_database() as url: ...`."""
    server, name = require(*_reach("TEST_POSTGRES_URL")), _unique_name()
    locale = "" if encoding == "UTF8" else "LOCALE 'C'"
    _execute(server, f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}' {locale}")
    try:
        yield _url(server, name)
    finally:
        _execute(server, f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def mysql_database():
    """Yield the URL of a new MySQL or MariaDB database: `with mysql_database() as url: ...`."""
    server, name = require(*_reach("TEST_MYSQL_URL")), _unique_name()
    _execute(server, f"CREATE DATABASE {name}")
    try:
        yield _url(server, name)
    finally:
        with server.connect() as connection:
            # A transaction that a test left open would block the DROP.
            sessions = text("SELECT id FROM information_schema.processlist WHERE db = :name")
            for session in connection.scalars(sessions, {"name": name}).all():
                with suppress(DBAPIError):
                    connection.execute(text(f"KILL {session}"))
            connection.execute(text(f"DROP DATABASE {name}"))


@contextmanager
def sqlite_database():
    """Yield the URL of a new SQLite file: `with sqlite_database() as url: ...`."""
    with tempfile.TemporaryDirectory(prefix="rig-", ignore_cleanup_errors=True) as folder:
        yield f"sqlite:///{folder}/test.db"


@contextmanager
def oracle_database():
    """Yield TEST_ORACLE_URL, and drop the tables made meanwhile. It is one schema: run without xdist."""
    url = os.environ["TEST_ORACLE_URL"]
    engine = create_engine(url, poolclass=NullPool)
    before = set(inspect(engine).get_table_names())
    try:
        yield url
    finally:
        schema = MetaData()
        schema.reflect(engine)
        schema.drop_all(engine, [table for table in schema.tables.values() if table.name not in before])


DATABASES = {"sqlite": sqlite_database, "postgres": postgres_database, "mysql": mysql_database}
if os.environ.get("TEST_ORACLE_URL"):
    DATABASES["oracle"] = oracle_database
