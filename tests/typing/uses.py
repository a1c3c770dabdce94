"""Read by mypy and pyright, never run. Each must report the lines marked `wrong`, and no others."""

from datetime import datetime, timedelta
from typing import Any, assert_type

from pydantic import BaseModel, Field

from orchestrator import Event, Flow, Limit, Orchestrator, Run, Signal, StepContext, StepResult, on, step
from orchestrator.errors import DuplicateRun, RunCancelled, RunFailed, RunPaused
from orchestrator.testing import Harness

flows = Orchestrator()


class Receipt(BaseModel):
    cents: int


class Card(BaseModel):
    token: str


class Order:
    total: int


CARD = Signal("card", Card)
PLAIN = Signal("plain")
EITHER: Signal[Card | None] = Signal("either", Card | None)
PAID = Event("paid", Receipt, key=lambda flow: flow.order_id)
KEYED: Event[Receipt, "Checkout"] = Event("paid", Receipt, key=lambda flow: flow.order_id)
MISKEYED: Event[Receipt, "Checkout"] = Event("paid", Receipt, key=lambda flow: flow.order)  # wrong: order
LIMITED: Limit["Checkout"] = Limit(concurrency=1, key=lambda flow: flow.order_id)
MISLIMITED: Limit["Checkout"] = Limit(concurrency=1, key=lambda flow: flow.tenant)  # wrong: tenant
ANY_FLOW = Limit(concurrency=1, key=lambda flow: flow.tenant)
assert_type(CARD, Signal[Card])
assert_type(PLAIN, Signal[Any])


@flows.register
class Checkout(Flow[Receipt], version=2):
    order_id: int
    notes: list[str] = Field(default_factory=list)

    def is_free(self) -> bool:
        return self.order_id == 0

    def due(self, now: datetime) -> datetime:
        return now + timedelta(days=self.order_id)

    @step(wait_for=[CARD, PAID, KEYED, "other"], skip_if=is_free, deadline=due, limit=LIMITED)
    def collect(self, ctx: StepContext) -> None:
        assert_type(ctx.received(CARD), Card)
        assert_type(ctx.received(PAID), Receipt)
        assert_type(ctx.received(KEYED), Receipt)
        assert_type(ctx.received(EITHER), Card | None)
        assert_type(ctx.received("other"), Any)
        assert_type(ctx.hero_as(Order), Order)
        print(ctx.signal.payload.token)
        print(ctx.received(CARD).number)  # wrong: number

    @collect.compensate
    def undo(self, ctx: StepContext) -> None: ...

    @collect.on_entry  # wrong: on_entry
    def misspelt(self, ctx: StepContext) -> None: ...

    @step(delay=lambda flow: flow.order_id, deadline=lambda flow, now: now + timedelta(days=1))
    async def charge(self, ctx: StepContext[Receipt]) -> StepResult:
        ctx.finish(Card(token="t"))  # wrong: Card
        ctx.finish()  # wrong
        return ctx.finish(Receipt(cents=1))

    @step(delay="soon")  # wrong
    def late(self, ctx: StepContext) -> None: ...

    @step  # wrong: Receipt
    def returns_a_value(self, ctx: StepContext) -> Receipt:
        return Receipt(cents=1)

    @on(PLAIN)
    def stop(self, ctx: StepContext) -> StepResult:
        return ctx.finish()


class Plain(Flow):
    name: str = ""


Checkout(order_id="x")  # wrong: order_id
Checkout()  # wrong: order_id
Checkout(order_id=1, coupon="x")  # wrong: coupon

run = flows.start(Checkout(order_id=1))
assert_type(run, Run[Receipt])
assert_type(flows.start(Plain()), Run[Any])
assert_type(flows.start("Checkout", state={"order_id": 1}), Run[Any])
assert_type(flows.start_many([Checkout(order_id=1)]), list[Run[Receipt]])
assert_type(flows.result(run), Receipt)
assert_type(flows.result(run.id), Any)
assert_type(flows.result(flows.restart(flows.cancel(flows.get(run)))), Receipt)
assert_type(flows.get(run.id), Run[Any])
assert_type(Harness(flows).speedrun(run), Run[Receipt])
print(flows.result(run).total)  # wrong: total

flows.history(run)
flows.runs(parent=run)
flows.signal(run, CARD, Card(token="t"))
flows.signal(run, PLAIN)
flows.signal(run, EITHER, None)
flows.signal(run.id, "card", {"token": "t"})
flows.publish(PAID, Receipt(cents=1), key=1)
flows.signal(run, CARD, Receipt(cents=1))  # wrong
flows.ask(run, CARD, "t")  # wrong
flows.publish(PAID, Card(token="t"), key=1)  # wrong
flows.publish(CARD, Card(token="t"))  # wrong: Signal


def run_of(error: DuplicateRun | RunFailed | RunCancelled | RunPaused) -> None:
    assert_type(error.run, Run[Any])


async def twins() -> None:
    started = await flows.astart(Checkout(order_id=1))
    assert_type(await flows.aresult(await flows.aget(started)), Receipt)
    await flows.asignal(started, CARD, Card(token="t"))
    await flows.asignal(started, CARD, 1)  # wrong
    await flows.aask(started, CARD, 1)  # wrong
    await flows.apublish(PAID, 1)  # wrong
