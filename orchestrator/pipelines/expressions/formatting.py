"""`stringf` and `dateFormat`, which take Java's patterns since that is what existing pipelines hold."""

from __future__ import annotations

import decimal
import itertools
import re
import zoneinfo
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from orchestrator.errors import nearest
from orchestrator.pipelines.limits import Limits
from orchestrator.pipelines.values import as_boolean, as_integer, as_number, as_text, check_size, is_number, shown

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MAX_WIDTH = 1000
MAX_PLACEHOLDERS = 1000
MAX_DATE_PATTERN = 200

_PLACEHOLDER = re.compile(r"%(?:([1-9][0-9]{0,3})\$)?([-+0, ]*)([0-9]*)(?:\.([0-9]+))?(.?)", re.DOTALL)
_DATE_FIELD = re.compile(r"'((?:[^']|'')*)'|([A-Za-z])\2*")
_DIRECTIVES = {"yy": "%y", "MMM": "%b", "MMMM": "%B", "E": "%a", "EEEE": "%A", "Z": "%z"}
_zones = cache(zoneinfo.available_timezones)


def format_text(pattern: str, values: Sequence[Any], limits: Limits) -> str:
    """Fill `%s`, `%05d`, `%,.2f` and their like."""
    if pattern.count("%") > MAX_PLACEHOLDERS:
        raise ValueError(f"the pattern has more placeholders than the limit of {MAX_PLACEHOLDERS:,}")
    # Once for all, since many placeholders may cut a few letters from one large list.
    values = [as_text(value) if isinstance(value, list | dict) else value for value in values]
    positions, size = itertools.count(), 0

    def fill(placeholder: re.Match[str]) -> str:
        nonlocal size
        position, flags, width, precision, kind = placeholder.groups()
        if kind in ("%", "n"):
            return "%" if kind == "%" else "\n"
        if kind not in tuple("sSbdxXof"):
            raise ValueError(f"{shown(placeholder[0])} is not one of %s, %S, %b, %d, %x, %X, %o, %f, %n, %%")
        if any(len(digits) > 4 or int(digits) > MAX_WIDTH for digits in (width, precision) if digits):
            raise ValueError(f"{shown(placeholder[0])} is wider than the limit of {MAX_WIDTH:,}")
        index = int(position) - 1 if position else next(positions)
        if index >= len(values):
            raise ValueError(f"stringf() has no value for {shown(placeholder[0])}")
        text = _format_value(values[index], flags, width, precision, kind)
        size += len(text)
        check_size(size, limits)
        return text

    return _PLACEHOLDER.sub(fill, pattern)


def _format_value(value: Any, flags: str, width: str, precision: str | None, kind: str) -> str:
    if kind in "sSb":
        text = as_text(as_boolean(value) if kind == "b" else value)[: int(precision) if precision else None]
        return format(text.upper() if kind == "S" else text, ("<" if "-" in flags else ">") + width)
    layout = max((flag for flag in flags if flag in "+ "), default="")  # a plus outranks a space
    if "-" in flags:
        layout = f"<{layout}"
    elif "0" in flags and width:
        layout += "0"
    layout += width + ("," if "," in flags else "")
    if kind != "f":
        return format(as_integer(value), layout + kind)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        return format(as_number(value), f"{layout}.{int(precision or 6)}f")


def format_date(date: Any, pattern: str, zone: Any) -> str:
    """Write an ISO 8601 text, or milliseconds since 1970, by a pattern such as `yyyy-MM-dd`."""
    if len(pattern) > MAX_DATE_PATTERN:
        raise ValueError(f"the date pattern is longer than the limit of {MAX_DATE_PATTERN} characters")
    if "%" in pattern:
        raise ValueError("write a date pattern with letters, as in 'yyyy-MM-dd HH:mm:ss'")
    try:
        moment = EPOCH + timedelta(milliseconds=date) if is_number(date) else datetime.fromisoformat(date)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{shown(date)} is not a date, such as now() or '2030-01-31T09:00:00Z'") from None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    if zone is not None:
        if as_text(zone) not in _zones():
            raise ValueError(f"there is no time zone {shown(zone)}.{nearest(zone, _zones())}")
        moment = moment.astimezone(zoneinfo.ZoneInfo(zone))
    return _DATE_FIELD.sub(lambda field: _date_field(field, moment), pattern)


def _date_field(field: re.Match[str], moment: datetime) -> str:
    letter, count = field[2], len(field[0])
    if letter is None:
        return field[1].replace("''", "'") or "'"
    if letter == "X":
        offset = f"{moment:%z}"
        spellings = (offset[:3], offset, f"{offset[:3]}:{offset[3:]}")
        return spellings[min(count, 3) - 1] if moment.utcoffset() else "Z"
    if letter == "a":  # not %p, which some locales leave empty
        return "AM" if moment.hour < 12 else "PM"
    if directive := _DIRECTIVES.get(field[0][:4]) or _DIRECTIVES.get(letter):
        return moment.strftime(directive)
    numbers = dict(zip("yMdHms", moment.timetuple(), strict=False))
    numbers |= {"h": moment.hour % 12 or 12, "S": moment.microsecond // 1000}
    if letter in numbers:
        return str(numbers[letter]).zfill(count)
    raise ValueError(
        f"{shown(field[0])} is not a date field. Use yyyy, MM, dd, HH, hh, mm, ss, SSS, a, E, Z or X, "
        "and put other letters in single quotes"
    )
