"""Stores what a worker has, for processes that lack its code. Each worker renews that, so a rollback undoes it."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta, timezone
from functools import cached_property

from orchestrator.authoring.descriptions import describe
from orchestrator.authoring.timetables import Cron, Every, Once, Timetable, timetable
from orchestrator.runtime.described_flows import OUTDATED_AFTER, RENEW_EVERY
from orchestrator.runtime.engine import Engine, log
from orchestrator_stores import flows, schedules
from orchestrator_stores.engine_state import Record


class ScheduleDescription(Record):
    """`zone` is a name, or a fixed offset in seconds."""

    stored_at: datetime
    cron: str | None = None
    zone: str | float = "UTC"
    every: float | None = None
    at: datetime | None = None

    @property
    def times(self) -> Timetable:
        zone = self.zone if isinstance(self.zone, str) else timezone(timedelta(seconds=self.zone))
        return timetable(self.cron, self.every, self.at, zone)


def _describe_schedule(times: Timetable, now: datetime) -> ScheduleDescription:
    if isinstance(times, Every):
        return ScheduleDescription(stored_at=now, every=times.interval.total_seconds())
    if isinstance(times, Once):
        return ScheduleDescription(stored_at=now, at=times.at.astimezone(UTC))
    assert isinstance(times, Cron)
    zone = times.zone.utcoffset(None).total_seconds() if isinstance(times.zone, timezone) else str(times.zone)
    return ScheduleDescription(stored_at=now, cron=times.expression, zone=zone)


class Describer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @cached_property
    def _descriptions(self) -> dict[tuple[str, int], str]:
        found = {}
        for definition in list(self._engine.registry.flows.values()):
            try:
                text = describe(definition, self._engine.queue_for).model_dump_json()
            except Exception:
                log.exception("%s cannot be described, so only a process with its code can start it", definition.name)
            else:
                found[definition.name, definition.version] = text
        return found

    def store(self) -> None:
        """A schedule is left out until the scheduler has made its row."""
        engine, now = self._engine, self._engine.database.now()
        rows = [flows.FlowRow(name, version, text, now) for (name, version), text in self._descriptions.items()]
        with engine.database.connect() as connection:
            if rows:
                flows.store(connection, rows, now - RENEW_EVERY / 2)
            for schedule in list(engine.schedules.values()):
                schedules.describe(connection, schedule.name, _describe_schedule(schedule.times, now).model_dump_json())


def described_schedules(engine: Engine, rows: dict[str, schedules.ScheduleRow]) -> dict[str, Timetable]:
    """The schedules that workers have, or that the last of them had."""
    found = {
        name: ScheduleDescription.model_validate_json(row.description) for name, row in rows.items() if row.description
    }
    if not found:
        return {}
    with engine.database.connect() as connection:
        latest = max(filter(None, [flows.latest_time(connection), *(each.stored_at for each in found.values())]))
    return {name: found[name].times for name in sorted(found) if latest - found[name].stored_at <= OUTDATED_AFTER}
