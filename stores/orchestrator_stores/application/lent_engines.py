"""Makes a step's connection behave like one of the Engine that the application lent."""

from __future__ import annotations

import threading
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine.events import ConnectionEvents

from orchestrator_stores.db import sqlalchemy_internals
from orchestrator_stores.db.database import Database

_EVENTS = [name for name in vars(ConnectionEvents) if not name.startswith("_") and name != "dispatch"]
_RETURN_A_VALUE = ("before_execute", "before_cursor_execute")
_ERROR_HANDLERS = "orchestrator_error_handlers"
_adding_listener = threading.Lock()


def isolation_level(database: Database, connection: sa.Connection) -> str:
    """The level of the application's own transactions: its Engine's, or else the database's default."""
    if database.is_sqlite:
        return "SERIALIZABLE"  # it locks at the first write, so a step that only reads blocks nobody
    levels: list[str | None] = []
    if isinstance(database.target, sa.Engine):
        levels.append(database.target.get_execution_options().get("isolation_level"))
        levels.append(sqlalchemy_internals.given_isolation_level(database.target))
    levels.append(connection.default_isolation_level)
    return next((level for level in levels if level and level.upper() != "AUTOCOMMIT"), "READ COMMITTED")


def listeners(database: Database) -> list[tuple[str, Any]]:
    """The lent Engine's listeners for connections and statements, with their events' names."""
    lent = database.target
    if not isinstance(lent, sa.Engine):
        return []
    found = [(name, listener) for name in _EVENTS for listener in getattr(lent.dispatch, name)]
    # Listeners on the Engine class already hear the library's engine.
    return [(name, listener) for name, listener in found if listener not in getattr(database.engine.dispatch, name)]


def add_listeners(database: Database, connection: sa.Connection) -> None:
    """Attach the lent Engine's listeners to a connection that has not begun a transaction."""
    lent = database.target
    if not isinstance(lent, sa.Engine):
        return
    found = listeners(database)
    for name, listener in found:
        # The usual one for SQLite emits BEGIN. A step that had read could then not write after any other writer.
        if not (name == "begin" and database.is_sqlite):
            sa.event.listen(connection, name, listener, retval=name in _RETURN_A_VALUE)
    for name, listener in found:
        if name == "engine_connect":
            listener(connection)
    if connection.in_transaction():
        connection.commit()
    handlers = [
        each for each in lent.dialect.dispatch.handle_error if each not in connection.dialect.dispatch.handle_error
    ]
    if handlers:
        connection.execution_options(**{_ERROR_HANDLERS: handlers})
        with _adding_listener:
            if not sa.event.contains(connection.engine, "handle_error", _handle_error):
                sa.event.listen(connection.engine, "handle_error", _handle_error)


def remove_error_handlers(connection: sa.Connection) -> None:
    """They may replace an exception, and the library must recognise the errors of its own statements."""
    if connection.get_execution_options().get(_ERROR_HANDLERS):
        connection.execution_options(**{_ERROR_HANDLERS: ()})


def _handle_error(context: Any) -> BaseException | None:
    if context.connection is None:
        return None
    for handler in context.connection.get_execution_options().get(_ERROR_HANDLERS, ()):
        context.chained_exception = handler(context) or context.chained_exception
    replacement: BaseException | None = context.chained_exception
    return replacement
