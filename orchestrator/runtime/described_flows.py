"""The flows that workers have described, as a process without their code sees them."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from pydantic import ValidationError

from orchestrator.authoring.bounds import Bounds
from orchestrator.authoring.definition import Definition
from orchestrator.authoring.descriptions import FlowDescription, definition_from
from orchestrator_stores import flows
from orchestrator_stores.application.callers import off_the_loop
from orchestrator_stores.db.database import Database

RENEW_EVERY = timedelta(seconds=15)
# A description that is this much older than another is of code that no worker runs any longer.
OUTDATED_AFTER = timedelta(seconds=45)
# The workers of a flow may all be down while others go on.
_RETIRED_AFTER = timedelta(days=1)
_TRUSTED_FOR = 5.0


class _Reading(NamedTuple):
    database: Database
    at: float
    definitions: dict[str, Definition]
    retired: set[str]


class DescribedFlows:
    def __init__(self, database: Callable[[], Database], bounds: Callable[[], Bounds]) -> None:
        self._database, self._bounds = database, bounds
        self._reading: _Reading | None = None
        self._parsed: dict[str, Definition] = {}  # by their text

    def named(self, name: str) -> Definition | None:
        """A name that was missing is looked up again, since its first worker may have only just started."""
        earlier, reading = self._reading, self._read()
        if name not in reading.definitions and reading is earlier:
            reading = self._read(anew=True)
        return reading.definitions.get(name)

    def known(self, name: str) -> Definition | None:
        """As `named`, for callers that ask too often to look up a missing name again."""
        return self._read().definitions.get(name)

    @property
    def may_block(self) -> bool:
        """Whether a read might first have to make a SQLite file's tables, while the caller may hold its lock."""
        return self._database().may_create_tables

    def current(self) -> dict[str, Definition]:
        """Without the flows that were removed from the code long ago."""
        reading = self._read()
        return {name: found for name, found in reading.definitions.items() if name not in reading.retired}

    def route(self, flow: str, label: str) -> str | None:
        """The queue to which workers route this label, if the flow's description has been read."""
        definition = self._reading.definitions.get(flow) if self._reading else None
        queue: str | None = definition.source.routes.get(label) if definition else None
        return queue

    def _read(self, *, anew: bool = False) -> _Reading:
        database, last = self._database(), self._reading
        if last and not anew and last.database is database and time.monotonic() - last.at < _TRUSTED_FOR:
            return last

        def read() -> list[flows.FlowRow]:
            with database.connect() as connection:
                return flows.read_all(connection)

        rows, parsed, definitions = _in_use(off_the_loop(read)), {}, {}
        for row in rows:
            if definition := self._parsed.get(row.description) or self._parse(row.description):
                parsed[row.description] = definitions[row.name] = definition
        latest = max((row.stored_at for row in rows), default=None)
        retired = {row.name for row in rows if latest and latest - row.stored_at > _RETIRED_AFTER}
        reading = _Reading(database, time.monotonic(), definitions, retired)
        self._parsed, self._reading = parsed, reading
        return reading

    def _parse(self, text: str) -> Definition | None:
        try:
            return definition_from(FlowDescription.model_validate_json(text), self._bounds)
        except ValidationError:  # one damaged row must not hide the other flows
            return None


def _in_use(rows: list[flows.FlowRow]) -> list[flows.FlowRow]:
    """Of each flow, the highest version that workers still renew, or were the last to."""
    latest = {row.name: row.stored_at for row in sorted(rows, key=lambda row: row.stored_at)}
    renewed = [row for row in rows if latest[row.name] - row.stored_at <= OUTDATED_AFTER]
    return list({row.name: row for row in sorted(renewed, key=lambda row: row.version)}.values())
