"""An application that carries its tenant in a Celery header. Each step notes the tenant that it runs as."""

import contextlib
import os
from contextvars import ContextVar

from celery import Celery, current_task, signals

from orchestrator import Flow, Limit, Orchestrator, Retry, step
from tests.system.shop import wait_at

tenant = ContextVar("tenant", default=None)
scratch = ContextVar("scratch", default=None)


def put_tenant(headers, **_):
    if tenant.get():
        headers["tenant"] = tenant.get()


def take_tenant(task, **_):
    tenant.set(task.request.get("tenant"))


@contextlib.contextmanager
def handlers():
    signals.before_task_publish.connect(put_tenant)
    signals.task_prerun.connect(take_tenant)
    try:
        yield
    finally:
        signals.before_task_publish.disconnect(put_tenant)
        signals.task_prerun.disconnect(take_tenant)


@contextlib.contextmanager
def acting_as(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)


class Noting(Flow):
    seen: list[str | None] = []

    def note(self):
        assert (current_task.request.headers or {}).get("tenant") == tenant.get()
        self.seen.append(tenant.get())


class Plain(Noting):
    @step(retry=Retry(max_retries=0, then="fail"))
    def first(self, ctx):
        self.note()
        assert scratch.get() is None, "an earlier step's context variable is still set"
        scratch.set(ctx.run_id)
        tenant.set("set by a step")

    @step(retry=Retry(max_retries=1, delay=0.1, then="fail"))
    async def second(self, ctx):
        if ctx.attempt == 1:
            raise OSError("once")
        self.seen.append(tenant.get())


class Limited(Noting):
    gate: str = ""

    @step(limit=Limit(concurrency=1))
    def call(self, ctx):
        self.note()
        wait_at(self.gate)


class Approved(Noting):
    @step(wait_for="approval")
    def wait(self, ctx):
        self.note()


class Failing(Noting):
    @step
    def check(self, ctx):
        return ctx.fail("no")

    @step
    def mend(self, ctx):
        self.note()


class Child(Flow):
    @step
    def answer(self, ctx):
        return ctx.finish([tenant.get(), None])


class Parent(Noting):
    answers: list = []

    @step
    def split(self, ctx):
        tenant.set("set by a step")
        task = current_task.app.signature("whoami")
        own = [task.clone().set(headers=headers) for headers in ({"locale": "de"}, {"tenant": "lent"})]
        return ctx.spawn([Child(), task, *own], limit=1)

    @step
    def join(self, ctx):
        self.note()
        self.answers = list(ctx.results)


def build(broker=None, database=None):
    app = Celery("tenants", broker=broker, set_as_current=False)

    @app.task(name="whoami", bind=True, shared=False)
    def whoami(task):
        return [tenant.get(), (task.request.headers or {}).get("locale")]

    flows = Orchestrator(app, database, sweep_interval=0.25, resend_after=1)
    for flow in (Plain, Limited, Approved, Failing, Child, Parent):
        flows.register(flow)
    return flows


if "TENANTS_WORKER" in os.environ:
    signals.before_task_publish.connect(put_tenant)
    signals.task_prerun.connect(take_tenant)
    app = build().app
