"""The application that `test_live_upgrade.py` upgrades. It must stay valid for 0.1.0.

Workers load it. Run as a program, it is a web process that starts and answers runs until its stop file exists.
"""

import os
import sys
import time
from collections import Counter
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import uuid4
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from celery import Celery

import orchestrator
from orchestrator import Event, Flow, Limit, Orchestrator, Retry, StaleSignal, step

VERSION = "new" if Path(orchestrator.__file__).is_relative_to(Path(__file__).parents[2] / "orchestrator") else "old"
INSTALMENTS = [1, 2, 3]

metadata = sa.MetaData()
# Without a key, so that a doubled write would show.
ledger = sa.Table("ledger", metadata, *(sa.Column(name, sa.String(40)) for name in ("run_id", "entry", "version")))


def book(ctx, entry):
    ctx.session.execute(ledger.insert().values(run_id=ctx.run_id, entry=entry, version=VERSION))


class Refund(Flow):
    """Waits for a signal, and then for a timer."""

    account: str
    amount: Decimal = Decimal("19.90")
    asked_at: datetime = datetime(2026, 3, 28, 9, tzinfo=ZoneInfo("Europe/Berlin"))

    @step
    def ask(self, ctx):
        book(ctx, "ask")
        self.asked_at = self.asked_at.astimezone(ZoneInfo("Europe/Berlin"))

    @step(wait_for="approve", deadline=timedelta(hours=1))
    def review(self, ctx):
        book(ctx, f"review {ctx.signal.payload}")

    @step(delay=0.3)
    def pay(self, ctx):
        book(ctx, "pay")
        return ctx.finish(f"{self.amount} {self.asked_at.isoformat()}")


class Invoice(Flow):
    """Waits for three events with one key. Two runs share each key, but for those that are paid as they start."""

    account: str
    received: list[int] = []

    @step(wait_for=Event("paid", key=lambda flow: flow.account), deadline=timedelta(hours=1))
    def collect(self, ctx):
        book(ctx, f"collect {ctx.signal.payload}")
        self.received.append(ctx.signal.payload)
        if len(self.received) < len(INSTALMENTS):
            return ctx.wait()
        return ctx.finish(sorted(self.received))


class Sync(Flow):
    """Waits for a limit, and fails if another run is inside it."""

    number: int

    @step(limit=Limit(concurrency=1, name="crm"), retry=Retry(max_retries=0, then="fail"))
    def push(self, ctx):
        inside = Path(os.environ["BILLING_FOLDER"], "inside")
        inside.touch(exist_ok=False)
        time.sleep(0.02)
        inside.unlink()
        book(ctx, "push")
        return ctx.finish(self.number)


class Statement(Flow):
    """Waits for children: flows, one of which waits for a signal, and a Celery task."""

    account: str

    @step
    def split(self, ctx):
        book(ctx, "split")
        children = [Refund(account=self.account), Sync(number=1), Sync(number=2), app.signature("billing.add", (1, 2))]
        return ctx.spawn(children, limit=3)

    @step
    def join(self, ctx):
        book(ctx, "join")
        return ctx.finish(list(ctx.results))


def add(a, b):
    return a + b


def build(broker=None, database=None):
    flows = Orchestrator(Celery("billing", broker=broker, set_as_current=False), database)
    flows.app.task(name="billing.add", shared=False)(add)
    for flow in (Refund, Invoice, Sync, Statement):
        flows.register(flow)
    return flows


def start_runs(flows, account):
    flows.start_many([Statement(account=account), Invoice(account=account), Invoice(account=account)])


def pay(flows, account):
    for instalment in INSTALMENTS:
        flows.publish("paid", instalment, key=account, dedupe=instalment)


def answer(flows, prefix):
    """Approve and pay what waits, whoever started it, for the accounts with this prefix."""
    waiting = [run for run in flows.runs(status="waiting", limit=None) if run.waiting_for]
    waiting = [run for run in waiting if run.state["account"].startswith(prefix)]
    for run in waiting:
        if run.flow == "Refund":
            with suppress(StaleSignal):
                flows.signal(run.id, "approve", "yes", dedupe="click")
    invoices = Counter(run.state["account"] for run in waiting if run.flow == "Invoice")
    for account, count in invoices.items():
        if count == 2:
            pay(flows, account)


def serve(stop):
    print(f"The {VERSION} caller is ready", flush=True)
    while not stop.exists():
        answer(flows, "busy")
        if len(flows.runs(status=["ready", "running"], limit=4)) < 4:
            start_runs(flows, f"busy-{uuid4()}")
            prompt = f"prompt-{uuid4()}"
            flows.start(Invoice(account=prompt))
            pay(flows, prompt)
        time.sleep(0.1)


if "BILLING_FOLDER" in os.environ:
    flows = build()
    app = flows.app

if __name__ == "__main__":
    serve(Path(sys.argv[1]))
