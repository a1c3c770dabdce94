"""Turns a `RunRow` into columns and back."""

from __future__ import annotations

import dataclasses
import json
import operator
from collections.abc import Sequence
from datetime import UTC
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.columns import Instant
from orchestrator_stores.db.schema import runs
from orchestrator_stores.enums import Phase, Status
from orchestrator_stores.records import Entry, RunRow

_COLUMNS = [field.name for field in dataclasses.fields(RunRow) if field.name in runs.c]
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(RunRow) if field.name not in runs.c}
_NEWER_KEYS = ("topics", "maybe_entered", "earlier", "interrupted", "carried", "seed_digest", "first_state")
_KEYS = {"memo": [name for name in _DEFAULTS if name not in (*_NEWER_KEYS, "unknown")], "memo2": _NEWER_KEYS}
_TIMES = [column.name for column in runs.c if isinstance(column.type, Instant)]
_column_values = operator.attrgetter(*_COLUMNS)
_memo_values = {column: operator.attrgetter(*keys) for column, keys in _KEYS.items()}
_all_values = operator.attrgetter(*_COLUMNS, *_DEFAULTS)
_ENTRY_COLUMNS = [field.name for field in dataclasses.fields(Entry) if field.name != "id"]
_entry_values = operator.attrgetter(*_ENTRY_COLUMNS)

WITH_STATE: list[sa.ColumnElement[Any]] = [runs.c[name] for name in (*_COLUMNS, *_KEYS)]
WITHOUT_STATE = [sa.null().label("state") if column is runs.c.state else column for column in WITH_STATE]


def read_run(values: Sequence[Any]) -> RunRow:
    """From a row of `WITH_STATE` or `WITHOUT_STATE`."""
    run = RunRow(*values[: len(_COLUMNS)])
    for column, text in zip(_KEYS, values[len(_COLUMNS) :], strict=True):
        stored = json.loads(text) if text else {}
        for name in stored.keys() & _KEYS[column]:
            setattr(run, name, stored.pop(name))
        if stored:
            run.unknown = {**(run.unknown or {}), column: stored}
    run.status, run.phase = Status(run.status), Phase(run.phase)
    if run.created_at.tzinfo is not UTC:  # straight from the driver, in the session's zone
        for name in _TIMES:
            if time := getattr(run, name):
                setattr(run, name, time.astimezone(UTC))
    return run


def copy_run(run: RunRow) -> RunRow:
    return RunRow(*_all_values(run))


def _memo(run: RunRow, column: str) -> str:
    pairs = zip(_KEYS[column], _memo_values[column](run), strict=True)
    known = {name: value for name, value in pairs if value != _DEFAULTS[name]}
    return json.dumps(known | (run.unknown or {}).get(column, {}))


def run_values(run: RunRow) -> dict[str, Any]:
    values = dict(zip(_COLUMNS, _column_values(run), strict=True))
    values |= {column: _memo(run, column) for column in _KEYS}
    return {**values, "status": run.status.value, "phase": run.phase.value}


def changed_values(before: RunRow, after: RunRow) -> dict[str, Any]:
    """Only what differs, so that a large state is not rewritten by a transition that leaves it alone."""
    triples = zip(_COLUMNS, _column_values(before), _column_values(after), strict=True)
    values = {name: new for name, old, new in triples if old != new}
    for name in ("status", "phase"):
        if name in values:
            values[name] = values[name].value
    for column, memo_values in _memo_values.items():
        if memo_values(before) != memo_values(after):
            values[column] = _memo(after, column)
    return values


def entry_values(entry: Entry) -> dict[str, Any]:
    return dict(zip(_ENTRY_COLUMNS, _entry_values(entry), strict=True))
