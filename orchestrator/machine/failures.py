"""What follows an attempt that did not return: an error, a lost worker or transaction, or missing code."""

from __future__ import annotations

from orchestrator.authoring.options import Retry
from orchestrator.machine import handlers, inputs, position
from orchestrator.machine.builder import TransitionBuilder
from orchestrator.machine.next_action import calls_handler, may_be_reminding, pending_hook, step_is_not_due
from orchestrator_stores.engine_state import NEXT, End
from orchestrator_stores.enums import HookName, LossKind, Outcome, Phase, Status

_AFTER_CONFLICT = Retry(delay=0.02, backoff=2, max_delay=60, jitter=True)


def raised(builder: TransitionBuilder, report: inputs.Raised) -> None:
    """Retry, or do what the step's `Retry.then` says."""
    run, attempts, retry, error, hook = builder.run, builder.run.attempts, builder.work.retry, report.error, report.hook
    if not report.recorded:
        builder.record_attempt(Outcome.TIMEOUT if error.type == "StepTimeout" else Outcome.ERROR, hook, error)
        if hook is None:
            builder.enter()
    # A crash stays on record until the step's own code has run again, so that `on_resume` is not missed.
    if hook in (None, HookName.ON_ENTER) or attempts.lost is LossKind.TIMEOUT:
        attempts.lost = None
    attempts.failures, attempts.crashes, run.error_type = attempts.failures + 1, 0, error.type
    preparing = run.phase is Phase.PREPARE or (run.phase is Phase.HANDLE and not calls_handler(run))
    once = builder.step.at_most_once and hook in position.HAVE_EFFECTS
    what = f"{run.step}'s {hook} raised {error}" if hook else f"{run.step} raised {error}"
    if run.control.interrupted and run.control.interrupted.name:
        what = f"The handler of {run.control.interrupted.name!r} raised {error}"
    given_up = End(
        status=Status.FAILED if retry.then == "fail" else Status.CANCELLED, reason=what, error_type=error.type
    )
    if report.retryable and not once and attempts.failures <= retry.max_retries:
        wait = max(retry.wait(attempts.failures, f"{run.id}/{run.visit}"), report.not_before)
        builder.again(wait, f"Retry {attempts.failures} of {retry.max_retries}, after {what}")
    elif once or run.phase in (Phase.COMPENSATE, Phase.PLAN_COMPENSATION) or retry.then == "pause" or preparing:
        remedy = "Check whether its effect happened" if once else "Fix the cause"
        builder.pause_after_attempt(f"{what.removesuffix('.')}. {remedy}, then resume, skip or cancel the run.")
    elif run.phase in (Phase.EXIT, Phase.RESET):
        if retry.then != "skip" and not position.is_ending(run):
            run.control.next_move = given_up
        builder.apply_next_move()
    elif run.phase is Phase.HANDLE and (retry.then == "skip" or position.is_ending(run)):
        handlers.skip(builder)
    elif retry.then == "skip" and hook is HookName.AFTER:
        builder.after_hook(hook)
    elif retry.then == "skip":
        builder.record_attempt(Outcome.SKIPPED, hook, detail="It ran out of retries.")
        builder.leave(NEXT)
    else:
        builder.leave(given_up)


def needs_operator(builder: TransitionBuilder, report: inputs.NeedsOperator) -> None:
    run = builder.run
    builder.record_attempt(Outcome.PAUSED, report.hook, report.error, detail=report.reason)
    run.error_type = report.error.type
    if run.attempts.lost:
        run.attempts.lost = LossKind.RESUMED
    builder.pause_after_attempt(report.reason)


def code_missing(builder: TransitionBuilder, report: inputs.CodeMissing) -> None:
    """Hand the run back for another worker, and pause it once that has gone on too long."""
    attempts = builder.run.attempts
    attempts.code_missing_since = attempts.code_missing_since or builder.now
    waited = (builder.now - attempts.code_missing_since).total_seconds()
    if report.hopeless or waited >= builder.rules.settings.unknown_code_patience:
        builder.record_attempt(Outcome.PAUSED, HookName.LOAD, detail=report.what)
        remedy = "It resumes when a worker with that code starts; or resume it at a step, or cancel it."
        if builder.run.control.interrupted and not report.of_handler:
            handlers.pause_at_step(builder, f"{report.what} {remedy}", position.UNKNOWN_CODE)
        else:
            builder.ready()
            builder.pause(f"{report.what} {remedy}", position.UNKNOWN_CODE)
        attempts.code_missing_since = None
    else:
        again = builder.later(min(0.5 + waited / 10, 10))
        builder.ready(again, f"{report.what} It is waiting for a worker that does.")
        builder.keeps_ticket = True


def lost(builder: TransitionBuilder, report: inputs.Lost) -> None:
    """Make another attempt, unless this step has lost its worker too often in a row."""
    run, attempts, spec, kind = builder.run, builder.run.attempts, builder.spec, LossKind(report.outcome)
    error = inputs.ErrorInfo("StepTimeout" if kind is LossKind.TIMEOUT else "WorkerLost", report.why)
    # From the row alone, since the lost worker may have had other code than this process.
    if may_be_reminding(run, run.claimed_at or builder.now):
        run.phase = Phase.REMIND
    hook = pending_hook(run)
    builder.record_attempt(Outcome(report.outcome), hook, error)
    if step_is_not_due(run, run.claimed_at or builder.now):
        kind = LossKind.CRASHED  # the step did not run late, so its Retry must not skip or end anything
    # The body may have begun, and is owed its on_exit. Where something could hold it back, that is asked again.
    if hook is None and spec and not (spec.opens or spec.skip_if or HookName.GUARD in spec.hooks):
        builder.enter()
    elif hook is None and run.entered_at is None:
        attempts.maybe_entered = True
    run.task_id = None
    attempts.crashes += 1
    # What a timeout leads to depends on the step's Retry, so the next worker decides that, even after a crash.
    if attempts.lost is not LossKind.TIMEOUT and (hook is not HookName.WAIT or kind is LossKind.TIMEOUT):
        attempts.lost = kind
    if attempts.crashes > builder.rules.settings.max_recoveries and kind is LossKind.CRASHED:
        run.error_type = error.type
        builder.pause_after_attempt(
            f"{run.step} lost its worker {attempts.crashes} times in a row, so it may be what kills it. Look for "
            "memory exhaustion or a native crash, then resume, skip or cancel the run."
        )
        return
    if attempts.lost is LossKind.CRASHED:
        run.attempt += 1
    builder.ready()


def rolled_back(builder: TransitionBuilder, report: inputs.RolledBack) -> None:
    """A conflict or a full disk spends no budget. A lost transaction spends that of crashes, and no retry."""
    run, attempts, settings = builder.run, builder.run.attempts, builder.rules.settings
    cause = report.error.message.removesuffix(".")
    builder.record_attempt(Outcome.CONFLICT if report.conflict else Outcome.CRASHED, report.hook, report.error)
    if report.hook is None:
        builder.enter()
    if report.hook in position.HAVE_EFFECTS:
        attempts.lost = LossKind.RESUMED  # its calls to others may have happened, so `on_resume` is due
    run.error_type = None
    if not (report.conflict or report.disk_full):
        attempts.crashes += 1

    if builder.step.at_most_once and report.hook in position.HAVE_EFFECTS:
        run.error_type = report.error.type
        builder.pause_after_attempt(
            f"{run.step}'s transaction was rolled back ({cause}), and it runs at most once. Check whether its effect "
            "happened, then resume the run to run it again, or skip or cancel."
        )
    elif report.conflict:
        run.error_type = position.CONFLICT
        wait = 0.0 if run.attempt == 1 else _AFTER_CONFLICT.wait(run.attempt - 1, f"{run.id}/{run.visit}")
        builder.again(wait, f"{run.step} runs again, because its transaction conflicted with another: {cause}.")
    elif report.disk_full:
        builder.again(settings.lease, f"The database is full, so {run.step} will run again: {cause}. Free some space.")
    elif attempts.crashes > settings.max_recoveries:
        run.error_type = report.error.type
        builder.pause_after_attempt(
            f"{run.step} lost its transaction, and has now been interrupted {attempts.crashes} times in a row: "
            f"{cause}. If it waits for something slow with its transaction open, do that first, or raise the "
            "database's idle_in_transaction_session_timeout or wait_timeout. Then resume, skip or cancel the run."
        )
    else:
        builder.again(0, f"{run.step} runs again, because it lost its transaction: {cause}.")
