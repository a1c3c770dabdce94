"""The pages of long canvases, and what a canvas reads of its members."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from orchestrator_stores.db.schema import canvas_pages, runs

_WRITE = canvas_pages.insert()
_READ = sa.select(canvas_pages.c.body).where(canvas_pages.c.id == sa.bindparam("page"))
_MEMBERS = (
    sa.select(runs.c.id, runs.c.status, runs.c.state, runs.c.reason, runs.c.ended_at)
    .where(runs.c.parent_id == sa.bindparam("parent"), runs.c.parent_visit == sa.bindparam("visit"))
    .order_by(runs.c.child_no)
)


def write_pages(connection: sa.Connection, run_id: str, pages: Mapping[str, str]) -> None:
    """A page never changes, and is deleted with the run that wrote it."""
    connection.execute(_WRITE, [{"id": page, "run_id": run_id, "body": body} for page, body in pages.items()])


def read_page(connection: sa.Connection, page: str) -> str | None:
    return connection.execute(_READ, {"page": page}).scalar()


class Member(NamedTuple):
    id: str
    status: str
    state: str
    reason: str | None
    ended_at: datetime


def members(connection: sa.Connection, parent_id: str, visit: int) -> list[Member]:
    return [Member(*row) for row in connection.execute(_MEMBERS, {"parent": parent_id, "visit": visit})]
