"""The flows of the tests on real workers. Workers load `app`; a test calls `build` for an Orchestrator of its own."""

import os
import time
from pathlib import Path

from celery import Celery

from orchestrator import Flow, Orchestrator, step
from tests.runtime.transactions.models import Line, Order


class Checkout(Flow):
    @step
    def look(self, ctx):
        ctx.hero.status = "seen"

    @step(wait_for="paid")
    def pay(self, ctx):
        pass


class Race(Flow):
    @step
    def before(self, ctx):
        pass

    @step(wait_for="go", deadline=0.3, on_deadline="late")
    def hold(self, ctx):
        ctx.session.add(Line(text=f"{ctx.run_id} signalled"))
        return ctx.finish("signalled")

    @step(branch=True)
    def late(self, ctx):
        ctx.session.add(Line(text=f"{ctx.run_id} late"))
        return ctx.finish("late")


class Book(Flow):
    """Its first attempt writes, says so in a file, and hangs until the file is gone."""

    marker: str

    @step
    def book(self, ctx):
        ctx.session.add(Line(text=f"attempt {ctx.attempt}"))
        ctx.hero.status = Order.status + "+"
        ctx.session.flush()
        if ctx.attempt == 1:
            Path(self.marker).touch()
            while Path(self.marker).exists():
                time.sleep(0.05)

    @step(wait_for="paid")
    def pay(self, ctx):
        pass


class Wait(Flow):
    @step(wait_for="go", deadline=86400)
    def hold(self, ctx):
        pass


class OldDelivery(Flow, name="Delivery"):
    @step
    def reserve(self, ctx):
        pass

    @step(wait_for="go")
    def approve(self, ctx):
        pass

    @step
    def ship(self, ctx):
        ctx.session.add(Line(text=ctx.run_id))


class NewDelivery(Flow, name="Delivery"):
    coupon: str | None = None

    @step
    def reserve(self, ctx):
        pass

    @step(wait_for="go")
    def approve(self, ctx):
        pass

    @step
    def audit(self, ctx):
        pass

    @step(was="ship")
    def dispatch(self, ctx):
        ctx.session.add(Line(text=ctx.run_id))


class Refund(Flow):
    @step
    def refund(self, ctx):
        ctx.session.add(Line(text=ctx.run_id))


def build(broker=None, database=None, release="new"):
    app = Celery("shop", broker=broker, set_as_current=False, fixups=[])
    flows = Orchestrator(app, database or os.environ.get("ORCHESTRATOR_DATABASE", "sqlite://"))
    for flow in (Checkout, Race, Book, Wait, *([OldDelivery] if release == "old" else [NewDelivery, Refund])):
        flows.register(flow)
    return flows


app = build(release=os.environ.get("RELEASE", "new")).app
