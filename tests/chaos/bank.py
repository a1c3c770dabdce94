"""The work under test. Every step writes one ledger row through `ctx.session`, and dawdles so that faults hit it."""

import os
import time

import sqlalchemy as sa
from celery import Celery

from orchestrator import Event, Flow, Limit, Orchestrator, Retry, on, step

ACCOUNTS = 200
PAYOUTS_AT_ONCE = 2
STATEMENT = ["opening", "entries", "closing"]
metadata = sa.MetaData()
# Without a key, so that a doubled write would show.
ledger = sa.Table("ledger", metadata, sa.Column("run_id", sa.String(36), index=True), sa.Column("step", sa.String(20)))
accounts = sa.Table(
    "accounts",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("total", sa.Integer),
)
# Each payout adds 1 when it begins and -1 when it ends, at a time in nanoseconds.
payouts = sa.Table("payouts", metadata, sa.Column("at", sa.BigInteger), sa.Column("delta", sa.Integer))

PIPELINE = """
tasks:
  - {type: bank/book, entry: invoice}
  - type: parallel
    tasks:
      - {type: bank/book, entry: tax}
      - {type: bank/book, entry: fee}
    output: booked
outputs:
  - {name: booked, value: "${booked}"}
"""


def dawdle():
    time.sleep(float(os.environ["BANK_DAWDLE"]))


def book(ctx, entry: str):
    ctx.session.execute(ledger.insert().values(run_id=ctx.run_id, step=entry))
    dawdle()
    return entry


def add(amounts, more):
    """A plain Celery task, which has no transaction. A canvas's result shows that each was applied once."""
    dawdle()
    return (sum(amounts) if isinstance(amounts, list) else amounts) + more


class Booked(Flow):
    number: int
    done: list[str] = []

    def book(self, ctx, entry=None):
        self.done.append(book(ctx, entry or ctx.step))


class Withdrawal(Booked):
    hold: float = 0  # more seconds for which the account stays locked

    @step
    def debit(self, ctx):
        account = accounts.c.id == self.number % ACCOUNTS
        ctx.session.execute(accounts.update().where(account).values(total=accounts.c.total + 1))
        time.sleep(self.hold)
        self.book(ctx)


class Transfer(Withdrawal):
    @step(retry=Retry(delay=0.5))
    def clear(self, ctx):
        self.book(ctx)
        if self.number % 7 == 0 and ctx.attempt == 1:
            raise ConnectionError("the clearing house is busy")

    @step(delay=lambda flow: 2 if flow.number % 3 == 0 else 0)
    def credit(self, ctx):
        self.book(ctx)


class BrokeredTransfer(Transfer, express=False):
    pass


class Approval(Booked):
    @step
    def ask(self, ctx):
        self.book(ctx)

    @step(wait_for="approved")
    def grant(self, ctx):
        self.book(ctx)


class Payroll(Booked):
    @step
    def split(self, ctx):
        self.book(ctx)
        return ctx.spawn([Transfer(number=self.number), BrokeredTransfer(number=self.number + 1)])

    @step
    def report(self, ctx):
        self.book(ctx)


class Tab(Booked):
    @on("add", Event("tip", key=lambda flow: flow.number))
    def charge(self, ctx):
        self.book(ctx, f"handler {ctx.signal.payload}")

    @step(wait_for="close")
    def close(self, ctx):
        self.book(ctx)


class Bid(Booked):
    after: float = 0

    @step
    def reserve(self, ctx):
        self.book(ctx)

    @reserve.compensate
    def release(self, ctx):
        if ctx.undoing.completed:
            self.book(ctx, "release")

    @step(delay=lambda flow: flow.after)
    def confirm(self, ctx):
        return ctx.finish(ctx.run_id)


class Auction(Booked):
    winners: list[str] = []

    @step
    def invite(self, ctx):
        self.book(ctx)
        delays = {"first": 0, "close": 0, "late": 86400}
        return ctx.spawn({name: Bid(number=self.number, after=after) for name, after in delays.items()}, until=1)

    @step
    def award(self, ctx):
        self.winners = list(ctx.results.values())
        self.book(ctx)


class Statement(Booked):
    @step
    def write(self, ctx):
        for line in STATEMENT:
            ctx.emit(line)
        self.book(ctx)


class Payout(Booked):
    @step(limit=Limit(concurrency=PAYOUTS_AT_ONCE))
    def pay(self, ctx):
        began = time.monotonic_ns()
        self.book(ctx)
        ctx.session.execute(payouts.insert(), [{"at": began, "delta": 1}, {"at": time.monotonic_ns(), "delta": -1}])


# What each books, in order. A bid's entries depend on its race.
STEPS = {
    Withdrawal: ["debit"],
    Transfer: ["debit", "clear", "credit"],
    BrokeredTransfer: ["debit", "clear", "credit"],
    Approval: ["ask", "grant"],
    Payroll: ["split", "report"],
    Tab: ["handler 1", "handler 2", "handler 3", "close"],
    Auction: ["invite", "award"],
    Statement: ["write"],
    Payout: ["pay"],
}


def build(broker, database, settings):
    flows = Orchestrator(Celery("bank", broker=broker, set_as_current=False), database, **settings)
    for flow in (*STEPS, Bid):
        flows.register(flow)
    flows.handler("bank/book")(book)
    flows.app.task(name="add", shared=False)(add)
    return flows
