"""What the result of a step or a hook, such as `ctx.goto("ship")`, does to its run."""

from __future__ import annotations

import json
from typing import assert_never

from orchestrator.machine import branches, children
from orchestrator.machine.builder import FINISH, TransitionBuilder
from orchestrator.machine.inputs import AttemptOutput, Returned
from orchestrator.machine.next_action import respawns
from orchestrator_stores.engine_state import NEXT, End, Goto, Repeat
from orchestrator_stores.enums import HookName, InboxKind, Outcome, Phase, Status
from orchestrator_stores.records import InboxMessage

COMPLETED = (Outcome.DONE, Outcome.GOTO, Outcome.REPEAT, Outcome.FINISHED, Outcome.SPAWNED)
_OUTCOMES = {
    "skip": Outcome.SKIPPED,
    "pause": Outcome.PAUSED,
    "finish": Outcome.FINISHED,
    "fail": Outcome.FAILED,
    "cancel": Outcome.CANCELLED,
    "spawn": Outcome.SPAWNED,
}


def apply(builder: TransitionBuilder, report: Returned, output: AttemptOutput | None) -> None:
    run, result, hook, message = builder.run, report.result, report.hook, report.message
    if hook is None:
        builder.enter()
    elif hook is HookName.SKIP_IF:
        builder.forget_entry()
    if not _only_polled(builder, report):
        record(builder, report, output)
    _apply_extras(builder, report)
    held_back = result.kind in ("reattempt", "pause") or (result.kind == "stay" and hook is not None)
    if message and not held_back:
        use(builder, message, output.reply if output else None)

    match result.kind:
        case "done" | "skip":
            builder.leave(NEXT)
        case "goto":
            if result.after:
                builder.arrival = builder.later(result.after)
            builder.leave(Goto(step=result.step or ""))
        case "repeat":
            builder.leave(Repeat(after=result.after))
        case "finish" | "fail" | "cancel":
            apply_ending(builder, report)
        case "pause":
            run.error_type = run.attempts.lost = None
            builder.pause_after_attempt(result.reason or "Paused by its own step.")
        case "reattempt":
            run.attempts.crashes, run.error_type = 0, None
            if hook is not HookName.GUARD:
                run.attempts.lost = None
            builder.again(result.after, result.reason)
        case "stay" if hook is not None:
            builder.again(result.after)
            run.attempt, run.attempts.crashes = run.attempt - 1, 0
        case "stay" | "wait":
            builder.begin(Phase.TICK)
            run.tick += 1
            run.wait.listening = result.kind == "wait"
            run.wait.tick_at = None if run.wait.listening else builder.later(result.after)
            builder.schedule_next()
            run.reason = result.reason or run.reason
        case "spawn":
            _spawn(builder, report)
        case _:
            assert_never(result.kind)


def record(builder: TransitionBuilder, report: Returned, output: AttemptOutput | None) -> None:
    result, message = report.result, report.message
    detail = result.reason or result.step or (message and message.name)
    if message and report.hook is HookName.HANDLER and detail != message.name:
        detail = f"{message.name}: {detail}"
    outcome = _OUTCOMES.get(result.kind) or Outcome(result.kind)
    builder.record_attempt(outcome, report.hook, report.error, detail=detail, output=output.output if output else None)
    if result.task_id:
        builder.out.history[-1].task_id = result.task_id


def apply_ending(builder: TransitionBuilder, report: Returned) -> None:
    result = report.result
    if result.kind == "finish":
        builder.run.result = result.value
        builder.leave(FINISH)
    elif result.kind == "fail":
        error_type = report.error.type if report.error else None
        builder.leave(End(status=Status.FAILED, reason=result.reason, error_type=error_type))
    else:
        builder.leave(End(status=Status.CANCELLED, reason=result.reason))


def _apply_extras(builder: TransitionBuilder, report: Returned) -> None:
    run, route = builder.run, report.result.route
    if route:
        overrides, run.priority = run.options.overrides, route.priority
        if (overrides.queue, overrides.timeout) != (route.queue, route.timeout):
            run.options.overrides = overrides.model_copy(update={"queue": route.queue, "timeout": route.timeout})
    for started in report.started:
        builder.record("link", Outcome.STARTED, detail=started.id)
    builder.out.children += report.started
    builder.out.after_commit += report.result.after_commit


def _only_polled(builder: TransitionBuilder, report: Returned) -> bool:
    """True for a `stay` that changed nothing and is not the visit's first. It adds no history."""
    run, before = builder.run, builder.out.before
    if report.result.kind != "stay" or report.message or (run.state, run.step_no) != (before.state, before.step_no):
        return False
    return report.hook is HookName.GUARD or (run.tick > 0 and run.attempt == 1)


def use(builder: TransitionBuilder, message: InboxMessage, reply: str | None, *, rejected: bool = False) -> None:
    """Spend a message. `reply` is JSON text, or the plain reason for which it was `rejected`."""
    out, unread, name = builder.out, dict(builder.run.wait.unread), message.name or ""
    unread[name] = unread.get(name, 1) - 1
    builder.run.wait.unread = {name: count for name, count in unread.items() if count}
    out.used, out.reply, out.rejected = message.id, json.dumps(reply) if rejected else reply, rejected
    out.answers |= bool(message.asked)
    builder.wants_events |= message.kind is InboxKind.EVENT


def _spawn(builder: TransitionBuilder, report: Returned) -> None:
    run, result = builder.run, report.result
    if builder.cancelling:
        builder.leave(builder.cancelling)
        return
    run.related.child_group = children.new_group(run, report.children, result)
    run.cleanup.undoes_children |= result.undo
    branches.end_race_if_won(builder)
    branches.undo_finished_losers(builder, report.children)
    run.wait.listening = False
    if run.restart.carried and (run.restart.carried.step == run.step or respawns(builder.out.before)):
        run.restart.carried = None
    builder.out.children += report.children
    builder.out.history += report.history
    builder.begin(Phase.JOIN)
    builder.schedule_next()
