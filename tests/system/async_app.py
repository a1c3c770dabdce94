"""Async flows that share one client, for the tests on real workers. With STORE_DATABASE, it is a Django project."""

import asyncio
import os
from pathlib import Path

import httpx
import sqlalchemy as sa
from celery import Celery

from orchestrator import Flow, Orchestrator, Retry, step

client = httpx.AsyncClient(trust_env=False)


class Call(Flow, retry=Retry(max_retries=0)):
    url: str

    @step
    async def call(self, ctx):
        return ctx.finish((await client.get(self.url)).text)


class Gather(Flow, retry=Retry(max_retries=0, then="fail")):
    """One call raises. The other would act once the file `go` exists."""

    folder: str

    @step
    async def both(self, ctx):
        async def slow():
            while not Path(self.folder, "go").exists():
                await asyncio.sleep(0.01)
            Path(self.folder, "acted").touch()

        async def broken():
            raise ConnectionError

        await asyncio.gather(slow(), broken())


class Linger(Flow):
    """Lets the loop run long enough for anything that was left on it to act."""

    @step
    async def linger(self, ctx):
        await asyncio.sleep(0.1)


class Count(Flow, retry=Retry(max_retries=0)):
    """Holds a row's lock across an await, while other runs wait for that row."""

    @step
    async def count(self, ctx):
        ctx.session.execute(sa.text("UPDATE counter SET n = n + 1"))
        await asyncio.sleep(0.05)


def register(flows):
    for flow in (Call, Gather, Linger, Count):
        flows.register(flow)
    return flows


def build(broker=None, database=None):
    app = Celery("shop", broker=broker, set_as_current=False, fixups=[])
    return register(Orchestrator(app, database or os.environ.get("ORCHESTRATOR_DATABASE", "sqlite://")))


if "STORE_DATABASE" in os.environ:
    from store.celery import flows

    app = register(flows).app
else:
    app = build().app
