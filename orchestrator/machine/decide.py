"""`decide(run, what happened, now) -> transition`: the only place where a run's next position is chosen."""

from __future__ import annotations

from datetime import datetime
from typing import Any, assert_never

from orchestrator.authoring.definition import Definition, StepSpec
from orchestrator.machine import inputs, operators, position, rollbacks
from orchestrator.machine.builder import NEXT, Rules, TransitionBuilder, ending, schedule_message
from orchestrator_stores.enums import InboxKind, Phase, Status
from orchestrator_stores.records import RunRow, Transition

_OUTCOMES = {
    "skip": "skipped",
    "pause": "paused",
    "finish": "finished",
    "fail": "failed",
    "cancel": "cancelled",
    "spawn": "spawned",
}
COMPLETED = ("done", "goto", "repeat", "finished", "spawned")


def decide(
    run: RunRow,
    happened: inputs.Input,
    now: datetime,
    rules: Rules,
    definition: Definition | None,
    work: inputs.AttemptOutput | None = None,
    arrival: datetime | None = None,
) -> Transition:
    """Raises `InvalidTransition` for an operator's action that makes no sense."""
    draft = TransitionBuilder(run, now, rules, definition)
    draft.arrival = arrival
    draft.take_new_signals()
    if isinstance(happened, inputs.ExternalInput):
        operators.apply(draft, happened)
        return draft.finish()

    new = draft.run
    request, new.request = new.request, None
    if request and request["to"] == "end":
        draft.cancelling = request
    if not isinstance(happened, inputs.CodeMissing):
        new.unknown_since = None
    if work and definition:
        new.state, new.step_no, new.version = work.state, work.step_no, definition.version
        new.hidden = work.hidden
        new.progress_done, new.progress_total = work.progress or (new.progress_done, new.progress_total)
    _report(draft, happened, work)
    new.nudged = False
    if work and work.topics and new.subscribed and new.visit == run.visit:
        draft.subscribe(work.topics)
    if draft.cancelling and not new.status.ended and not position.is_ending(new):
        draft.leave(draft.cancelling)
    elif request and request["to"] == "pause" and new.status in (Status.READY, Status.WAITING):
        draft.pause_on_request(request["reason"])
    return draft.finish()


def first(run: RunRow, now: datetime, rules: Rules, definition: Definition, arrival: datetime | None = None) -> RunRow:
    """A new run's first position. Its `due_at` is when its first step's own delay begins."""
    draft = TransitionBuilder(run, now, rules, definition)
    draft.arrival = arrival
    if run.due_at and (run.held or run.wanted_key):
        draft.run.tick_at = run.due_at.timestamp()
    if run.held:
        draft.wait(None, "Waiting for its turn under its parent's limit.")
    elif run.wanted_key:
        draft.begin(Phase.ACQUIRE_KEY)
        draft.wait(None, "Waiting for the run that it replaces to end.")
    elif run.phase is Phase.LEAVE:
        draft.ready()
    elif run.phase is Phase.TICK:
        draft.arrived(now)
    else:
        draft.arrive(run.due_at or now)
    return draft.finish().run


def claim_next_step(transition: Transition, now: datetime, rules: Rules) -> None:
    """Express: the checkpoint also claims the next step, for the same task."""
    run = transition.run
    # The clock's estimate can lag, and a claim from before the task came would look lost.
    run.status, run.claimed_at = Status.RUNNING, max(now, transition.before.claimed_at or now)
    run.timeout = transition.before.timeout  # the task's time limit
    schedule_message(run, now, rules)


def _report(draft: TransitionBuilder, happened: inputs.AttemptReport, work: inputs.AttemptOutput | None) -> None:
    run = draft.run
    if getattr(happened, "hook", None) == "after":
        run.phase = Phase.REMIND
    match happened:
        case inputs.Returned():
            _returned(draft, happened, work)
        case inputs.Respawned(spawn, deadline_at):
            run.deadline_at = deadline_at
            _returned(draft, spawn, None)
        case inputs.HookDone(hook, detail):
            _attempt(draft, "done", hook, detail=detail, output=work and work.output)
            _hook_over(draft, hook)
        case inputs.Raised():
            _raised(draft, happened)
        case inputs.NeedsOperator(reason, fault, hook):
            _attempt(draft, "paused", hook, fault, detail=reason)
            run.error_type, run.lost = fault.type, run.lost and "resumed"
            draft.pause(reason, after_attempt=True)
        case inputs.DelayComputed(due_at):
            draft.arrived(due_at)
        case inputs.Opened():
            _opened(draft, happened)
        case inputs.EventsChanged(topics):
            draft.subscribe(topics)
            draft.ready()
            draft.keeps_ticket = True
        case inputs.Expired():
            _expired(draft)
        case inputs.NoCodeDue():
            _woke(draft)
        case inputs.Throttled(until):
            _throttled(draft, until)
        case inputs.CompensationPlanned(undo):
            run.undo, run.compensated = undo or None, bool(undo)
            draft.undo_next()
        case inputs.KeyChecked(rivals):
            _contested(draft, list(rivals))
        case inputs.CodeMissing():
            _unknown(draft, happened)
        case inputs.Lost():
            _lost(draft, happened)
        case inputs.RolledBack(fault, hook, conflict):
            _attempt(draft, "conflict" if conflict else "crashed", hook, fault)
            rollbacks.rerun_or_pause(draft, _spec(draft), happened)
        case _:
            assert_never(happened)


def _spec(draft: TransitionBuilder) -> StepSpec:
    spec = draft.spec
    assert spec is not None, "only a worker that has the step's code reports on it"
    return spec


def _attempt(
    draft: TransitionBuilder, outcome: str, hook: str | None, fault: inputs.ErrorInfo | None = None, **details: Any
) -> None:
    run = draft.run
    if fault:
        details.update(error=str(fault), error_type=fault.type, traceback=fault.traceback)
    draft.record(
        "attempt",
        outcome,
        hook=hook,
        tick=run.tick,
        attempt=run.attempt,
        worker=run.worker,
        task_id=run.task_id,
        started_at=run.claimed_at,
        **details,
    )


def _returned(draft: TransitionBuilder, happened: inputs.Returned, work: inputs.AttemptOutput | None) -> None:
    run, before, result, hook = draft.run, draft.out.before, happened.result, happened.hook
    if hook is None:
        draft.enter()
    elif hook == "skip_if":
        draft.forget_entry()
    polled = (
        result.kind == "stay" and not happened.message and (run.state, run.step_no) == (before.state, before.step_no)
    )
    if not (polled and (hook == "guard" or (run.tick and run.attempt == 1))):
        detail = result.reason or result.step or (happened.message and happened.message.name)
        _attempt(draft, _OUTCOMES.get(result.kind, result.kind), hook, detail=detail, output=work and work.output)
    held_back = result.kind in ("reattempt", "pause") or (result.kind == "stay" and hook is not None)
    if happened.message and not held_back:
        _use_message(draft, happened)

    match result.kind:
        case "done" | "skip":
            draft.leave(NEXT)
        case "goto":
            draft.leave({"to": "goto", "step": result.step})
        case "repeat":
            draft.leave({"to": "repeat", "after": result.after})
        case "finish":
            run.result = result.value
            draft.leave(ending(Status.FINISHED))
        case "fail" | "cancel":
            draft.leave(ending(Status(_OUTCOMES[result.kind]), result.reason))
        case "pause":
            run.error_type = run.lost = None
            draft.pause(result.reason or "Paused by its own step.", after_attempt=True)
        case "reattempt":
            run.crashes, run.error_type = 0, None
            run.lost = run.lost if hook == "guard" else None
            draft.again(result.after)
        case "stay" if hook is not None:
            draft.again(result.after)
            run.attempt, run.crashes = run.attempt - 1, 0
        case "stay" | "wait":
            draft.begin(Phase.TICK)
            run.tick += 1
            run.listening = result.kind == "wait"
            run.tick_at = None if run.listening else draft.later(result.after).timestamp()
            draft.carry_on()
        case "spawn":
            _spawn(draft, happened)


def _use_message(draft: TransitionBuilder, happened: inputs.Returned) -> None:
    assert happened.message is not None
    mail, name = dict(draft.run.mail or {}), happened.message.name or ""
    mail[name] = mail.get(name, 1) - 1
    draft.run.mail = {name: count for name, count in mail.items() if count} or None
    draft.out.used = happened.message.id
    draft.wants_events = happened.message.kind is InboxKind.EVENT


def _spawn(draft: TransitionBuilder, happened: inputs.Returned) -> None:
    run, total = draft.run, len(happened.children)
    if draft.cancelling:
        draft.leave(draft.cancelling)
        return
    limit = happened.result.limit or total
    # After a restart, some children have finished already.
    finished = [child.child_no or 0 for child in happened.children if child.status.ended]
    released = next((number for number, child in enumerate(happened.children) if child.held), total)
    run.brood = {
        "parent": run.id,
        "visit": run.visit,
        "total": total,
        "ended": len(finished),
        "limit": limit,
        "released": released,
        "ahead": [number for number in finished if number >= released],
        "on_error": happened.result.on_error,
        # The step may have read the results of the spawn before, and a restart runs it again.
        "before": run.brood and {name: run.brood[name] for name in ("parent", "visit", "total", "on_error")},
    }
    run.listening = False
    if run.carried and (run.carried["step"] == run.step or position.respawns(draft.out.before)):
        run.carried = None
    draft.out.children = list(happened.children)
    draft.out.history += happened.history
    draft.begin(Phase.JOIN)
    draft.carry_on()


def _opened(draft: TransitionBuilder, happened: inputs.Opened) -> None:
    run, spec = draft.run, _spec(draft)
    draft.enter()
    run.deadline_at, run.awaits, run.listening = happened.deadline_at, spec.awaits, bool(spec.waits)
    _next_reminder(draft)
    run.topics = None
    if happened.topics:
        draft.subscribe(happened.topics)
    if spec.waits:
        _attempt(draft, "waiting", "open", detail=", ".join(wait.name for wait in spec.waits))
    if "on_enter" in spec.hooks:
        draft.begin(Phase.ENTER)
        draft.ready()
    else:
        draft.begin(Phase.TICK)
        draft.carry_on()


def _throttled(draft: TransitionBuilder, until: datetime | None) -> None:
    run, reason = draft.run, "Waiting for its turn under the step's limit."
    reminder = position.at(run.remind_at) if run.attempt == 1 else None  # a retry is not interrupted by one
    alarm = None if position.signalled(run) else min(filter(None, (run.deadline_at, reminder)), default=None)
    if until or run.nudged:
        draft.ready(until and min(until, alarm or until), reason)
    else:
        draft.wait(alarm, reason)
    draft.keeps_ticket = True


def _next_reminder(draft: TransitionBuilder) -> None:
    run = draft.run
    left = _spec(draft).reminders[run.reminded :]
    run.remind_at = run.entered_at.timestamp() + left[0].after if left and run.entered_at else None


def _hook_over(draft: TransitionBuilder, hook: str) -> None:
    """Go on after a hook that was done, or given up."""
    run = draft.run
    if hook == "compensate":
        run.undo = (run.undo or [])[1:] or None
        draft.undo_next()
    elif hook in ("on_exit", "on_reset"):
        draft.follow()
    else:
        if hook == "after":
            run.reminded += 1
            _next_reminder(draft)
        draft.begin(Phase.TICK)
        draft.keeps_ticket = True  # a reminder costs no place in a limit's line
        draft.carry_on()


def _raised(draft: TransitionBuilder, happened: inputs.Raised) -> None:
    run, spec, fault, hook = draft.run, _spec(draft), happened.fault, happened.hook
    if not happened.recorded:
        _attempt(draft, "timeout" if fault.type == "StepTimeout" else "error", hook, fault)
    if hook is None and not happened.recorded:
        draft.enter()
    # A crash stays on record until the step's own code has run again, so that `on_resume` is not missed.
    if hook in (None, "on_enter") or run.lost == "timeout":
        run.lost = None
    run.failures, run.crashes, run.error_type = run.failures + 1, 0, fault.type
    once = spec.at_most_once and hook in (None, "on_enter", "after")
    where = f"{run.step}'s {hook}" if hook else run.step
    if happened.retryable and not once and run.failures <= spec.retry.max_retries:
        wait = max(spec.retry.wait(run.failures, f"{run.id}/{run.visit}"), happened.not_before)
        draft.again(wait, f"Retry {run.failures} of {spec.retry.max_retries}, after {where} raised {fault}")
    elif once or run.phase in (Phase.COMPENSATE, Phase.PLAN_COMPENSATION) or spec.retry.then == "pause":
        remedy = "Check whether its effect happened" if once else "Fix the cause"
        raised = f"{where} raised {fault}".removesuffix(".")
        draft.pause(f"{raised}. {remedy}, then resume, skip or cancel the run.", after_attempt=True)
    elif run.phase in (Phase.EXIT, Phase.RESET):
        if spec.retry.then != "skip" and not position.is_ending(run):
            run.then = _given_up(spec, where, fault)
        draft.follow()
    elif spec.retry.then == "skip" and hook == "after":
        _hook_over(draft, hook)
    elif spec.retry.then == "skip":
        _attempt(draft, "skipped", hook, detail="It ran out of retries.")
        draft.leave(NEXT)
    else:
        draft.leave(_given_up(spec, where, fault))


def _given_up(spec: StepSpec, where: str, fault: inputs.ErrorInfo) -> dict[str, Any]:
    status = Status.FAILED if spec.retry.then == "fail" else Status.CANCELLED
    return ending(status, f"{where} raised {fault}", fault.type)


def _expired(draft: TransitionBuilder) -> None:
    run, target = draft.run, _spec(draft).on_deadline
    # Deciding again after a delivery: what arrived before this commit wins.
    if position.has_mail(run) and not position.spawned_here(run):
        run.listening, run.tick_at = True, None  # a step between ticks has its next one now
        draft.ready()
        return
    if position.spawned_here(run) and not position.live_children(run):
        draft.carry_on()
        return
    if _spec(draft).deadline is None:
        _unknown_deadline(draft)
        return
    _attempt(draft, "deadline", "deadline", detail=target)
    if target:
        draft.leave({"to": "goto", "step": target})
    else:
        draft.leave(ending(Status.FAILED, f"{run.step} passed its deadline.", "DeadlineExceeded"))


def _unknown_deadline(draft: TransitionBuilder) -> None:
    """This code is older than the deadline, or has removed it. Only time tells which."""
    run = draft.run
    if run.deadline_at and run.deadline_at > draft.later(-draft.rules.settings.unknown_code_patience):
        draft.ready(draft.later(5), f"A worker's {run.step} has no deadline. It is waiting for one with that code.")
    else:
        run.deadline_at = None
        draft.ready()
    draft.keeps_ticket = True


def _woke(draft: TransitionBuilder) -> None:
    run = draft.run
    run.crashes = 0
    if run.phase is Phase.LEAVE:
        draft.leave(run.then or NEXT)
    elif run.phase is Phase.COMPENSATE and not run.undo:
        draft.undo_next()
    elif run.phase in position.PHASE_HOOKS:  # an operator skipped the hook, or a deploy removed it
        _hook_over(draft, position.PHASE_HOOKS[run.phase])
    else:
        run.failures, run.error_type = 0, None
        draft.carry_on()


def _contested(draft: TransitionBuilder, rivals: list[str]) -> None:
    run = draft.run
    if not rivals:
        run.wanted_key = None
        draft.set_off()
    elif rivals[-1] > run.id:
        draft.leave(ending(Status.CANCELLED, f"Replaced by run {rivals[-1]}."))
    elif run.nudged:
        draft.ready()
    else:
        draft.out.messages += [operators.replacement(rival, run.id) for rival in rivals]
        draft.wait(None, f"Waiting for run {rivals[0]}, which it replaces, to end.")


def _unknown(draft: TransitionBuilder, happened: inputs.CodeMissing) -> None:
    run = draft.run
    run.unknown_since = run.unknown_since or draft.now.timestamp()
    waited = draft.now.timestamp() - run.unknown_since
    if happened.hopeless or waited >= draft.rules.settings.unknown_code_patience:
        _attempt(draft, "paused", "load", detail=happened.what)
        draft.ready()
        draft.pause(
            f"{happened.what} It resumes when a worker with that code starts; or resume it at a step, or cancel it."
        )
        run.error_type, run.unknown_since = position.UNKNOWN_CODE, None
    else:
        draft.ready(draft.later(min(0.5 + waited / 10, 10)), f"{happened.what} It is waiting for a worker that does.")
        draft.keeps_ticket = True


def _lost(draft: TransitionBuilder, happened: inputs.Lost) -> None:
    run = draft.run
    fault = inputs.ErrorInfo("StepTimeout" if happened.outcome == "timeout" else "WorkerLost", happened.why)
    began = run.claimed_at or draft.now
    if run.lost != "timeout" and position.reminds(run, began) and not position.expired(run, began):
        run.phase = Phase.REMIND
    hook = position.pending_hook(run)
    _attempt(draft, happened.outcome, hook, fault)
    spec = draft.spec
    # The body may have begun, and is owed its on_exit. Where something could hold it back, that is asked again.
    if hook is None and spec and not (spec.opens or spec.skip_if or "guard" in spec.hooks):
        draft.enter()
    elif hook is None and run.entered_at is None:
        run.maybe_entered = True
    run.task_id = None
    run.crashes += 1
    # What a timeout leads to depends on the step's Retry, so the next worker decides that, even after a crash.
    if run.lost != "timeout" and (hook != "wait" or happened.outcome == "timeout"):
        run.lost = happened.outcome
    if run.crashes > draft.rules.settings.max_recoveries and happened.outcome == "crashed":
        run.error_type = fault.type
        draft.pause(
            f"{run.step} lost its worker {run.crashes} times in a row, so it may be what kills it. Look for memory "
            "exhaustion or a native crash, then resume, skip or cancel the run.",
            after_attempt=True,
        )
    else:
        run.attempt += run.lost == "crashed"
        draft.ready()
