"""Flows with handlers, a race, undone children and a stream."""

from datetime import timedelta
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel

from orchestrator import Event, Flow, Redacted, Rejected, Retry, Signal, on, step


class Card(BaseModel):
    number: str


class Dunning(Flow, retry=Retry(max_retries=1, delay=600)):
    email: str = "ann@example.com"
    amount: Decimal = Decimal("19.90")
    card: Annotated[str, Redacted] = "4242-4242"
    tries: int = 0
    note: str | None = None

    @step(delay=timedelta(days=3))
    def charge(self, ctx):
        self.tries += 1

    @step
    def close(self, ctx): ...

    @step(branch=True)
    def thank(self, ctx):
        return ctx.finish()

    @on(Event("paid"), "settled")
    def paid(self, ctx):
        return ctx.goto(self.thank)

    @on(Signal("new_card", Card))
    def change_card(self, ctx):
        number = ctx.signal.payload.number
        if number == "boom":
            raise ConnectionError("the bank is down")
        if not number.startswith("4"):
            raise Rejected("We take <b>Visa</b> only.")
        self.card = number
        ctx.reply({"saved": number, "ok": True})

    @on("stop")
    def stop(self, ctx):
        return ctx.cancel("The customer left.")


class Offer(Flow):
    ready: bool

    @step(wait_for="go", skip_if=lambda flow: flow.ready)
    def think(self, ctx): ...

    @step
    def hold(self, ctx): ...

    @hold.compensate
    def release(self, ctx): ...


class Tender(Flow):
    quick: bool = True

    @step
    def ask(self, ctx):
        return ctx.spawn({"slow": Offer(ready=False), "quick": Offer(ready=self.quick)}, until=1, undo=True)

    @step(wait_for="sign")
    def sign(self, ctx):
        if ctx.signal.payload == "no":
            raise Rejected("Not like that.")


class Story(Flow, retry=Retry(max_retries=1, delay=0)):
    words: list[str] = ["Once ", "upon ", "a time"]

    @step
    def begin(self, ctx):
        ctx.emit({"model": "small"})

    @step(wait_for="more")
    def write(self, ctx):
        if ctx.attempt == 1:
            ctx.emit("A false start")
            raise ConnectionError("the model hung up")
        for word in self.words:
            ctx.emit(word)

    @step(wait_for="end")
    def end(self, ctx): ...


def register(flows):
    for flow in (Dunning, Offer, Tender, Story):
        flows.register(flow)
    return flows
