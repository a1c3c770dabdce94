"""What the step task does with one message: claim, attempt, checkpoint, dispatch."""

from __future__ import annotations

import contextlib
import secrets
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from orchestrator.authoring.definition import Definition
from orchestrator.machine import inputs, position
from orchestrator.machine.missing_code import missing_code
from orchestrator.machine.next_action import Bookkeeping, next_action
from orchestrator.runtime import delivery, publishing
from orchestrator.runtime.engine import Engine, log
from orchestrator.runtime.outages import retry_during_outage
from orchestrator.worker import bookkeeping, masking
from orchestrator.worker.attempt import Attempt
from orchestrator.worker.checkpoint import Checkpoint
from orchestrator.worker.handoff import HandOff
from orchestrator_stores.application.sessions import StepTransaction
from orchestrator_stores.db.outages import refuses_writes
from orchestrator_stores.enums import Phase, Status
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.messages import events
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.runs import checkpoints, claims
from orchestrator_tasks.step_task import HandedOff, Outcome, ReceivedStep


def execute(engine: Engine, received: ReceivedStep) -> Outcome:
    return _Execution(engine, received).run()


class _Advanced(NamedTuple):
    transition: Transition | None  # None if the attempt was taken over
    error: BaseException | None  # for Celery to show
    claimed: RunRow | None  # another run, whose turn it is


class _Execution:
    def __init__(self, engine: Engine, received: ReceivedStep) -> None:
        self.engine, self.database, self.received = engine, engine.database, received
        self.claimant = claims.Claimant(received.worker, received.task_id, secrets.randbits(62), received.timeout)
        self.handoff = HandOff(engine, received, self.claimant)
        self.step_began = self.handoff.began
        self.untold_parent: str | None = None  # it has yet to be told of children that have ended

    def run(self) -> Outcome:
        run = self._claim()
        return self._perform(run) if run else Outcome("not due")

    def _perform_next(self, run: RunRow) -> Outcome:
        self.step_began = time.monotonic()
        return self._perform(run)

    def _perform(self, run: RunRow) -> Outcome:
        """One attempt, which is one Celery task. Its outcome names the next, if the checkpoint has claimed one."""
        with self.engine.observers.attempt(run):
            transition, error, following = self._advance(run)
            if transition is None:
                log.warning("Run %s was taken over or cancelled during %s; its result is dropped", run.id, run.step)
                self._tell_parent()
                return Outcome("taken over")
            if transition.run.status is Status.RUNNING:
                following = transition.run.copy()
            elif following:
                self.engine.environment.windows.note_turn(following)
            self._dispatch(transition, following)
        outcome = _outcome(transition, error)
        if following is None:
            return outcome
        message = publishing.message_for(following, following.updated_at)
        task = HandedOff(following.celery_task_id or "", message, partial(self._perform_next, following))
        return replace(outcome, following=task)

    def _dispatch(self, transition: Transition, following: RunRow | None) -> None:
        run = transition.run
        # A parent cannot go on before its last child has ended, so one delivery serves all that end in a row here.
        next_is_sibling = following is not None and run.parent_id is not None and following.parent_id == run.parent_id
        races = run.options.branch is not None and run.options.branch.races
        waits = next_is_sibling and run.status is Status.FINISHED and len(transition.messages) == 1 and not races
        delivery.dispatch(self.engine, transition, in_worker=True, delivers=not waits)
        if waits:
            self.untold_parent = run.parent_id
        elif run.status.ended and run.parent_id == self.untold_parent:
            self.untold_parent = None
        elif not next_is_sibling:
            self._tell_parent()
        replaced = run.resend_at and (run.queue, run.due_at) == (transition.before.queue, run.updated_at)
        if following is None and self.handoff.has_backlog and not (replaced or run.backlog):
            publishing.refill(self.engine, transition.before, in_worker=True)

    def _tell_parent(self) -> None:
        parent, self.untold_parent = self.untold_parent, None
        if parent:
            delivery.deliver(self.engine, [parent], in_worker=True)

    def _claim(self) -> RunRow | None:
        received, number = self.received, self.claimant.number
        try:
            run, self.handoff.has_backlog = claims.claim(self.database, received.run_id, received.fence, self.claimant)
            if run is not None:
                return run
            run = checkpoints.read_whole(self.database, self.received.run_id)
        except DatabaseUnavailable as error:
            log.warning("%s. Waiting for it.", error)
            if refuses_writes(error):
                time.sleep(1)  # it still answers reads, so the message would come straight back
            run = self._read_after_outage()
            self.handoff.began = self.step_began = time.monotonic()
            if run and (run.status, run.fence, run.claim) == (Status.RUNNING, received.fence, number):
                return run  # the claim landed, and only its answer was lost
        if run and run.fence == received.fence and (run.resend_at or run.send_at):
            # It came early, or spent its time limit waiting for the database.
            publishing.send(self.engine, [run], in_worker=True)
        return None

    def _read_after_outage(self) -> RunRow | None:
        """Gives up after a while, for the worker's other tasks. The message is then lost, which a sweeper mends."""
        while time.monotonic() - self.handoff.began < self.engine.settings.lease and not self.received.stopping():
            with contextlib.suppress(DatabaseUnavailable):
                return checkpoints.read_whole(self.database, self.received.run_id)
            time.sleep(0.5)
        return None

    def _advance(self, run: RunRow) -> _Advanced:
        """Take the run's next action and commit it."""
        engine = self.engine
        definition = retry_during_outage(lambda: engine.registry.find(run))
        if missing := missing_code(definition, run):
            return self._commit(run, None, None, missing)
        assert definition is not None
        spec, work = definition.find(run.step), definition.work_of(run)
        action = next_action(run, work, run.claimed_at or self.database.estimate())
        may_yield = run.phase is Phase.LEAVE or not isinstance(action, Bookkeeping)
        if may_yield and retry_during_outage(lambda: self._handler_goes_first(run, definition)):
            return self._commit(run, None, definition, inputs.Yielded())
        if isinstance(action, Bookkeeping):
            report = retry_during_outage(lambda: bookkeeping.perform(action, self.database, run, definition))
            error = bookkeeping.timeout_of(run) if action is Bookkeeping.REPORT_TIMEOUT else None
            return self._commit(run, error, definition, report)
        assert spec is not None and work is not None
        with contextlib.closing(engine.integration.step_transaction(self.database, run, work)) as transaction:
            attempt = Attempt(engine, run, definition, spec, action, transaction, self.step_began)
            report = masking.perform(attempt)
            if isinstance(report, inputs.Returned | inputs.HookDone | inputs.Raised | inputs.Refused):
                engine.environment.before_checkpoint()
            if attempt.output and transaction.used:
                return self._commit(run, None, definition, report, attempt.output, transaction)
        return self._commit(run, attempt.error, definition, report, attempt.output)

    def _handler_goes_first(self, run: RunRow, definition: Definition) -> bool:
        """Asked after the claim, so that no step begins once a handler's message is committed, delivered or not."""
        if not (definition.handlers or run.wait.handled) or not position.may_be_interrupted(run):
            return False
        if position.handler_is_due(run, definition):
            return True
        if not events.has_news(self.database, run):
            return False
        delivery.collect(self.engine, run)
        with self.database.connect() as connection:
            fresh = checkpoints.read(connection, run.id)
        return fresh is None or fresh.fence != run.fence or position.handler_is_due(fresh, definition)

    def _commit(
        self,
        run: RunRow,
        error: BaseException | None,
        definition: Definition | None,
        report: inputs.AttemptReport,
        output: inputs.AttemptOutput | None = None,
        transaction: StepTransaction | None = None,
    ) -> _Advanced:
        checkpoint = Checkpoint(self.engine, self.handoff, definition, report, output, transaction)
        return _Advanced(checkpoint.commit(run), error, checkpoint.claimed)


def _outcome(transition: Transition, error: BaseException | None) -> Outcome:
    run, before = transition.run, transition.before
    summary = run.status.value
    if transition.history:
        summary = transition.history[0].error or str(transition.history[0].outcome)
    retries = run.status is Status.READY and (run.visit, run.attempt) == (before.visit, before.attempt + 1)
    wait = (run.due_at - run.updated_at).total_seconds() if retries and run.due_at else None
    return Outcome(summary, error, wait)
