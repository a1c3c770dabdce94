"""A field marked `Redacted` is saved whole and shown masked."""

import dataclasses
from typing import Annotated, NamedTuple

import pytest
from pydantic import BaseModel, RootModel

from orchestrator import Flow, Redacted, Retry, Signal, step
from orchestrator.errors import RunPaused

IBAN, PIN, CODE = "DE02-1203-0000", "pin\n4711", "otp-998877"


@dataclasses.dataclass
class Card:
    pin: Annotated[str, Redacted] | None


class Proof(BaseModel):
    code: Annotated[str, Redacted]


@pytest.fixture
def payout(flows):
    @flows.register
    class Payout(Flow, retry=Retry(max_retries=0)):
        iban: Annotated[str, Redacted] = IBAN
        cards: list[Card] = [Card(PIN)]
        memo: str = f"to {IBAN}"
        amount: int = 5

        @step(wait_for=Signal("proof", Proof))
        def send(self, ctx):
            ctx.record({"sent": self.iban})
            if ctx.attempt == 1:
                try:
                    raise KeyError(self.cards[0].pin)
                except KeyError as error:
                    raise OSError(f"{self.iban} refused {ctx.signal.payload.code}") from error
            return ctx.fail(f"{self.iban} is closed")

    return Payout


def test_masked_hides_the_field_and_its_copies_and_the_state_stays_whole(flows, h, payout):
    run = flows.get(flows.start(payout()).id)
    assert run.state["iban"] == IBAN
    assert run.masked().state == {
        "iban": "[redacted]",
        "cards": [{"pin": "[redacted]"}],
        "memo": "to [redacted]",
        "amount": 5,
    }


def test_errors_reasons_and_outputs_never_hold_the_value(flows, h, payout):
    run = flows.start(payout())
    flows.signal(run.id, "proof", {"code": CODE})
    paused = h.speedrun(run.id)
    flows.resume(run.id)
    failed = h.speedrun(run.id)
    shown = repr([paused.reason, failed.reason, flows.history(run.id), h.errors, h.errors[0].__cause__, h.events])
    assert "[redacted] refused [redacted]" in paused.reason
    assert failed.reason == "[redacted] is closed"
    assert not [secret for secret in (IBAN, "4711", CODE) if secret in shown]


def test_an_operators_reason_is_masked_in_the_dump_and_in_errors(flows, h, payout):
    run = flows.pause(flows.start(payout()).id, f"Check {IBAN}.")
    assert flows.dump()["runs"][0]["reason"] == "Check [redacted]."
    with pytest.raises(RunPaused, match=r"Check \[redacted\]"):
        flows.result(run.id)


def test_a_flows_repr_hides_it(payout):
    assert repr(payout(memo="")) == "Payout(iban='[redacted]', cards='[redacted]', memo='', amount=5)"


class Account(NamedTuple):
    iban: Annotated[str, Redacted]


class Iban(RootModel[Annotated[str, Redacted]]):
    pass


@pytest.mark.parametrize("value", [Account(IBAN), Iban(IBAN)], ids=["NamedTuple", "RootModel"])
def test_a_mark_in_a_type_that_is_saved_without_names_hides_the_field_that_holds_it(flows, h, value):
    @flows.register
    class Payout(Flow, retry=Retry(max_retries=0)):
        first: type(value)
        others: list[type(value)]

        @step
        def send(self, ctx):
            raise OSError(f"{IBAN} is closed")

    run = h.speedrun(flows.start(Payout(first=value, others=[value])).id)
    assert run.masked().state == {"first": "[redacted]", "others": "[redacted]"}
    assert "[redacted] is closed" in run.reason
