"""Adds only nullable columns and new tables, so that 0.1.0 processes keep working while a deploy is under way."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from orchestrator_stores.columns import Instant, ascii_id, json_text, long_text

revision = "0002"
down_revision = "0001"

Name = sa.String(255)


def _add(table: str, *columns: sa.Column[Any]) -> None:
    for column in columns:
        op.add_column(f"orchestrator_{table}", column)


def _table(name: str, *items: Any) -> None:
    op.create_table(f"orchestrator_{name}", *items, mysql_charset="utf8mb4", mysql_collate="utf8mb4_bin")


def _sparse_index(table: str, name: str, columns: list[str], where: str) -> None:
    present, table = sa.text(f"{where} IS NOT NULL"), f"orchestrator_{table}"
    op.create_index(f"{table}_{name}", table, columns, postgresql_where=present, sqlite_where=present)


def upgrade() -> None:
    _add(
        "runs",
        sa.Column("headers", json_text()),
        sa.Column("schema_map", json_text()),
        sa.Column("hidden", json_text()),
        sa.Column("wait_digest", ascii_id(16)),
        sa.Column("memo2", json_text()),
        sa.Column("attempt_task_id", ascii_id()),
        sa.Column("fair_key", Name),
        sa.Column("turn_key", ascii_id(16)),
        sa.Column("backlog", ascii_id(32)),
        sa.Column("handler_digest", ascii_id(16)),
    )
    _sparse_index("runs", "backlog", ["backlog", "send_at", "id"], where="send_at")
    _add(
        "inbox",
        sa.Column("sender", Name),
        sa.Column("payload_info", json_text()),
        sa.Column("event_id", sa.BigInteger),
        sa.Column("asked", sa.Boolean),
        sa.Column("reply", json_text()),
    )
    _sparse_index("inbox", "event", ["run_id", "event_id"], where="event_id")
    _add(
        "events",
        sa.Column("payload_info", json_text()),
        sa.Column("routed_at", Instant),
        sa.Column("last_run_id", ascii_id()),
        sa.Column("takers", sa.Integer),
        sa.Column("tenant", ascii_id(64)),
    )
    op.create_index("orchestrator_events_order", "orchestrator_events", ["topic", "id"])
    _add("subscriptions", sa.Column("tenant", ascii_id(64)), sa.Column("taken_until", sa.BigInteger))
    _table(
        "starts",
        sa.Column("dedupe", ascii_id(64), primary_key=True),
        sa.Column("run_id", ascii_id(), nullable=False),
    )
    op.create_index("orchestrator_starts_run", "orchestrator_starts", ["run_id"])
    _table(
        "debounces",
        sa.Column("token", ascii_id(64), primary_key=True),
        sa.Column("run_id", ascii_id(), nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("step", Name, nullable=False),
        sa.Column("state", json_text(), nullable=False),
        sa.Column("context", json_text()),
        sa.Column("hidden", json_text()),
        sa.Column("due_at", Instant, nullable=False),
        sa.Column("latest_at", Instant),
    )
    op.create_index("orchestrator_debounces_run", "orchestrator_debounces", ["run_id"])
    _table(
        "streams",
        sa.Column("run_id", ascii_id(), primary_key=True),
        sa.Column("position", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("after_entry", sa.BigInteger, nullable=False),
        sa.Column("step", Name, nullable=False),
        sa.Column("visit", sa.BigInteger, nullable=False),
        sa.Column("task_id", Name),
        sa.Column("value", json_text(), nullable=False),
    )
    _table(
        "flows",
        sa.Column("name", Name, primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("description", json_text(), nullable=False),
        sa.Column("stored_at", Instant, nullable=False),
    )
    _add("schedules", sa.Column("description", json_text()))
    _table(
        "canvas_pages",
        sa.Column("id", ascii_id(), primary_key=True),
        sa.Column("run_id", ascii_id(), nullable=False),
        sa.Column("body", long_text(), nullable=False),
    )
    op.create_index("orchestrator_canvas_pages_run", "orchestrator_canvas_pages", ["run_id"])
    _table(
        "ended_sessions",
        sa.Column("id", ascii_id(64), primary_key=True),
        sa.Column("expires_at", Instant, nullable=False),
    )
    _clear_errors_of_runs_paused_by_hand()


def _clear_errors_of_runs_paused_by_hand() -> None:
    """0.1.0 left a retry's error on them, so that resuming the runs with that error released them too."""
    runs = sa.table("orchestrator_runs", sa.column("status"), sa.column("error_type"), sa.column("memo"))
    by_its_attempt = sa.cast(runs.c.memo, sa.Text).like('%"paused_from": "attempt"%')
    paused = sa.and_(runs.c.status == "paused", runs.c.error_type != "UnknownCode", ~by_its_attempt)
    op.execute(runs.update().where(paused).values(error_type=sa.null()))
