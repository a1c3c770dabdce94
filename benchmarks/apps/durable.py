"""The flows under test, with the library's default settings."""

import os
import random
import time
import types
from datetime import timedelta

from celery import Celery

from benchmarks.apps.stamps import Stamps
from orchestrator import Flow, Orchestrator, Signal, on, step


def _straight(name, steps, **options):
    def work(number):
        def body(self, ctx):
            if self.io:
                time.sleep(self.io)

        body.__name__ = f"step{number}"
        return step(body)

    body = {"__module__": __name__, "__annotations__": {"io": float}, **{f"step{n}": work(n) for n in range(steps)}}
    return types.new_class(name, (Flow,), options, lambda namespace: namespace.update(body))


def build(broker, database):
    flows, stamps = Orchestrator(Celery("durable", broker=broker, set_as_current=False), database), Stamps(broker)
    for steps in (1, 10, 20):
        flows.register(_straight(f"default{steps}", steps))
        flows.register(_straight(f"brokered{steps}", steps, express=False))

    @flows.listen
    def stamp_ending(event):
        if event.kind == "run_ended" and event.status == "finished" and event.flow not in ("Child", "celery.task"):
            stamps.stamp()

    @flows.app.task(name="work", shared=False, ignore_result=True)
    def work(stamp=False):
        if stamp:
            stamps.stamp("plain")

    @flows.register
    class Child(Flow):
        @step
        def work(self, ctx):
            pass

    @flows.register
    class Fan(Flow):
        size: int
        tasks: bool = False

        @step
        def spawn(self, ctx):
            return ctx.spawn(work.s() if self.tasks else Child() for _ in range(self.size))

        @step
        def join(self, ctx):
            return ctx.finish(len(ctx.results))

    @flows.register
    class Gate(Flow):
        @step(wait_for=Signal("open", queue=True), deadline=timedelta(days=30))
        def wait(self, ctx):
            stamps.stamp()
            return ctx.wait()

    @flows.register
    class Desk(Flow):
        @step(delay=timedelta(days=30))
        def sleep(self, ctx):
            pass

        @on("question")
        def answer(self, ctx):
            ctx.reply(ctx.signal.payload)

    @flows.register
    class Talk(Flow):
        items: int
        pause: float = 0

        @step
        def talk(self, ctx):
            began = time.monotonic()
            for _ in range(self.items):
                if self.pause:
                    time.sleep(
                        random.uniform(0.1, 1) * self.pause
                    )  # orchestrator: ignore[ORC001] stands in for real work
                ctx.emit(time.monotonic())
            return ctx.finish(time.monotonic() - began)

    @flows.register
    class Loop(Flow):
        left: int

        @step
        def turn(self, ctx):
            self.left -= 1
            if self.left:
                return ctx.repeat()
            stamps.stamp()

        @step(wait_for=Signal("again", queue=True), deadline=timedelta(days=1))
        def rest(self, ctx):
            self.left = ctx.signal.payload
            return ctx.goto("turn")

    return flows


if "BENCHMARK_WORKER" in os.environ:
    app = build(os.environ["CELERY_BROKER_URL"], os.environ["ORCHESTRATOR_DATABASE"]).app
