"""The console's sessions that were signed out, kept until their cookies would have expired."""

from __future__ import annotations

from datetime import datetime

import sqlalchemy as sa

from orchestrator_stores.db.database import Database, insert_unless_duplicate
from orchestrator_stores.db.schema import ended_sessions
from orchestrator_stores.errors import DatabaseUnavailable


def add(database: Database, session_id: str, expires_at: datetime, now: datetime) -> None:
    """Raises `DatabaseUnavailable` also if the database takes no writes, as a replica does not."""
    try:
        with database.connect() as connection:
            insert_unless_duplicate(connection, ended_sessions, {"id": session_id, "expires_at": expires_at})
            connection.execute(ended_sessions.delete().where(ended_sessions.c.expires_at < now))
    except sa.exc.DBAPIError as error:
        raise DatabaseUnavailable(f"The database at {database} refused to write to {ended_sessions.name}.") from error


def contains(database: Database, session_id: str) -> bool:
    query = sa.select(ended_sessions.c.id).where(ended_sessions.c.id == session_id)
    with database.connect() as connection:
        return connection.execute(query).first() is not None
