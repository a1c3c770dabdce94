"""Flows that reply, emit, sleep, race and undo, for the command line and the HTTP API to act on."""

from datetime import timedelta
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel

from orchestrator import Flow, Redacted, Rejected, Signal, on, step

CARD = "4111111111111111"
FORGERY = "\x1b[2J a\r\n\nevent: ended\u2028data: 1"


class Address(BaseModel):
    country: str
    fee: Decimal = Decimal(0)


MOVE = Signal("move", Address)


class Parcel(Flow):
    number: int
    country: str = "PT"
    price: Decimal = Decimal(0)
    card: Annotated[str, Redacted] = CARD

    @step
    def pack(self, ctx):
        ctx.emit(FORGERY)
        ctx.emit(f"paid by {self.card}")

    @step(delay=timedelta(days=3))
    def ship(self, ctx): ...

    @on(MOVE)
    def move(self, ctx):
        self.country = ctx.received(MOVE).country
        if self.country == "AQ":
            raise Rejected(f"{self.card} cannot pay for that.")
        ctx.reply({"country": self.country, "note": f"paid by {self.card}"})


class Courier(Flow):
    hours: int

    @step(delay=lambda flow: timedelta(hours=flow.hours))
    def book(self, ctx): ...

    @book.compensate
    def unbook(self, ctx): ...


class Tender(Flow):
    @step
    def race(self, ctx):
        return ctx.spawn({"quick": Courier(hours=0), "slow": Courier(hours=1)}, until=1, undo=True)

    @step
    def pay(self, ctx):
        return ctx.fail("No money.")
