"""Joins a caller's SQLAlchemy transaction, and acts after its real COMMIT.

SQLAlchemy has no event for that moment: Core's `commit` fires before it, and a Session's `after_commit` also fires
for savepoints and inside an outer transaction. So the dialect's `do_commit` is wrapped, once per engine.
"""

from __future__ import annotations

import asyncio
import logging
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy import orm

from orchestrator_stores.application import schema_maps
from orchestrator_stores.columns import MYSQL
from orchestrator_stores.db import migrate, sqlalchemy_internals
from orchestrator_stores.db.connections import shown, sqlite_has_begun
from orchestrator_stores.db.database import Database
from orchestrator_stores.errors import ConfigurationError

T = TypeVar("T")

log = logging.getLogger("orchestrator")

_PENDING = "orchestrator.after_commit"
_UNSETTLED = "orchestrator.unsettled"
# On PostgreSQL and MySQL, the last column tells the schema.
_IDENTITY = {
    "postgresql": (
        "SELECT current_database(), CAST(extract(epoch FROM pg_postmaster_start_time()) AS text), "
        "CAST(CAST(to_regclass('orchestrator_runs') AS oid) AS text)"
    ),
    "sqlite": "SELECT file FROM pragma_database_list WHERE name = 'main'",
    "oracle": "SELECT SYS_CONTEXT('USERENV', 'DB_UNIQUE_NAME') FROM dual",
    **dict.fromkeys(MYSQL, "SELECT @@server_id, DATABASE()"),
}
_accepted: weakref.WeakKeyDictionary[Database, weakref.WeakSet[sa.Dialect]] = weakref.WeakKeyDictionary()
_wrapping = threading.Lock()


@contextmanager
def joining(database: Database, connection: sa.Connection, *, any_search_path: bool = False) -> Iterator[None]:
    """Write to the library's tables on a caller's connection.

    `any_search_path` is for an application that chooses its tenant's schema on each connection.
    """
    if not connection.in_transaction():
        connection.begin()
    theirs = schema_maps.of_bind(connection)
    # A tenant's map would send the row to a schema in which no worker looks.
    ours = schema_maps.of_bind(database.target)
    if any_search_path:
        ours = off_the_loop(lambda: schema_maps.for_library(database))
    if ours != theirs:
        connection.execution_options(schema_translate_map=ours)
    try:
        _accept(database, connection, any_search_path)
        yield
    except sa.exc.StatementError as error:
        error.hide_parameters = True
        raise
    finally:
        if ours != theirs:
            connection.execution_options(schema_translate_map=theirs)


def _accept(database: Database, connection: sa.Connection, any_search_path: bool) -> None:
    """Make sure that a caller's connection leads to this database, where workers will look for the run."""

    def own_identity() -> tuple[Any, ...]:
        with database.reporting_outages(), database.checkout() as own:
            return _identity(own, any_search_path)

    accepted = _accepted.setdefault(database, weakref.WeakSet())
    if connection.dialect not in accepted:
        if off_the_loop(own_identity) != _identity(connection, any_search_path):
            raise ConfigurationError(
                f"The session or hero belongs to {shown(connection.engine.url)}, but flows are stored in {database}. "
                "Give the Orchestrator, or in tests the Harness, the application's own database and schema."
            )
        accepted.add(connection.dialect)
    if database.checked:
        return
    if database.is_sqlite and database.create and sqlite_has_begun(connection):
        # The caller may hold SQLite's only write lock, so nobody else could create the tables.
        if migrate.problem(connection):
            migrate.apply(connection)
    else:
        off_the_loop(database.check_schema)


def _identity(connection: sa.Connection, any_search_path: bool) -> tuple[Any, ...]:
    identity = tuple(connection.exec_driver_sql(_IDENTITY[connection.dialect.name]).one())
    if any_search_path and connection.dialect.name in ("postgresql", *MYSQL):
        return identity[:-1]
    return identity


def after_commit(connection: sa.Connection, action: Callable[[], None]) -> None:
    """Call `action` once what the connection has written is committed, even if a savepoint has undone it."""
    if _has_committed(connection):
        off_the_loop(action)
        return
    with _wrapping:
        if not hasattr(connection.dialect.do_commit, "runs_pending"):
            _wrap(connection.dialect)
    root = connection.get_transaction()
    if connection.info.get(_PENDING, (None,))[0] is not root:
        connection.info[_PENDING] = (root, [])
    connection.info[_PENDING][1].append(action)


def _has_committed(connection: sa.Connection) -> bool:
    """An autocommit connection may never be told to commit."""
    if connection.dialect.name == "sqlite":
        return not sqlite_has_begun(connection)
    raw: Any = connection.connection.dbapi_connection
    return connection.dialect.detect_autocommit_setting(raw)


def _wrap(dialect: Any) -> None:
    commit = dialect.do_commit

    def do_commit(connection: Any) -> None:
        info = connection.info if isinstance(connection, sa.PoolProxiedConnection) else {}
        root, actions = info.pop(_PENDING, (None, ()))
        commit(connection)
        # `info` outlives a transaction, so the actions may be those of one that was rolled back.
        if root is not None and root.is_active:
            for action in actions:
                off_the_loop(action)

    do_commit.runs_pending = True  # type: ignore[attr-defined]
    dialect.do_commit = do_commit


def warn_if_abandoned(session: orm.Session, connection: sa.Connection) -> None:
    """A start after `session.commit()` joins a new transaction, which is easily forgotten."""
    if _has_committed(connection):
        return
    if _UNSETTLED not in session.info:
        sa.event.listen(session, "after_commit", _settle)
        sa.event.listen(session, "after_rollback", _settle)
        sa.event.listen(session, "after_transaction_end", _warn_unless_settled)
    session.info[_UNSETTLED] = True


def _settle(session: orm.Session) -> None:
    if not session.in_nested_transaction():
        session.info[_UNSETTLED] = False


def _warn_unless_settled(session: orm.Session, transaction: orm.SessionTransaction) -> None:
    if transaction.parent is None:
        if session.info.get(_UNSETTLED) and sys.exception() is None:
            log.warning(
                "A session was closed without a commit, so the start, signal or event that joined it is discarded. "
                "Commit after calling the Orchestrator."
            )
        session.info[_UNSETTLED] = False


def may_await() -> bool:
    """Whether this is blocking code that an AsyncSession or AsyncConnection is running."""
    try:
        asyncio.get_running_loop()
        return sqlalchemy_internals.in_async_call()
    except (RuntimeError, ImportError):
        return False


def off_the_loop(action: Callable[[], T]) -> T:
    """Make a blocking call. Under an AsyncSession it is awaited in a thread, so the event loop goes on."""
    if may_await():
        return sqlalchemy_internals.wait_in_async_call(asyncio.to_thread(action))
    return action()
