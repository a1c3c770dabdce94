"""Flows that misbehave on request. Each notes in a file when its steps begin, which no rollback can hide."""

import asyncio
import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import sqlalchemy as sa
from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from orchestrator import Event, Flow, Limit, Orchestrator, Retry, step
from orchestrator.errors import StepTimeout

metadata = sa.MetaData()
# Without a key, so that a doubled write would show.
ledger = sa.Table("ledger", metadata, sa.Column("run_id", sa.String(36)), sa.Column("step", sa.String(20)))
account = sa.Table("account", metadata, sa.Column("id", sa.Integer, primary_key=True), sa.Column("total", sa.Integer))


def note(ctx, what):
    with Path(os.environ["SHOP_FOLDER"], "notes").open("a") as notes:
        notes.write(f"{ctx.run_id} {what} {os.getpid()} {time.time()} {ctx.idempotency_key}\n")


def wait_at(gate):
    while gate and not Path(os.environ["SHOP_FOLDER"], gate).exists():
        time.sleep(0.05)


def book(ctx, what):
    ctx.session.execute(ledger.insert().values(run_id=ctx.run_id, step=what))


class Order(Flow):
    """`charge` waits until `gate` is opened: in its transaction, unless `books` is off."""

    gate: str = ""
    books: bool = True
    locks: bool = False
    done: list[str] = []

    @step
    def reserve(self, ctx):
        note(ctx, "reserve")
        book(ctx, "reserve")
        self.done.append("reserve")

    @step
    def charge(self, ctx):
        if self.books:
            book(ctx, "charge")
        if self.locks:
            ctx.session.execute(account.update().values(total=account.c.total + 1))
        note(ctx, "charge")
        wait_at(self.gate)
        self.done.append("charge")

    @step
    async def ship(self, ctx):
        note(ctx, "ship")
        await asyncio.sleep(0)
        book(ctx, "ship")
        self.done.append("ship")


class Hold(Flow):
    gate: str = ""
    seconds: float = 0

    @step
    def hold(self, ctx):
        note(ctx, "hold")
        wait_at(self.gate)
        time.sleep(self.seconds)


class Laps(Flow):
    """Quick steps, most of which are handed off. With `fails`, the last one raises."""

    left: int
    fails: bool = False

    @step(retry=Retry(max_retries=0, then="fail"))
    def lap(self, ctx):
        self.left -= 1
        if self.left:
            return ctx.repeat()
        if self.fails:
            raise ValueError("out of breath")


class Stubborn(Flow):
    @step
    def hold(self, ctx):
        note(ctx, "hold")
        while True:
            with contextlib.suppress(SoftTimeLimitExceeded):
                wait_at("never")


class Patient(Flow):
    seconds: float
    then: float = 0

    @step(timeout=60)
    def hold(self, ctx):
        time.sleep(self.seconds)

    @step(queue="celery")
    def move(self, ctx):
        time.sleep(self.then)


class Exclusive(Flow):
    gate: str = ""

    @step(limit=Limit(concurrency=1))
    def hold(self, ctx):
        note(ctx, "hold")
        wait_at(self.gate)


class AtMostOnce(Flow):
    @step(recovery="pause")
    def wire(self, ctx):
        note(ctx, "wire")
        wait_at("never")


class Native(Flow):
    seconds: int

    @step
    def crunch(self, ctx):
        note(ctx, "crunch")
        ctypes.PyDLL(None).sleep(self.seconds)  # unlike CDLL, it keeps the GIL


class Poison(Flow):
    how: str

    @step(retry=Retry(max_retries=0))
    def die(self, ctx):
        note(ctx, "die")
        book(ctx, "die")
        if self.how == "sys.exit":
            sys.exit(3)
        if self.how == "interrupt":
            raise KeyboardInterrupt
        if self.how == "os._exit":
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)


class Slow(Flow):
    how: str = "sleep"
    returned: bool = False

    @step(timeout=3, retry=Retry(then="fail"))
    def call(self, ctx):
        try:
            note(ctx, "call")
            book(ctx, "call")
            wait_at("late")
        except SoftTimeLimitExceeded:
            note(ctx, "soft-limit")
            if self.how == "sleep":
                raise
            if self.how == "ignore":
                wait_at("late")
        note(ctx, "return")
        self.returned = True


class SlowCoroutine(Flow):
    @step(timeout=3, retry=Retry(then="fail"))
    async def call(self, ctx):
        note(ctx, "call")
        await asyncio.sleep(600)


class SlowOnce(Flow):
    @step(timeout=3, retry=Retry(on=(Exception, StepTimeout), delay=0.1))
    def call(self, ctx):
        note(ctx, "call")
        wait_at("never" if ctx.attempt == 1 else "")


class Later(Flow):
    seconds: float

    @step
    def plan(self, ctx):
        note(ctx, "plan")

    @step(delay=lambda flow: flow.seconds)
    def remind(self, ctx):
        note(ctx, "remind")


class CardDeclined(Exception):
    pass


class Declined(Flow):
    @step(retry=Retry(max_retries=1, delay=0.2))
    def charge(self, ctx):
        raise CardDeclined("insufficient funds")


class Backoff(Flow):
    @step(retry=Retry(max_retries=1, delay=8))
    def charge(self, ctx):
        note(ctx, "charge")
        if ctx.attempt == 1:
            raise CardDeclined("try later")


class Family(Flow):
    @step
    def split(self, ctx):
        return ctx.spawn([Declined()])


class Invoice(Flow):
    @step(wait_for=["paid", Event("settled", key=lambda flow: "batch")])
    def collect(self, ctx):
        note(ctx, ctx.signal.name)


class Novelty(Flow):
    """Workers with SHOP_OLD_CODE do not have it."""

    @step
    def shine(self, ctx):
        note(ctx, "shine")


def build(broker, database, conf, settings):
    app = Celery("shop", broker=broker, set_as_current=False)
    app.conf.update(conf)
    flows = Orchestrator(app, database, **settings)
    for flow in Flow.__subclasses__():
        if flow.__module__ == __name__ and not (flow is Novelty and os.environ.get("SHOP_OLD_CODE")):
            flows.register(flow)
    return flows
