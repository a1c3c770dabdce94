"""Reads `v0_1_0/`, and builds a database as 0.1.0 left it."""

import json
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.compatibility import shop

FOLDER = Path(__file__).with_name("v0_1_0")


def _read(name):
    return [json.loads(line) for line in (FOLDER / name).read_text(encoding="utf-8").splitlines()]


ROWS = {table: [row for _, row in rows] for table, rows in groupby(_read("rows.jsonl"), lambda line: line[0])}
MESSAGES = _read("messages.jsonl")
OUTCOMES = _read("outcomes.jsonl")
RECORDED_AT = datetime.fromisoformat(ROWS["orchestrator_workers"][-1]["seen_at"]).replace(tzinfo=UTC)


def run_named(name):
    return next(outcome["id"] for outcome in OUTCOMES if outcome["name"] == name)


def statements(script):
    """The statements of `migrate --sql`, without comments or the transaction around them."""
    code = " ".join(line for line in script.splitlines() if not line.startswith("--"))
    found = [" ".join(statement.split()) for statement in code.split(";")]
    return [statement for statement in found if statement not in ("", "BEGIN", "COMMIT")]


def frozen_ddl(dialect):
    script = FOLDER / f"{dialect}.sql"
    if not script.exists():
        pytest.skip(f"0.1.0 was not recorded on {dialect}")
    return statements(script.read_text())


@contextmanager
def connect(url):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        yield connection


def restore(url):
    """Fill an empty database with schema 0001 and the recorded rows."""
    with connect(url) as connection:
        postgres = connection.dialect.name == "postgresql"
        for statement in frozen_ddl(connection.dialect.name):
            connection.exec_driver_sql(statement)
        if postgres:
            connection.exec_driver_sql("SET TIME ZONE 'UTC'")
        for table, rows in ROWS.items():
            names = list({name: None for row in rows for name in row})
            values = [{name: row.get(name) for name in names} for row in rows]
            for row in values:
                if "active" in row:
                    row["active"] = bool(row["active"])
            connection.execute(sa.table(table, *map(sa.column, names)).insert(), values)
            if postgres and isinstance(rows[0].get("id"), int):
                connection.exec_driver_sql(
                    f"SELECT setval(pg_get_serial_sequence('{table}', 'id'), max(id)) FROM {table}"
                )
        shop.Base.metadata.create_all(connection)
        connection.exec_driver_sql("INSERT INTO parcels VALUES (7, 'packed')")
