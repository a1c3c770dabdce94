from typing import Annotated

from pydantic import BaseModel

from desk.celery import flows
from orchestrator import Flow, NonRetryable, Redacted, Signal, step


class Approval(BaseModel):
    ok: bool
    comment: str = ""


class Card(BaseModel):
    holder: str = "A. Customer"
    number: Annotated[str, Redacted] = "4242-secret-card"


@flows.register
class Checkout(Flow):
    email: str = "old@example.com"
    amount: int = 5
    token: Annotated[str, Redacted] = "secret-token"
    card: Card = Card()
    receipt: str = "paid with secret-token"
    approved: bool | None = None

    @step(delay=3600)
    def charge(self, ctx):
        if self.amount > 100:
            raise NonRetryable(f"<i>{self.token}</i> was declined")

    @step(wait_for=Signal("approval", Approval))
    def approve(self, ctx):
        self.approved = ctx.signal.payload.ok


@flows.register
class Batch(Flow):
    size: int

    @step
    def fan_out(self, ctx):
        return ctx.spawn([Checkout() for _ in range(self.size)])
