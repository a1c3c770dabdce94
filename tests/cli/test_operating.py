import getpass
import time

import celery
import pytest

from orchestrator.cli import operating
from orchestrator.cli.failures import Exit
from orchestrator.client.targets import RunTarget
from orchestrator_stores.errors import DatabaseUnavailable
from tests.cli.shop import Order

NOWHERE = "01900000-0000-7000-8000-000000000000"


@pytest.fixture
def start(flows, harness):
    def many(count, trouble=None):
        ids = [flows.start(Order(trouble=trouble)).id for _ in range(count)]
        harness.drain()
        return ids

    return many


@pytest.fixture
def statuses(flows):
    return lambda ids: [str(flows.get(run_id).status) for run_id in ids]


def test_pause_and_resume_by_id_are_kept_in_the_history(cli, flows, start, statuses):
    one, other = start(2)
    assert "audit" in cli("pause", one, "--reason", "audit").stdout
    assert statuses([one, other]) == ["paused", "waiting"]
    assert cli("resume", one, "--by", "ops").stderr == "Resumed 1 run.\n"
    actions = [(entry.outcome, entry.by) for entry in flows.history(one) if entry.kind == "operator"]
    assert actions == [("paused", getpass.getuser()), ("resumed", "ops")]


def test_skip_and_resume_at_a_step(cli, flows, harness, start):
    skipped, moved = start(2, "slow")
    cli("skip", skipped)
    assert "Did you mean 'ship'?" in cli("resume", moved, "--to-step", "shp", code=1).stderr
    cli("resume", moved, "--to-step", "ship")
    harness.drain()
    assert (flows.get(skipped).step, flows.get(moved).status) == ("review", "finished")


def test_an_id_given_twice_is_acted_on_once(cli, flows, start):
    (failed,) = start(1, "declined")
    report = cli.json("restart", failed, failed.upper())
    assert report["done"] == [failed]
    assert [run["id"] for run in report["runs"]] == [run.id for run in flows.runs(status="ready")] != [failed]


def test_cancel_with_force_and_a_reason(cli, flows, start):
    (run_id,) = start(1)
    cli("cancel", run_id, "--force", "--reason", "fraud")
    assert (flows.get(run_id).reason, flows.history(run_id)[-1].outcome) == ("fraud", "forced")


def test_a_refusal_stops_none_of_the_others_and_shows_in_the_exit_code(cli, start, statuses):
    ended, live = *start(1, "declined"), *start(1)
    done = cli("pause", ended, NOWHERE, live, code=1)
    assert statuses([ended, live]) == ["failed", "paused"]
    assert [line[:20] for line in done.stderr.splitlines()] == [
        "Error: Cannot pause ",
        "Error: There is no r",
        "Paused 1 run. 2 refu",
    ]


@pytest.mark.parametrize(
    ("action", "trouble"),
    [("pause", None), ("resume", "slow"), ("skip", "slow"), ("cancel", "slow"), ("restart", "declined")],
)
def test_a_dry_run_changes_nothing_and_names_the_runs_that_the_real_one_takes(cli, flows, start, action, trouble):
    ids = start(3, trouble)
    before = flows.runs()
    shown = cli(action, "--flow", "Order", "--dry-run")
    assert [row.split()[0] for row in shown.stdout.splitlines()[1:]] == ids
    assert shown.stderr == f"Would {action} 3 runs.\n"
    assert cli.json(action, ids[0], "--dry-run")["matched"] == ids[:1]
    assert flows.runs() == before
    assert cli.json(action, "--flow", "Order") == {"dry_run": False, "matched": ids, "done": ids, "refused": {}}
    assert flows.runs() != before


def test_filters_choose_the_runs(cli, harness, start, statuses):
    old = start(1, "slow")
    harness.advance(7200)
    slow, down = start(2, "slow"), start(1, "down")
    assert cli("resume", "--step", "charge", "--error", "TimeoutError", "--since", "1h").stderr == "Resumed 2 runs.\n"
    assert statuses(old + slow + down) == ["paused", "ready", "ready", "paused"]


def test_a_long_dry_run_shows_the_oldest_and_counts_all(cli, start):
    ids = start(23)
    done = cli("cancel", "--flow", "Order", "--dry-run")
    assert len(done.stdout.splitlines()) == 1 + 20 and "Would cancel 23 runs. The oldest 20" in done.stderr
    assert cli.json("cancel", "--flow", "Order", "--dry-run")["matched"] == ids


@pytest.mark.parametrize("by_id", [True, False])
def test_rate_spaces_the_runs_out(cli, start, by_id):
    ids = start(4)
    began = time.monotonic()
    cli("pause", *(ids if by_id else ["--flow", "Order"]), "--rate", "600/m")
    assert time.monotonic() - began >= 0.3


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(cli, start):
    start(3)
    assert "3/3" in cli("pause", "--flow", "Order", columns=100).stderr
    assert cli("resume", "--flow", "Order").stderr == "Resumed 3 runs.\n"


@pytest.mark.parametrize(("stop", "code"), [(KeyboardInterrupt(), 130), (DatabaseUnavailable("It is away."), 3)])
def test_work_that_is_cut_short_says_how_far_it_came(cli, flows, start, statuses, monkeypatch, stop, code):
    ids = start(3, "slow")
    check = RunTarget.check

    def check_until_the_last(target, *arguments):
        if target.run_id == ids[2]:
            raise stop
        check(target, *arguments)

    monkeypatch.setattr(RunTarget, "check", check_until_the_last)
    assert "Stopped after 2 of 3 runs." in cli("resume", "--flow", "Order", code=code).stderr
    assert statuses(ids) == ["ready", "ready", "paused"]


def test_a_person_is_asked_before_what_cannot_be_undone(cli, start, statuses, monkeypatch):
    ids = start(2)
    monkeypatch.setattr(operating, "attended", lambda: True)
    assert "Cancel 2 runs?" in cli("cancel", "--flow", "Order", input="n\n", code=1).stderr
    assert statuses(ids) == ["waiting"] * 2
    cli("pause", "--flow", "Order")
    cli("cancel", "--flow", "Order", "--force", input="y\n")
    assert statuses(ids) == ["cancelled"] * 2
    start(1)
    assert cli("cancel", "--flow", "Order", "--yes").stderr == "Cancelled 1 run.\n"


def test_a_yes_is_for_the_runs_that_were_counted(cli, flows, start, statuses, monkeypatch):
    ids = start(2)

    def answer_slowly(question):
        ids.extend(start(1))
        flows.pause(ids[0], by="support")

    monkeypatch.setattr(operating, "attended", lambda: True)
    monkeypatch.setattr(operating, "confirm", answer_slowly)
    assert "paused by support in the meantime" in cli("cancel", "--flow", "Order", "--force", code=1).stderr
    assert statuses(ids) == ["paused", "cancelled", "waiting"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["cancel"], "Name the runs to cancel"),
        (["cancel", "--flow", ""], "flow must be text"),
        (["cancel", "--flow", "Order", "--step", ""], "step must be text"),
        (["cancel", NOWHERE, "--flow", "Order"], "not both"),
        (["resume", NOWHERE, "--step", "ship"], "use --to-step"),
        (["cancel", "--flow", "Order", "--rate", "0"], "not a rate above 0"),
        (["cancel", "--flow", "Order", "--rate", "nan"], "not a rate above 0"),
    ],
)
def test_an_unclear_order_touches_nothing(cli, start, statuses, arguments, said):
    ids = start(1)
    assert said in cli(*arguments, code=2).stderr
    assert statuses(ids) == ["waiting"]


def test_a_failed_canvas_shows_its_members_error_and_says_where_a_restart_leads(flows, harness, cli):
    @flows.app.task(name="divide", shared=False)
    def divide(number):
        return 1 / number

    root = flows.start(celery.chord([divide.s(0), divide.s(1)], divide.si(2)))
    harness.drain()
    (member,) = flows.runs(parent=root.id, status="failed")
    assert "return 1 / number" in cli("show", root.id).stdout.rpartition("History")[2]
    assert cli("list").stdout.count("(child)") == 2
    assert f"Its root is {root.id}" in cli("restart", member.id).stderr
    new = flows.restart(root.id)
    assert f"restarted as run {new.id}" in cli("result", root.id, code=Exit.RUN_FAILED).stderr
