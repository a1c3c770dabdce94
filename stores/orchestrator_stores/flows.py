"""What workers have stored about their flows, for processes that lack the code."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from orchestrator_stores.db.database import insert_unless_duplicate
from orchestrator_stores.db.schema import flows

_AT_ONCE = 200


class FlowRow(NamedTuple):
    name: str
    version: int
    description: str
    stored_at: datetime


def read_all(connection: sa.Connection) -> list[FlowRow]:
    return [FlowRow(*row) for row in connection.execute(sa.select(flows))]


def latest_time(connection: sa.Connection) -> datetime | None:
    """When a worker last stored any description."""
    latest: datetime | None = connection.scalar(sa.select(sa.func.max(flows.c.stored_at)))
    return latest


def store(connection: sa.Connection, rows: Sequence[FlowRow], stale_before: datetime) -> None:
    """Write those that are new, changed or stale, so that many workers write no more than one does."""
    stored = {(row.name, row.version): row for row in read_all(connection)}
    stale = []
    for row in rows:
        old = stored.get((row.name, row.version))
        this = sa.and_(flows.c.name == row.name, flows.c.version == row.version)
        if old is None:
            insert_unless_duplicate(connection, flows, row._asdict())
        elif old.description != row.description:
            connection.execute(flows.update().where(this).values(description=row.description, stored_at=row.stored_at))
        elif old.stored_at < stale_before:
            stale.append(this)
    for start in range(0, len(stale), _AT_ONCE):
        chosen = sa.or_(*stale[start : start + _AT_ONCE])
        connection.execute(flows.update().where(chosen).values(stored_at=rows[0].stored_at))
