"""Tries an unpaid invoice again after 1, 3 and 7 days, and stops as soon as it is paid or its subscription ends.

`python examples/dunning.py` runs one on an embedded worker.
"""

import tempfile
from datetime import date, timedelta
from typing import Annotated

from pydantic import BaseModel, Field

from orchestrator import Event, Flow, Orchestrator, Redacted, Rejected, Retry, Signal, StepContext, StepResult, on, step


class Card(BaseModel):
    token: Annotated[str, Redacted]
    last4: str
    expires: date


PAID = Event("paid", key=lambda flow: flow.invoice)
UNSUBSCRIBED = Event("unsubscribed", key=lambda flow: flow.subscription)
NEW_CARD = Signal("new_card", Card)


def charge_card(card: Card, cents: int, *, invoice: int, idempotency_key: str) -> bool:
    """Stands in for a payment provider. It returns whether the card paid."""
    return card.last4 == "4242"


class Dunning(Flow):
    subscription: int
    invoice: int
    cents: int
    card: Card
    waits: list[timedelta] = Field(default=[timedelta(days=days) for days in (1, 3, 7)], min_length=1)
    declines: int = 0
    chosen: Card | None = None
    charged: bool = False

    @step(delay=lambda flow: flow.waits[flow.declines])
    def choose_card(self, ctx: StepContext) -> None:
        self.chosen = self.card

    @step(timeout=30, retry=Retry(max_retries=5, delay=2, backoff=2))
    def charge(self, ctx: StepContext) -> StepResult:
        card = self.chosen or self.card  # an operator may have skipped the wait
        if charge_card(card, self.cents, invoice=self.invoice, idempotency_key=ctx.idempotency_key):
            self.charged = True
            return ctx.finish("charged")
        self.declines += 1
        self.chosen = None
        if self.declines >= len(self.waits):
            return ctx.finish("unpaid")
        return ctx.goto("choose_card")

    @on(PAID)
    def paid(self, ctx: StepContext) -> StepResult | None:
        if self.charged:
            return None
        return ctx.finish("paid")

    @on(UNSUBSCRIBED)
    def unsubscribed(self, ctx: StepContext) -> StepResult | None:
        if self.charged:
            return None
        return ctx.cancel("The subscription has ended.")

    @on(NEW_CARD)
    def change_card(self, ctx: StepContext) -> None:
        card = ctx.received(NEW_CARD)
        if self.charged or self.declines >= len(self.waits):
            raise Rejected("No further charge is planned.")
        if card.expires < ctx.now.date():
            raise Rejected("This card has expired.")
        self.card = card
        ctx.reply({"last4": card.last4})


def main() -> None:
    old = Card(token="tok_old", last4="0002", expires=date(2020, 1, 31))
    new = Card(token="tok_new", last4="4242", expires=date(2099, 1, 31))
    with tempfile.TemporaryDirectory() as folder:
        flows = Orchestrator(database=f"sqlite:///{folder}/dunning.db")
        flows.register(Dunning)
        with flows.worker():
            run = flows.start(Dunning(subscription=7, invoice=1042, cents=900, card=old), key=1042)
            for card in (old, new):
                try:
                    reply = flows.ask(run.id, NEW_CARD, card, timeout=30)
                    print(f"We will charge the card that ends in {reply['last4']}.")
                except Rejected as rejection:
                    print(rejection)
            print("The next charge has moved:", flows.get(run.id).due_at != run.due_at)
            flows.publish(PAID, key=1042)
            print("Result:", flows.result(run.id))


if __name__ == "__main__":
    main()
