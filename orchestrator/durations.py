"""Durations, which users give as seconds, a `timedelta` or text."""

from __future__ import annotations

import re
import reprlib
from datetime import datetime, timedelta

from orchestrator.errors import InvalidInput

Duration = float | timedelta

_LONGEST = timedelta(days=365_000).total_seconds()
LONGEST_WRITTEN = timedelta(days=36_500)

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AMOUNT = r"(?:[0-9]{1,15}(?:\.[0-9]{1,15})?|\.[0-9]{1,15})"
_UNITS = ("[wW]", "[dD]", "[hH]", "[mM]", "[sS]", "[mM][sS]")
_SHORT = "".join(f"(?:{_AMOUNT} *{unit} *)?" for unit in _UNITS)
_ISO = "[pP]{}{}(?:[tT]{}{}{})?".format(*(f"(?:{_AMOUNT}{unit})?" for unit in _UNITS))
# Only small letters may come in any order, since the M of `1M2d` would be meant as a month.
_PART = f"({_AMOUNT}) *(ms|[smhdw])"
PATTERN = f"^(?=.*[0-9])(?:{_SHORT}|{_ISO}|(?:{_PART})+)$"
_HINT = "Write it as in 500ms, 30s, 5m, 1h30m, 2d, 1w or PT5M"
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 80


def parse(text: object) -> timedelta:
    """Read `5M`, `1h30m`, `0.5s` or `PT5M`. Raises `ValueError`, whose message has no full stop.

    A unit is required: `--older-than 30` may mean days, and as seconds would delete nearly everything.

    >>> parse("1h30m")
    datetime.timedelta(seconds=5400)
    """
    written, shown = str(text).strip(), _BRIEF.repr(text)
    if re.fullmatch(rf"[-+]?{_AMOUNT}\.?([eE][-+]?[0-9]+)?", written):
        raise ValueError(f"{shown} has no unit. {_HINT}")
    if not re.fullmatch(PATTERN, written):
        raise ValueError(f"{shown} is not a duration. {_HINT}")
    total = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_PART, written.lower()))
    if total > LONGEST_WRITTEN.total_seconds():
        raise ValueError(f"{shown} is longer than the limit of 100 years")
    return timedelta(seconds=total)


def seconds(value: object, what: str, error: type[Exception] = InvalidInput, *, positive: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise error(f"{what} must be a number of seconds or a timedelta, not {value!r}.")
    if not 0 <= number <= _LONGEST or (positive and not number):
        raise error(f"{what} must be {'above' if positive else 'at least'} 0 and under 1,000 years, not {value!r}.")
    return float(number)


def moment(value: object, now: datetime, what: str, error: type[Exception] = InvalidInput) -> datetime:
    """An aware datetime, or a duration counted from `now`. A computed duration may be negative: it is then due."""
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise error(f"{what} is a datetime without a time zone ({value}). Give it a tzinfo, such as UTC.")
        return now + timedelta(seconds=seconds(max(value - now, timedelta()), what, error))
    if isinstance(value, timedelta):
        value = max(value, timedelta())
    return now + timedelta(seconds=seconds(value, what, error))
