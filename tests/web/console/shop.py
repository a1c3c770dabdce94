"""The flows that the console's tests look at."""

import os
import time
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from orchestrator import Flow, Redacted, Retry, Signal, step
from orchestrator.errors import NonRetryable

MARKUP = "\"'><img src=x onerror=alert(1)><script>alert(2)</script>&amp;"

PIPELINE = """label: Import a day's orders
inputs:
  - {name: day, type: string, label: Day, required: true}
  - {name: shops, type: list, label: Shops, default: [berlin, seoul]}
  - {name: notify, type: boolean, label: Tell the team, default: false}
tasks:
  - type: map
    label: Read each shop
    list: ${shops}
    iteratee: {type: text/uppercase, value: "${item}"}
    output: names
  - type: switch
    label: Tell the team?
    expression: ${notify}
    cases:
      - key: true
        tasks:
          - {type: io/print, label: Announce, text: "Imported ${day}"}
  - {type: random/int, label: "Number the batch of ${day}", startInclusive: 7, endInclusive: 7, output: batch}
outputs:
  - {name: shops, value: "${names}"}
"""


def call_out(seconds):
    """Stands for a request to another service. It takes time only for pictures."""
    time.sleep(seconds * float(os.environ.get("SHOP_PACE", 0)))


class Verdict(BaseModel):
    ok: bool = Field(title="Ship this order?")
    note: str = ""


class Checkout(Flow):
    order_id: int
    total: Decimal = Decimal("1249.00")
    card: Annotated[str, Redacted] = "4000056655665556"
    charge_id: str | None = None
    note: str = ""
    declines: int = 0

    @step
    def reserve_stock(self, ctx):
        call_out(0.4)

    @reserve_stock.compensate
    def release_stock(self, ctx):
        call_out(0.2)

    @step(retry=Retry(max_retries=1, delay=0.3))
    def charge(self, ctx):
        call_out(0.9)
        if ctx.attempt <= self.declines:
            raise ConnectionError(f"the gateway timed out for card {self.card}")
        self.charge_id = f"ch_{self.order_id}"

    @charge.compensate
    def refund(self, ctx):
        call_out(0.5)

    @step(wait_for=Signal("approval", Verdict), deadline=timedelta(days=2), on_deadline="escalate")
    def review(self, ctx):
        self.note = ctx.signal.payload.note
        if not ctx.signal.payload.ok:
            return ctx.fail("The reviewer rejected the order.")

    @step(branch=True)
    def escalate(self, ctx):
        return ctx.goto(self.review)

    @step
    def ship(self, ctx):
        call_out(0.6)

    @step
    def send_receipt(self, ctx):
        call_out(0.1)


class Export(Flow, retry=Retry(max_retries=0)):
    """Pauses until its file exists."""

    path: str

    @step
    def prepare(self, ctx):
        pass

    @step
    def read(self, ctx):
        Path(self.path).read_text()

    @step
    def upload(self, ctx):
        pass


class Payout(Flow, retry=Retry(then="fail")):
    error: str = "The account is closed."

    @step
    def verify(self, ctx):
        pass

    @step
    def transfer(self, ctx):
        raise NonRetryable(self.error)

    @step
    def book(self, ctx):
        pass

    @step
    def notify(self, ctx):
        pass


class Invoice(Flow, retry=Retry(max_retries=0)):
    number: int
    broken: bool = False

    @step
    def render(self, ctx):
        if self.broken:
            raise KeyError("vat_id")


class Billing(Flow):
    size: int = 3
    broken: list[int] = []

    @step
    def invoice_all(self, ctx):
        return ctx.spawn([Invoice(number=number, broken=number in self.broken) for number in range(self.size)])

    @step
    def report(self, ctx):
        return ctx.finish({"invoices": len(ctx.results)})


class Quote(BaseModel):
    price: Decimal
    count: int = Field(gt=0)
    carrier: Literal["post", "courier"] = "post"
    ready_on: date | None = None
    parts: list[str] = []
    gift: bool = False


class Haggle(Flow):
    """Waits for the same signal in one visit after another."""

    quotes: list[Quote] = []

    @step(wait_for=Signal("quote", Quote))
    def listen(self, ctx):
        self.quotes.append(ctx.signal.payload)
        return ctx.repeat()


class Mailbox(Flow):
    letters: list[str] = []

    @step(wait_for=Signal("letter", str, queue=True))
    def read(self, ctx):
        self.letters.append(ctx.signal.payload)
        return ctx.wait()


class Wire(Flow):
    """Pauses after each attempt, since nobody knows whether the money left."""

    @step(recovery="pause")
    def send(self, ctx):
        raise TimeoutError("the bank did not answer")

    @send.on_exit
    def hang_up(self, ctx):
        pass


class Marked(Flow, name=f"Marked/{MARKUP}", retry=Retry(max_retries=0)):
    text: dict[str, str] = {MARKUP: MARKUP}

    @step(wait_for=Signal(MARKUP))
    def listen(self, ctx):
        raise ValueError(MARKUP)


def register(flows):
    for flow in (Checkout, Export, Payout, Invoice, Billing, Haggle, Mailbox, Wire, Marked):
        flows.register(flow)
    flows.schedule(Billing, name="monthly-billing", cron="30 2 1 * *", timezone="Europe/Berlin")
    return flows
