"""What reading a saved pipeline gives."""

from __future__ import annotations

from datetime import datetime

import sqlalchemy as sa
from pydantic import BaseModel

from orchestrator.errors import InvalidTransition
from orchestrator.pipelines import credentials
from orchestrator_stores.columns import digest
from orchestrator_stores.pipelines import PipelineRow, VersionRow, read_version


class SavedPipeline(BaseModel, frozen=True):
    """A pipeline's settings and one version of its text. `trigger` is "manual", "cron", "every" or "at".

    `revision` changes with every save, of the text or of a setting.
    """

    id: str
    version: int
    revision: str
    name: str | None
    description: str | None
    active: bool
    trigger: str
    schedule: str | None
    timezone: str | None
    created_at: datetime
    updated_at: datetime
    text: str | None = None
    saved_by: str | None = None

    def masked(self) -> SavedPipeline:
        """The pipeline as a read-only user may see it: without the credentials that are written into it."""
        texts = {"text": self.text, "name": self.name, "description": self.description}
        return self.model_copy(update={key: credentials.masked(text) for key, text in texts.items() if text})


class SavedVersion(BaseModel, frozen=True):
    """One save of a pipeline's text."""

    version: int
    saved_by: str | None
    created_at: datetime


class PipelineChanged(InvalidTransition):
    """Someone changed the pipeline after it was read. `current` is as it is now, or None if it was deleted."""

    def __init__(self, message: str, current: SavedPipeline | None = None) -> None:
        super().__init__(message)
        self.current = current


def revision_of(row: PipelineRow) -> str:
    settings = (row.name, row.description, row.trigger_kind, row.trigger_when, row.timezone, str(bool(row.active)))
    return digest(str(row.version), str(row.updated_at.timestamp()), *settings)[:16]


def check_unchanged(connection: sa.Connection, row: PipelineRow, version: int | None, revision: str | None) -> None:
    """Raise `PipelineChanged` unless the row has this version and this revision. None matches any."""
    if version in (None, row.version) and revision in (None, revision_of(row)):
        return
    if not row.version:
        raise PipelineChanged(f"The pipeline {row.id!r} has been deleted, or was never saved.")
    current = saved_pipeline(row, read_version(connection, row.id, row.version))
    if version not in (None, row.version):
        message = f"The pipeline {row.id!r} is at version {row.version}, not {version}. Read it again."
        raise PipelineChanged(message, current)
    raise PipelineChanged(f"The pipeline {row.id!r} has changed since it was read. Read it again.", current)


def saved_pipeline(row: PipelineRow, version: VersionRow | None = None) -> SavedPipeline:
    same = {name: getattr(row, name) for name in SavedPipeline.model_fields if hasattr(row, name)}
    if version:
        same |= {"version": version.version, "text": version.source, "saved_by": version.saved_by}
    return SavedPipeline(**same, revision=revision_of(row), trigger=row.trigger_kind, schedule=row.trigger_when)
