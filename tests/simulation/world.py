"""The real engine on a real database, with a broker, a clock and processes that the dice control."""

import collections
import contextlib
import itertools
import logging
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest import mock
from uuid import UUID

import sqlalchemy as sa
from celery import Celery

from orchestrator import Orchestrator
from orchestrator.runtime.observers import Observer
from orchestrator.runtime.windows import Windows
from orchestrator.testing.environment import Manual
from orchestrator.worker.executor import execute
from orchestrator_stores import workers
from orchestrator_stores.db import schema
from orchestrator_stores.db.database import Database
from orchestrator_stores.db.direct import first_row
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_tasks.messages import StepMessage
from orchestrator_tasks.step_task import ReceivedStep, SoftTimeLimitExceeded
from tests.simulation.audit import Audit
from tests.simulation.chance import CALM
from tests.simulation.conduct import Conduct, ledger
from tests.simulation.processes import Process, Processes
from tests.simulation.shapes import flow_classes
from tests.simulation.tables import Tables

EPOCH = datetime(2030, 1, 1, tzinfo=UTC)
WORKERS = ("w0", "w1", "w2")
# A checkpoint names only the columns that changed, so random flows need far more statements than the usual caches hold.
_KEPT_STATEMENTS = 5000


class Violation(AssertionError):
    """A broken promise."""

    def __init__(self, promise, text):
        super().__init__(f"[{promise}] {text}")
        self.promise = promise


@dataclass(eq=False)
class Envelope:
    due_at: datetime
    task_id: str
    message: StepMessage


class _FaultyDatabase(Database):
    world = None

    def first_row(self, statement, values):
        with self.connect() as connection:
            return first_row(connection, statement, values)

    @contextlib.contextmanager
    def connect(self):
        self.world.processes.point("before")
        with super().connect() as connection:
            yield connection
        self.world.processes.point("after")

    @contextlib.contextmanager
    def transaction(self):
        with super().transaction() as connection, self.world.processes.locking():
            yield connection
            self.world.processes.point("at the commit of")


class World(Observer, contextlib.ExitStack):
    """Lives through many schedules. `flows` has the code; `bare` is a console or an old worker, which has none."""

    def __init__(self, url):
        contextlib.ExitStack.__init__(self)
        self.reached = collections.Counter()
        self.sites = collections.defaultdict(collections.Counter)
        self.processes = Processes(self)
        self.conduct = Conduct(self)
        on_sqlite = url.startswith("sqlite")
        if on_sqlite:
            url = sa.make_url(url).update_query_dict({"cached_statements": str(_KEPT_STATEMENTS // 5)})
        self.database = _FaultyDatabase(url, clock=lambda: self.now, durable=not on_sqlite)
        self.database.world = self
        self.callback(self.database.close)
        self.database.migrate()
        self._compiled = {}
        self.database.engine.update_execution_options(compiled_cache=self._compiled)
        self.application = sa.create_engine(self.database.url)
        self.callback(self.application.dispose)
        if self.database.is_sqlite:
            sa.event.listen(self.application, "connect", lambda raw, _: raw.execute("PRAGMA synchronous = OFF"))
        ledger.create(self.application)
        self.tables = self.enter_context(contextlib.closing(Tables(self.database)))
        self.flows, self.bare = self._orchestrator(url), self._orchestrator(url)
        self.settings = self.flows.engine.settings
        try:
            self._replace_the_outside()
        except BaseException:
            self.close()  # or its patches would break every later test of this process
            raise

    def _orchestrator(self, url):
        flows = Orchestrator(Celery(set_as_current=False), url, unknown_code_patience=10)
        engine = flows.engine
        self.enter_context(engine.use(Manual(self), self.database))
        engine.observers.append(self)
        make = engine.integration.step_transaction
        engine.integration.step_transaction = lambda *arguments: self._faulty(make(*arguments))
        return flows

    def _faulty(self, transaction):
        processes, commit = self.processes, transaction.commit

        def faulty_commit():
            with processes.locking():
                processes.point("at the commit of")
            commit()
            processes.point("after")

        transaction.commit = faulty_commit
        processes.current.own_connection = lambda: transaction.connection
        return transaction

    def _replace_the_outside(self):
        time = SimpleNamespace(monotonic=lambda: self.now.timestamp(), sleep=lambda _: self.processes.give_way())
        for module in ("worker.attempt", "worker.checkpoint", "worker.executor", "worker.handoff", "runtime.outages"):
            self.enter_context(mock.patch(f"orchestrator.{module}.time", time))
        self.enter_context(mock.patch("orchestrator.validation.new_run_id", lambda: str(UUID(int=next(self.numbers)))))
        # A cache that goes by the real clock.
        self.enter_context(mock.patch("orchestrator.runtime.described_flows._TRUSTED_FOR", 0))
        # It reads the database once in a process, so a schedule would depend on those before it.
        self.enter_context(mock.patch("orchestrator.client.broadcasting._warn_of_unawaited", lambda *_: None))
        self.enter_context(mock.patch.object(logging.getLogger("orchestrator"), "disabled", True))

    def reset(self, shapes, dice):
        self.dice, self.mix, self.now = dice, CALM, EPOCH
        self.numbers = itertools.count(1)
        self.queue, self.frozen, self.trace = [], set(), []
        self.violation, self.starts, self.restarted = None, 0, False
        self.tables.empty([*schema.metadata.tables, ledger.name])
        if len(self._compiled) > _KEPT_STATEMENTS:
            self._compiled.clear()
        self.audit = Audit(self)
        window = dice.pick((1, 1, 2, 16))
        for flows in (self.flows, self.bare):
            flows.engine.environment.windows = Windows(smallest=window)
        classes = flow_classes(shapes, self.conduct)
        if getattr(self, "classes", None) is not classes:
            self.classes = classes
            self.flows.engine.registry.flows.clear()
            for cls in classes:
                self.flows.register(cls)
        self.plans = self.flows.engine.registry.flows

    def note(self, what, *details):
        """Count something that the schedule reached, and keep it for the trace."""
        self.reached[what] += 1
        self.tell(what, *details)

    def tell(self, *words):
        self.trace.append((self.now, self.processes.current, words))

    def violate(self, promise, text):
        """Raised between moves, since the engine would take it for a step's error."""
        self.tell("VIOLATION", promise, text)
        self.violation = self.violation or Violation(promise, text)

    def unclassified(self, error):
        if not isinstance(error, SoftTimeLimitExceeded):
            self.violate("engine", f"It met an error that it has no rule for: {error!r}")

    # The broker.

    def send(self, messages):
        for message in messages:
            self.processes.point("before the publish of", database=False)
            self.audit.published(message)
            if self.dice.chance(self.mix.bad_broker // 2):
                self.note("fault: message dropped", message.run_id, message.fence)
            else:
                due_at = self.now + timedelta(seconds=message.countdown)
                self.queue.append(Envelope(due_at, f"t{next(self.numbers)}", message))
            self.processes.point("after the publish of", database=False)
        return len(messages)

    send_promptly = send

    # The workers.

    def run_task(self, envelope, worker, flows):
        message = envelope.message

        def task():
            self.tell("takes", message.run_id, f"fence {message.fence}")
            try:
                outcome = execute(
                    flows.engine,
                    ReceivedStep(message.run_id, message.fence, envelope.task_id, worker, timeout=message.timeout),
                )
                while outcome.following:
                    same = outcome.following.message.run_id == message.run_id
                    self.note("task: handed off" if same else "task: took a turn", outcome.following.message.run_id)
                    outcome = outcome.following.perform()
            except SoftTimeLimitExceeded:
                return
            if outcome.summary in ("not due", "taken over"):
                self.note(f"task: {outcome.summary}")

        process = Process(f"{envelope.task_id}@{worker}", worker, envelope.task_id, bool(message.timeout))
        self.processes.spawn(process, task)

    def call(self, name, work):
        """Run a sweep or an application's call, either of which may fail in an outage."""

        def call():
            with contextlib.suppress(DatabaseUnavailable):
                work()

        self.processes.spawn(Process(f"{name}{next(self.numbers)}"), call)

    def pass_time(self, seconds):
        self.now += timedelta(seconds=seconds)
        self.heartbeat()

    def heartbeat(self):
        """Only the workers that hold a run renew their leases here, which saves time and changes no verdict."""
        holding = {row.worker for row in self.audit.rows.values() if row.status == "running"} - self.frozen
        for worker in sorted(holding):
            tasks = [process.task_id for process in self.processes.suspended if process.worker == worker]
            with self.database.connect() as connection:
                workers.renew(connection, workers.WorkerRow(worker, worker, self.now, self.now, workers.Report(tasks)))
