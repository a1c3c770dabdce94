"""What the step task does with one message: claim, attempt, checkpoint, dispatch."""

from __future__ import annotations

import contextlib
import secrets
import time
from functools import partial

from orchestrator.authoring.definition import Definition
from orchestrator.machine import inputs
from orchestrator.machine.missing_code import missing_code
from orchestrator.machine.next_action import Bookkeeping, next_action
from orchestrator.runtime import delivery, publishing
from orchestrator.runtime.engine import Engine, log
from orchestrator.runtime.outages import retry_during_outage
from orchestrator.worker import bookkeeping, masking
from orchestrator.worker.attempt import Attempt
from orchestrator.worker.checkpoint import Checkpoint
from orchestrator.worker.handoff import may_go_on
from orchestrator_stores.db.outages import refuses_writes
from orchestrator_stores.enums import Status
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.runs import checkpoints
from orchestrator_tasks.step_task import Outcome, ReceivedStep


def execute(engine: Engine, received: ReceivedStep) -> Outcome:
    return _Execution(engine, received).run()


class _Execution:
    def __init__(self, engine: Engine, received: ReceivedStep) -> None:
        self.engine, self.database, self.received = engine, engine.database, received
        self.began = self.step_began = time.monotonic()

    def run(self) -> Outcome:
        run = self._claim()
        if run is None:
            return Outcome("not due")
        while True:
            with self.engine.observers.attempt(run):
                transition, error = self._advance(run)
                if transition is None:
                    log.warning("Run %s was taken over or cancelled during %s; its result is dropped", run.id, run.step)
                    return Outcome("taken over")
                delivery.dispatch(self.engine, transition, in_worker=True)
            if transition.run.status is not Status.RUNNING:
                return _outcome(transition, error)
            run, self.step_began = transition.run.copy(), time.monotonic()

    def _claim(self) -> RunRow | None:
        received, number = self.received, secrets.randbits(62)
        try:
            run = checkpoints.claim(
                self.database,
                received.run_id,
                received.fence,
                received.worker,
                received.task_id,
                number,
                received.timeout,
            )
            if run is not None:
                return run
            run = checkpoints.read_whole(self.database, self.received.run_id)
        except DatabaseUnavailable as error:
            log.warning("%s. Waiting for it.", error)
            if refuses_writes(error):
                time.sleep(1)  # it still answers reads, so the message would come straight back
            run = self._read_after_outage()
            self.began = self.step_began = time.monotonic()
            if run and (run.status, run.fence, run.claim) == (Status.RUNNING, received.fence, number):
                return run  # the claim landed, and only its answer was lost
        if run and run.fence == received.fence and (run.resend_at or run.send_at):
            # It came early, or spent its time limit waiting for the database.
            publishing.send(self.engine, [run], in_worker=True)
        return None

    def _read_after_outage(self) -> RunRow | None:
        """Gives up after a while, for the worker's other tasks. The message is then lost, which a sweeper mends."""
        while time.monotonic() - self.began < self.engine.settings.lease and not self.received.stopping():
            with contextlib.suppress(DatabaseUnavailable):
                return checkpoints.read_whole(self.database, self.received.run_id)
            time.sleep(0.5)
        return None

    def _advance(self, run: RunRow) -> tuple[Transition | None, BaseException | None]:
        """Take the run's next action and commit it. Also returns the error that Celery should show, if any."""
        engine = self.engine
        definition = retry_during_outage(lambda: engine.registry.find(run))
        if missing := missing_code(definition, run):
            return Checkpoint(engine, None, missing).commit(run), None
        assert definition is not None
        spec = definition.find(run.step)
        action = next_action(run, spec, run.claimed_at or self.database.estimate())
        if isinstance(action, Bookkeeping):
            report = retry_during_outage(lambda: bookkeeping.perform(action, self.database, run, definition))
            error = bookkeeping.timeout_of(run) if action is Bookkeeping.REPORT_TIMEOUT else None
            return Checkpoint(engine, definition, report).commit(run), error
        assert spec is not None
        goes_on = partial(self._goes_on, definition)
        with contextlib.closing(engine.integration.step_transaction(self.database, run, spec)) as transaction:
            attempt = Attempt(engine, run, definition, spec, action, transaction, self.step_began)
            report = masking.perform(attempt)
            if isinstance(report, inputs.Returned | inputs.HookDone | inputs.Raised):
                engine.environment.before_checkpoint()
            if attempt.output and transaction.used:
                return Checkpoint(engine, definition, report, attempt.output, transaction, goes_on).commit(run), None
        return Checkpoint(engine, definition, report, attempt.output, None, goes_on).commit(run), attempt.error

    def _goes_on(self, definition: Definition, transition: Transition) -> bool:
        return may_go_on(transition, definition, time.monotonic() - self.began) and not self.received.stopping()


def _outcome(transition: Transition, error: BaseException | None) -> Outcome:
    run, before = transition.run, transition.before
    summary = run.status.value
    if transition.history:
        summary = transition.history[0].error or str(transition.history[0].outcome)
    retries = run.status is Status.READY and (run.visit, run.attempt) == (before.visit, before.attempt + 1)
    wait = (run.due_at - run.updated_at).total_seconds() if retries and run.due_at else None
    return Outcome(summary, error, wait)
