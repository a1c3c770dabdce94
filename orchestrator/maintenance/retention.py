"""Deletes what has expired: old events, idle limits, dead workers' rows, and runs past their `retention`."""

from __future__ import annotations

from datetime import timedelta

from orchestrator.runtime.engine import Engine
from orchestrator_stores import limits, workers
from orchestrator_stores.messages import events
from orchestrator_stores.runs import debounces, pruning


def delete_expired(engine: Engine) -> bool:
    """Delete what has outlived its use. True if ended runs are left over."""
    database, settings = engine.database, engine.settings
    now, keep_events = database.now(), timedelta(seconds=settings.keep_events)
    with database.connect() as connection:
        workers.forget(connection, now - timedelta(hours=1))
        debounces.forget_empty(connection, now - timedelta(hours=1))
        events.forget(connection, events.needed_since(connection, now, keep_events))
    limits.forget_idle(database, now - timedelta(hours=1))
    if settings.retention is None:
        return False
    before = now - timedelta(seconds=settings.retention)
    pruned = pruning.prune(database, before, at_most=1000)
    pruning.prune_events(database, before, keep_events)
    return pruned >= 1000
