"""The application whose runs were recorded. It must stay valid for 0.1.0, and keep its flows' and steps' names."""

from collections import defaultdict
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

from celery import Celery
from pydantic import BaseModel
from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from orchestrator import Event, Flow, Limit, NonRetryable, Orchestrator, Redacted, Retry, Signal, step

HOUR = 3600
effects = defaultdict(list)


def effect(ctx, name):
    effects[ctx.run_id].append([name, ctx.idempotency_key])


class Base(DeclarativeBase):
    pass


class Parcel(Base):
    __tablename__ = "parcels"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    status: Mapped[str] = mapped_column(String(20))


class Address(BaseModel):
    city: str = "Zürich 東京 🚚"
    door_code: Annotated[str, Redacted] = "4711"


class Order(Flow):
    """Has every hook, so its runs pass through nearly every phase."""

    total: Decimal = Decimal("19.90")
    address: Address = Address()
    declined: bool = False
    rounds: int = 0

    @step(delay=lambda flow: 0)
    def reserve(self, ctx):
        effect(ctx, "reserve")
        ctx.record({"shelf": 7})

    @reserve.compensate
    def release(self, ctx):
        effect(ctx, f"release {ctx.undoing.completed} {ctx.undoing.idempotency_key}")

    @step(deadline=timedelta(days=30))
    def charge(self, ctx):
        effect(ctx, "charge")
        self.rounds += 1
        if self.declined:
            return ctx.fail("declined")
        if self.rounds == 1:
            return ctx.repeat()

    @charge.on_enter
    def open_till(self, ctx):
        effect(ctx, "on_enter")

    @charge.on_reset
    def clear_till(self, ctx):
        effect(ctx, "on_reset")

    @charge.on_exit
    def close_till(self, ctx):
        effect(ctx, "on_exit")

    def finalize(self, ctx):
        effect(ctx, f"finalize {ctx.ending.status}")


class Charge(Flow):
    """Raises in its first `errors` attempts, and polls `polls` times."""

    errors: int = 0
    polls: int = 0

    @step(retry=Retry(max_retries=1, delay=10), timeout=600)
    def charge(self, ctx):
        effect(ctx, "charge")
        if ctx.attempt <= self.errors:
            raise ConnectionError("the bank is down")
        if ctx.step_no < self.polls:
            ctx.step_no += 1
            ctx.progress(ctx.step_no, self.polls)
            return ctx.stay(600)

    @charge.on_resume
    def ask_the_bank(self, ctx):
        effect(ctx, "on_resume")

    @step
    def receipt(self, ctx):
        effect(ctx, "receipt")
        return ctx.finish(dict(ctx.context))


class Payout(Flow):
    @step(recovery="pause")
    def pay(self, ctx):
        effect(ctx, "pay")


class Export(Flow):
    """Fails unless it is a restart of a run that failed."""

    tried: bool = False

    @step
    def send(self, ctx):
        effect(ctx, "send")
        if not self.tried:
            self.tried = True
            return ctx.fail("the disk is full")


class Review(Flow):
    heard: list[str] = []
    mailer_down: bool = False

    @step(wait_for="approve", deadline=timedelta(days=30))
    def first(self, ctx):
        effect(ctx, "first")
        self.heard.append(ctx.signal.payload)

    @first.after(60)
    def remind(self, ctx):
        effect(ctx, "remind")
        if self.mailer_down and ctx.attempt == 1:
            raise ConnectionError("the mailer is down")

    @first.after(1800)
    def remind_again(self, ctx):
        effect(ctx, "remind again")

    @step(wait_for=Signal("comment", queue=True))
    def discuss(self, ctx):
        effect(ctx, "discuss")
        self.heard.append(ctx.signal.payload)
        if len(self.heard) < 3:
            return ctx.wait()


class Invoice(Flow):
    number: str
    heard: list[str] = []

    @step
    def issue(self, ctx):
        effect(ctx, "issue")

    @step(wait_for=Event("paid", key=lambda flow: flow.number), deadline=timedelta(days=30))
    def collect(self, ctx):
        effect(ctx, "collect")
        self.heard.append(ctx.signal.payload)


class Offer(Flow):
    @step(wait_for="accept", deadline=1800, on_deadline="expire")
    def await_answer(self, ctx): ...

    @step(branch=True)
    def expire(self, ctx):
        effect(ctx, "expire")
        return ctx.finish(f"expired at {ctx.now:%H:%M}")


class Sync(Flow):
    tenant: str

    @step(limit=Limit(concurrency=1, key=lambda flow: flow.tenant, name="crm"))
    def push(self, ctx):
        effect(ctx, "push")


class Text(Flow):
    @step(limit=Limit(rate="2/10m", name="sms"))
    def send(self, ctx):
        effect(ctx, "send")
        return ctx.finish(f"sent at {ctx.now:%H:%M}")


class Ship(Flow):
    @step
    def ship(self, ctx):
        effect(ctx, "ship")
        ctx.hero.status = "shipped"
        return ctx.finish(ctx.hero.id)


class Row(Flow):
    number: int

    @step(retry=Retry(max_retries=0))
    def load(self, ctx):
        effect(ctx, "load")
        if self.number == 13:
            return ctx.fail("unlucky")
        if self.number == 99 and ctx.attempt == 1:
            raise NonRetryable("a person must look")
        return ctx.finish(self.number * 2)


class Import(Flow):
    numbers: list[int]
    limit: int | None = None
    loaded: list[int | None] = []

    @step
    def rows(self, ctx):
        return ctx.spawn([Row(number=number) for number in self.numbers], limit=self.limit, on_error="collect")

    @step
    def tasks(self, ctx):
        self.loaded = [result.value for result in ctx.results]
        return ctx.spawn([add.s(1, 2), add.s(3, b=4).set(queue="sums"), paced.s("x"), paced.s("y"), shaky.s()])

    @step
    def report(self, ctx):
        effect(ctx, "report")
        return ctx.finish({"rows": self.loaded, "tasks": list(ctx.results)})


class Digest(Flow):
    @step
    def send(self, ctx):
        effect(ctx, "send")
        return ctx.finish(f"{ctx.scheduled_for:%d %H:%M}")


PACK = """
inputs:
  - {name: skus, type: list, required: true}
tasks:
  - {type: shop/weigh, sku: box, output: tare}
  - {type: map, list: "${skus}", limit: 1, iteratee: {type: shop/weigh, sku: "${item}"}, output: grams}
  - type: fork
    branches:
      - [{type: time/sleep, duration: 10m}, {type: core/var, value: rested}]
      - [{type: subflow, pipelineId: label, inputs: {text: fragile}}]
    output: forked
  - {type: celery/task, task: shop.add, args: [20, 22], output: sum}
  - {type: signal/wait, signal: approve, output: verdict}
finalize:
  - {type: shop/weigh, sku: trolley}
outputs:
  - {name: all, value: "${[tare, grams, forked, sum, verdict]}"}
"""
LABEL = """
inputs:
  - {name: text, type: string, default: daily}
tasks:
  - {type: text/uppercase, value: "${text}", output: label}
outputs:
  - {name: label, value: "${label}"}
"""

app = Celery("shop", broker="memory://", set_as_current=False)
flows = Orchestrator(app, "postgresql://localhost/replaced_by_the_harness")
for flow in (Order, Charge, Payout, Export, Review, Invoice, Offer, Sync, Text, Ship, Row, Import, Digest):
    flows.register(flow)
flows.schedule(Digest, every=timedelta(hours=5))
flows.handlers.enable_celery(allow=["shop.add"])


@flows.handler("shop/weigh")
def weigh(sku: str, ctx) -> int:
    effect(ctx, f"weigh {sku}")
    return 100 * len(sku)


@app.task(name="shop.add", shared=False)
def add(a, b):
    return a + b


@app.task(name="shop.paced", rate_limit="10/m", shared=False)
def paced(letter):
    return letter.upper()


@app.task(name="shop.shaky", bind=True, shared=False)
def shaky(self):
    if not self.request.retries:
        raise self.retry(countdown=30)
    return self.request.retries


def finish(harness):
    """Give every run what it waits for, once an hour, as its users and operators would. Returns what came of each."""
    harness.jump(60)
    flows.repair()
    for _ in range(6):
        harness.advance(HOUR)
        for run in flows.runs(status=["waiting", "paused"], limit=None):
            if run.status == "paused":
                flows.resume(run.id)
            elif "paid" in run.waiting_for:
                flows.publish("paid", "after the upgrade", key=run.state["number"])
            elif run.waiting_for:
                flows.signal(run.id, run.waiting_for[0], "after the upgrade")
    harness.drain()
    return {run.id: outcome(run) for run in flows.runs(limit=None)}


def outcome(run):
    result = run.result if run.status == "finished" else run.error_type
    return {"flow": run.flow, "status": str(run.status), "result": result, "effects": effects.get(run.id, [])}
