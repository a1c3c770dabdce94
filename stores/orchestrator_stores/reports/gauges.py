"""What a metrics scrape reads. It touches live runs only, so its cost does not grow as ended ones pile up."""

from __future__ import annotations

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from orchestrator_stores.db.schema import runs, workers
from orchestrator_stores.enums import LIVE


class Group(NamedTuple):
    """The live runs that share a status, a flow and a queue, with the earliest of their times."""

    status: str
    flow: str
    queue: str
    size: int
    due_at: datetime | None
    claimed_at: datetime | None


# Status comes first, or SQLite would walk the whole index of flows to save itself a sort.
_KEY = (runs.c.status, runs.c.flow, runs.c.queue)
# A paused run keeps its due time, but no worker may take it.
_DUE = sa.case((sa.func.coalesce(runs.c.send_at, runs.c.resend_at).is_not(None), runs.c.due_at))
LIVE_GROUPS = (
    sa.select(*_KEY, sa.func.count(), sa.func.min(_DUE), sa.func.min(runs.c.claimed_at))
    # As parameters, the statuses would let a prepared plan assume that they match most of the table.
    .where(runs.c.status.in_([sa.literal_column(f"'{status}'") for status in LIVE]))
    .group_by(*_KEY)
)


def live_groups(connection: sa.Connection) -> list[Group]:
    return [Group(*row) for row in connection.execute(LIVE_GROUPS)]


def count_workers(connection: sa.Connection, seen_since: datetime) -> int:
    query = sa.select(sa.func.count()).select_from(workers).where(workers.c.seen_at > seen_since)
    return connection.execute(query).scalar_one()
