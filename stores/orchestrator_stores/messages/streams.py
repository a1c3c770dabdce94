"""What steps emit, and how far runs have come, for those who wait for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from orchestrator_stores.db.schema import runs, streams

_IDS_PER_QUERY = 1000  # Oracle takes no more


class Mark(NamedTuple):
    """How far a run has come. `emitted` is the position of its newest item, if that was asked for."""

    revision: int
    emitted: int | None
    parent_id: str | None


def marks(connection: sa.Connection, run_ids: Sequence[str], *, with_streams: bool) -> dict[str, Mark]:
    """The marks of those of these runs that exist."""
    newest = sa.select(sa.func.max(streams.c.position)).where(streams.c.run_id == runs.c.id).scalar_subquery()
    query = sa.select(runs.c.id, runs.c.revision, newest if with_streams else sa.null(), runs.c.parent_id)
    found: dict[str, Mark] = {}
    for first in range(0, len(run_ids), _IDS_PER_QUERY):
        rows = connection.execute(query.where(runs.c.id.in_(run_ids[first : first + _IDS_PER_QUERY])))
        found |= {row[0]: Mark(*row[1:]) for row in rows}
    return found
