"""Tables for people and JSON for scripts. Results go to stdout, and remarks to stderr."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import click
from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.text import Text

from orchestrator.display.text import inert, line, safe, without_passwords

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_STYLES = {
    **dict.fromkeys(("finished", "done"), "green"),
    **dict.fromkeys(("failed", "error", "timeout", "crashed"), "red"),
    **dict.fromkeys(("paused", "cancelled"), "yellow"),
    **dict.fromkeys(("running", "waiting"), "cyan"),
}
_PIPE_WIDTH = 1_000_000
_NARROWEST_COLUMN = 36  # a run's id
_GAP = "  "


def console(*, stderr: bool = False) -> Console:
    """Reads nothing as markup. Into a pipe it wraps nothing, so that each row is one line for grep."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _PIPE_WIDTH
    return made


def confirm(question: str) -> None:
    if not click.confirm(line(question), err=True):
        raise click.Abort


def attended() -> bool:
    """Whether there is a person to ask before what cannot be undone."""
    return sys.stdin.isatty() and sys.stderr.isatty()


def remark(text: object) -> None:
    click.echo(line(text), err=True)


def to_json(value: Any, indent: int | None = 2) -> str:
    """Models, times and ids are written as the HTTP API writes them."""
    return inert(json.dumps(_passwordless(to_jsonable_python(value)), indent=indent, ensure_ascii=False))


def _passwordless(value: Any) -> Any:
    if isinstance(value, dict):
        return {without_passwords(key): _passwordless(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_passwordless(item) for item in value]
    return without_passwords(value) if isinstance(value, str) else value


def print_json(value: Any) -> None:
    click.echo(to_json(value))


def cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, datetime):
        return Text(f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z")
    return Text("" if value is None else line(value))


def status(name: str) -> Text:
    return Text(line(name), style=_STYLES.get(name, ""))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Only the last column wraps, so that ids and names can be copied.

    In a narrow terminal the last column goes under its row, and in a narrower one each row becomes a block.
    """
    screen = console()
    table = [[Text(heading, style="bold") for heading in headings], *([*map(cell, row)] for row in rows)]
    *widths, last = (max(text.cell_len for text in column) for column in zip(*table, strict=True))
    indent = sum(widths) + len(_GAP) * len(widths)
    beside = indent + min(last, _NARROWEST_COLUMN) <= screen.width
    lines: list[Text] = []
    if not beside and indent - len(_GAP) > screen.width:
        for row in table[1:]:
            lines += [*_fields(screen, zip(headings, row, strict=True)), Text()]
        _print_lines(screen, lines[:-1])
        return
    for number, (*leading, tail) in enumerate(table):
        start = Text().join(
            text + " " * (width - text.cell_len) + _GAP for text, width in zip(leading, widths, strict=True)
        )
        if beside:
            lines += _hanging(screen, start, tail)
        else:
            lines += [start, *(_hanging(screen, Text(2 * _GAP), tail) if tail and number else ())]
    _print_lines(screen, lines)


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """A name and a value on each line. Empty values are left out."""
    screen = console()
    _print_lines(screen, _fields(screen, fields))


def print_section(heading: str, text: str = "") -> None:
    """`text` may have several lines. They are indented, so that none can pass for a line of ours."""
    lines = [Text(_GAP + each) for each in safe(text).splitlines()]
    _print_lines(console(), [Text(), Text(line(heading), style="bold"), *lines])


def _fields(screen: Console, fields: Iterable[tuple[str, object]]) -> list[Text]:
    shown = [(name, text) for name, value in fields if (text := cell(value))]
    width = max((len(name) for name, _ in shown), default=0)
    labelled = ((Text.assemble((name.ljust(width), "bold"), _GAP), text) for name, text in shown)
    return [each for label, text in labelled for each in _hanging(screen, label, text)]


def _hanging(screen: Console, start: Text, text: Text) -> list[Text]:
    room = max(screen.width - start.cell_len, _NARROWEST_COLUMN)
    first, *rest = [text] if text.cell_len <= room else text.wrap(screen, room, overflow="fold")
    return [start + first, *(Text(" " * start.cell_len) + each for each in rest)]


def _print_lines(screen: Console, lines: list[Text]) -> None:
    for each in lines:
        each.rstrip()
    # Through Click, which ends quietly when the reader of a pipe has gone.
    with screen.capture() as captured:
        screen.print(Text("\n").join(lines), soft_wrap=True)
    click.echo(captured.get(), nl=False, color=screen.is_terminal)


class ProgressLines:
    """Prints a run's progress on stderr, with the seconds since `begin`."""

    def __init__(self, *, quiet: bool) -> None:
        self._screen = console(stderr=True)
        self._screen.quiet = quiet
        self.begin(())

    def begin(self, steps: Iterable[str]) -> None:
        self._began, self._width = time.monotonic(), max(map(len, steps), default=0)

    def say(self, place: str, outcome: str, detail: str | None) -> None:
        clock = Text(f"{time.monotonic() - self._began:6.1f}s", style="dim")
        name, how = cell(place), status(outcome)
        name.pad_right(max(self._width - name.cell_len, 0))
        how.pad_right(max(len("finished") - how.cell_len, 0))
        told = Text(_GAP).join((clock, name, how, cell(detail)))
        told.rstrip()
        self._screen.print(told, soft_wrap=True)
