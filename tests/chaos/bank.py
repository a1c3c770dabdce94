"""The flows under test. Every step writes one ledger row through `ctx.session`, and dawdles so that faults hit it."""

import time

import sqlalchemy as sa
from celery import Celery

from orchestrator import Flow, Orchestrator, Retry, step

ACCOUNTS = 50
metadata = sa.MetaData()
# Without a key, so that a doubled write would show.
ledger = sa.Table("ledger", metadata, sa.Column("run_id", sa.String(36)), sa.Column("step", sa.String(20)))
accounts = sa.Table("accounts", metadata, sa.Column("id", sa.Integer, primary_key=True), sa.Column("total", sa.Integer))


class Booked(Flow):
    number: int
    done: list[str] = []

    def book(self, ctx):
        ctx.session.execute(ledger.insert().values(run_id=ctx.run_id, step=ctx.step))
        self.done.append(ctx.step)
        time.sleep(0.04)


class Transfer(Booked):
    @step
    def debit(self, ctx):
        account = accounts.c.id == self.number % ACCOUNTS
        ctx.session.execute(accounts.update().where(account).values(total=accounts.c.total + 1))
        self.book(ctx)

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


STEPS = {
    Transfer: ["debit", "clear", "credit"],
    BrokeredTransfer: ["debit", "clear", "credit"],
    Approval: ["ask", "grant"],
    Payroll: ["split", "report"],
}


def flow_for(number):
    kind = {0: Payroll, 1: Approval, 2: Approval}.get(number % 20) or (Transfer, BrokeredTransfer)[number % 2]
    return kind(number=number)


def build(broker, database, settings):
    flows = Orchestrator(Celery("bank", broker=broker, set_as_current=False), database, **settings)
    for flow in STEPS:
        flows.register(flow)
    return flows
