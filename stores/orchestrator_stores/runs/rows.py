"""Turns a `RunRow` into columns and back. No other module knows the keys of the two `memo` columns."""

from __future__ import annotations

import dataclasses
import functools
import json
import operator
import typing
from collections.abc import Sequence
from datetime import UTC
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from orchestrator_stores.columns import Instant, JsonText
from orchestrator_stores.db.schema import runs
from orchestrator_stores.enums import Phase, Status
from orchestrator_stores.records import GROUPS, Entry, RunRow

# A field is stored under its own name, unless it is listed here.
_STORED_AS = {
    "code_missing_since": "unknown_since",
    "woken_while_running": "nudged",
    "unread": "mail",
    "closed_signals": "spent",
    "reminder_skipped": "waived",
    "next_move": "then",
    "compensations": "undo",
    "needs_code": "cleanup",
    "child_group": "brood",
    "overrides": "home",
}
# 0.1.0 would drop these keys from `memo`.
_IN_MEMO2 = (
    *("maybe_entered", "topics", "handled", "handler_topics", "handlers_closed", "interrupted", "unprepared"),
    "skips_message",
    *("undoes_children", "unplanned_before", "finalized", "background", "branch", "debounce"),
    *(field.name for field in dataclasses.fields(GROUPS["restart"])),
)
# 0.1.0 takes a null in these for a value.
_WITHOUT_NULLS = ("child_group", "overrides", "branch")

IS_MISSING_CODE = JsonText(runs.c.memo, "unknown_since").is_not(None)
UNDO_STEP = JsonText(runs.c.memo2, "branch", "undo_step")
WILL_PAUSE = JsonText(runs.c.memo, "request", "to") == "pause"


class _Key:
    """One field of the engine state."""

    def __init__(self, group: str, name: str) -> None:
        self.group, self.name, self.stored = group, name, _STORED_AS.get(name, name)
        self.default = getattr(GROUPS[group](), name)

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(typing.get_type_hints(GROUPS[self.group], include_extras=True)[self.name])

    def load(self, run: RunRow, value: Any) -> None:
        setattr(getattr(run, self.group), self.name, self._adapter.validate_python(value))

    def dump(self, value: Any) -> Any:
        return self._adapter.dump_python(value, mode="json", exclude_none=self.name in _WITHOUT_NULLS)


class _Memo:
    """One column of keys. A field that has its default value is left out."""

    def __init__(self, column: str, keys: list[_Key]) -> None:
        self.column = column
        self._keys = {key.stored: key for key in keys}
        self.values = operator.attrgetter(*(f"{key.group}.{key.name}" for key in keys))

    def load(self, run: RunRow, text: str | None) -> None:
        unknown = {}
        for name, value in json.loads(text or "{}").items():
            if name in self._keys:
                self._keys[name].load(run, value)
            else:
                unknown[name] = value
        if unknown:
            run.unknown_keys = {**run.unknown_keys, self.column: unknown}

    def dump(self, run: RunRow) -> str:
        pairs = zip(self._keys.values(), self.values(run), strict=True)
        known = {
            key.stored: key.dump(value) for key, value in pairs if value is not key.default and value != key.default
        }
        return json.dumps(known | run.unknown_keys.get(self.column, {}))


_KEYS = [_Key(group, field.name) for group, kind in GROUPS.items() for field in dataclasses.fields(kind)]
_MEMOS = [
    _Memo("memo", [key for key in _KEYS if key.name not in _IN_MEMO2]),
    _Memo("memo2", [key for key in _KEYS if key.name in _IN_MEMO2]),
]
_COLUMNS = [field.name for field in dataclasses.fields(RunRow) if field.name in runs.c]
_TIMES = [column.name for column in runs.c if isinstance(column.type, Instant)]
_column_values = operator.attrgetter(*_COLUMNS)
_ENTRY_COLUMNS = [field.name for field in dataclasses.fields(Entry) if field.name != "id"]
_entry_values = operator.attrgetter(*_ENTRY_COLUMNS)

WITH_STATE: list[sa.ColumnElement[Any]] = [runs.c[name] for name in (*_COLUMNS, *(memo.column for memo in _MEMOS))]
WITHOUT_STATE = [sa.null().label("state") if column is runs.c.state else column for column in WITH_STATE]


def read_run(values: Sequence[Any]) -> RunRow:
    """From a row of `WITH_STATE` or `WITHOUT_STATE`."""
    run = RunRow(*values[: len(_COLUMNS)])
    for memo, text in zip(_MEMOS, values[len(_COLUMNS) :], strict=True):
        if text != "{}":
            memo.load(run, text)
    run.status, run.phase = Status(run.status), Phase(run.phase)
    if run.created_at.tzinfo is not UTC:  # straight from the driver, in the session's zone
        for name in _TIMES:
            if time := getattr(run, name):
                setattr(run, name, time.astimezone(UTC))
    return run


def run_values(run: RunRow) -> dict[str, Any]:
    values = dict(zip(_COLUMNS, _column_values(run), strict=True))
    values |= {memo.column: memo.dump(run) for memo in _MEMOS}
    return {**values, "status": run.status.value, "phase": run.phase.value}


def changed_values(before: RunRow, after: RunRow) -> dict[str, Any]:
    """Only what differs, so that a large state is not rewritten by a transition that leaves it alone."""
    triples = zip(_COLUMNS, _column_values(before), _column_values(after), strict=True)
    values = {name: new for name, old, new in triples if old != new}
    for name in ("status", "phase"):
        if name in values:
            values[name] = values[name].value
    for memo in _MEMOS:
        if memo.values(before) != memo.values(after):
            values[memo.column] = memo.dump(after)
    return values


def entry_values(entry: Entry) -> dict[str, Any]:
    values = dict(zip(_ENTRY_COLUMNS, _entry_values(entry), strict=True))
    return {**values, "outcome": str(entry.outcome), "hook": entry.hook and str(entry.hook)}
