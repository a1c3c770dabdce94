"""Runs the store's statements on a driver connection that belongs to someone else, who also ends its transactions."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.db.schema import metadata


class _Loan:
    """Keeps SQLAlchemy from committing, closing or reconfiguring the connection."""

    def __init__(self, raw: Any, driver: str) -> None:
        self._raw, self._driver = raw, driver

    def cursor(self) -> Any:
        if self._driver != "psycopg":
            return self._raw.cursor()
        from psycopg import Cursor
        from psycopg.types.datetime import TimestamptzLoader

        cursor = Cursor(self._raw)
        # Without USE_TZ, Django's loader drops the zone from each time.
        cursor.adapters.register_loader("timestamptz", TimestamptzLoader)
        return cursor

    def commit(self) -> None:
        """The owner's business."""

    rollback = close = commit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)


class Lender:
    """`current` gives the owner's connection of the moment, such as the calling thread's."""

    def __init__(self, url: sa.URL, current: Callable[[], Any]) -> None:
        kind = url.get_dialect()
        options: dict[str, Any] = {"use_native_hstore": False} if url.get_backend_name() == "postgresql" else {}
        dialect = kind(dbapi=kind.import_dbapi(), **options)  # type: ignore[call-arg]
        # Not create_engine, which would add handlers and functions to the owner's connection at each loan.
        pool = sa.NullPool(lambda: _Loan(current(), dialect.driver))
        self._engine = sa.Engine(pool, dialect, url, hide_parameters=True)
        self._introduced = False
        self._introducing = threading.Lock()

    def borrow(self) -> sa.Connection:
        connection = self._engine.connect()
        with self._introducing:
            if not self._introduced:
                self._engine.dialect.initialize(connection)
                self._introduced = True
        return connection


def assume_role(raw: Any, role: str) -> None:
    """Act as a PostgreSQL role, as the owner's own connections do."""
    with raw.cursor() as cursor:
        cursor.execute("SELECT set_config('role', %s, false)", [role])
    raw.commit()


def empty(connection: sa.Connection) -> None:
    """Delete every row of every table, between tests."""
    for table in metadata.sorted_tables:
        connection.execute(table.delete())
