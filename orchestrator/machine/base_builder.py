"""What every transition has: the run's new status, its history and messages, and the fence that voids the old ones."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Any

from orchestrator.authoring.definition import Definition, StepSpec
from orchestrator.machine import children, position, routing
from orchestrator.machine.inputs import ErrorInfo
from orchestrator.machine.payloads import Payload, TicketRelease
from orchestrator_stores.engine_state import End
from orchestrator_stores.enums import HookName, InboxKind, Outcome, PausedFrom, Status
from orchestrator_stores.records import Entry, InboxMessage, RunRow, Transition


class BaseBuilder:
    """`definition` is None in a process without the run's code. It then leaves what needs code to a worker."""

    def __init__(self, run: RunRow, now: datetime, rules: routing.Rules, definition: Definition | None) -> None:
        self.run = run.copy()
        self.out = Transition(run, self.run)
        self.now = now
        self.lag = 0.0  # the most seconds by which `now` can be behind
        self.rules = rules
        self.definition = definition
        self.moved = False  # any message or attempt under the old fence is void
        self.arrival: datetime | None = None  # when the next step is due, if its own delay does not say
        self.cancelling: End | None = None  # a cancel that came during the attempt
        self.has_news = False  # messages that the row does not show have been committed for the run
        self.keeps_ticket = False
        self.wants_events = False  # more keyed events may be owed to the visit
        self.returns_events = False  # the run leaves copies of events unused

    @property
    def spec(self) -> StepSpec | None:
        return self.definition.find(self.run.step) if self.definition else None

    @property
    def step(self) -> StepSpec:
        """`spec`, for what only a worker that has the step's code can report."""
        spec = self.spec
        assert spec is not None
        return spec

    @property
    def work(self) -> StepSpec:
        """The handler that the run is at, or else `step`."""
        handler = self.definition.handler_of(self.run) if self.definition else None
        return handler or self.step

    def later(self, seconds: float, since: datetime | None = None) -> datetime:
        """Adds the clock's `lag`, where the caller gave one, so that the wait does not end early."""
        if seconds > 0:
            seconds += self.lag
        return (since or self.now) + timedelta(seconds=seconds)

    def record(self, kind: str, outcome: Outcome, **details: Any) -> None:
        self.out.history.append(Entry(self.run.id, kind, self.run.step, self.run.visit, outcome, self.now, **details))

    def record_attempt(
        self, outcome: Outcome, hook: HookName | None, error: ErrorInfo | None = None, **details: Any
    ) -> None:
        run = self.run
        if error:
            details.update(error=str(error), error_type=error.type, traceback=error.traceback)
        if hook is HookName.HANDLER and run.control.interrupted and not details.get("detail"):
            details["detail"] = run.control.interrupted.name
        details.update(tick=run.tick, attempt=run.attempt, worker=run.worker, task_id=run.celery_task_id)
        self.record("attempt", outcome, hook=hook, started_at=run.claimed_at, **details)

    def post(self, run_id: str, kind: InboxKind, payload: Payload | None = None) -> None:
        self.out.messages.append(InboxMessage(run_id, kind, payload=payload.text() if payload else "{}"))

    def notify(self, what: str) -> None:
        self.out.notices.append((what, self.run.step))

    def ready(self, at: datetime | None = None, reason: str | None = None) -> None:
        self._become(Status.READY, max(at or self.now, self.now), reason)

    def wait(self, until: datetime | None, reason: str) -> None:
        if (self.run.status, self.run.due_at) == (Status.WAITING, until):
            self.run.reason = reason
        else:
            self._become(Status.WAITING, until, reason)

    def pause_after_attempt(self, reason: str) -> None:
        """Resuming makes another attempt at once."""
        self._become(Status.PAUSED, None, reason)
        self.run.control.paused_from, self.keeps_ticket = PausedFrom.ATTEMPT, False

    def pause(self, reason: str, error_type: str | None = None) -> None:
        """Hold a ready or waiting run as it is. It no longer counts under the error of a retry that it waited for."""
        run, source = self.run, PausedFrom(self.run.status.value)
        self._become(Status.PAUSED, run.due_at, reason)
        run.control.paused_from, run.error_type, self.keeps_ticket = source, error_type, False

    def _become(self, status: Status, due_at: datetime | None, reason: str | None) -> None:
        run = self.run
        run.status, run.due_at, run.reason, run.control.paused_from = status, due_at, reason, None
        self.moved = True

    def wake(self) -> None:
        run = self.run
        if run.status is Status.WAITING:
            self.ready()
        elif run.status is Status.RUNNING:
            run.attempts.woken_while_running = True
        elif run.control.paused_from is PausedFrom.WAITING:
            run.control.paused_from, run.due_at = PausedFrom.READY, self.now

    def finish(self) -> Transition:
        """Raise the revision and the fence, route the next message, and add what others must be told."""
        run, before, spec = self.run, self.out.before, self.spec
        run.revision += 1
        run.updated_at = self.now
        if run.status is Status.PAUSED and before.status is not Status.PAUSED:
            self.notify("run_paused")
        if self.moved:
            run.fence += 1
            if self.definition and spec and not run.status.ended:
                routing.route(run, self.definition, spec, self.rules)
            routing.schedule_message(run, self.now, self.rules)
            if run.ticket and not self.keeps_ticket:
                self.post(run.id, InboxKind.RELEASE_TICKET, TicketRelease(ticket=run.ticket))
                run.ticket = None
        if self.returns_events or (self.wants_events and position.has_subscriptions(run)):
            self.post(run.id, InboxKind.SUBSCRIBED)
        if run.parent_id:
            update = children.update_for_parent(before, run)
            if update:
                self.post(run.parent_id, InboxKind.CHILD, update)
        return self.out
