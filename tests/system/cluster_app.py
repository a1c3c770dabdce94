"""The application that this folder's real workers run. Steps note what they do in a file that the test reads."""

import json
import logging
import os
import time
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

from celery import Celery, current_app, current_task, signals
from celery.exceptions import SoftTimeLimitExceeded

from orchestrator import Flow, Limit, Orchestrator, Redacted, step

FOLDER = Path(os.environ.get("FEATURES_FOLDER", "."))


def note(ctx, what, **details):
    where = {"worker": current_task.request.hostname, "pid": os.getpid(), "at": time.time()}
    with (FOLDER / "notes").open("a") as notes:
        notes.write(json.dumps({"run": ctx.run_id, "what": what, **where, **details}) + "\n")


def wait_for_gate(name):
    while not (FOLDER / name).exists():
        time.sleep(0.02)


class Square(Flow):
    n: int

    @step
    def square(self, ctx):
        return ctx.finish(self.n**2)


class Fan(Flow):
    """Spawns `width` children, `stages` times over."""

    width: int
    stages: int = 1
    limit: int | None = None

    @step
    def fan(self, ctx):
        return ctx.spawn((Square(n=n) for n in range(self.width)), limit=self.limit)

    @step
    def join(self, ctx):
        note(ctx, "join", right=ctx.results == [n**2 for n in range(self.width)])
        self.stages -= 1
        return ctx.goto("fan") if self.stages else ctx.finish(len(ctx.results))


class Branch(Flow):
    """A list spawns its items, a number takes that many seconds, and "fail" fails."""

    shape: list | float | str

    @step(delay=lambda flow: flow.shape if isinstance(flow.shape, float) else 0)
    def grow(self, ctx):
        if isinstance(self.shape, list):
            return ctx.spawn(Branch(shape=item) for item in self.shape)
        return ctx.fail("rotten") if self.shape == "fail" else None


class Tasks(Flow):
    @step
    def fan(self, ctx):
        names = ("flaky", "tidy", "endless", "routed")
        return ctx.spawn([current_app.signature(name) for name in names], on_error="collect")

    @step
    def join(self, ctx):
        return ctx.finish(ctx.results)


class Payout(Flow):
    """Spawns one task with its redacted field."""

    task: str
    iban: Annotated[str, Redacted]

    @step
    def pay(self, ctx):
        return ctx.spawn([current_app.signature(self.task, [self.iban]).set(headers={"bank": "b1"})])

    @step
    def report(self, ctx):
        logging.getLogger("shop").warning("Paid %s", ctx.results[0])
        return ctx.finish(ctx.results[0])


def note_of_task(task, what):
    note(SimpleNamespace(run_id=task.request.root_id), what)


def note_failure(sender, **_):
    with (FOLDER / "failures").open("a") as failures:
        failures.write(f"{sender.name} {sender.request.root_id}\n")


class Trip(Flow):
    @step
    def flight(self, ctx): ...

    @step
    def hotel(self, ctx): ...

    @step
    def car(self, ctx):
        return ctx.fail("none left")

    @flight.compensate
    @hotel.compensate
    @car.compensate
    def undo(self, ctx):
        note(ctx, ctx.undoing.step, key=ctx.idempotency_key)
        if ctx.undoing.step == "hotel" and ctx.attempt == 1:
            wait_for_gate("never")


class Crowded(Flow):
    @step(limit=Limit(concurrency=3))
    def work(self, ctx):
        note(ctx, "in")
        wait_for_gate("crowded")
        time.sleep(0.03)
        note(ctx, "out")


class Paced(Flow):
    @step(limit=Limit(concurrency=3, rate="10/s"))
    def call(self, ctx):
        note(ctx, "call")


class Alone(Flow):
    hangs: bool = False

    @step(limit=Limit(concurrency=1))
    def work(self, ctx):
        note(ctx, "work")
        if self.hangs and ctx.attempt == 1:
            wait_for_gate("never")


class Fragile(Flow):
    @step
    def work(self, ctx):
        (FOLDER / "fixed").stat()
        note(ctx, "work")


class Report(Flow):
    @step
    def write(self, ctx): ...


def build(broker, database):
    app = Celery("features", broker=broker, set_as_current=False)
    flows = Orchestrator(app, database, lease=6, heartbeat=1)
    for flow in (Square, Fan, Branch, Tasks, Payout, Trip, Crowded, Paced, Alone, Fragile, Report):
        flows.register(flow)

    @app.task(name="flaky", bind=True, shared=False, autoretry_for=(ConnectionError,), default_retry_delay=0.2)
    def flaky(self):
        if self.request.retries < 2:
            raise ConnectionError
        return self.request.retries

    @app.task(name="tidy", shared=False, soft_time_limit=2)
    def tidy():
        try:
            wait_for_gate("never")
        except SoftTimeLimitExceeded:
            return "cleaned up"

    @app.task(name="endless", shared=False, time_limit=1)
    def endless():
        wait_for_gate("never")

    @app.task(name="routed", bind=True, shared=False, queue="reports")
    def routed(self):
        return self.request.hostname

    @app.task(name="bounce", shared=False)
    def bounce(iban):
        print("Wiring to", iban)
        raise OSError(f"{iban} is closed")

    @app.task(name="hesitate", bind=True, shared=False)
    def hesitate(self, iban):
        note_of_task(self, "hesitate")
        if not self.request.retries:
            self.retry(countdown=0.1, throw=False)
        return f"{iban} at {self.request.bank}, try {self.request.retries + 1}"

    @app.task(name="delegate", bind=True, shared=False)
    def delegate(self, iban):
        note_of_task(self, "delegate")
        return self.replace(hesitate.s(iban))

    return flows


def follow_the_clock_file(flows):
    """Each worker takes the time from a file that the test moves."""
    flows.engine.database.clock = lambda: datetime.fromisoformat((FOLDER / "clock").read_text())
    for at in ("01:30", "02:30", "16:00"):
        cron = f"{at[3:]} {at[:2]} * * *"
        flows.schedule(Report, name=at, cron=cron, timezone="America/New_York", overlap="allow")
    flows.schedule(Report, name="monthly", cron="@monthly", timezone="America/New_York", catch_up=True)


if "FEATURES_FOLDER" in os.environ:
    flows = build(os.environ["CELERY_BROKER_URL"], os.environ["ORCHESTRATOR_DATABASE"])
    app = flows.app
    signals.task_failure.connect(note_failure)
    if (FOLDER / "clock").exists():
        follow_the_clock_file(flows)
