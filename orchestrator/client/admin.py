"""Looks after the database: its schema, its health, old runs, and the console's ended sessions."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from orchestrator.errors import InvalidInput
from orchestrator.runtime.engine import Engine
from orchestrator.validation import one_of
from orchestrator_stores import pipelines, signouts
from orchestrator_stores.db import migrate
from orchestrator_stores.runs import pruning


def ddl(engine: Engine, since: str | None = None) -> str:
    """The statements that create the tables, or that upgrade them from the revision `since`."""
    if since is not None:
        one_of(since, migrate.REVISIONS, "The revision", InvalidInput)
    return migrate.ddl(engine.database.url, since)


def check_health(engine: Engine) -> None:
    """Raises an `OrchestratorError` unless the database answers a query."""
    with engine.database.connect() as connection:
        pipelines.read(connection, "-")


def prune(engine: Engine, age: float, dry_run: bool) -> int:
    database = engine.database
    before = database.now() - timedelta(seconds=age)
    if dry_run:
        return pruning.count(database, before)
    pruned = pruning.prune(database, before)
    pruning.prune_events(database, before, timedelta(seconds=engine.settings.keep_events))
    return pruned


def end_session(engine: Engine, session_id: str, expires_at: datetime) -> None:
    signouts.add(engine.database, session_id, expires_at, datetime.now(UTC))


def has_session_ended(engine: Engine, session_id: str) -> bool:
    return signouts.contains(engine.database, session_id)
