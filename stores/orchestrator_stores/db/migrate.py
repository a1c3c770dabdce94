"""Creates and upgrades the tables with Alembic, which is imported only when there is something to do."""

from __future__ import annotations

import io
import threading
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.columns import MYSQL
from orchestrator_stores.errors import DatabaseUnavailable

REVISIONS = ("0001", "0002")
HEAD = REVISIONS[-1]
VERSION_TABLE = "orchestrator_version"

_ADVISORY_LOCK = 0x6F726368
# A lock's name has at most 64 characters, and so may a database's.
_MYSQL_LOCK = "SHA2(CONCAT(DATABASE(), '.orchestrator'), 224)"
_alembic_is_global = threading.Lock()


_REMEDY = "Run `orchestrator migrate`, with -A and your application, or under Django `manage.py migrate`."


def problem(connection: sa.Connection) -> str | None:
    """Why this code cannot use the database, if it cannot. A newer schema is fine: deploys migrate first."""
    found = None
    if sa.inspect(connection).has_table(VERSION_TABLE):
        found = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
    if found is None:
        return f"has no orchestrator tables. {_REMEDY}"
    return f"has schema {found}, and this version needs {HEAD}. {_REMEDY}" if found < HEAD else None


def upgrade(connection: sa.Connection) -> None:
    """Bring the schema up to date, on an autocommit connection. Processes that do so at once take turns."""
    name = connection.dialect.name
    if name == "postgresql":
        connection.execution_options(isolation_level="READ COMMITTED")
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
    elif name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    elif name in MYSQL and not connection.exec_driver_sql(f"SELECT GET_LOCK({_MYSQL_LOCK}, 600)").scalar():
        raise DatabaseUnavailable("Another process has been migrating for ten minutes. Try again when it ends.")
    try:
        if problem(connection):
            apply(connection)
        connection.commit()
    finally:
        if name in MYSQL and not connection.invalidated:
            connection.exec_driver_sql(f"SELECT RELEASE_LOCK({_MYSQL_LOCK})")


def apply(connection: sa.Connection) -> None:
    """Run the migrations inside the connection's transaction."""
    _run("head", connection=connection)


def ddl(url: sa.URL, since: str | None = None) -> str:
    """The statements that create the schema, or that upgrade it from the revision `since`, without connecting."""
    output = io.StringIO()
    _run(f"{since}:head" if since else "head", url=url, output_buffer=output, literal_binds=True)
    return output.getvalue()


def _run(revisions: str, **options: Any) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"options": {**options, "version_table": VERSION_TABLE}})
    config.set_main_option("script_location", str(Path(__file__).parents[1] / "migrations").replace("%", "%%"))
    with _alembic_is_global:
        command.upgrade(config, revisions, sql="url" in options)
