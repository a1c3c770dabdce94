"""Starts each contender and gives it flows. Each takes a lab, a database's URL and slots, and is a context manager."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Client
from typing import NamedTuple

import celery
import psutil

from benchmarks.apps import durable, plain
from benchmarks.apps.stamps import Stamps
from benchmarks.lab import peers_python
from tests import rig

STEPS = 10
MB = 2**20


class Contender:
    """`pids` are those of the processes that run steps, without their children."""

    pids: list[int]
    largest_batch = 10**9

    def finish(self, flows, steps, io):
        """Start this many flows, one call each, and return the time at which the last one ended."""
        raise NotImplementedError

    def seconds(self, flows=1, steps=STEPS, io=0.0):
        began = time.monotonic()
        return self.finish(flows, steps, io) - began

    def lone_seconds(self):
        """From a start until its caller has the result."""
        return self.seconds()

    def warm(self, sizes, io=0.0):
        """Until connections are open and statements prepared."""
        self.seconds(min(max(sizes.batch // 4, 2), self.largest_batch), io=io)

    def rate(self, sizes, io=0.0, steps=STEPS):
        """Steps a second."""
        batch = min(sizes.batch * STEPS // steps, self.largest_batch)
        times = [self.seconds(batch, steps, io)]
        while sum(times) < sizes.seconds:
            times.append(self.seconds(batch, steps, io))
        return len(times) * batch * steps / sum(times)

    def processes(self):
        parents = [psutil.Process(pid) for pid in self.pids]
        return [*parents, *(child for parent in parents for child in parent.children())]


class OnCelery(Contender):
    """`start(steps, io)` starts one flow. `client` is the caller's Orchestrator or Celery application."""

    def __init__(self, worker, broker, client, start):
        self.pids, self.stamps, self.client, self.start = [worker.pid], Stamps(broker), client, start

    def finish(self, flows, steps, io):
        for _ in range(flows):
            self.start(steps, io)
        return self.stamps.last_of(flows)


class Ours(OnCelery):
    def lone_seconds(self):
        began = time.monotonic()
        self.client.result(self.start(STEPS, 0.0).id)
        seconds = time.monotonic() - began
        self.stamps.last_of()
        return seconds


def start_worker(module, broker, database, slots, kind="steps"):
    env = {"BENCHMARK_WORKER": kind, "CELERY_BROKER_URL": broker, "ORCHESTRATOR_DATABASE": database}
    return rig.Worker(module.__name__, concurrency=slots, log_level="WARNING", env=env)


@contextlib.contextmanager
def ours(lab, database, slots=2, mode="default"):
    broker = lab.broker()
    flows = durable.build(broker, database)

    def start(steps, io):
        return flows.start(f"{mode}{steps}", state={"io": io})

    with contextlib.closing(flows.engine.database):
        flows.migrate()
        with start_worker(durable, broker, database, slots) as worker:
            yield Ours(worker, broker, flows, start)


@contextlib.contextmanager
def chain(lab, database=None, slots=2, chords=False):
    broker = lab.broker()

    def start(steps, io):
        if steps == 1:
            app.tasks["work"].delay(io, True)
            return
        celery.chain([app.tasks["work"].si(io, n == steps - 1) for n in range(steps)], app=app).apply_async()

    kind = "chords" if chords else "steps"
    with plain.build(broker, chords) as app, start_worker(plain, broker, None, slots, kind) as worker:
        yield OnCelery(worker, broker, app, start)


class Peer(Contender):
    def __init__(self, pids, lines):
        self.pids, self._lines = pids, lines

    def finish(self, flows, steps, io):
        lines = self._lines[:flows]
        for number, line in enumerate(lines):
            line.send((len(range(number, flows, len(lines))), steps, io))
        return max(line.recv() for line in lines)


@contextlib.contextmanager
def _peer(module, *arguments, processes=1):
    with contextlib.ExitStack() as stack:
        folder, pids, lines = stack.enter_context(tempfile.TemporaryDirectory()), [], []
        for address in (f"{folder}/{number}" for number in range(processes)):
            command = [peers_python(), "-m", f"benchmarks.peers.{module}", address, *arguments]
            pids.append(stack.enter_context(rig.Process(command, ready_log="taking orders")).pid)
            lines.append(stack.enter_context(Client(address)))
        yield Peer(pids, lines)


def dbos(lab, database, slots=None, mode="in-process", processes=1):
    return _peer("on_dbos", database, mode, processes=processes)


@contextlib.contextmanager
def temporal(lab, database, slots=None):
    port = rig.free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port]
        command += ["--db-filename", f"{folder}/temporal.db"]
        command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
        with rig.Process(command, ready_log="Metrics:"), _peer("on_temporal", f"127.0.0.1:{port}") as peer:
            peer.largest_batch = 40  # which already saturates it
            yield peer


class Entry(NamedTuple):
    title: str
    open: Callable
    uses_postgres: bool = True


CONTENDERS = {
    "default": Entry("orchestrator, default", ours),
    "brokered": Entry("orchestrator, express=False", partial(ours, mode="brokered")),
    "chain": Entry("Celery chain, not durable", chain, uses_postgres=False),
    "dbos": Entry("DBOS, in process", dbos),
    "dbos-2": Entry("DBOS, in two processes", partial(dbos, processes=2)),
    "dbos-queue": Entry("DBOS, queue polled at 50 ms", partial(dbos, mode="queued")),
    "temporal": Entry("Temporal dev server, on SQLite", temporal, uses_postgres=False),
}
