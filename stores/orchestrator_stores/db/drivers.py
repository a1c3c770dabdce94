"""What differs between database drivers: their options, their sockets and their encodings."""

from __future__ import annotations

import _socket
import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.errors import ConfigurationError

LIBPQ = ("psycopg", "psycopg2")


class _LoginTimeout(float):
    """PyMySQL's `connect_timeout` does not cover the login. This `read_timeout` does, and is removed after it."""


_CONNECT_SECONDS = 5
CONNECT_ARGUMENTS: dict[str, dict[str, Any]] = {
    "psycopg": {"connect_timeout": _CONNECT_SECONDS},
    "psycopg2": {"connect_timeout": _CONNECT_SECONDS},
    "pymysql": {
        "connect_timeout": _CONNECT_SECONDS,
        "read_timeout": _LoginTimeout(_CONNECT_SECONDS),
        "charset": "utf8mb4",
    },
    "mysqldb": {"connect_timeout": _CONNECT_SECONDS, "charset": "utf8mb4"},
}
# When a server vanishes without closing its connections, a heartbeat must give up on it within the lease.
_KEEPALIVES = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 8000}
_LIBPQ_KEEPALIVES = {"keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout"}

_SAME_BACKEND = {"postgres": "postgresql", "mariadb": "mysql"}
_BLOCKING = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql", "oracle": "oracle+oracledb"}
_REPLACED = ("", "asyncpg", "psycopg_async", "aiomysql", "asyncmy", "aiosqlite", "pysqlite", "oracledb_async")
_ASYNCPG_RENAMED = {"ssl": "sslmode", "timeout": "connect_timeout"}
_ASYNCPG_ONLY = (
    "async_fallback",
    "command_timeout",
    "max_cacheable_statement_size",
    "max_cached_statement_lifetime",
    "prepared_statement_cache_size",
    "statement_cache_size",
)
_ASYNCPG_SSL = {"true": "verify-full", "false": "disable"}


def with_blocking_driver(url: sa.URL) -> sa.URL:
    """The URL with a blocking driver in place of an async or unnamed one, and its options in that driver's terms."""
    if url.drivername == "postgresql+asyncpg":
        query = {_ASYNCPG_RENAMED.get(name, name): value for name, value in url.query.items()}
        if "sslmode" in query:
            query["sslmode"] = _ASYNCPG_SSL.get(str(query["sslmode"]).lower(), query["sslmode"])
        url = url.set(query=query).difference_update_query(_ASYNCPG_ONLY)
    backend, _, driver = url.drivername.partition("+")
    backend = _SAME_BACKEND.get(backend, backend)
    return url.set(drivername=_BLOCKING.get(backend, backend) if driver in _REPLACED else f"{backend}+{driver}")


def descriptor_of(raw: Any, driver: str) -> int:
    """The file descriptor of a connection's socket."""
    return int((raw._sock if driver == "pymysql" else raw).fileno())


@contextlib.contextmanager
def duplicate_socket(descriptor: int) -> Iterator[_socket.socket]:
    """A second handle on a driver's socket. Closing it leaves the connection open."""
    was_blocking = sys.platform != "win32" and os.get_blocking(descriptor)
    # Not `socket.socket`, which under gevent makes the driver's socket non-blocking. So does a default timeout.
    with contextlib.closing(_socket.socket(fileno=_socket.dup(descriptor))) as duplicate:
        if was_blocking:
            duplicate.setblocking(True)
        yield duplicate


def prepare(raw: Any, driver: str) -> None:
    """Set up a new connection, however it was made."""
    if driver in LIBPQ:
        _use_utf8_on_postgres(raw, driver)
    elif raw.character_set_name() != "utf8mb4":
        raw.set_character_set("utf8mb4")
    if driver not in LIBPQ or not _LIBPQ_KEEPALIVES & set(_libpq_options(raw, driver)):
        _enable_keepalives(descriptor_of(raw, driver))


def end_login_timeout(raw: Any) -> None:
    """Remove the `read_timeout` of `CONNECT_ARGUMENTS`, which would cut off a step's slow query."""
    if isinstance(getattr(raw, "_read_timeout", None), _LoginTimeout):
        raw._read_timeout = None


def _libpq_options(raw: Any, driver: str) -> Any:
    return raw.info.get_parameters() if driver == "psycopg" else raw.get_dsn_parameters()


def _use_utf8_on_postgres(raw: Any, driver: str) -> None:
    encoding = raw.info.parameter_status("server_encoding")
    if encoding != "UTF8":
        raise ConfigurationError(
            f"The database {raw.info.dbname!r} has the encoding {encoding}, and flows need UTF8 to store any text. "
            "Create one with `createdb --encoding=UTF8 --template=template0`, and copy any data with pg_dump."
        )
    if raw.info.parameter_status("client_encoding") == "UTF8":
        return
    if driver == "psycopg2":
        raw.set_client_encoding("UTF8")
    else:
        raw.execute("SET client_encoding = 'UTF8'")
        raw.commit()


def _enable_keepalives(descriptor: int) -> None:
    with duplicate_socket(descriptor) as link:
        if link.family not in (socket.AF_INET, socket.AF_INET6):
            return
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVES.items():
            # Not every system has every option.
            with contextlib.suppress(AttributeError, OSError):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
