import json
import sqlite3
from contextlib import closing

from orchestrator.cli import upkeep
from tests.cli.shop import Order
from tests.rig import ROOT


def test_repair_sends_lost_messages_again_but_not_in_a_dry_run(cli, flows, harness):
    assert cli("repair").stderr == "Nothing needs repair.\n"
    run = flows.start(Order())
    harness.lose_messages()
    assert cli("repair", "--dry-run").stderr == "Would repair 1 run.\n"
    assert harness.messages == []
    assert cli("repair").stdout.splitlines()[1].split()[:5] == ["1", "Order", "charge", "resend", run.id]
    assert [message.run_id for message in harness.messages] == [run.id]


def test_repair_summarises_by_cause_unless_all_runs_are_asked_for(cli, flows, harness):
    crashed = flows.start(Order())
    harness.crash_next_step()
    harness.drain()
    lost = flows.start_many([Order()] * 60)
    harness.jump(2)  # so that their reasons differ
    lost += flows.start_many([Order()] * 60)

    summary = cli("repair", "--dry-run")
    assert [row.split()[:5] for row in summary.stdout.splitlines()[1:]] == [
        ["120", "Order", "charge", "resend", lost[0].id],
        ["1", "Order", "charge", "recover", crashed.id],
    ]
    assert summary.stderr == "Would repair 121 runs.\n"
    report = cli.json("repair", "--dry-run")
    assert [(cause["action"], cause["runs"]) for cause in report["causes"]] == [("resend", 120), ("recover", 1)]
    assert (report["repaired_runs"], len(report["repaired"])) == (121, 100)

    every = [run.id for run in (*lost, crashed)]
    assert [row.split()[0] for row in cli("repair", "--dry-run", "--all").stdout.splitlines()[1:]] == every
    assert [each["run_id"] for each in cli.json("repair", "--dry-run", "--all")["repaired"]] == every

    harness.lose_messages()
    cli("repair")
    assert sorted(message.run_id for message in harness.messages) == sorted(every)


def test_repair_recovers_a_crashed_step(cli, flows, harness):
    run = flows.start(Order())
    harness.crash_next_step()
    harness.drain()
    assert [(each["run_id"], each["action"]) for each in cli.json("repair")["repaired"]] == [(run.id, "recover")]
    harness.drain()
    assert flows.get(run.id).step == "review"


def test_prune_deletes_only_runs_that_ended_long_enough_ago(cli, flows, harness):
    live = flows.start(Order())
    flows.start(Order(trouble="declined"))
    harness.advance(3 * 86400)
    recent = flows.start(Order(trouble="declined"))
    harness.drain()
    said = cli("prune", "--older-than", "2d", "--dry-run").stderr
    assert said == "Would delete 1 run that ended before 2030-02-01 09:00:00Z.\n" and len(flows.runs()) == 3
    assert cli.json("prune", "--older-than", "2d") == {"dry_run": False, "runs": 1}
    assert [run.id for run in flows.runs()] == [recent.id, live.id]


def test_prune_wants_a_unit_and_asks_a_person(cli, flows, harness, monkeypatch):
    flows.start(Order(trouble="declined"))
    harness.advance(60)
    assert "has no unit" in cli("prune", "--older-than", "30", code=2).stderr
    monkeypatch.setattr(upkeep, "attended", lambda: True)
    assert "Delete 1 run" in cli("prune", "--older-than", "30s", input="\n", code=1).stderr
    assert len(flows.runs()) == 1


def test_dump_is_json(cli, flows, harness):
    flows.start(Order())
    assert json.loads(cli("dump").stdout) == flows.dump()


def test_the_printed_upgrade_turns_the_first_schema_into_the_present_one(cli):
    whole, upgrade = cli("migrate", "--sql").stdout, cli("migrate", "--sql", "--from", "0001").stdout
    schemas = []
    for script in (whole, (ROOT / "tests/compatibility/v0_1_0/sqlite.sql").read_text() + upgrade):
        with closing(sqlite3.connect(":memory:")) as database:
            database.executescript(script)
            schemas.append({" ".join(statement.split()) for statement in database.iterdump()})
    assert schemas[0] == schemas[1]
    assert "CREATE" not in cli("migrate", "--sql", "--from", "0002").stdout
    assert "must be one of '0001', '0002'" in cli("migrate", "--sql", "--from", "1", code=2).stderr
    assert "goes with --sql" in cli("migrate", "--from", "0001", code=2).stderr
