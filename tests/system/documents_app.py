"""A flow that only the worker imports."""

from celery import Celery
from pydantic import BaseModel

from orchestrator import Flow, Orchestrator, Signal, step

app = Celery("documents")
flows = Orchestrator(app)


class Verdict(BaseModel):
    ok: bool


@flows.register
class Doc(Flow):
    title: str
    pages: int = 1

    @step(wait_for=Signal("approval", Verdict))
    def review(self, ctx):
        return ctx.finish({"title": self.title, "pages": self.pages, "ok": ctx.signal.payload.ok})


flows.schedule(lambda: Doc(title="Yearly"), name="yearly", cron="@yearly")
