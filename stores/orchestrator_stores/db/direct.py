"""Runs the statements of every step and signal straight on a psycopg cursor.

SQLAlchemy still writes them, once. Skipping its per-call work, and keeping each statement's cursor so that psycopg
keeps its converters, saves about a third of the CPU time of an empty step.
"""

from __future__ import annotations

import functools
from operator import length_hint
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.db.outages import is_read_only

_CURSORS = "orchestrator.cursors"
_MOST_CURSORS = 64
_SMALL = 10_000


@functools.lru_cache(maxsize=512)
def _compiled(statement: Any, dialect: Any) -> tuple[str, list[str]]:
    """The SQL with PostgreSQL's own placeholders, and their names. psycopg would rewrite any other at each call."""
    compiled = statement.compile(dialect=dialect(paramstyle="numeric_dollar"))
    return str(compiled), compiled.positiontup


def first_row(connection: sa.Connection, statement: Any, values: dict[str, Any]) -> Any:
    """Like `connection.execute(statement, values).first()`, for a cached statement of plain values.

    It begins no transaction: the connection must be in one, or commit each statement by itself.
    """
    has_raw_cursor = hasattr(connection.dialect.loaded_dbapi, "RawCursor")  # psycopg, from 3.2
    if not has_raw_cursor or "schema_translate_map" in connection.get_execution_options():
        return connection.execute(statement, values).first()
    cursors = connection.info.setdefault(_CURSORS, {})
    sql = None
    try:
        if statement not in cursors:
            if len(cursors) >= _MOST_CURSORS:
                cursors.clear()
            raw_cursor = connection.dialect.loaded_dbapi.RawCursor(connection.connection.driver_connection)
            dialect: Any = type(connection.dialect)
            cursors[statement] = (*_compiled(statement, dialect), raw_cursor)
        sql, names, cursor = cursors[statement]
        connection.dialect.do_execute(cursor, sql, [values[name] for name in names])
        row = cursor.fetchone()
    except connection.dialect.loaded_dbapi.Error as error:
        lost = connection.dialect.is_disconnect(error, connection.connection, None) or is_read_only(error)
        if lost:
            connection.invalidate(error)
            connection.engine.dispose()  # its other connections are no better
        base = connection.dialect.loaded_dbapi.Error
        raise sa.exc.DBAPIError.instance(sql, None, error, base, True, lost, connection.dialect) from error
    except BaseException:
        connection.invalidate()  # a time limit may have struck in mid-reply
        raise
    # A cursor holds on to its last values and rows, and a state can be megabytes.
    if max(map(length_hint, (*values.values(), *(row or ())))) > _SMALL:
        del cursors[statement]
    return row
