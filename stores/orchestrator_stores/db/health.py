"""Keeps the connections of a server's pool usable: sets up new ones, tests idle ones and watches busy ones."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.db import backends, drivers, sqlalchemy_internals
from orchestrator_stores.db.outages import cause_of
from orchestrator_stores.db.watchdog import Link, Watchdog

_LINK = "orchestrator.link"
_OPENED = "orchestrator.opened"
_USED = "orchestrator.used"
_READ_ONLY_KEPT_FOR = 1.0

# The methods of a dialect that wait for the server, by what their first argument is.
_ON_CURSOR = ("do_execute", "do_execute_no_params", "do_executemany")
_ON_CONNECTION = ("do_commit", "do_rollback", "do_ping", "set_isolation_level")


def ping_idle_connections(engine: sa.Engine, after: float) -> None:
    """Like `pool_pre_ping`, without its extra round trip for a connection that is in steady use."""

    @sa.event.listens_for(engine, "checkout")
    def ping(raw: Any, record: Any, _: Any) -> None:
        now = time.monotonic()
        idle, record.info[_USED] = now - record.info.get(_USED, now), now
        if idle > after:
            try:
                engine.dialect.do_ping(raw)
            except engine.dialect.loaded_dbapi.Error as error:
                raise sa.exc.InvalidatePoolError(cause_of(error)) from error


def watch_connections(engine: sa.Engine, where: str) -> None:
    """Put every connection of the engine under a watchdog, which asks the server on one from outside the pool."""
    driver = engine.driver
    unpooled = sa.NullPool(sqlalchemy_internals.pool_creator(engine.pool), reset_on_return=None)
    watchdog = Watchdog(driver, where, unpooled.connect)
    for name in _ON_CURSOR:
        _watch_method(engine.dialect, name, watchdog, lambda cursor: cursor.connection)
    for name in _ON_CONNECTION:
        _watch_method(engine.dialect, name, watchdog, _driver_connection)
    _defer_loss_when_setting_isolation(engine.dialect, watchdog)

    # First, because SQLAlchemy's own first queries fail obscurely in some encodings.
    @sa.event.listens_for(engine, "connect", insert=True)
    def set_up(raw: Any, record: Any) -> None:
        link = record.info[_LINK] = watchdog.links[id(raw)] = Link(drivers.descriptor_of(raw, driver))
        record.info[_OPENED] = time.monotonic()
        try:
            watchdog.watch(raw, drivers.prepare, raw, driver)
            link.identity = watchdog.watch(raw, backends.identify, raw, driver)
        except BaseException:
            forget(raw)
            raw.close()
            raise
        drivers.end_login_timeout(raw)
        if link.identity.pooled and driver == "psycopg":
            raw.prepare_threshold = None  # a pooler may not carry prepared statements

    @sa.event.listens_for(engine, "checkout", insert=True)
    def reset(raw: Any, record: Any, _: Any) -> None:
        link = record.info[_LINK]
        link.may_be_slow, link.name = False, None
        if link.lost:
            raise sa.exc.InvalidatePoolError(cause_of(link.lost))
        # Opened during a failover, it would fail its next write, however long after.
        if link.identity.read_only and time.monotonic() - record.info[_OPENED] > _READ_ONLY_KEPT_FOR:
            raise sa.exc.DisconnectionError("The connection is read-only")

    @sa.event.listens_for(engine, "close")
    @sa.event.listens_for(engine, "detach")
    def forget(raw: Any, record: Any = None) -> None:
        watchdog.links.pop(id(raw), None)


def allow_slow_statements(connection: sa.Connection, name: str | None = None) -> None:
    """Until the connection is closed, cut it only if the server says that it is not working on its statement."""
    if link := connection.info.get(_LINK):
        link.may_be_slow, link.name = True, name


def is_pooled(connection: sa.Connection) -> bool:
    """True if the connection goes through a pooler such as PgBouncer."""
    link = connection.info.get(_LINK)
    return bool(link and link.identity and link.identity.pooled)


def _watch_method(dialect: sa.Dialect, name: str, watchdog: Watchdog, connection_of: Callable[[Any], Any]) -> None:
    method = getattr(dialect, name)

    def watched(first: Any, *arguments: Any, **options: Any) -> Any:
        return watchdog.watch(connection_of(first), method, first, *arguments, **options)

    setattr(dialect, name, watched)


def _defer_loss_when_setting_isolation(dialect: Any, watchdog: Watchdog) -> None:
    """On MySQL this is a statement, and SQLAlchemy would let its error out raw and keep the lost connection."""
    set_level = dialect.set_isolation_level

    def set_isolation_level(connection: Any, level: str) -> None:
        try:
            set_level(connection, level)
        except dialect.loaded_dbapi.Error as error:
            link = watchdog.links.get(id(_driver_connection(connection)))
            if link is None or not dialect.is_disconnect(error, connection, None):
                raise
            link.lost = error

    dialect.set_isolation_level = set_isolation_level


def _driver_connection(connection: Any) -> Any:
    return connection.dbapi_connection if isinstance(connection, sa.PoolProxiedConnection) else connection
