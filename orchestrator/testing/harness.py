"""The real engine and store, driven by hand: an in-memory queue, a manual clock, no threads."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import tempfile
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from orchestrator.durations import Duration, seconds
from orchestrator.errors import InvalidInput
from orchestrator.facade import Orchestrator
from orchestrator.maintenance import deployed_events, recovery
from orchestrator.maintenance.retention import delete_expired
from orchestrator.maintenance.scheduling import Scheduler
from orchestrator.runtime import delivery, publishing
from orchestrator.runtime.observers import Listening, RunEvent
from orchestrator.snapshots import Result, Run
from orchestrator.testing.environment import Manual
from orchestrator.worker.attempt import ProcessDeath
from orchestrator_stores import workers
from orchestrator_stores.db.connections import Target
from orchestrator_stores.enums import Status
from orchestrator_stores.errors import ConfigurationError
from orchestrator_stores.runs import due
from orchestrator_stores.workers import Report, WorkerRow
from orchestrator_tasks.messages import Probe, StepMessage
from orchestrator_tasks.time_limits import with_default_timeout
from orchestrator_tasks.tracing import run_here

_WORKER = "harness"


class Harness:
    """Stands in for the broker, the workers and the clock. It uses a temporary database unless given one.

    >>> with Harness(flows) as h:
    ...     run = flows.start(Checkout(order_id=1))
    ...     h.advance(timedelta(days=2))
    ...     assert flows.get(run.id).status == "finished"

    `events` records what a listener hears, and `errors` the exceptions that steps raised.
    """

    def __init__(
        self,
        flows: Orchestrator,
        database: Target | None = None,
        *,
        now: datetime | None = None,
        max_ticks: int = 50_000,
    ) -> None:
        if now is not None and now.utcoffset() is None:
            raise InvalidInput("now is a datetime without a time zone. Give it a tzinfo, such as UTC.")
        self.flows = flows
        self.now = (now or datetime.now(UTC)).astimezone(UTC)
        self.events: list[RunEvent] = []
        self.errors: list[BaseException] = []
        self._engine = flows.engine
        self._environment = Manual(self, self._drain_until)
        self._target = database
        self._max_ticks = max_ticks
        self._ticks = 0
        self._queue: list[tuple[datetime, int, StepMessage]] = []
        self._order = itertools.count()
        self._recover_at: datetime | None = None
        self._scheduler = Scheduler(self._engine)
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        engine = self._engine
        with contextlib.ExitStack() as stack:
            scratch = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/flows.db"
            database = stack.enter_context(engine.integration.testing(self._target, scratch, clock=lambda: self.now))
            observer = Listening(self.events.append)
            engine.observers.append(observer)
            stack.callback(engine.observers.remove, observer)
            stack.enter_context(engine.use(self._environment, database))
            self._scheduler.fire_due()
            recovery.resume_parked(engine, None, _WORKER)
            while deployed_events.wake_outdated(engine):
                pass
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def messages(self) -> list[StepMessage]:
        """What is in the queue, in the order that it will run."""
        return [message for _, _, message in self._queue]

    def tick(self) -> bool:
        """Run one due message. False if there was none."""
        if self._engine.integration.pending(self._engine.database):
            raise ConfigurationError(
                "A worker would not see what this atomic() block has started or sent. Move the harness after it."
            )
        if not self._has_due():
            self._sweep()
        if not self._has_due():
            return False
        self.deliver(self._queue.pop(0)[2])
        return True

    def drain(self) -> int:
        """Run all that is due now, and return how many messages that took."""
        self._ticks = 0
        self._drain()
        return self._ticks

    def advance(self, duration: Duration) -> None:
        """Move the clock forward, running what falls due at the time that it does."""
        until = self.now + timedelta(seconds=seconds(duration, "The duration"))
        self.drain()
        while self.now < until:
            self.now = min(self._next_time() or until, until)
            self._drain()
        if self._engine.settings.retention:
            delete_expired(self._engine)

    def jump(self, duration: Duration) -> None:
        """Move the clock forward and run nothing, as if every worker were down."""
        self.now += timedelta(seconds=seconds(duration, "The duration"))

    def speedrun(self, run_id: str | Run[Result]) -> Run[Result]:
        """Jump from timer to timer until the run ends, pauses or needs a signal, and return it.

        It stops at a wait even if that has a deadline; use `advance` to let one pass.
        """
        self.drain()
        while self._may_move(run := self.flows.get(run_id)) and (following := self._next_time()):
            self.now = following
            self._drain()
        return run

    def lose_messages(self) -> int:
        """Empty the queue, like a flushed broker. `flows.repair()` or a few seconds' `advance` recovers."""
        lost, self._queue = len(self._queue), []
        return lost

    def crash_next_step(self) -> None:
        """Kill the next step or hook after its code has run and before its checkpoint.

        Its run stays `running` until `flows.repair()`, or until the clock has moved by a lease.
        """
        self._environment.crashes_next_step = True

    def deliver(self, message: StepMessage) -> None:
        """Hand a message to a worker now, whether or not it is due or has been delivered before."""
        try:
            outcomes = run_here(self._engine.app, message, _WORKER)
        except ProcessDeath:
            self._recover_at = self.now + timedelta(seconds=self._engine.settings.lease)
            self._report(self.now + timedelta(microseconds=1))
        else:
            self.errors += [outcome.error for outcome in outcomes if outcome.error]

    def send(self, messages: Sequence[StepMessage | Probe]) -> int:
        for message in messages:
            if isinstance(message, StepMessage):
                message = with_default_timeout(self._engine.app, message)
                bisect.insort(
                    self._queue, (self.now + timedelta(seconds=message.countdown), next(self._order), message)
                )
        return len(messages)

    def send_promptly(self, messages: Sequence[StepMessage]) -> None:
        self.send(messages)

    def send_events(self, events: list[dict[str, Any]]) -> None:
        """There is no monitor."""

    def _report(self, listed_at: datetime) -> None:
        with self._engine.database.connect() as connection:
            workers.renew(connection, WorkerRow(_WORKER, _WORKER, self.now, listed_at, Report()))

    def _has_due(self) -> bool:
        return bool(self._queue) and self._queue[0][0] <= self.now

    def _drain_until(self, done: Callable[[], bool]) -> None:
        self._ticks = 0
        self._drain(done)

    def _drain(self, done: Callable[[], bool] = lambda: False) -> None:
        while self.tick() and not done():
            self._ticks += 1
            if self._ticks > self._max_ticks:
                raise AssertionError(
                    f"Still busy after {self._max_ticks:,} messages, so a flow may be looping. If not, raise max_ticks."
                )

    def _sweep(self) -> None:
        engine = self._engine
        if self._recover_at and self._recover_at <= self.now:
            self._recover_at = None
            for run, lost in recovery.attempts(engine):
                if lost and not recovery.take_over(engine, run, lost):
                    raise AssertionError(f"Run {run.id} is locked by an open transaction.")
                self._recover_at = self._recover_at if lost else self.now + timedelta(seconds=engine.settings.lease)
        while delivery.catch_up(engine, self.now) and not self._has_due():
            pass
        self._scheduler.fire_due()
        recovery.send_timers(engine)
        if not self._has_due():
            publishing.send(engine, recovery.reserve_overdue(engine, None, recovery.BATCH))

    def _next_time(self) -> datetime | None:
        with self._engine.database.connect() as connection:
            stored = due.next_time(connection, self.now)
        times = [
            stored,
            self._queue[0][0] if self._queue else None,
            self._recover_at,
            *self._scheduler.next_times(),
        ]
        return min((time for time in times if time and time > self.now), default=None)

    def _may_move(self, run: Run) -> bool:
        """Whether time alone, short of a deadline, will move the run."""
        if run.status is not Status.WAITING:
            return run.status in (Status.READY, Status.RUNNING)
        if run.children and run.children.ended < run.children.total:
            children = self.flows.runs(parent=run.id, status=["ready", "running", "waiting"], limit=None)
            return any(self._may_move(child) for child in children)
        # Otherwise it waits for a signal, or for its turn behind other runs.
        others = self.flows.runs(status=["ready", "running"], limit=None)
        return not run.waiting_for and any(other.schedule is None or other.schedule == run.schedule for other in others)
