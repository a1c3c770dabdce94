"""Words counts and times, and makes any text safe to print: a terminal obeys none of it, and no password shows."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

import click

# Control characters but tab and newline, line separators, overrides of direction, and lone surrogates.
_OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = ((86400, "d"), (3600, "h"), (60, "m"))
_PASSWORD = re.compile(
    # Digits before a path or a query are a port, and an "@" further on belongs to those.
    r"""(://[^\s:/"\[]*:)(?!\d+[/?#])[^\s"]{1,2000}(?=@)|([?&;](?:password|passwd|pwd)=)[^\s&;"'\\]+""",
    re.IGNORECASE,
)


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(lambda match: f"{match[1] or match[2]}***", text)


def inert(text: str) -> str:
    """Control characters spelled as JSON spells them, so JSON text keeps its value."""
    return _OBEYED.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def safe(value: object) -> str:
    return inert(without_passwords(str(value)))


def line(value: object) -> str:
    """`safe`, and on one line, so that a user's text cannot pass for a line of ours."""
    return " ".join(safe(value).split())


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            click.echo(safe(self.format(record)), err=True)
        except Exception:
            self.handleError(record)


@contextmanager
def safe_logging() -> Iterator[None]:
    """Warnings that no handler takes are printed as `safe` text. An application's own logging is left as it is."""
    before, logging.lastResort = logging.lastResort, _Remarks(logging.WARNING)
    try:
        yield
    finally:
        logging.lastResort = before


def counted(value: int, noun: str, plural: str | None = None) -> str:
    if value == 1:
        return f"1 {noun}"
    return f"{value:,} {plural or noun + 's'}"


def ago(moment: datetime, now: datetime) -> str:
    seconds = (now - moment).total_seconds()
    size, unit = next(((size, unit) for size, unit in _UNITS if abs(seconds) >= 2 * size), (1, "s"))
    return f"in {math.ceil(round(-seconds / size, 1))}{unit}" if seconds < -0.1 else f"{int(seconds / size)}{unit} ago"


def span(seconds: float) -> str:
    """A length of time in its two largest units, such as "2h 5m"."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    parts = [(minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "m"), (rest, "s")]
    first = next(place for place, (amount, _) in enumerate(parts) if amount)
    return " ".join(f"{amount}{unit}" for amount, unit in parts[first : first + 2] if amount)
