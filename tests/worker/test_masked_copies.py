"""Copies of a redacted value that are not the whole of it in a text."""

import logging
from typing import Annotated

import pytest
from pydantic import BaseModel

from orchestrator import Flow, Redacted, Retry, step

KEY = "".join(f"secret{number:04}" for number in range(500))


class Declined(Exception):
    def __str__(self):
        return "declined"


class Account(BaseModel):
    number: int


class Signer(Flow, retry=Retry(max_retries=0)):
    key: Annotated[str, Redacted] = KEY
    pin: Annotated[int, Redacted] = 739104
    way: str

    @step
    def sign(self, ctx):
        if self.way == "long error":
            raise ValueError(f"Cannot use {self.key} today")
        if self.way == "long reason":
            return ctx.fail(f"Cannot use {self.key} today")
        if self.way == "validation":
            Account(number=self.key)
        if self.way == "repr":
            raise Declined(self.key)
        if self.way == "log":
            logging.getLogger("shop").warning("Using %s", f"{self.key[:30]}...")
        return ctx.finish([self.pin, 12])


@pytest.mark.parametrize("way", ["long error", "long reason", "validation", "repr", "log"])
def test_a_value_that_is_cut_short_or_only_in_a_repr_is_masked(flows, h, way, caplog):
    flows.register(Signer)
    run = flows.start(Signer(way=way))
    h.drain()
    assert "secret0" not in f"{flows.get(run.id).reason} {flows.history(run.id)} {h.errors!r} {caplog.text}"


def test_a_copy_of_a_number_is_masked(flows, h):
    flows.register(Signer)
    assert h.speedrun(flows.start(Signer(way="")).id).masked().result == ["[redacted]", 12]


def test_a_task_that_is_given_the_value_does_not_show_its_arguments(flows, h):
    @flows.app.task(name="notify", shared=False)
    def notify(text):
        pass

    @flows.register
    class Payout(Flow):
        name: Annotated[str, Redacted] = 'Café "Zwölf"'

        @step
        def tell(self, ctx):
            return ctx.spawn([notify.s(f"Paid {self.name}"), notify.s("Paid")])

    run = h.speedrun(flows.start(Payout()).id)
    shown = sorted(child.masked().state["arguments"] for child in flows.runs(parent=run.id))
    assert run.status == "finished" and shown.count("[redacted]") == 1 and "Caf" not in str(shown)
