"""What the step task does with one message: claim, attempt, checkpoint, dispatch."""

from __future__ import annotations

import contextlib
import secrets
import time

import sqlalchemy as sa

from orchestrator.authoring.definition import Definition
from orchestrator.errors import DatabaseUnavailable
from orchestrator.machine import inputs, position
from orchestrator.machine.decide import COMPLETED, claim_next_step, decide
from orchestrator.runtime import delivery
from orchestrator.runtime.engine import Engine, log
from orchestrator.runtime.faults import error_info
from orchestrator.runtime.new_runs import arrival_of
from orchestrator.runtime.registry import missing_code
from orchestrator.worker import masking
from orchestrator.worker.attempt import Attempt
from orchestrator.worker.rollbacks import rolled_back
from orchestrator_stores.application import schema_maps
from orchestrator_stores.application.sessions import StepTransaction
from orchestrator_stores.db.outages import cause_of, is_disk_full, refuses_writes
from orchestrator_stores.enums import Phase, Status
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.runs import checkpoints, due, queries
from orchestrator_stores.runs.rows import copy_run
from orchestrator_tasks.step_task import Outcome, ReceivedStep, SoftTimeLimitExceeded

_EXPRESS_FOR = 1.0
_REFUSALS = 10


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
            with contextlib.ExitStack() as observed:
                for observer in self.engine.observers:
                    try:
                        observed.enter_context(observer.attempt(run))
                    except Exception:
                        log.exception("An observer failed in attempt")
                transition, error = self._advance(run)
                if transition is None:
                    log.warning("Run %s was taken over or cancelled during %s; its result is dropped", run.id, run.step)
                    return Outcome("taken over")
                delivery.dispatch(self.engine, transition, in_worker=True)
            if transition.run.status is not Status.RUNNING:
                return _outcome(transition, error)
            run, self.step_began = copy_run(transition.run), time.monotonic()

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
            run = self._read()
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
            self.engine.send([run], in_worker=True)
        return None

    def _read(self) -> RunRow | None:
        with self.database.connect() as connection:
            return checkpoints.read(connection, self.received.run_id, state=True)

    def _read_after_outage(self) -> RunRow | None:
        """Gives up after a while, for the worker's other tasks. The message is then lost, which a sweeper mends."""
        while time.monotonic() - self.began < self.engine.settings.lease and not self.received.stopping():
            with contextlib.suppress(DatabaseUnavailable):
                return self._read()
            time.sleep(0.5)
        return None

    def _advance(self, run: RunRow) -> tuple[Transition | None, BaseException | None]:
        engine = self.engine
        definition = engine.retry_during_outage(lambda: engine.registry.find(run))
        if unknown := missing_code(definition, run):
            return self._checkpoint(run, None, unknown), None
        assert definition is not None
        spec = definition.find(run.step)
        if spec is None or _needs_no_code(run):
            return self._checkpoint(
                run, definition, engine.retry_during_outage(lambda: self._bookkeeping(run, definition))
            ), None
        with contextlib.closing(engine.integration.step_transaction(self.database, run, spec)) as transaction:
            attempt = Attempt(engine, run, definition, spec, transaction, self.step_began)
            report = masking.perform(attempt)
            if engine.before_checkpoint and isinstance(report, inputs.Returned | inputs.HookDone | inputs.Raised):
                engine.before_checkpoint()
            if attempt.work and transaction.used:
                return self._checkpoint(run, definition, report, attempt.work, transaction), None
        return self._checkpoint(run, definition, report, attempt.work), attempt.error

    def _bookkeeping(self, run: RunRow, definition: Definition) -> inputs.AttemptReport:
        if run.phase is Phase.ACQUIRE_KEY:
            while True:
                with self.database.connect() as connection:
                    rivals = [other.id for other in schema_maps.runs_with_key_of(connection, run)]
                rivals = [rival for rival in rivals if rival != run.id]
                if rivals or checkpoints.take_key(self.database, run):
                    run.unique_key = run.unique_key if rivals else run.wanted_key
                    return inputs.KeyChecked(rivals)
        if run.phase is not Phase.PLAN_COMPENSATION:
            return inputs.NoCodeDue()
        with self.database.connect() as connection:
            effects = queries.latest_effects(connection, run.id, definition.compensable)
        undo = {}
        for entry in effects:
            if (spec := definition.find(entry.step)) and spec.name not in undo:
                key = position.idempotency_key(run, entry.visit, entry.tick or 0, entry.hook)
                undo[spec.name] = {
                    "step": spec.name,
                    "completed": not entry.hook and entry.outcome in COMPLETED,
                    "key": key,
                }
        return inputs.CompensationPlanned(list(undo.values()))

    def _checkpoint(
        self,
        run: RunRow,
        definition: Definition | None,
        report: inputs.AttemptReport,
        work: inputs.AttemptOutput | None = None,
        transaction: StepTransaction | None = None,
    ) -> Transition | None:
        """Commit the attempt's outcome, or return None if the fence refuses it. The step is never run again here."""
        doubtful: Transition | None = None
        failures = refusals = 0
        while True:
            transition = self._decide(run, definition, report, work)
            self.engine.tell("checkpointing", transition)
            try:
                if self._commit(transition, transaction):
                    return transition
            except (DatabaseUnavailable, sa.exc.SQLAlchemyError, SoftTimeLimitExceeded) as error:
                doubtful, failures = transition, failures + 1
                if transaction:
                    # The step's writes died with the connection, so its checkpoint must never land alone.
                    transaction.close()
                    transaction, work = None, None
                    report = rolled_back(error, getattr(report, "hook", "open"))
                elif refuses_writes(error):
                    self._explain_wait(run, error, first=failures == 1)
                elif work and (refusals := refusals + 1 if self._takes_other_writes(run) else 0) == _REFUSALS:
                    reason = f"The database refuses this checkpoint: {error_info(error)}. Fix that and resume the run."
                    work, report = None, inputs.NeedsOperator(reason, error_info(error), position.pending_hook(run))
                time.sleep(min(0.02 * failures**2, 0.5))
            fresh = self._reread(run)
            if fresh is None or fresh.fence != run.fence:
                # Only this task's own checkpoint leaves its id on the next fence.
                landed = fresh and doubtful and (fresh.fence, fresh.task_id) == (doubtful.run.fence, run.task_id)
                return doubtful if landed else None
            run = fresh

    def _explain_wait(self, run: RunRow, error: BaseException, *, first: bool) -> None:
        """Say why a checkpoint has to wait. A full disk may still have room for that."""
        if first:
            log.warning("%s. Waiting for it.", error)
        if run.reason is None and is_disk_full(error):
            reason = f"{run.step} has ended, and its checkpoint waits for space in the database: {cause_of(error)}"
            with contextlib.suppress(DatabaseUnavailable, sa.exc.SQLAlchemyError, SoftTimeLimitExceeded):
                due.explain_attempt(self.database, run, reason)

    def _takes_other_writes(self, run: RunRow) -> bool:
        """Tells a checkpoint that is refused from a database that is away, busy, or read-only during a failover."""
        try:
            checkpoints.touch(self.database, run)
        except (DatabaseUnavailable, sa.exc.SQLAlchemyError, SoftTimeLimitExceeded):
            return False
        return True

    def _reread(self, run: RunRow) -> RunRow | None:
        while True:
            with contextlib.suppress(SoftTimeLimitExceeded):
                return self.engine.retry_during_outage(self._read)

    def _decide(
        self,
        run: RunRow,
        definition: Definition | None,
        report: inputs.AttemptReport,
        work: inputs.AttemptOutput | None,
    ) -> Transition:
        now, rules = self.database.estimate(), self.engine.rules
        transition = decide(run, report, now, rules, definition, work)
        if definition is None:
            return transition
        if work and (arrival := arrival_of(transition.run, definition, now)):
            transition = decide(run, report, now, rules, definition, work, arrival)
        if (
            definition.express
            and work
            and self._may_go_on(run, transition.run, definition)
            and transition.run.due_at == now
        ):
            claim_next_step(transition, now, rules)
        return transition

    def _may_go_on(self, run: RunRow, following: RunRow, definition: Definition) -> bool:
        specs = (definition.find(run.step), definition.find(following.step))
        return (
            following.status is Status.READY
            and following.queue == run.queue
            and all(spec and spec.timeout is None and spec.limit is None for spec in specs)
            # The task's default time limit is counted from its start, and must not cut a later step much shorter.
            and time.monotonic() - self.began < min(_EXPRESS_FOR, (run.timeout or 100) / 100)
            and not self.received.stopping()
        )

    def _commit(self, transition: Transition, transaction: StepTransaction | None) -> bool:
        if transaction is None or transaction.connection is None:
            return checkpoints.commit(self.database, transition)
        with self.database.reporting_outages():
            if not transaction.write(transition):
                return False
            transaction.commit()
        return True


def _needs_no_code(run: RunRow) -> bool:
    return run.phase in (Phase.ACQUIRE_KEY, Phase.LEAVE, Phase.PLAN_COMPENSATION) or (
        run.phase is Phase.COMPENSATE and not run.undo
    )


def _outcome(transition: Transition, error: BaseException | None) -> Outcome:
    run, before = transition.run, transition.before
    summary = transition.history[0].error or transition.history[0].outcome if transition.history else run.status.value
    retries = run.status is Status.READY and (run.visit, run.attempt) == (before.visit, before.attempt + 1)
    wait = (run.due_at - run.updated_at).total_seconds() if retries and run.due_at else None
    return Outcome(summary, error, wait)
