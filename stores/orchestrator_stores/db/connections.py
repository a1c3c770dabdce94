"""Makes the library's own SQLAlchemy engine, with settings that keep the promises on each database."""

from __future__ import annotations

import contextlib
import functools
import sqlite3
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.db import health, sqlalchemy_internals
from orchestrator_stores.db.drivers import CONNECT_ARGUMENTS, with_blocking_driver
from orchestrator_stores.db.outages import drop_connections_that_refuse_writes
from orchestrator_stores.errors import ConfigurationError

Target = str | sa.URL | sa.Engine

_EXTRAS = {
    "postgresql": "postgres",
    "mysql": "mysql",
    "mariadb": "mysql",
    "oracle": "oracle",
    "sqlite": "all",
}
SQLITE_BUSY_SECONDS = 10
PING_AFTER_IDLE = 2.0
_KEPT = 10
_connecting = ContextVar("orchestrator_connecting", default=False)
_wrapping = threading.Lock()


def url_of(target: Target) -> sa.URL:
    """The URL to connect to, with a blocking driver."""
    try:
        url = target.url if isinstance(target, sa.Engine) else sa.make_url(target)
    except (sa.exc.ArgumentError, ValueError):
        raise ConfigurationError(
            "The database must be a SQLAlchemy Engine or a URL such as postgresql://user@host/name or "
            "sqlite:///flows.db."
        ) from None
    if isinstance(target, sa.Engine) and not target.dialect.is_async:
        # For a URL that names no driver, SQLAlchemy's choice depends on its version and is not the library's.
        url = url.set(drivername=f"{url.get_backend_name()}+{target.driver}")
    url = with_blocking_driver(url)
    if url.get_backend_name() not in _EXTRAS:
        raise ConfigurationError(
            f"{url.get_backend_name()!r} is not a supported database. Use postgresql, mysql, sqlite or oracle."
        )
    if "@" in (url.host or ""):
        raise ConfigurationError("The database URL has an '@' in its password. Write it as %40.")
    return url


def shown(url: sa.URL) -> str:
    """The URL without its password or its query, which may hold one."""
    return url.set(query={}).render_as_string(hide_password=True)


def make_engine(target: Target, ping_after: float) -> sa.Engine:
    """An autocommit engine with a pool of its own.

    A user's Engine lends its way of connecting, not its connections: a request that holds the last of them would
    otherwise wait for itself.
    """
    url = url_of(target)
    backend = url.get_backend_name()
    if backend == "sqlite" and url.database in (None, "", ":memory:"):
        raise ConfigurationError("An in-memory SQLite database would lose its runs. Use sqlite:///flows.db.")
    lent = target if isinstance(target, sa.Engine) and not target.dialect.is_async else None
    options: dict[str, Any] = {"isolation_level": "AUTOCOMMIT", "hide_parameters": True}
    try:
        if lent is not None and backend != "sqlite":
            # The pool has no limit of its own: `slots.py` applies one that cannot deadlock.
            same = sqlalchemy_internals.pool_options(lent.pool)
            pool = sa.QueuePool(_with_connect_timeout(lent), pool_size=_KEPT, max_overflow=-1, use_lifo=True, **same)
            # An isolation level would turn autocommit off, and every write would be rolled back.
            shared = {name: value for name, value in lent.get_execution_options().items() if name != "isolation_level"}
            options.update(pool=pool, execution_options=shared)
        else:
            wanted = CONNECT_ARGUMENTS.get(url.get_driver_name(), {})
            arguments = {name: value for name, value in wanted.items() if name not in url.query}
            options.update(connect_args=arguments, pool_size=_KEPT, max_overflow=-1, pool_use_lifo=True)
        engine = sa.create_engine(url, **options)
    except (ImportError, sa.exc.NoSuchModuleError) as error:
        raise ConfigurationError(
            f"The driver for {url.drivername} is missing ({error}). Install the `{_EXTRAS[backend]}` extra."
        ) from None
    sa.event.listen(engine, "handle_error", drop_connections_that_refuse_writes)
    if backend == "sqlite":
        sa.event.listen(engine, "connect", _prepare_sqlite)
        if lent is not None:
            _share_pool_listeners(lent, engine)
        return engine
    health.ping_idle_connections(engine, ping_after)
    if engine.driver in CONNECT_ARGUMENTS:
        health.watch_connections(engine, shown(url))
    return engine


def limit_of(target: Target) -> int | None:
    """The most connections that a lent Engine's pool would open, if it has a limit."""
    if not isinstance(target, sa.Engine) or not isinstance(target.pool, sa.QueuePool):
        return None
    return sqlalchemy_internals.pool_limit(target.pool)


def _share_pool_listeners(lent: sa.Engine, engine: sa.Engine) -> None:
    """Run a lent Engine's pool listeners, such as one that turns on foreign keys, before the library's own."""
    for name in ("connect", "checkout", "checkin"):
        sa.event.listen(engine, name, functools.partial(getattr(lent.pool.dispatch, name)), insert=True)


def _with_connect_timeout(lent: sa.Engine) -> Callable[..., Any]:
    """A function that connects as a lent Engine does, with the library's defaults for options that it has not set.

    The application's own connections stay as they were.
    """
    dialect: Any = lent.dialect
    with _wrapping:
        if not hasattr(dialect.connect, "adds_defaults"):
            plain = dialect.connect

            def connect(*arguments: Any, **options: Any) -> Any:
                if _connecting.get():
                    options = CONNECT_ARGUMENTS.get(dialect.driver, {}) | options
                return plain(*arguments, **options)

            connect.adds_defaults = True  # type: ignore[attr-defined]
            dialect.connect = connect

    def create(record: Any) -> Any:
        token = _connecting.set(True)
        try:
            return sqlalchemy_internals.connect_for(lent.pool, record)
        finally:
            _connecting.reset(token)

    return create


def _prepare_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    # Switching to WAL needs the file to itself. A later connection does it if the caller is writing now.
    connection.execute("PRAGMA busy_timeout = 100")
    with contextlib.suppress(sqlite3.OperationalError):
        connection.execute("PRAGMA journal_mode = WAL")
    connection.execute(f"PRAGMA busy_timeout = {SQLITE_BUSY_SECONDS * 1000}")


def sqlite_has_begun(connection: sa.Connection) -> bool:
    """Whether SQLite itself is in a transaction, which its driver begins later than SQLAlchemy does."""
    raw: Any = connection.connection.driver_connection
    return bool(raw.in_transaction)
