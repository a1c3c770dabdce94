"""Tells an outage of the database from a statement that is wrong."""

from __future__ import annotations

import sqlalchemy as sa

from orchestrator_stores.errors import DatabaseUnavailable

NO_ANSWER = "the connection stopped answering, as it does behind a stuck proxy or on a frozen server"

_POSTGRES_READ_ONLY = "25006"
_POSTGRES_DISK_FULL = "53100"
_MYSQL_READ_ONLY = (1792, 1836)
_MYSQL_OPTION_FORBIDS = 1290
_MYSQL_DISK_FULL = (1021, 1114)
# These quote the system's error, and are a full disk only if that is ENOSPC.
_MYSQL_WRITE_FAILED = (3, 1004, 1005, 1026, 1030, 1180)
_MYSQL_NO_SPACE = ("No space left", "error 28", "errno 28", "errno: 28", "Errcode: 28")


def is_outage(error: BaseException) -> bool:
    """Whether a connection was lost or SQLite was busy, as opposed to a statement being wrong.

    The library drops its own connections when they refuse writes, so this is true then too.
    """
    if not isinstance(error, sa.exc.DBAPIError):
        return False
    return error.connection_invalidated or str(code_of(_driver_error(error))).startswith("SQLITE_BUSY")


def refuses_writes(error: BaseException) -> bool:
    """Whether the database is read-only or full."""
    return is_read_only(error) or is_disk_full(error)


def is_read_only(error: BaseException) -> bool:
    """Whether a write was refused by a standby, or by a server that is set to be read-only."""
    error = _driver_error(error)
    code = code_of(error)
    if code == _MYSQL_OPTION_FORBIDS:
        return "read-only" in str(error).replace("_", "-")
    return code in (_POSTGRES_READ_ONLY, *_MYSQL_READ_ONLY) or str(code).startswith("SQLITE_READONLY")


def is_disk_full(error: BaseException) -> bool:
    """Whether a write failed for lack of space."""
    error = _driver_error(error)
    code = code_of(error)
    if code in _MYSQL_WRITE_FAILED:
        return any(words in str(error) for words in _MYSQL_NO_SPACE)
    return code in (_POSTGRES_DISK_FULL, *_MYSQL_DISK_FULL, "SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")


def cause_of(error: BaseException) -> str:
    """The driver's message on one line, without the statement or its values."""
    error = _driver_error(error)
    if NO_ANSWER in getattr(error, "__notes__", ()):
        return NO_ANSWER  # the driver would blame the server for closing it
    return " ".join(str(error).split())


def drop_connections_that_refuse_writes(context: sa.engine.ExceptionContext) -> None:
    """A `handle_error` listener.

    After a failover the same name leads to a writable server, but only for new connections. A full disk may roll
    back a whole transaction, so a step that swallows the error must not commit the rest.
    """
    error = context.original_exception
    if not context.is_disconnect and refuses_writes(error):
        context.is_disconnect = True
        context.invalidate_pool_on_disconnect = is_read_only(error)


def _driver_error(error: BaseException) -> BaseException:
    """The driver's own exception, from inside the library's, SQLAlchemy's or Django's."""
    while isinstance(error, DatabaseUnavailable) or type(error).__module__.startswith(("sqlalchemy.", "django.db.")):
        inner = getattr(error, "orig", None) or error.__cause__
        if inner is None:
            break
        error = inner
    return error


def code_of(error: BaseException) -> object:
    """PostgreSQL's SQLSTATE, SQLite's name for the error, or MySQL's number."""
    if type(error).__module__.startswith(("pymysql", "MySQLdb")) and error.args:
        return error.args[0]
    for name in ("sqlstate", "pgcode", "sqlite_errorname"):
        if code := getattr(error, name, None):
            return code
    return None
