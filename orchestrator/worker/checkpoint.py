"""Commits what an attempt came to. It decides again as often as it must, and never runs the step again."""

from __future__ import annotations

import contextlib
import time
from functools import partial

import sqlalchemy as sa

from orchestrator.authoring.definition import Definition
from orchestrator.machine import inputs
from orchestrator.machine.decide import decide
from orchestrator.machine.next_action import pending_hook
from orchestrator.runtime.engine import Engine, log
from orchestrator.runtime.faults import error_info
from orchestrator.runtime.new_runs import arrival_of
from orchestrator.runtime.outages import retry_during_outage
from orchestrator.worker.handoff import HandOff
from orchestrator.worker.rollbacks import rolled_back
from orchestrator_stores.application.sessions import StepTransaction
from orchestrator_stores.db.outages import cause_of, is_disk_full, refuses_writes
from orchestrator_stores.enums import HookName
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.messages import events
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.runs import checkpoints, claims, due
from orchestrator_tasks.step_task import SoftTimeLimitExceeded

_REFUSALS = 10
_TRIES_KEPT = 10
_INTERRUPTIONS = (DatabaseUnavailable, sa.exc.SQLAlchemyError, SoftTimeLimitExceeded)


class Checkpoint:
    """`transaction` is the step's own, if it has written. `claimed` is another run that `commit` has claimed."""

    def __init__(
        self,
        engine: Engine,
        handoff: HandOff,
        definition: Definition | None,
        report: inputs.AttemptReport,
        output: inputs.AttemptOutput | None = None,
        transaction: StepTransaction | None = None,
    ) -> None:
        self._engine, self._database, self._definition = engine, engine.database, definition
        self._report, self._output, self._transaction, self._handoff = report, output, transaction, handoff
        self._turn: claims.Turn | None = None
        # These may have been committed, with only the answer lost.
        self._doubtful: list[tuple[Transition, claims.Turn | None]] = []
        self.claimed: RunRow | None = None
        self._failures = self._refusals = 0

    def commit(self, run: RunRow) -> Transition | None:
        """The transition that was committed, or None if the attempt has been taken over."""
        while True:
            transition = self._decide(run)
            self._engine.observers.checkpointing(transition)
            try:
                if self._write(transition):
                    self.claimed = self._turn.claimed if self._turn else None
                    return transition
            except _INTERRUPTIONS as error:
                self._doubtful.append((transition, self._turn))
                del self._doubtful[1:-_TRIES_KEPT]  # the first is the likeliest to have stalled
                self._after_failure(run, error)
            fresh = self._reread(run)
            if fresh is None:
                return None
            if fresh.fence != run.fence:
                # Only this task's own checkpoint leaves its id on the next fence.
                return self._find_landed(fresh) if fresh.task_id == run.task_id else None
            run = fresh

    def _find_landed(self, fresh: RunRow) -> Transition | None:
        """Any of the tries may be the one, since a commit that has stalled can land after the next has failed."""
        candidates = [
            (transition, turn)
            for transition, turn in self._doubtful
            if (transition.run.fence, transition.run.attempt_task_id) == (fresh.fence, fresh.attempt_task_id)
        ]
        if turns := [turn for _, turn in candidates if turn]:
            self.claimed = retry_during_outage(partial(claims.find_turn, self._database, turns))
        return candidates[-1][0] if candidates else None

    def _decide(self, run: RunRow) -> Transition:
        (now, lag), definition = self._database.estimate_with_lag(), self._definition
        decision = partial(decide, run, self._report, now, self._engine.rules, definition, self._output, lag=lag)
        transition = decision()
        if transition.run.wait.handlers_closed and not run.wait.handlers_closed and self._has_news(run):
            transition = decision(has_news=True)
        if self._output is None:
            definition = None
        if definition and (arrival := arrival_of(transition.run, definition, now, lag)):
            transition = decision(arrival)
        self._turn = self._handoff.plan(transition, definition, now)
        return transition

    def _has_news(self, run: RunRow) -> bool:
        try:
            return events.has_news(self._database, run)
        except _INTERRUPTIONS:
            return True  # the next attempt asks again

    def _write(self, transition: Transition) -> bool:
        if self._transaction is None or self._transaction.connection is None:
            return checkpoints.commit(self._database, transition, self._turn)
        with self._database.reporting_outages():
            if not self._transaction.write(transition):
                return False
            self._transaction.commit()
        return True

    def _after_failure(self, run: RunRow, error: BaseException) -> None:
        self._failures += 1
        if self._transaction:
            # The step's writes died with the connection, so its checkpoint must never land alone.
            self._transaction.close()
            self._transaction = self._output = None
            self._report = rolled_back(error, getattr(self._report, "hook", HookName.OPEN))
        elif refuses_writes(error):
            self._explain_wait(run, error)
        elif self._output:
            self._refusals = self._refusals + 1 if self._takes_other_writes(run) else 0
            if self._refusals == _REFUSALS:
                reason = f"The database refuses this checkpoint: {error_info(error)}. Fix that and resume the run."
                self._output, self._report = None, inputs.NeedsOperator(reason, error_info(error), pending_hook(run))
        time.sleep(min(0.02 * self._failures**2, 0.5))

    def _explain_wait(self, run: RunRow, error: BaseException) -> None:
        """Say why a checkpoint has to wait. A full disk may still have room for that."""
        if self._failures == 1:
            log.warning("%s. Waiting for it.", error)
        if run.reason is None and is_disk_full(error):
            reason = f"{run.step} has ended, and its checkpoint waits for space in the database: {cause_of(error)}"
            with contextlib.suppress(*_INTERRUPTIONS):
                due.explain_attempt(self._database, run, reason)

    def _takes_other_writes(self, run: RunRow) -> bool:
        """Tells a checkpoint that is refused from a database that is away, busy, or read-only during a failover."""
        try:
            checkpoints.touch(self._database, run)
        except _INTERRUPTIONS:
            return False
        return True

    def _reread(self, run: RunRow) -> RunRow | None:
        while True:
            with contextlib.suppress(SoftTimeLimitExceeded):
                return retry_during_outage(lambda: checkpoints.read_whole(self._database, run.id))
