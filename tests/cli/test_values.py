"""JSON on the command line arrives with every digit and every key, or is refused."""

import dataclasses
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel, Field

from orchestrator import Event, Flow, step

LONG = "12345678901234567.890"


@dataclasses.dataclass
class Tax:
    amount: Decimal


class Line(BaseModel):
    price: Decimal = Field(alias="unitPrice")
    taxes: dict[int, Tax] = {}


class Bill(Flow):
    total: Decimal | None = None
    lines: list[Line] = []
    ratio: float = 0
    note: str = ""
    anything: Any = None

    @step(wait_for=Event("paid", model=Line))
    def pay(self, ctx):
        return ctx.finish(ctx.signal.payload.price)


@pytest.fixture(autouse=True)
def _registered(flows):
    flows.register(Bill)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_keeps_decimals_and_letters_in_each_unicode_encoding(cli, tmp_path, encoding):
    line = f'{{"unitPrice": 19.90, "taxes": {{"19": {{"amount": {LONG}}}}}}}'
    text = f'{{"total": {LONG},\r\n"lines": [{line}], "ratio": {LONG}, "note": "Zoë €", "anything": [0.1, 2.50]}}'
    (tmp_path / "bill.json").write_bytes(text.encode(encoding))

    assert cli.json("start", "Bill", f"@{tmp_path}/bill.json")["state"] == {
        "total": LONG,
        "lines": [{"price": "19.90", "taxes": {"19": {"amount": LONG}}}],
        "ratio": float(LONG),
        "note": "Zoë €",
        "anything": [0.1, 2.5],
    }


def test_inline_json_a_pair_and_standard_input_keep_decimals(cli, flows, harness):
    run = cli.json("start", "Bill", f'{{"total": {LONG}}}', f'lines=[{{"price": {LONG}}}]')
    assert (run["state"]["total"], run["state"]["lines"][0]["price"]) == (LONG, LONG)
    harness.drain()
    cli("publish", "paid", "-", input=f'{{"price": {LONG}}}')
    assert harness.speedrun(run["id"]).result == LONG


def test_a_float_that_another_program_wrote_with_all_of_its_digits_is_taken(cli):
    assert cli.json("start", "Bill", "anything=0.10000000000000001")["state"]["anything"] == 0.1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (['{"total": 1, "total": 2}'], "Value 1 has the key 'total' twice"),
        (['{"lines": [{"price": 1, "price": 2}]}'], "lines[0] has the key 'price' twice"),
        (['anything={"a": {"b": 1, "b": 1}}'], "anything.a has the key 'b' twice"),
        (["--context", '{"a": {"b": 1, "b": 2}}'], "a has the key 'b' twice"),
        ([f'{{"anything": [{LONG}]}}'], "anything[0] is a number that would be rounded"),
        (["anything=1e400"], "anything is a number that would be rounded"),
    ],
)
def test_what_would_be_lost_is_refused(cli, flows, arguments, said):
    assert said in cli("start", "Bill", *arguments, code=2).stderr
    assert flows.runs() == []


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"note": "Zoë"}'.encode("cp1252"), "bill.json is not UTF-8 or UTF-16 text. Save it as UTF-8."),
        (b'{"note": "a",}', "no comments, code fences or trailing commas"),
        (b"\r\n", "bill.json is empty."),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(cli, tmp_path, content, said):
    (tmp_path / "bill.json").write_bytes(content)
    assert said in cli("start", "Bill", f"@{tmp_path}/bill.json", code=2).stderr
