"""Appends what a step emits to its run's stream."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import sqlalchemy as sa

from orchestrator import redaction
from orchestrator.errors import StateError
from orchestrator.runtime.current import ActiveStep
from orchestrator.runtime.event_loop import off_loop
from orchestrator.runtime.outages import retry_during_outage
from orchestrator_stores.application import schema_maps
from orchestrator_stores.db.notifications import stream_of
from orchestrator_stores.messages import streams


def emit(active: ActiveStep, value: Any) -> None:
    off_loop(partial(_append, active, _encode(active, value)))


def _encode(active: ActiveStep, value: Any) -> str:
    engine, secrets, what = active.engine, active.secrets, f"What {active.where} emits"
    text, most = engine.bounds.encode(value, what), engine.settings.max_emit_bytes
    if len(text.encode()) > most:
        raise StateError(f"{what} is over the limit of {most:,} bytes (max_emit_bytes). Emit it in pieces, or its id.")
    if secrets:
        text = json.dumps(redaction.mask(json.loads(text), secrets.names, secrets.texts()), ensure_ascii=False)
    return text


def _append(active: ActiveStep, text: str) -> None:
    database, run = active.engine.database, active.run
    with active.emitting, _writer(active) as first_row:
        # Forgotten meanwhile, since a write that a time limit interrupts may have landed.
        end, active.stream_end = active.stream_end, None
        end = end or streams.end_of(first_row, run.id)
        if end.position >= (most := active.engine.settings.max_stream_items):
            raise StateError(
                f"{active.where} emits past the limit of {most:,} items in a run (max_stream_items). Emit fewer and "
                "larger items, or raise the limit."
            )
        # An item that is there already is this one: its first try landed, and only the answer was lost.
        with contextlib.suppress(sa.exc.IntegrityError):
            streams.append(first_row, run, end, text, postgres=database.is_postgres)
        active.stream_end = end._replace(position=end.position + 1)
    database.notifications.notify(stream_of(run.id), other_processes=True)


@contextlib.contextmanager
def _writer(active: ActiveStep) -> Iterator[streams.FirstRow]:
    """Apart from the step's transaction, except where that may be SQLite's one writer."""
    engine, transaction = active.engine, active.transaction
    database = engine.database

    def on(connection: sa.Connection, statement: Any, values: dict[str, Any], **options: Any) -> Any:
        result = connection.execute(statement, values, execution_options=options)
        return result.first() if result.returns_rows else None

    def apart(statement: Any, values: dict[str, Any]) -> Any:
        if database.is_postgres:
            return database.first_row(statement, values)
        with database.connect() as connection:
            return on(connection, statement, values)

    if not database.is_sqlite:
        yield lambda statement, values: retry_during_outage(partial(apart, statement, values))
    elif transaction.connection is not None and transaction.locks_sqlite:
        yield partial(on, transaction.connection, schema_translate_map=schema_maps.of_bind(database.target))
    else:
        # A busy file is not waited out, since the step may hold its lock on a connection of its own.
        with engine.integration.join(database, None) as joined:
            yield partial(on, joined.connection) if joined else apart
