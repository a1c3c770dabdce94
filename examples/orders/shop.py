"""An order's way from payment to shipping. A large one needs approval, with a reminder and then an escalation."""

import os
from datetime import timedelta

from celery import Celery
from pydantic import BaseModel
from sqlalchemy import create_engine

from examples.orders import payments
from examples.orders.models import Notice
from orchestrator import Event, Flow, Orchestrator, Retry, Signal, StepContext, StepResult, step

EMBEDDED = "CELERY_BROKER_URL" not in os.environ
REVIEW_FROM_CENTS = 50_000

engine = create_engine(os.environ.get("ORCHESTRATOR_DATABASE", "sqlite:///shop.db"))
flows = Orchestrator(None if EMBEDDED else Celery("shop"), engine)
app = flows.app


class Payment(BaseModel):
    succeeded: bool


class Verdict(BaseModel):
    ok: bool


PAYMENT = Event("payment", Payment, key=lambda flow: flow.payment_id)
APPROVAL = Signal("approval", Verdict)


@flows.register
class Fulfil(Flow):
    total_cents: int
    payment_id: str | None = None

    @step(retry=Retry(max_retries=5, backoff=2), timeout=30)
    def request_payment(self, ctx: StepContext) -> None:
        self.payment_id = payments.request(self.total_cents, idempotency_key=ctx.idempotency_key)
        ctx.hero.payment_id = self.payment_id

    @request_payment.compensate
    def void_payment(self, ctx: StepContext) -> None:
        payments.void(ctx.undoing.idempotency_key)
        if ctx.hero:  # a deleted order also cancels its run
            ctx.hero.status = "cancelled"

    @step(wait_for=PAYMENT, deadline=timedelta(days=1))
    def await_payment(self, ctx: StepContext) -> StepResult:
        if not ctx.signal.payload.succeeded:
            return ctx.fail("The payment was declined.")
        ctx.hero.status = "paid"
        return ctx.done()

    @step(
        wait_for=APPROVAL,
        deadline=timedelta(days=2),
        on_deadline="escalate",
        skip_if=lambda flow: flow.total_cents < REVIEW_FROM_CENTS,
    )
    def review(self, ctx: StepContext) -> StepResult:
        if not ctx.signal.payload.ok:
            return ctx.fail("Support rejected the order.")
        return ctx.done()

    @review.on_enter
    def ask_support(self, ctx: StepContext) -> None:
        ctx.session.add(Notice(order_id=ctx.hero.id, team="support", text="Please review this order."))

    @review.after(timedelta(days=1))
    def remind_support(self, ctx: StepContext) -> None:
        ctx.session.add(Notice(order_id=ctx.hero.id, team="support", text="This order is still waiting."))

    @step(branch=True, wait_for=APPROVAL, deadline=timedelta(days=3))
    def escalate(self, ctx: StepContext) -> StepResult:
        if not ctx.signal.payload.ok:
            return ctx.fail("Ops rejected the order.")
        return ctx.goto(self.ship)

    @escalate.on_enter
    def ask_ops(self, ctx: StepContext) -> None:
        ctx.session.add(Notice(order_id=ctx.hero.id, team="ops", text="Support has not reviewed this order."))

    @step
    def ship(self, ctx: StepContext) -> None:
        ctx.hero.status = "shipped"


@flows.register
class Dispute(Flow):
    order_id: int

    @step
    def tell_finance(self, ctx: StepContext) -> None:
        ctx.session.add(Notice(order_id=self.order_id, team="finance", text="The customer disputes this payment."))
