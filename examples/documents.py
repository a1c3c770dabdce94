"""Reads an upload with the first of two providers to answer well, streams a summary, and waits for a reviewer.

`uvicorn examples.documents:api` serves it. It checks nobody's identity, so keep it on the loopback address.
"""

import json
import os
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from celery import Celery
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from orchestrator import (
    Flow,
    InvalidInput,
    InvalidTransition,
    Orchestrator,
    Rejected,
    Retry,
    RunNotFound,
    RunUpdate,
    Signal,
    StepContext,
    StepResult,
    step,
)

EMBEDDED = "CELERY_BROKER_URL" not in os.environ
DATABASE = os.environ.get("ORCHESTRATOR_DATABASE", "sqlite:///documents.db")
flows = Orchestrator(None if EMBEDDED else Celery("documents"), DATABASE)
app = flows.app

SECONDS = {"quick": 0.3, "thorough": 5}


class Job:
    """Stands in for a provider that reads scans. The quick one cannot read a smudge, `~`, and neither reads a `#`."""

    def __init__(self, provider: str, scan: str) -> None:
        self.ready_at = time.monotonic() + SECONDS[provider]
        self.text = scan.replace("~", "")
        self.confidence = 0.4 if "#" in scan or (provider == "quick" and "~" in scan) else 0.99

    def wait(self, seconds: float) -> bool:
        """Whether the answer has come within that time."""
        left = max(0, self.ready_at - time.monotonic())
        time.sleep(min(seconds, left))  # orchestrator: ignore[ORC001] stands in for real work
        return time.monotonic() >= self.ready_at

    def abort(self) -> None:
        self.text = ""


def summary_tokens(text: str) -> Iterator[str]:
    """Stands in for a language model. It gives the first sentence, word by word."""
    for token in re.findall(r"\s*\S+", text.split(". ")[0])[:50]:
        time.sleep(0.05)  # orchestrator: ignore[ORC001] stands in for real work
        yield token


class Verdict(BaseModel):
    summary: str = Field(min_length=1, max_length=1000)


VERDICT = Signal("verdict", Verdict)


@flows.register
class Read(Flow):
    provider: str
    scan: str

    @step(timeout=60, retry=Retry(max_retries=1, then="fail"))
    def read(self, ctx: StepContext) -> StepResult:
        job = Job(self.provider, self.scan)
        while not job.wait(0.1):
            if ctx.cancelled:
                job.abort()
                return ctx.cancel()
        if job.confidence < 0.9:
            return ctx.fail(f"The {self.provider} provider is unsure.")
        return ctx.finish(job.text)


@flows.register
class Document(Flow):
    scan: str
    provider: str = ""
    text: str = ""
    summary: str = ""

    @step
    def race(self, ctx: StepContext) -> StepResult:
        return ctx.spawn({name: Read(provider=name, scan=self.scan) for name in ("thorough", "quick")}, until=1)

    @step(timeout=120, retry=Retry(max_retries=3))
    def summarize(self, ctx: StepContext) -> None:
        [(self.provider, self.text)] = ctx.results.items()
        for token in summary_tokens(self.text):
            ctx.emit(token)
            self.summary += token

    @step(wait_for=VERDICT, deadline=timedelta(days=7))
    def review(self, ctx: StepContext) -> StepResult:
        summary = ctx.received(VERDICT).summary
        if unknown := set(re.findall(r"\d+", summary)) - set(re.findall(r"\d+", self.text)):
            raise Rejected(f"The document does not mention {', '.join(sorted(unknown))}.")
        ctx.reply({"edited": summary != self.summary})
        return ctx.finish(summary)


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    flows.migrate()
    with flows.worker() if EMBEDDED else nullcontext():
        yield


api = FastAPI(lifespan=lifespan)


@api.exception_handler(InvalidInput)
def bad_request(request: Request, error: InvalidInput) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status_code=400)


async def document_run(run_id: str) -> str:
    """The id in a route's path, if it is a Document's. Other flows' streams are not for these routes."""
    try:
        if (await flows.aget(run_id)).flow == "Document":
            return run_id
    except RunNotFound:
        pass
    raise HTTPException(404, "There is no such document.")


RunId = Annotated[str, Depends(document_run)]


class Upload(BaseModel):
    scan: str = Field(min_length=1, max_length=100_000)


@api.put("/documents/{name}", status_code=202)
async def upload(name: str, body: Upload) -> dict[str, str]:
    run = await flows.astart(Document(scan=body.scan), key=name, debounce=2, max_wait=30, on_duplicate="replace")
    return {"run": run.id}


@api.get("/runs/{run_id}/")
def page(run_id: RunId) -> FileResponse:
    return FileResponse(Path(__file__).with_suffix(".html"))


@api.get("/runs/{run_id}/tokens")
async def tokens(run_id: RunId, last_event_id: Annotated[str | None, Header()] = None) -> StreamingResponse:
    updates = flows.awatch(run_id, after=last_event_id)
    return StreamingResponse(events(updates), media_type="text/event-stream", headers={"Cache-Control": "no-store"})


async def events(updates: AsyncIterator[RunUpdate]) -> AsyncIterator[str]:
    async for update in updates:
        if update.kind == "emit":
            yield event(update, "token", update.value)
        elif update.kind == "retry":
            yield event(update, "drop", update.value["void"])
        elif update.kind == "ended":
            yield event(update, "done", update.value["status"])
        elif update.kind == "step" and update.step == "review":
            yield event(update, "done", "in review")
            return


def event(update: RunUpdate, name: str, value: Any) -> str:
    return f"id: {update.cursor}\nevent: {name}\ndata: {json.dumps(value)}\n\n"


@api.post("/runs/{run_id}/verdict")
async def judge(run_id: RunId, verdict: Verdict, idempotency_key: Annotated[str | None, Header()] = None) -> Any:
    try:
        return await flows.aask(run_id, VERDICT, verdict, timeout=10, dedupe=idempotency_key)
    except Rejected as rejection:
        raise HTTPException(422, str(rejection)) from None
    except InvalidTransition:
        raise HTTPException(409, "This document's review is over.") from None
    except TimeoutError:
        raise HTTPException(504, "The verdict is saved, and has no answer yet.") from None
