import json
import re

import pytest
from rich.cells import cell_len

from tests.cli.shop import Order, Settlement

AWKWARD = "[bold]a[/nope] :smile: \x1b[2J\x9b1m\x07\u202e\r\nError: forged"
CARD = "4111-1111-1111-1111"


def everything_about(cli, run_id, **options):
    readings = [["list"], ["show", run_id], ["history", run_id, "--tracebacks"], ["repair"], ["dump"]]
    readings += [["cancel", run_id, "--dry-run"], ["cancel", "--flow", "Order", "--dry-run"]]
    return "".join(cli(*each, *form, **options).output for each in readings for form in ([], ["--json"]))


@pytest.mark.parametrize("columns", [None, 500])
def test_escapes_and_markup_in_users_text_stay_text(cli, flows, harness, columns):
    run = flows.start(Order(trouble=AWKWARD), key=AWKWARD, context={AWKWARD: AWKWARD})
    harness.drain()
    text = everything_about(cli, run.id, columns=columns) + cli("result", run.id, code=6, columns=columns).output
    assert "[bold]a[/nope] :smile: \\u001b[2J" in text
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", re.sub("\x1b\\[[01]m", "", text))
    assert not re.search("^Error: forged", text, re.MULTILINE)


def test_json_keeps_the_value_of_awkward_text(cli, flows, harness):
    run = flows.start(Order(trouble=AWKWARD + " 注文"))
    assert cli.json("show", run.id)["state"]["trouble"] == AWKWARD + " 注文"


def test_redacted_values_and_passwords_are_never_printed(cli, flows, harness):
    run = flows.start(Order(card=CARD, trouble=f"{CARD} at amqp://shop:hunter2@broker//"))
    harness.drain()
    text = cli("result", run.id, code=6).output + cli("resume", run.id, "--json").output
    text += cli("pause", run.id, "--reason", f"check {CARD}").output + cli("result", run.id, code=6).output
    text += everything_about(cli, run.id)
    assert "[redacted] at amqp://shop:***@broker//" in text
    assert CARD not in text and "hunter2" not in text


def test_a_result_is_masked(cli, flows, harness):
    run = flows.start(Order(card=CARD))
    flows.signal(run.id, "approval", {"ok": True})
    harness.drain()
    assert json.loads(cli("result", run.id).stdout)["card"] == "[redacted]"
    assert cli.json("start", "Order", f"card={CARD}")["state"]["card"] == "[redacted]"


def test_a_stray_url_among_the_arguments_loses_its_password(cli):
    assert "postgresql://shop:***@db/shop" in cli("migrate", "postgresql://shop:hunter2@db/shop", code=2).stderr


@pytest.mark.parametrize("columns", [200, 120, 90, 80, 50])
def test_a_list_fits_the_terminal_and_keeps_ids_and_words_whole(cli, flows, harness, columns):
    ids = [flows.start(flow).id for flow in (Order(trouble="接続できません " * 12), Settlement(charge="ch"))]
    harness.drain()
    text = re.sub("\x1b\\[[0-9]*m", "", cli("list", columns=columns).stdout)
    assert max(map(cell_len, text.splitlines())) <= columns
    assert {*ids, "Settlement", "waiting", "ConnectionError:"} <= set(text.split())
    assert text.count("接続できません") == 12
