"""When a schedule is due: by a cron expression, at a fixed interval, or once."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from datetime import timezone as fixed_offset
from typing import Any, Protocol
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, nearest

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday"
# Each field's lowest value, highest value and names. Five fields leave out the first, which is the seconds.
_FIELDS = [(0, 59, ""), (0, 59, ""), (0, 23, ""), (1, 31, ""), (1, 12, _MONTHS), (0, 6, _WEEKDAYS)]
_CRON_REMEDY = (
    "Write the minute (0-59), hour (0-23), day (1-31), month (1-12 or JAN-DEC) and weekday (0-7 or SUN-SAT), "
    "each as *, a value, a range, a list such as 1,15 or a step such as */5."
)


class Timetable(Protocol):
    """`str()` of one identifies it."""

    def after(self, moment: datetime) -> datetime | None:
        """The first due time later than `moment`."""

    def latest(self, first: datetime, now: datetime) -> datetime:
        """The last due time up to `now`, given one that is."""


@dataclass(frozen=True)
class Cron:
    """A time that a clock change skips runs right after it, and a repeated one runs once.

    An expression for every hour of the day names no time of day, so it keeps its pace through a change.
    """

    expression: str
    own_zone: tzinfo | None
    default_zone: Callable[[], str | tzinfo | None] = lambda: None  # asked late: Celery is configured after import

    @property
    def zone(self) -> tzinfo:
        return self.own_zone or _zone(self.default_zone()) or UTC

    def __str__(self) -> str:
        return f"cron {self.expression} {self.zone}"

    def after(self, moment: datetime) -> datetime | None:
        return next((time for time in self._times(moment.astimezone(self.zone)) if time > moment), None)

    def _times(self, local: datetime) -> Iterator[datetime]:
        on_the_wall = CronSim(self.expression, local.replace(tzinfo=None))
        if len(on_the_wall.hours) < 24:
            return (_instant(time, self.zone) for time in on_the_wall)
        # With a field for seconds, cronsim follows elapsed time however the hours are written.
        return (time.astimezone(UTC) for time in CronSim(" ".join(on_the_wall.parts), local))

    def latest(self, first: datetime, now: datetime) -> datetime:
        # Halving the gap costs about the same after a year's downtime as after a minute's.
        found, none_after = first, now
        while following := self._between(found, now):
            found = following
            middle = found + (none_after - found) / 2
            if later := self._between(middle, now):
                found = later
            else:
                none_after = middle
        return found

    def _between(self, start: datetime, end: datetime) -> datetime | None:
        """The first due time after `start`, unless that is after `end`."""
        due = self.after(start)
        return due if due and due <= end else None


@dataclass(frozen=True)
class Every:
    interval: timedelta

    def __str__(self) -> str:
        return f"every {self.interval}"

    def after(self, moment: datetime) -> datetime | None:
        return moment + self.interval

    def latest(self, first: datetime, now: datetime) -> datetime:
        return first + (now - first) // self.interval * self.interval


@dataclass(frozen=True)
class Once:
    at: datetime

    def __str__(self) -> str:
        return f"at {self.at.isoformat()}"

    def after(self, moment: datetime) -> datetime | None:
        return self.at if self.at > moment else None

    def latest(self, first: datetime, now: datetime) -> datetime:
        return first


def timetable(
    cron: str | None, every: Duration | None, at: datetime | None, timezone: str | tzinfo | None
) -> Timetable:
    if sum(given is not None for given in (cron, every, at)) != 1:
        raise DefinitionError("A schedule needs exactly one of cron, every and at.")
    zone = _zone(timezone)
    if every is not None:
        interval = seconds(every, "A schedule's every", DefinitionError)
        if interval < 1:
            raise DefinitionError(f"A schedule's every must be at least a second, not {every!r}.")
        return Every(timedelta(seconds=interval))
    if at is None:
        return Cron(_expression(cron), zone)
    if isinstance(at, datetime) and at.tzinfo:
        return Once(at.astimezone(UTC))
    if isinstance(at, datetime) and zone:
        return Once(_instant(at, zone))
    raise DefinitionError(f"A schedule's at must be a datetime with a tzinfo or a timezone=, not {at!r}.")


def _expression(cron: object) -> str:
    problem = "it is not text"
    if isinstance(cron, str):
        expression = _NICKNAMES.get(cron.strip().lower()) or _standard_cron(cron.split())
        try:
            if next(CronSim(expression, datetime(2000, 1, 1)), None):
                return expression
            problem = "no date matches it"
        except CronSimError as error:
            problem = str(error)
    raise DefinitionError(f"{cron!r} is not a cron expression such as '0 9 * * MON-FRI': {problem}. {_CRON_REMEDY}")


def _standard_cron(fields: list[str]) -> str:
    """Rewrite what Celery's `crontab` takes and cronsim does not: long names, and ranges that wrap, such as 22-2."""
    if len(fields) not in (5, 6):
        return " ".join(fields)
    rewritten = []
    for field, (lowest, highest, names) in zip(fields, _FIELDS[-len(fields) :], strict=True):
        terms = [_standard_term(term, lowest, highest, names.split()) for term in field.split(",")]
        rewritten.append(",".join(terms))
    return " ".join(rewritten)


def _standard_term(term: str, lowest: int, highest: int, names: list[str]) -> str:
    for word in re.findall(r"[A-Za-z]{4,}", term):
        if any(name.startswith(word.lower()) for name in names):
            term = term.replace(word, word[:3], 1)
    found = re.fullmatch(r"(\w+)-(\w+)(?:/([1-9][0-9]?))?", term.lower())
    if found is None:
        return term
    values = {spelling: value for value in range(lowest, highest + 1) for spelling in (str(value), f"{value:02}")}
    values |= {name[:3]: value for value, name in enumerate(names, lowest)}
    first, last = values.get(found[1]), values.get(found[2])
    if first is None or last is None or first <= last:
        return term
    wrapped = [*range(first, highest + 1), *range(lowest, last + 1)]
    return ",".join(map(str, wrapped[:: int(found[3] or 1)]))


def _instant(wall: datetime, zone: tzinfo) -> datetime:
    """The first moment at which the zone's clocks show this time or a later one."""
    while True:
        moment = wall.replace(tzinfo=zone).astimezone(UTC)
        if moment.astimezone(zone).replace(tzinfo=None) == wall:
            return moment
        wall = wall.replace(second=0, microsecond=0) + timedelta(minutes=1)


def _zone(timezone: str | tzinfo | None) -> tzinfo | None:
    if timezone is None or isinstance(timezone, ZoneInfo | fixed_offset):
        return timezone
    # A pytz zone goes by its name: attached to a datetime as it is, it gives an offset of the 19th century.
    name = str(timezone).strip()
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        hint = nearest(name, available_timezones())
        raise DefinitionError(f"{timezone!r} is not a time zone such as 'Europe/Paris'.{hint}") from None


@dataclass(frozen=True)
class Schedule:
    """`make` is given the due time, and returns a flow instance or a `NewRun`."""

    name: str
    make: Callable[[datetime], Any]
    times: Timetable
    overlap: str = "skip"
    catch_up: bool = False

    @property
    def spec(self) -> str:
        return str(self.times)[:255]

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.spec
