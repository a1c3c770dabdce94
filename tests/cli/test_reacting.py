"""`ask`, `watch`, `wake`, `patch`, `erase` and debounced starts; and how handlers, races and undoing are shown."""

import json
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel, Field

from orchestrator import Flow, Signal, step
from orchestrator.authoring.descriptions import definition_from, describe
from orchestrator.cli import editing, watching
from orchestrator.cli.values import Values
from orchestrator.errors import InvalidInput
from tests.parcels import CARD, FORGERY, Courier, Parcel, Tender

LONG = "1.10000000000000000010"


@pytest.fixture
def run(flows, harness):
    flows.register(Parcel)
    made = flows.start(Parcel(number=1), hero=("Customer", 7))
    harness.drain()
    return made.id


def test_ask_prints_the_masked_reply_or_says_why_there_is_none(cli, flows, run):
    moved = {"country": "ES", "note": "paid by [redacted]"}
    assert cli.json("ask", run, "move", "country=ES") == moved
    assert cli("ask", run, "move", "country=AQ", code=1).stderr == "Error: Rejected: [redacted] cannot pay for that.\n"
    flows.pause(run)
    assert "The signal is kept" in cli("ask", run, "move", "country=ES", "--dedupe", "a", code=7).stderr
    flows.resume(run)
    assert cli.json("ask", run, "move", "country=FR", "--dedupe", "a") == moved
    shown = " ".join(cli("show", run).stdout.split())
    assert "Handles move" in shown
    assert "handler at ship 1 rejected" in shown


def test_watch_prints_one_inert_line_for_each_update_and_goes_on_from_a_cursor(cli, flows, harness, run):
    first = cli("watch", run, code=7)
    assert first.stdout.splitlines() == [
        "step    pack  visit 1",
        f"emit    pack  {json.dumps(FORGERY)}",
        'emit    pack  "paid by [redacted]"',
        "step    ship  visit 2",
    ]
    cli("wake", run)
    harness.drain()
    assert cli("watch", run, "--after", first.stderr.split()[-1]).stdout == "ended   ship  finished\n"
    lines = cli("watch", run, "--json").stdout.splitlines()
    assert list(map(json.loads, lines)) == [update._asdict() for update in flows.watch(run)]


def test_watch_ends_quietly_when_interrupted_and_tells_an_ending_by_its_code(cli, flows, run, monkeypatch):
    def interrupt(update):
        raise KeyboardInterrupt

    flows.cancel(run, "Not wanted.", force=True)
    assert cli("watch", run, code=5).stdout.endswith("ended   ship  cancelled: Not wanted.\n")
    monkeypatch.setattr(watching, "_text", interrupt)
    assert cli("watch", run, code=130).stderr == "Stopped watching. The run is not affected.\n"


def test_wake_takes_filters(cli, flows, harness, run):
    assert cli("wake", "--step", "ship", "--dry-run").stderr == "Would wake 1 run.\n"
    assert cli.json("wake", "--step", "ship", "--by", "support")["done"] == [run]
    harness.drain()
    assert flows.get(run).status == "finished"
    assert [entry.by for entry in flows.history(run) if entry.outcome == "woken"] == ["support"]


def test_patch_takes_values_as_start_does(cli, flows, run):
    done = cli("patch", run, f"price={LONG}", "country=12", '{"card": "5500000000000004"}', "--by", "support")
    assert json.loads(done.stdout) == {"price": LONG, "country": "12", "card": "[redacted]"}
    assert flows.get(run).state == {"number": 1, "price": LONG, "country": "12", "card": "5500000000000004"}
    assert [entry.by for entry in flows.history(run) if entry.outcome == "patched"] == ["support"]
    assert "Did you mean 'country'?" in cli("patch", run, "contry=ES", code=2).stderr
    assert "Name the fields" in cli("patch", run, code=2).stderr
    assert CARD not in cli("patch", run, f"number={CARD}x", code=2).stderr


def test_without_the_code_an_amount_keeps_its_digits_and_its_bounds(flows):
    class Line(BaseModel):
        price: Decimal | None = None

    @flows.register
    class Bill(Flow):
        total: Decimal = Field(Decimal(0), ge=0)
        lines: list[Line] = []
        taxes: dict[str, tuple[float, Decimal]] = {}
        note: Any = None
        country: str = ""

        @step(wait_for=Signal("add", Line))
        def add(self, ctx): ...

    own = flows.engine.registry.named("Bill")
    described = definition_from(describe(own, lambda name: "celery"), lambda: flows.engine.bounds)
    given = Values(["total=19.90", f'lines=[{{"price": {LONG}}}]', 'taxes={"a": [1.50, 1.50]}', "country=12"])
    expected = {"total": "19.90", "lines": [{"price": LONG}], "taxes": {"a": [1.5, "1.50"]}, "country": "12"}
    assert given.as_fields(described) == given.as_fields(own) == described.codec.make(expected) == expected
    assert Values(["price=19.90"]).as_payload(described.signals["add"]) == {"price": "19.90"}
    with pytest.raises(InvalidInput, match="note is a number that would be rounded"):
        Values([f"note={LONG}"]).as_fields(described)
    for negative in (Values(["total=-1.50"]).as_fields(described), {"total": Decimal(-1)}):
        with pytest.raises(InvalidInput, match="greater than or equal to 0"):
            described.codec.make(negative)


def test_erase_asks_with_the_count_and_needs_force_for_a_live_run(cli, flows, run, monkeypatch):
    monkeypatch.setattr(editing, "attended", lambda: True)
    other, erase = flows.start(Parcel(number=2)).id, ("erase", "--hero", "Customer:7")
    cli("erase", "--force", code=2)
    assert "add --force" in cli(*erase, code=1).stderr
    assert cli.json(*erase, "--force", "--dry-run") == {"dry_run": True, "runs": 1}
    assert "Erase 1 run?" in cli(*erase, "--force", input="n\n", code=1).stderr
    assert len(flows.runs()) == 2
    cli(*erase, "--force", input="y\n")
    assert [each.id for each in flows.runs()] == [other]
    assert "nothing was erased" in cli(*erase).stderr
    cli("erase", run, code=1)
    assert cli("erase", other, "--force", "--yes").stderr == "Erased 1 run.\n"


def test_starts_are_debounced(cli, flows, run):
    options = ("--key", "k", "--debounce", "1m", "--max-wait", "10s")
    (only,) = {cli("start", "Parcel", f"number={n}", *options).stdout.strip() for n in (1, 2)}
    assert (flows.get(only).due_at - flows.get(only).created_at).total_seconds() == 10
    assert "goes with --debounce" in cli("start", "Parcel", "number=1", "--max-wait", "1s", code=2).stderr


def test_a_races_loser_and_an_undone_winner_are_told_as_such(cli, flows, harness):
    flows.register(Courier)
    parent = flows.start(flows.register(Tender)()).id
    harness.drain()
    assert "2 of 2 ended, 1 failed or cancelled" in cli("show", parent).stdout
    undoer, _, winner = flows.runs(parent=parent)
    assert f"by run {undoer.id}" in cli("history", winner.id).stdout
