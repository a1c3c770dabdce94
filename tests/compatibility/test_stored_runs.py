"""Runs that 0.1.0 left in flight end as 0.1.0 would have ended them."""

import json

import pytest

from orchestrator import DuplicateRun, Orchestrator
from orchestrator.testing import Harness
from tests.compatibility import shop
from tests.compatibility.recording import MESSAGES, OUTCOMES, RECORDED_AT, ROWS, connect, restore, run_named
from tests.compatibility.shop import flows


def upgraded(url):
    restore(url)
    Orchestrator(database=url).migrate()
    shop.effects.clear()
    return Harness(flows, url, now=RECORDED_AT)


def summary(outcomes):
    return sorted(json.dumps([each["flow"], each["status"], each["result"]], sort_keys=True) for each in outcomes)


def test_every_run_loads_and_ends_with_the_same_result_and_idempotency_keys(database_url):
    with upgraded(database_url) as harness:
        for row in ROWS["orchestrator_runs"]:
            run = flows.get(row["id"])
            assert (run.flow, run.step, run.state) == (row["flow"], row["step"], json.loads(row["state"]))
            stored = [entry["outcome"] for entry in ROWS["orchestrator_history"] if entry["run_id"] == run.id]
            assert [entry.outcome for entry in flows.history(run.id)][: len(stored)] == stored
        found = shop.finish(harness)

    for expected in OUTCOMES:
        if expected["id"]:
            assert {"name": expected["name"], "id": expected["id"], **found.pop(expected["id"])} == expected
    # Children and scheduled runs that began after the upgrade have new ids, and so new keys.
    assert summary(found.values()) == summary(each for each in OUTCOMES if not each["id"])
    with connect(database_url) as connection:
        assert connection.exec_driver_sql("SELECT status FROM parcels").scalar() == "shipped"


def test_keys_and_dedupes_are_still_recognised(database_url):
    with upgraded(database_url):
        with pytest.raises(DuplicateRun):
            flows.start(shop.Charge(), key=42)
        with pytest.raises(DuplicateRun):
            flows.start(shop.Charge(), hero=("customer", 12))
        assert flows.signal(run_named("has an early signal"), "approve", "again", dedupe="click-1") is False
        assert flows.publish("paid", "again", key="2", dedupe="bank-2") is False


def test_a_restart_of_a_failed_run_keeps_its_idempotency_key(sqlite_url):
    failed = run_named("failed, and restarted")
    [[_, key]] = next(each["effects"] for each in OUTCOMES if each["name"] == "a restart")
    with upgraded(sqlite_url) as harness:
        again = flows.restart(failed)
        harness.drain()
    assert shop.effects[again.id] == [["send", key]]


def test_saved_pipelines_open_whole(sqlite_url):
    with upgraded(sqlite_url):
        assert flows.pipelines.get("pack", version=1).text == shop.PACK
        assert flows.pipelines.get("pack").text == shop.LABEL
        assert [each.name for each in flows.pipelines.inputs("label")] == ["text"]


def test_a_redacted_field_is_still_masked(sqlite_url):
    with upgraded(sqlite_url):
        run = flows.get(run_named("order after 3 messages"))
    assert "4711" in json.dumps(run.state)
    assert "4711" not in json.dumps(run.masked().state)


def test_each_queued_message_runs_its_step(sqlite_url):
    rows = {row["id"]: row for row in ROWS["orchestrator_runs"]}
    delivered = 0
    with upgraded(sqlite_url) as harness:
        harness.jump(30)
        for message in MESSAGES:
            headers, (args, kwargs, _) = message["headers"], json.loads(message["body"])
            if headers["task"] == "orchestrator.step" and rows[kwargs["run_id"]]["fence"] == kwargs["fence"]:
                before = flows.get(kwargs["run_id"])
                if before.updated_at <= RECORDED_AT:  # else an earlier message has moved it on
                    shop.app.tasks[headers["task"]].apply(args, kwargs, task_id=headers["id"], headers=headers)
                    assert flows.get(before.id).updated_at > RECORDED_AT, before
                    delivered += 1
    assert delivered > 40
