"""The recording holds every kind of thing that 0.1.0 could store. The lists are that version's, and never change."""

import json

import pytest

from tests.compatibility.recording import MESSAGES, OUTCOMES, ROWS

VALUES = {
    ("runs", "status"): "ready running waiting paused finished failed cancelled",
    ("runs", "phase"): "succeed arrive open enter tick remind join leave exit reset unwind undo",
    ("inbox", "kind"): "signal event child release cancel turn subscribed vacate",
    ("inbox", "state"): "new held used unused",
    ("events", "state"): "new kept routed old",
    ("tickets", "state"): "waiting granted started left",
    ("history", "kind"): "attempt signal operator",
}
MEMO_KEYS = """
    failures crashes lost unknown_since nudged awaits listening subscribed mail spent tick_at remind_at reminded waived
    request paused_from then held ending undo compensable compensated cleanup brood successors home origin exclusive
    hero_model trace
"""
CHILD_GROUP_KEYS = "parent visit total limit on_error released ahead ended failed failure stuck stuck_ids before"
TABLES = "runs history inbox events subscriptions workers limits tickets schedules pipelines pipeline_versions"
MEMOS = [json.loads(run["memo"]) for run in ROWS["orchestrator_runs"]]


def test_every_table_has_rows():
    assert set(ROWS) == {f"orchestrator_{table}" for table in TABLES.split()}


@pytest.mark.parametrize(("table", "column"), VALUES)
def test_every_value_occurs(table, column):
    assert {row[column] for row in ROWS[f"orchestrator_{table}"]} == set(VALUES[table, column].split())


def test_every_inbox_kind_is_still_to_be_delivered():
    undelivered = {row["kind"] for row in ROWS["orchestrator_inbox"] if row["state"] == "new"}
    assert undelivered == set(VALUES["inbox", "kind"].split())


def test_every_memo_key_occurs():
    assert {key for memo in MEMOS for key in memo} == set(MEMO_KEYS.split())
    assert {key for memo in MEMOS for key in memo.get("brood", ())} == set(CHILD_GROUP_KEYS.split())


def test_task_children_and_pipeline_jobs_are_in_flight():
    live = {(run["flow"], run["step"]) for run in ROWS["orchestrator_runs"] if "ended_at" not in run}
    assert {("celery.task", "call"), ("celery.task", "call at 1/6s")} <= live
    assert {"pipeline:pack", "pipeline:pack#3"} <= {flow for flow, _ in live}


def test_both_tasks_have_messages():
    assert {message["headers"]["task"] for message in MESSAGES} == {"orchestrator.step", "orchestrator.probe"}


def test_every_run_was_brought_to_an_end():
    assert {outcome["status"] for outcome in OUTCOMES} == {"finished", "failed", "cancelled"}
