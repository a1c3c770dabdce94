import json

import pytest

from tests.cli.shop import Order, Settlement

NOWHERE = "01900000-0000-7000-8000-000000000000"


@pytest.fixture
def runs(flows, harness):
    made = {"old": flows.start(Order(trouble="slow"), hero=("Order", 7), key="seven").id}
    harness.advance(2 * 3600)
    for name, trouble in {"slow": "slow", "down": "no route", "failed": "declined", "waiting": None}.items():
        made[name] = flows.start(Order(trouble=trouble)).id
    made["other"] = flows.start(Settlement(charge="ch")).id
    harness.drain()
    return made


def test_list_has_a_line_for_each_run_newest_first(cli, runs):
    heading, *rows = cli("list").stdout.splitlines()
    assert heading.split() == ["ID", "FLOW", "STATUS", "STEP", "CHANGED", "REASON"]
    assert [row.split()[0] for row in rows] == list(reversed(runs.values()))
    assert rows[-1].split()[1:6] == ["Order", "paused", "charge", "2h", "ago"]
    assert "TimeoutError: The bank is slow" in rows[-1]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("--flow Settlement", "other"),
        ("--status failed,waiting", "failed waiting other"),
        ("--status failed --status waiting --flow Order", "failed waiting"),
        ("--status ended", "failed"),
        ("--status live --step charge", "old slow down"),
        ("--error TimeoutError", "old slow"),
        ("--error TimeoutError --since 1h30m", "slow"),
        ("--error TimeoutError --since 2030-01-31T10:00", "slow"),
        ("--error TimeoutError --since 2030-01-31T10:00+02:00", "old slow"),
        ("--hero Order:7", "old"),
        ("--key seven", "old"),
    ],
)
def test_list_filters(cli, runs, options, names):
    assert set(cli("list", "-q", *options.split()).stdout.split()) == {runs[name] for name in names.split()}


def test_list_says_when_there_are_more_and_how_to_go_on(cli, runs):
    first = cli("list", "-q", "--limit", 4)
    second = cli("list", "-q", "--limit", 2, *first.stderr.split()[-2:])
    assert first.stdout.split() + second.stdout.split() == list(reversed(runs.values()))
    assert second.stderr == ""


def test_list_counts_groups_largest_first(cli, runs):
    arguments = ("list", "--status", "paused", "--group-by", "step,error")
    assert cli.json(*arguments) == [
        {"step": "charge", "error": "TimeoutError", "count": 2},
        {"step": "charge", "error": "ConnectionError", "count": 1},
    ]
    assert [row.split() for row in cli(*arguments).stdout.splitlines()[:2]] == [
        ["RUNS", "STEP", "ERROR"],
        ["2", "charge", "TimeoutError"],
    ]


def test_an_empty_list_is_no_error_and_suggests_the_nearest_name(cli, runs):
    done = cli("list", "--flow", "Ordr")
    assert (done.stdout, done.stderr) == ("", "No run matches. Did you mean 'Order'?\n")
    assert cli.json("list", "--flow", "Ordr") == []


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--status", "pased"], "Did you mean 'paused'?"),
        (["--status", ""], "is not a status"),
        (["--since", "12"], "has no unit"),
        (["--since", "2030-13-01"], "is not a time"),
        (["--since", "999999999w"], "limit of 100 years"),
        (["--group-by", "steps"], "Did you mean 'step'?"),
        (["--group-by", "step", "-q"], "neither --after nor --quiet"),
        (["--hero", "7"], "TYPE:ID"),
        (["--limit", "0"], "not in the range"),
    ],
)
def test_list_refuses_wrong_options(cli, options, said):
    assert said in cli("list", *options, code=2).stderr


def test_show_has_the_reason_state_history_and_traceback(cli, runs):
    text = cli("show", runs["old"]).stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {"Status paused", "Hero Order:7", "Key seven", '"trouble": "slow",'} <= set(lines)
    assert "2030-01-31 09:00:00Z charge 1 error 0.00s TimeoutError: The bank is slow." in lines
    assert 'raise TimeoutError("The bank is slow.")' in lines


def test_show_as_json_is_the_run_with_its_history(cli, flows, runs):
    shown = cli.json("show", runs["waiting"])
    assert shown.pop("history") == cli.json("history", runs["waiting"]) != []
    assert shown == json.loads(flows.get(runs["waiting"]).masked().model_dump_json())


def test_show_cuts_long_state_and_history_short_and_says_so(cli, flows, harness):
    run = flows.start(Order(trouble="x" * 10_000))
    for _ in range(15):
        flows.pause(run.id)
        flows.resume(run.id)
    text = cli("show", run.id).stdout
    assert "Cut short" in text and "the last 20 of 31" in text
    assert len(cli("history", run.id).stdout.splitlines()) == 1 + 31


def test_history_names_the_operator_and_can_add_tracebacks(cli, flows, runs):
    flows.cancel(runs["down"], "gave up", by="ops")
    assert "gave up (by ops)" in cli("history", runs["down"]).stdout
    assert "Traceback" not in cli("history", runs["down"]).stdout
    assert "raise ConnectionError" in cli("history", runs["down"], "--tracebacks").stdout


@pytest.mark.parametrize("command", ["show", "history", "result"])
@pytest.mark.parametrize("run_id", [NOWHERE, "42", ""])
def test_an_unknown_run_is_one_line(cli, command, run_id):
    done = cli(command, run_id, code=1)
    assert done.stdout == "" and done.stderr.startswith("Error: There is no run") and done.stderr.count("\n") == 1


def test_the_exit_code_of_result_says_how_the_run_stands(cli, flows, harness, runs):
    assert "The card was declined." in cli("result", runs["failed"], code=4).stderr
    assert "is paused at charge" in cli("result", runs["slow"], code=6).stderr
    assert "is still waiting at review" in cli("result", runs["waiting"], "--timeout", 0, code=7).stderr
    flows.cancel(runs["waiting"])
    flows.publish("settled", [1, "two"], key="ch")
    harness.drain()
    assert cli("result", runs["waiting"], code=5).stdout == ""
    assert json.loads(cli("result", runs["other"]).stdout) == [1, "two"]
