"""Saved pipelines. A version's row never changes, so every process may cache what it makes of one.

Versions outlive a deleted pipeline: its ended jobs are read through them, and their numbers must not be used again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.db.database import ensure_row
from orchestrator_stores.db.schema import pipeline_versions, pipelines


@dataclass(slots=True)
class PipelineRow:
    id: str
    version: int
    created_at: datetime
    updated_at: datetime
    name: str | None = None
    description: str | None = None
    trigger_kind: str = "manual"
    trigger_when: str | None = None
    timezone: str | None = None
    active: bool = True


@dataclass(frozen=True, slots=True)
class VersionRow:
    pipeline_id: str
    version: int
    source: str
    document: str  # the source as JSON, which a worker reads far faster than YAML
    saved_by: str | None
    created_at: datetime


def lock(connection: sa.Connection, pipeline_id: str, now: datetime) -> PipelineRow:
    """The pipeline's row, locked. A new one is at version 0."""
    query = sa.select(pipelines).where(pipelines.c.id == pipeline_id).with_for_update()
    while True:
        ensure_row(connection, pipelines, asdict(PipelineRow(pipeline_id, 0, now, now)))
        # A delete may commit between the two statements.
        if row := connection.execute(query).first():
            return PipelineRow(*row)


def delete(connection: sa.Connection, pipeline_id: str) -> None:
    connection.execute(pipelines.delete().where(pipelines.c.id == pipeline_id))


def last_version(connection: sa.Connection, pipeline_id: str) -> int:
    """The highest number that a version of this id has had, or 0."""
    query = sa.select(sa.func.max(pipeline_versions.c.version)).where(pipeline_versions.c.pipeline_id == pipeline_id)
    return connection.execute(query).scalar() or 0


def update(connection: sa.Connection, row: PipelineRow) -> None:
    connection.execute(pipelines.update().where(pipelines.c.id == row.id).values(asdict(row)))


def add_version(connection: sa.Connection, row: VersionRow) -> None:
    connection.execute(pipeline_versions.insert(), asdict(row))


def read(connection: sa.Connection, pipeline_id: str) -> PipelineRow | None:
    row = connection.execute(sa.select(pipelines).where(pipelines.c.id == pipeline_id)).first()
    return PipelineRow(*row) if row else None


def read_all(connection: sa.Connection, *, scheduled: bool = False) -> list[PipelineRow]:
    query = sa.select(pipelines).order_by(pipelines.c.id)
    if scheduled:
        query = query.where(pipelines.c.active == sa.true(), pipelines.c.trigger_kind != "manual")
    return [PipelineRow(*row) for row in connection.execute(query)]


def read_version(connection: sa.Connection, pipeline_id: str, version: int) -> VersionRow | None:
    query = sa.select(pipeline_versions).where(pipeline_versions.c.pipeline_id == pipeline_id)
    row = connection.execute(query.where(pipeline_versions.c.version == version)).first()
    return VersionRow(*row) if row else None


def read_versions(connection: sa.Connection, pipeline_id: str, limit: int | None) -> Sequence[Any]:
    """Number, author and time of each, newest first."""
    columns = pipeline_versions.c
    query = sa.select(columns.version, columns.saved_by, columns.created_at).where(columns.pipeline_id == pipeline_id)
    return connection.execute(query.order_by(columns.version.desc()).limit(limit)).all()
