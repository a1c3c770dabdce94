"""When a saved pipeline starts by itself. The engine's schedules do the rest."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, tzinfo

from orchestrator import durations
from orchestrator.authoring.timetables import Timetable, timetable
from orchestrator.errors import DefinitionError, InvalidInput
from orchestrator.pipelines.values import shown
from orchestrator_stores.pipelines import PipelineRow

When = str | timedelta | datetime


def as_stored(when: When) -> str:
    if isinstance(when, timedelta):
        return f"{when.total_seconds():f}".rstrip("0").rstrip(".") + "s"
    if isinstance(when, datetime):
        return when.isoformat()
    if not isinstance(when, str) or len(when) > 200:
        raise InvalidInput(f"{shown(when)} is not a schedule. Write it as text, such as '0 9 * * *' or '15m'.")
    return " ".join(when.split())


def timetable_of(row: PipelineRow, default_zone: str | tzinfo) -> Timetable:
    """Raises `InvalidInput`."""
    when, zone = row.trigger_when or "", row.timezone or default_zone
    try:
        if row.trigger_kind == "cron":
            return timetable(_cron(when), None, None, zone)
        if row.trigger_kind == "every":
            return timetable(None, durations.parse(when), None, zone)
        return timetable(None, None, _moment(when), zone)
    except (DefinitionError, ValueError, OverflowError) as error:
        raise InvalidInput(f"The schedule is wrong: {str(error).rstrip('.')}.".replace("?.", "?")) from None


def _cron(expression: str) -> str:
    """Five fields, or Spring's six: seconds first, and `?` for any day."""
    parts = ["*" if part == "?" else part for part in expression.split()]
    if len(parts) == 6 and not (parts[3].startswith("*") or parts[5].startswith("*")):
        raise ValueError(
            f"{shown(expression)} names both a day of the month and a weekday. Spring runs it when both match, and "
            "cron when either does. Write one of them as ?; the first Monday of the month is MON#1"
        )
    return " ".join(parts)


def _moment(text: str) -> datetime:
    try:
        if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d", text):
            return datetime.fromisoformat(text)
    except ValueError:
        pass
    raise ValueError(f"{shown(text)} is not a date and time such as 2030-01-31T09:00:00 or 2030-01-31 09:00+09:00")
