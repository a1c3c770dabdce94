"""`decide(run, what happened, now) -> transition`: the only place where a run's next position is chosen."""

from __future__ import annotations

from datetime import datetime
from typing import assert_never

from orchestrator.authoring.definition import Definition
from orchestrator.machine import beginning, branches, failures, handlers, inbox, inputs, operators, position, results
from orchestrator.machine.builder import TransitionBuilder, earliest
from orchestrator.machine.routing import Rules, schedule_message
from orchestrator_stores.engine_state import NEXT, End, Goto, PauseRequest
from orchestrator_stores.enums import HookName, Outcome, Phase, Status
from orchestrator_stores.records import RunRow, Transition


def decide(
    run: RunRow,
    happened: inputs.Input,
    now: datetime,
    rules: Rules,
    definition: Definition | None,
    output: inputs.AttemptOutput | None = None,
    arrival: datetime | None = None,
    *,
    has_news: bool = False,
    lag: float = 0,
) -> Transition:
    """Raises `InvalidTransition` for an operator's action that makes no sense.

    `arrival` is what the next step's delay function gave, if the caller has asked it. With `has_news`, messages are
    still to be delivered, and the run waits for them before it ends. `now` may be up to `lag` seconds behind.
    """
    builder = TransitionBuilder(run, now, rules, definition)
    builder.arrival, builder.has_news, builder.lag = arrival, has_news, lag
    builder.take_new_signals()
    if run.wait.handled or (definition and definition.handlers):
        handlers.learn_names(builder, definition.handlers if definition else ())
    if isinstance(happened, inputs.Delivered):
        inbox.deliver(builder, happened.messages)
    elif isinstance(happened, inputs.Recheck):
        builder.keeps_ticket = True
        if happened.handlers:
            builder.run.handler_digest = position.OUTDATED
        elif run.status is Status.WAITING and run.phase is Phase.TICK and not run.ticket:
            builder.ready()
    elif isinstance(happened, inputs.Action):
        operators.apply(builder, happened)
    else:
        _end_attempt(builder, happened, output)
    handlers.interrupt_if_due(builder, yielded=isinstance(happened, inputs.Yielded))
    return builder.finish()


def claim_next_step(transition: Transition, now: datetime, rules: Rules, task_id: str, limit: float | None) -> None:
    """Make the checkpoint also claim the next attempt, as a task with this id and time limit."""
    run = transition.run
    # The clock's estimate can lag, and a claim from before the task came would look lost.
    run.status, run.claimed_at = Status.RUNNING, max(now, transition.before.claimed_at or now)
    run.attempt_task_id, run.timeout, run.reason = task_id, limit, None
    schedule_message(run, now, rules)


def _end_attempt(builder: TransitionBuilder, report: inputs.AttemptReport, output: inputs.AttemptOutput | None) -> None:
    """Save the attempt's output, apply its report, and then any pause or cancel that waited for it."""
    run = builder.run
    request, run.control.request = run.control.request, None
    if isinstance(request, End):
        builder.cancelling = request
    if isinstance(request, End) and run.phase is not Phase.HANDLE:
        builder.close_handlers()
    if not isinstance(report, inputs.CodeMissing):
        run.attempts.code_missing_since = None
    if output and builder.definition:
        run.state, run.step_no, run.hidden = output.state, output.step_no, output.hidden
        run.version = builder.definition.version
        run.progress_done, run.progress_total = output.progress or (run.progress_done, run.progress_total)
    if output and output.handler_topics is not None:
        handlers.subscribe(builder, output.handler_topics)
    _apply_report(builder, report, output)
    run.attempts.woken_while_running = False
    if output and output.topics and run.wait.subscribed and run.visit == builder.out.before.visit:
        builder.subscribe(output.topics)
    if isinstance(request, End) and not run.status.ended:
        builder.close_handlers()
        if not position.is_ending(run):
            builder.leave(request)
    elif isinstance(request, PauseRequest) and run.status in (Status.READY, Status.WAITING):
        builder.pause(request.reason)


def _apply_report(
    builder: TransitionBuilder, report: inputs.AttemptReport, output: inputs.AttemptOutput | None
) -> None:
    run = builder.run
    if getattr(report, "hook", None) is HookName.AFTER:
        run.phase = Phase.REMIND
    match report:
        case inputs.Returned(hook=HookName.HANDLER):
            handlers.returned(builder, report, output)
        case inputs.Returned():
            results.apply(builder, report, output)
        case inputs.Refused():
            _refused(builder, report)
        case inputs.Prepared():
            _prepared(builder)
        case inputs.Yielded():
            builder.ready()
            builder.keeps_ticket = True
        case inputs.MessageFound(message):
            handlers.found(builder, message)
        case inputs.ChildrenToUndo():
            branches.undo_children(builder, report)
        case inputs.StartsGoOn(until):
            beginning.starts_go_on(builder, until)
        case inputs.Respawned(spawn, deadline_at):
            run.deadline_at = deadline_at
            results.apply(builder, spawn, None)
        case inputs.HookDone(hook, detail):
            builder.record_attempt(Outcome.DONE, hook, detail=detail, output=output.output if output else None)
            builder.after_hook(hook)
        case inputs.DelayComputed(due_at):
            builder.arrived(due_at)
        case inputs.Opened():
            _opened(builder, report)
        case inputs.EventsChanged(topics):
            builder.subscribe(topics)
            builder.ready()
            builder.keeps_ticket = True
        case inputs.Expired():
            _expired(builder)
        case inputs.NoCodeDue():
            _no_code_due(builder)
        case inputs.Throttled(until):
            _throttled(builder, until)
        case inputs.CompensationPlanned(compensations, unplanned_before):
            run.cleanup.compensations, run.cleanup.unplanned_before = tuple(compensations), unplanned_before
            run.cleanup.compensated |= bool(compensations)
            builder.compensate_next()
        case inputs.KeyChecked(others):
            beginning.key_checked(builder, others)
        case inputs.Raised():
            failures.raised(builder, report)
        case inputs.NeedsOperator():
            failures.needs_operator(builder, report)
        case inputs.CodeMissing():
            failures.code_missing(builder, report)
        case inputs.Lost():
            failures.lost(builder, report)
        case inputs.RolledBack():
            failures.rolled_back(builder, report)
        case _:
            assert_never(report)


def _refused(builder: TransitionBuilder, report: inputs.Refused) -> None:
    run = builder.run
    builder.record_attempt(Outcome.REJECTED, report.hook, detail=f"{report.message.name}: {report.reason}")
    results.use(builder, report.message, report.reason, rejected=True)
    if run.phase is Phase.HANDLE:
        handlers.go_back(builder)
    else:
        builder.begin(Phase.TICK)
        run.tick += 1  # the next message gets another idempotency key
        builder.schedule_next()


def _prepared(builder: TransitionBuilder) -> None:
    if builder.run.phase is Phase.HANDLE:
        handlers.go_back(builder)
    else:
        builder.run.control.unprepared = False
        builder.start_after_hold()


def _opened(builder: TransitionBuilder, report: inputs.Opened) -> None:
    run, spec = builder.run, builder.step
    builder.enter()
    run.deadline_at = report.deadline_at
    run.wait.awaits, run.wait.listening, run.wait.topics = spec.awaits, bool(spec.waits), {}
    builder.plan_reminder()
    if report.topics:
        builder.subscribe(report.topics)
    if spec.waits:
        builder.record_attempt(Outcome.WAITING, HookName.OPEN, detail=", ".join(wait.name for wait in spec.waits))
    if HookName.ON_ENTER in spec.hooks:
        builder.begin_now(Phase.ENTER)
    else:
        builder.begin(Phase.TICK)
        builder.schedule_next()


def _throttled(builder: TransitionBuilder, until: datetime | None) -> None:
    run, reason = builder.run, "Waiting for its turn under the step's limit."
    reminder = run.wait.remind_at if run.attempt == 1 else None  # a retry is not interrupted by one
    alarm = None if position.signalled(run) else earliest(run.deadline_at, reminder)
    if until:
        builder.ready(earliest(until, alarm), reason)
    elif run.attempts.woken_while_running:
        builder.ready(None, reason)
    else:
        builder.wait(alarm, reason)
    builder.keeps_ticket = True


def _expired(builder: TransitionBuilder) -> None:
    run, spec = builder.run, builder.step
    # Deciding again after a delivery: what arrived before this commit wins.
    if position.has_unread(run) and not position.spawned_here(run):
        run.wait.listening, run.wait.tick_at = True, None  # a step between ticks has its next one now
        builder.ready()
    elif position.spawned_here(run) and not position.live_children(run):
        builder.schedule_next()
    elif spec.deadline is None:
        _deadline_missing(builder)
    else:
        builder.record_attempt(Outcome.DEADLINE, HookName.DEADLINE, detail=spec.on_deadline)
        failure = End(status=Status.FAILED, reason=f"{run.step} passed its deadline.", error_type="DeadlineExceeded")
        builder.leave(Goto(step=spec.on_deadline) if spec.on_deadline else failure)


def _deadline_missing(builder: TransitionBuilder) -> None:
    """This code is older than the deadline, or has removed it. Only time tells which."""
    run = builder.run
    if run.deadline_at and run.deadline_at > builder.later(-builder.rules.settings.unknown_code_patience):
        builder.ready(builder.later(5), f"A worker's {run.step} has no deadline. It is waiting for one with that code.")
    else:
        run.deadline_at = None
        builder.ready()
    builder.keeps_ticket = True


def _no_code_due(builder: TransitionBuilder) -> None:
    run = builder.run
    run.attempts.crashes = 0
    if run.phase is Phase.LEAVE:
        builder.leave(run.control.next_move or NEXT)
    elif run.phase in position.PHASE_HOOKS:  # an operator skipped the hook, or it is not owed
        builder.after_hook(position.PHASE_HOOKS[run.phase])
    else:
        run.attempts.failures, run.error_type = 0, None
        builder.schedule_next()
