import json
from datetime import timedelta

import pytest

from tests.cli.shop import Order, Settlement


@pytest.fixture
def waiting(flows, harness):
    run = flows.start(Order())
    harness.drain()
    return run.id


def test_start_prints_only_the_id_and_says_when_no_worker_is_there(cli, flows):
    done = cli("start", "Order", "number=7")
    assert flows.get(done.stdout.removesuffix("\n")).state["number"] == 7
    assert done.stderr.startswith("The run is saved. No worker")


def test_start_takes_the_options_of_the_python_call(cli, flows, harness):
    options = "--key k --hero Order:7 --context tenant=007 --context user=u --delay 15m --queue slow --priority 3"
    run = flows.get(cli.json("start", "Order", *options.split())["id"])
    assert (run.key, run.hero, run.queue, run.priority) == ("k", ("Order", "7"), "slow", 3)
    assert (run.context, run.due_at) == ({"tenant": "007", "user": "u"}, harness.now + timedelta(minutes=15))


def test_a_duplicate_start_is_refused_in_the_command_lines_words(cli):
    first = cli("start", "Order", "--key", "k").stdout.strip()
    assert f"{first}. Add --on-duplicate" in cli("start", "Order", "--key", "k", code=1).stderr
    assert cli("start", "Order", "--key", "k", "--on-duplicate", "ignore").stdout.strip() == first


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *(
            (f"text={text}", text)
            for text in ("007", "12", "1.50", "true", "null", "[1]", '{"a": 1}', "a=b", "", "NaN")
        ),
        ("count=12", 12),
        ("count=null", None),
        ("price=19.90", "19.90"),
        ("price=12345678901234567.89", "12345678901234567.89"),
        ('tags=["a", "b"]', ["a", "b"]),
        ("anything=false", False),
        ("anything=word", "word"),
        ('anything="12"', "12"),
    ],
)
def test_a_value_takes_its_fields_type(cli, argument, value):
    assert cli.json("start", "Typed", argument)["state"][argument.partition("=")[0]] == value


def test_values_come_from_json_files_and_stdin_and_later_ones_win(cli, tmp_path):
    (tmp_path / "state.json").write_text('{"text": "file", "count": 2}')
    arguments = ["text=pair", f"@{tmp_path}/state.json", '{"anything": 1}', "-", "count=3"]
    state = cli.json("start", "Typed", *arguments, input='{"tags": ["in"]}')["state"]
    assert state == {"text": "file", "count": 3, "price": "0", "tags": ["in"], "anything": 1}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["Ordr"], "Did you mean 'Order'?"),
        (["Order", "numbr=1"], "Did you mean 'number'?"),
        (["Order", "number=private"], "number: Input should be a valid integer"),
        (["Settlement"], "charge: Field required"),
        (["Typed", "tags=[1]"], "tags.0: Input should be a valid string"),
        (["Order", "private"], "Write name=value"),
        (["Order", "42"], "has no name"),
        (["Order", "number=1", "[1]"], "Value 2 has no name"),
        (["Order", "@missing.json"], "Cannot read missing.json: No such file"),
        (["Order", "[" * 100_000], "is not JSON"),
        (["Order", "--timeout", "5"], "goes with --wait"),
        (["Order", "--hero", "tests.cli.shop.Nothing:1"], "Cannot import the hero's model"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_start_is_one_line_that_quotes_no_value(cli, flows, arguments, said):
    error = cli("start", *arguments, code=2).stderr
    assert said in error and error.count("\n") == 1 and "private" not in error
    assert flows.runs() == []


def test_a_start_with_a_dedupe_happens_once(cli, flows, harness):
    flows.pipelines.save("job", "tasks: [{type: core/pass}]")
    first = cli("start", "job", "--dedupe", "event-1").stdout
    harness.drain()
    assert cli("start", "job", "--dedupe", "event-1").stdout == first and len(flows.runs()) == 1


def test_start_runs_a_saved_pipeline(cli, flows, harness):
    text = "inputs: [{name: n, type: integer}]\noutputs: [{name: more, value: '${n + 1}'}]\ntasks: [{type: core/pass}]"
    flows.pipelines.save("count", text)
    run_id = cli("start", "count", "n=41").stdout.strip()
    harness.drain()
    assert json.loads(cli("result", run_id).stdout) == {"more": 42}
    assert "Did you mean 'count'?" in cli("start", "cont", code=2).stderr


@pytest.mark.parametrize("payload", [["ok=true", "note=12"], ['{"ok": true, "note": "12"}']])
def test_a_signal_reaches_its_step(cli, flows, harness, waiting, payload):
    cli("signal", waiting, "approval", *payload)
    harness.drain()
    assert flows.result(waiting)["trouble"] == "12"


@pytest.mark.parametrize(("values", "payload"), [([], None), (["ok=false"], {"ok": False}), (["[1]"], [1])])
def test_a_payload_without_a_model_is_read_as_json(cli, flows, harness, values, payload):
    run = flows.start(Settlement(charge="ch"))
    cli("signal", run.id, "note", *values)
    harness.drain()
    assert flows.result(run.id) == payload


def test_a_repeated_dedupe_is_no_error(cli, waiting):
    send = ("signal", waiting, "approval", "ok=true", "--dedupe", "click-1")
    assert [cli.json(*send), cli.json(*send)] == [{"sent": True}, {"sent": False}]


def test_wrong_and_stale_signals_are_refused(cli, flows, waiting):
    assert "Did you mean 'approval'?" in cli("signal", waiting, "aproval", code=2).stderr
    assert "ok: Input should be a valid boolean" in cli("signal", waiting, "approval", "ok=maybe", code=2).stderr
    assert "not 1" in cli("signal", waiting, "approval", "ok=true", "--visit", 1, code=1).stderr
    assert flows.get(waiting).status == "waiting"


def test_publish_reaches_the_runs_with_its_key(cli, flows, harness):
    one, other = (flows.start(Settlement(charge=charge)) for charge in ("1", "2"))
    harness.drain()
    cli("publish", "settled", "amount=5", "--key", 1)
    harness.drain()
    assert (flows.result(one.id), flows.get(other.id).status) == ({"amount": 5}, "waiting")
    assert "Did you mean 'settled'?" in cli("publish", "setled", "--key", 2).stderr
