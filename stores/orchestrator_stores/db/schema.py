"""The tables. A change here needs the same change in `migrations/`; a test compares the two."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from orchestrator_stores.columns import Instant, ascii_id, json_text, long_text, serial
from orchestrator_stores.records import NAME_LENGTH

metadata = sa.MetaData()
Name = sa.String(NAME_LENGTH)


def _table(name: str, *items: Any) -> sa.Table:
    # MySQL's table options are in the migrations alone: naming one here would import its dialect.
    options: dict[str, Any] = {}
    # SQLite would give a deleted row's id to the next, and a late delete of the first would then hit the second.
    options["sqlite_autoincrement"] = name in ("inbox", "tickets", "events")
    return sa.Table(f"orchestrator_{name}", metadata, *items, **options)


def _id() -> sa.Column[int]:
    return sa.Column("id", serial(), sa.Identity(), primary_key=True)


def _sparse(name: str, *columns: str, where: str, unique: bool = False) -> sa.Index:
    """An index without the rows whose `where` is null. Where it becomes a total one, it means the same."""
    present = sa.text(f"{where} IS NOT NULL")
    return sa.Index(f"orchestrator_{name}", *columns, unique=unique, postgresql_where=present, sqlite_where=present)


runs = _table(
    "runs",
    sa.Column("id", ascii_id(), primary_key=True),
    sa.Column("flow", Name, nullable=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("step", Name, nullable=False),
    sa.Column("queue", Name, nullable=False),
    sa.Column("root_id", ascii_id(), nullable=False),
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("updated_at", Instant, nullable=False),
    sa.Column("status", sa.String(16), nullable=False),
    sa.Column("phase", sa.String(16), nullable=False),
    sa.Column("label", sa.String(2 * NAME_LENGTH + 1)),
    sa.Column("visit", sa.BigInteger, nullable=False),
    sa.Column("tick", sa.BigInteger, nullable=False),
    sa.Column("step_no", sa.BigInteger, nullable=False),
    sa.Column("attempt", sa.BigInteger, nullable=False),
    sa.Column("state", json_text(), nullable=False),
    sa.Column("context", json_text()),
    sa.Column("result", json_text()),
    sa.Column("reason", long_text()),
    sa.Column("error_type", Name),
    sa.Column("progress_done", sa.BigInteger),
    sa.Column("progress_total", sa.BigInteger),
    sa.Column("hero_type", Name),
    sa.Column("hero_id", Name),
    sa.Column("run_key", Name),
    sa.Column("unique_key", ascii_id(64)),
    sa.Column("wanted_key", ascii_id(64)),
    sa.Column("parent_id", ascii_id()),
    sa.Column("parent_visit", sa.BigInteger),
    sa.Column("child_no", sa.Integer),
    sa.Column("schedule", Name),
    sa.Column("scheduled_for", Instant),
    sa.Column("priority", sa.Integer),
    sa.Column("timeout", sa.Double),
    sa.Column("fence", sa.BigInteger, nullable=False),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("ticket", sa.BigInteger),
    sa.Column("worker", Name),
    sa.Column("task_id", Name),
    sa.Column("claim", sa.BigInteger),
    sa.Column("sends", sa.Integer, nullable=False),
    sa.Column("due_at", Instant),
    sa.Column("send_at", Instant),
    sa.Column("resend_at", Instant),
    sa.Column("claimed_at", Instant),
    sa.Column("entered_at", Instant),
    sa.Column("deadline_at", Instant),
    sa.Column("ended_at", Instant),
    sa.Column("memo", json_text(), nullable=False),
    sa.Column("headers", json_text()),
    sa.Column("schema_map", json_text()),
    sa.Column("hidden", json_text()),
    sa.Column("wait_digest", ascii_id(16)),
    sa.Column("memo2", json_text()),  # the keys that 0.1.0 does not know, and would drop from `memo`
    sa.Column("attempt_task_id", ascii_id()),
    sa.Column("fair_key", Name),
    sa.Column("turn_key", ascii_id(16)),
    sa.Column("backlog", ascii_id(32)),
    sa.Column("handler_digest", ascii_id(16)),
    sa.CheckConstraint(
        "(status IN ('ready', 'running', 'waiting', 'paused') AND ended_at IS NULL) "
        "OR (status IN ('finished', 'failed', 'cancelled') AND ended_at IS NOT NULL)",
        name="orchestrator_runs_status_valid",
    ),
    sa.Index("orchestrator_runs_status", "status", "id"),
    sa.Index("orchestrator_runs_flow", "flow", "status", "id"),
    sa.Index("orchestrator_runs_step", "step", "status", "id"),
    _sparse("runs_error", "error_type", "status", "id", where="error_type"),
    _sparse("runs_unique", "unique_key", where="unique_key", unique=True),
    _sparse("runs_wanted", "wanted_key", where="wanted_key"),
    _sparse("runs_hero", "hero_id", "id", where="hero_id"),
    _sparse("runs_key", "run_key", "id", where="run_key"),
    _sparse("runs_parent", "parent_id", "parent_visit", "child_no", where="parent_id"),
    _sparse("runs_schedule", "schedule", "status", where="schedule"),
    _sparse("runs_send", "send_at", where="send_at"),
    _sparse("runs_backlog", "backlog", "send_at", "id", where="send_at"),
    _sparse("runs_resend", "queue", "resend_at", where="resend_at"),
    _sparse("runs_ended", "ended_at", where="ended_at"),
)

history = _table(
    "history",
    _id(),
    sa.Column("run_id", ascii_id(), nullable=False),
    sa.Column("kind", sa.String(16), nullable=False),
    sa.Column("step", Name, nullable=False),
    sa.Column("visit", sa.BigInteger, nullable=False),
    sa.Column("outcome", sa.String(16), nullable=False),
    sa.Column("hook", sa.String(16)),
    sa.Column("tick", sa.BigInteger),
    sa.Column("attempt", sa.BigInteger),
    sa.Column("detail", long_text()),
    sa.Column("error", long_text()),
    sa.Column("error_type", Name),
    sa.Column("traceback", long_text()),
    sa.Column("output", json_text()),
    sa.Column("actor", Name),
    sa.Column("worker", Name),
    sa.Column("task_id", Name),
    sa.Column("started_at", Instant),
    sa.Column("ended_at", Instant, nullable=False),
    sa.Index("orchestrator_history_run", "run_id", "id"),
)

# No foreign key: checking one would lock the run from the sender's transaction.
inbox = _table(
    "inbox",
    _id(),
    sa.Column("run_id", ascii_id(), nullable=False),
    sa.Column("kind", sa.String(16), nullable=False),
    sa.Column("name", Name),
    sa.Column("payload", json_text()),
    sa.Column("visit", sa.BigInteger),
    sa.Column("dedupe", ascii_id(64)),
    sa.Column("state", sa.String(8), nullable=False),
    sa.Column("delivery", sa.BigInteger),
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("pending_since", Instant),
    sa.Column("sender", Name),
    sa.Column("payload_info", json_text()),
    sa.Column("event_id", sa.BigInteger),  # of the keyed event that this is a copy or a notice of
    sa.Column("asked", sa.Boolean),  # its sender waits for the reply
    sa.Column("reply", json_text()),
    _sparse("inbox_event", "run_id", "event_id", where="event_id"),
    sa.Index("orchestrator_inbox_run", "run_id", "state", "delivery", "id"),
    _sparse("inbox_pending", "pending_since", where="pending_since"),
    _sparse("inbox_dedupe", "dedupe", where="dedupe", unique=True),
)

events = _table(
    "events",
    _id(),
    sa.Column("name", Name, nullable=False),
    sa.Column("event_key", Name),
    sa.Column("topic", ascii_id(64), nullable=False),
    sa.Column("payload", json_text()),
    sa.Column("dedupe", ascii_id(64)),
    sa.Column("state", sa.String(8), nullable=False),
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("payload_info", json_text()),
    sa.Column("routed_at", Instant),
    sa.Column("last_run_id", ascii_id()),  # the newest run at `routed_at`
    sa.Column("takers", sa.Integer),  # how many runs hold a copy of it, or have used one
    sa.Column("tenant", ascii_id(64)),  # a digest of its publisher's schema map
    sa.Index("orchestrator_events_topic", "topic", "state"),
    sa.Index("orchestrator_events_order", "topic", "id"),
    sa.Index("orchestrator_events_state", "state", "created_at"),
    _sparse("events_dedupe", "dedupe", where="dedupe", unique=True),
)

subscriptions = _table(
    "subscriptions",
    _id(),
    sa.Column("run_id", ascii_id(), nullable=False),
    sa.Column("visit", sa.BigInteger, nullable=False),
    sa.Column("name", Name, nullable=False),
    sa.Column("topic", ascii_id(64), nullable=False),
    sa.Column("tenant", ascii_id(64)),  # a digest of its run's schema map
    sa.Column("taken_until", sa.BigInteger),  # of a handler: its run is owed no event with an id up to this one
    sa.Index("orchestrator_subscriptions_run", "run_id"),
    sa.Index("orchestrator_subscriptions_topic", "topic", "id"),
)

starts = _table(
    "starts",
    sa.Column("dedupe", ascii_id(64), primary_key=True),
    sa.Column("run_id", ascii_id(), nullable=False),
    sa.Index("orchestrator_starts_run", "run_id"),
)

# The latest start of each debounced run that has not begun.
debounces = _table(
    "debounces",
    sa.Column("token", ascii_id(64), primary_key=True),
    sa.Column("run_id", ascii_id(), nullable=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("step", Name, nullable=False),
    sa.Column("state", json_text(), nullable=False),
    sa.Column("context", json_text()),
    sa.Column("hidden", json_text()),
    sa.Column("due_at", Instant, nullable=False),
    sa.Column("latest_at", Instant),  # by the first start's `max_wait`
    sa.Index("orchestrator_debounces_run", "run_id"),
)

# What steps have emitted.
streams = _table(
    "streams",
    sa.Column("run_id", ascii_id(), primary_key=True),
    sa.Column("position", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("after_entry", sa.BigInteger, nullable=False),  # the history's id for the run's last attempt, or 0
    sa.Column("step", Name, nullable=False),
    sa.Column("visit", sa.BigInteger, nullable=False),
    sa.Column("task_id", Name),  # of the attempt that emitted it
    sa.Column("value", json_text(), nullable=False),
)

# What workers have stored about their flows, for processes that lack the code.
flows = _table(
    "flows",
    sa.Column("name", Name, primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("description", json_text(), nullable=False),
    sa.Column("stored_at", Instant, nullable=False),
)

# The later nodes of a long canvas.
canvas_pages = _table(
    "canvas_pages",
    sa.Column("id", ascii_id(), primary_key=True),
    sa.Column("run_id", ascii_id(), nullable=False),
    sa.Column("body", long_text(), nullable=False),
    sa.Index("orchestrator_canvas_pages_run", "run_id"),
)

# Console sessions that were signed out, until their cookie would have expired.
ended_sessions = _table(
    "ended_sessions",
    sa.Column("id", ascii_id(64), primary_key=True),
    sa.Column("expires_at", Instant, nullable=False),
)

workers = _table(
    "workers",
    sa.Column("id", ascii_id(), primary_key=True),
    sa.Column("name", Name, nullable=False),
    sa.Column("seen_at", Instant, nullable=False),
    sa.Column("listed_at", Instant, nullable=False),
    sa.Column("report", json_text(), nullable=False),
)

limits = _table(
    "limits",
    sa.Column("bucket", ascii_id(64), primary_key=True),
    sa.Column("concurrency", sa.Integer),
    sa.Column("starts", sa.Integer),
    sa.Column("period", sa.Double),
    sa.Column("used_at", Instant, nullable=False),
    sa.Index("orchestrator_limits_used", "used_at"),
)

tickets = _table(
    "tickets",
    _id(),
    sa.Column("bucket", ascii_id(64), nullable=False),
    sa.Column("run_id", ascii_id(), nullable=False),
    sa.Column("state", sa.String(8), nullable=False),
    sa.Column("free_at", Instant),
    sa.Index("orchestrator_tickets_line", "bucket", "state", "id"),
    sa.Index("orchestrator_tickets_free", "bucket", "free_at"),
)

schedules = _table(
    "schedules",
    sa.Column("name", Name, primary_key=True),
    sa.Column("spec", Name, nullable=False),
    sa.Column("handled_until", Instant, nullable=False),
    sa.Column("last_run_id", ascii_id()),
    sa.Column("skips", sa.Integer, nullable=False),
    sa.Column("last_skipped_at", Instant),
    sa.Column("error", long_text()),
    sa.Column("description", json_text()),  # for processes that lack the code
)

pipelines = _table(
    "pipelines",
    sa.Column("id", Name, primary_key=True),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("updated_at", Instant, nullable=False),
    sa.Column("name", Name),
    sa.Column("description", long_text()),
    sa.Column("trigger_kind", sa.String(8), nullable=False),
    sa.Column("trigger_when", Name),
    sa.Column("timezone", Name),
    sa.Column("active", sa.Boolean, nullable=False),
)

pipeline_versions = _table(
    "pipeline_versions",
    sa.Column("pipeline_id", Name, primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("source", long_text(), nullable=False),
    sa.Column("document", json_text(), nullable=False),
    sa.Column("saved_by", Name),
    sa.Column("created_at", Instant, nullable=False),
)
