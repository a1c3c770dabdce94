"""An instrumented application for real workers. Each process appends its spans to the file in SPANS."""

import logging
import os
import signal
from pathlib import Path
from typing import Annotated

from celery import Celery
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from orchestrator import Flow, Orchestrator, Redacted, Retry, step
from orchestrator.contrib import prometheus, tracing

log = logging.getLogger("shop")


def build(broker, database, spans):
    class Lines:
        def write(self, line):
            with Path(spans).open("a") as file:
                file.write(line)

        def flush(self):
            pass

    app = Celery("shop", broker=broker, set_as_current=False)
    app.conf.worker_log_format = "%(levelname)s <%(flow)s %(step)s %(run_id)s> %(message)s"
    flows = Orchestrator(app, database, sweep_interval=0.2)
    provider = TracerProvider(shutdown_on_exit=False)
    exporter = ConsoleSpanExporter(out=Lines(), formatter=lambda span: span.to_json(indent=None) + "\n")
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracing.instrument(flows, provider)
    prometheus.instrument(flows)

    @flows.register
    class Parcel(Flow):
        @step
        async def pack(self, ctx):
            with provider.get_tracer("shop").start_as_current_span("weigh"):
                log.warning("packing")

    @flows.register
    class Order(Flow):
        @step
        def split(self, ctx):
            return ctx.spawn([Parcel(), Parcel()])

        @step(delay=0.05)
        def ship(self, ctx):
            pass

    @flows.register
    class Fatal(Flow):
        @step
        def die(self, ctx):
            if ctx.attempt == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    @flows.register
    class Payout(Flow):
        iban: Annotated[str, Redacted]

        @step(retry=Retry(max_retries=1, delay=0.01))
        def pay(self, ctx):
            print("printing", self.iban)
            raise ValueError(f"no account {self.iban}")

    return flows, provider.get_tracer("shop")


if "SPANS" in os.environ:
    app = build(os.environ["CELERY_BROKER_URL"], os.environ["ORCHESTRATOR_DATABASE"], os.environ["SPANS"])[0].app
