"""What operators and messages do to a run. None of it needs the flow's code or its state."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, assert_never

from orchestrator import redaction
from orchestrator.authoring import payloads
from orchestrator.errors import InvalidTransition
from orchestrator.machine import inputs, position
from orchestrator.machine.builder import NEXT, TransitionBuilder, ending
from orchestrator_stores.enums import InboxKind, Phase, Status
from orchestrator_stores.records import InboxMessage, RunRow

_NAMED_CHILDREN = 5


def replacement(run_id: str, successor: str) -> InboxMessage:
    """Asks a run to end, and to tell its successor when it has."""
    payload = {"reason": f"Replaced by run {successor}.", "successor": successor}
    return InboxMessage(run_id, InboxKind.CANCEL, payload=json.dumps(payload))


def turns_owed(messages: Sequence[InboxMessage]) -> list[InboxMessage]:
    """The answers to those messages that ask a run which no longer exists to make way."""
    asked = [json.loads(message.payload or "{}") for message in messages if message.kind is InboxKind.CANCEL]
    return [InboxMessage(news["successor"], InboxKind.RESOURCE_FREE) for news in asked if "successor" in news]


_ACTIONS: dict[str, type[inputs.Action]] = {
    "pause": inputs.Pause,
    "resume": inputs.Resume,
    "skip": inputs.Skip,
    "cancel": inputs.Cancel,
}


def action_message(run: RunRow, action: inputs.Action) -> InboxMessage:
    """An action that takes effect once its caller has committed, unless the run has by then left this position."""
    expected: dict[str, Any] = {}
    if isinstance(action, inputs.Skip):
        expected = {"visit": run.visit, "phase": run.phase.value}
    elif isinstance(action, inputs.Resume) and run.paused_from == "attempt":
        expected = {"fence": run.fence}  # not a later pause, which may be at a step that must never run twice
    payload = json.dumps({"options": asdict(action), "expected": expected})
    return InboxMessage(run.id, InboxKind.ACTION, type(action).__name__.lower(), payload)


def _action(draft: TransitionBuilder, name: str, news: dict[str, Any]) -> None:
    action = _ACTIONS[name](**news["options"])
    try:
        if any(getattr(draft.run, field) != value for field, value in news["expected"].items()):
            raise InvalidTransition(f"The run had moved on by the time that this {name} was committed.")
        apply(draft, action)
    except InvalidTransition as refusal:
        draft.record("operator", "refused", actor=action.by, detail=str(refusal))


def apply(draft: TransitionBuilder, happened: inputs.ExternalInput) -> None:
    run = draft.run
    if isinstance(happened, inputs.Delivered):
        _delivered(draft, happened)
        return
    if isinstance(happened, inputs.Wake):
        if run.status is Status.WAITING and run.phase is Phase.TICK and not run.ticket:
            draft.ready()
        return
    action = type(happened).__name__.lower()
    if run.status.ended:
        raise InvalidTransition(
            f"Cannot {action} run {run.id}: it has {_ENDED[run.status]}. Use restart for a new run."
        )
    match happened:
        case inputs.Pause():
            _pause(draft, happened)
        case inputs.Resume():
            _resume(draft, happened)
        case inputs.Skip():
            _skip(draft, happened)
        case inputs.Cancel():
            if position.is_ending(run) and not happened.force:
                raise InvalidTransition(
                    f"Run {run.id} is already ending. Let it clean up, resume or skip it if it is paused, or cancel "
                    "it with force."
                )
            _cancel(draft, happened)
        case _:
            assert_never(happened)


_ENDED = {Status.FINISHED: "finished", Status.FAILED: "failed", Status.CANCELLED: "been cancelled"}


def _pause(draft: TransitionBuilder, happened: inputs.Pause) -> None:
    run = draft.run
    if run.status is Status.PAUSED:
        raise InvalidTransition(f"Run {run.id} is already paused.")
    if run.request and run.request["to"] == "end":
        raise InvalidTransition(f"Cannot pause run {run.id}: it is being cancelled.")
    draft.record("operator", "paused", actor=happened.by, detail=happened.reason)
    reason = happened.reason or f"Paused by {happened.by or 'an operator'}. Resume it to go on."
    if run.status is Status.RUNNING:
        run.request, run.reason = {"to": "pause", "reason": reason}, "It will pause when this attempt ends."
    else:
        draft.pause_on_request(reason)


def _resume(draft: TransitionBuilder, happened: inputs.Resume) -> None:
    run = draft.run
    withdraws = run.request is not None and run.request["to"] == "pause" and happened.step is None
    if run.status is not Status.PAUSED and not withdraws:
        raise InvalidTransition(f"Cannot resume run {run.id}: it is {run.status}, not paused.")
    if happened.step and (position.is_ending(run) or run.phase is Phase.ACQUIRE_KEY):
        raise InvalidTransition(
            f"Run {run.id} is ending or has not begun, so it cannot go to a step. Resume it as it is."
        )
    draft.record("operator", "resumed", actor=happened.by, detail=happened.step)
    if withdraws:
        run.request = run.reason = None
        return
    if happened.step:
        _forget_missing_step(draft)
        run.result = None  # of a finish whose on_exit had not run yet
        draft.leave({"to": "goto", "step": happened.step})
        return
    source, due_at = run.paused_from, run.due_at
    run.failures, run.crashes, run.error_type = 0, 0, None
    run.attempt += source == "attempt"
    if source != Status.WAITING:
        draft.ready(due_at)
    elif run.held:
        draft.wait(None, "Waiting for its turn under its parent's limit.")
    elif run.phase is Phase.ACQUIRE_KEY:
        draft.ready()
    else:
        draft.carry_on()


def _forget_missing_step(draft: TransitionBuilder) -> None:
    """A step that no worker has cannot run its on_exit, and must not keep the run from leaving it."""
    if position.is_paused_for_code(draft.run):
        draft.stop_waiting()  # first, or its signals would count as early ones for a later step
        draft.forget_entry()


def _skip(draft: TransitionBuilder, happened: inputs.Skip) -> None:
    run = draft.run
    if run.status is Status.RUNNING:
        raise InvalidTransition(f"Cannot skip {run.step} of run {run.id} while it is running. Pause the run first.")
    unwinding = run.phase is Phase.PLAN_COMPENSATION and position.is_paused_for_code(run)
    between = run.phase in (Phase.ACQUIRE_KEY, Phase.LEAVE, Phase.PLAN_COMPENSATION) or (
        run.phase is Phase.JOIN and run.then
    )
    if (between or run.held) and not unwinding:
        raise InvalidTransition(f"Run {run.id} is between steps, so there is nothing to skip.")
    if position.is_paused_for_code(run) and draft.spec is None and run.ending is None:
        raise InvalidTransition(f"No worker knows what follows {run.step} in run {run.id}. Resume it at a step.")
    draft.record("operator", "skipped", actor=happened.by, hook=position.PHASE_HOOKS.get(run.phase))
    if unwinding:
        run.compensable = None
        draft.begin(Phase.PLAN_COMPENSATION)
        draft.ready()
    elif run.phase is Phase.COMPENSATE:
        run.undo = (run.undo or [])[1:] or None
        draft.undo_next()
    elif run.phase is Phase.REMIND and not position.is_paused_for_code(run):
        # Only the reminder: the wait goes on. A worker with the code knows when the next one is due.
        draft.begin(Phase.REMIND)
        run.waived = True
        draft.ready()
    elif run.phase in (Phase.EXIT, Phase.RESET):
        draft.notify("step_left")
        draft.forget_entry()
        draft.leave(run.then or NEXT)
    else:
        draft.leave(NEXT)


def _cancel(draft: TransitionBuilder, happened: inputs.Cancel) -> None:
    run = draft.run
    draft.record("operator", "forced" if happened.force else "cancelled", actor=happened.by, detail=happened.reason)
    how = ending(Status.CANCELLED, happened.reason or f"Cancelled by {happened.by or 'an operator'}.")
    if happened.force:
        if position.live_children(run):
            payload = {"reason": f"Its parent {run.id} was cancelled by force.", "force": True}
            draft.out.cancel_children = json.dumps(payload)
        run.task_id = None
        draft.set_aside(exited=False)
        draft.mark_ending(how)
        draft.end()
    elif run.status is Status.RUNNING:
        run.request, run.reason = how, "It will be cancelled when this attempt ends."
    else:
        _forget_missing_step(draft)
        draft.leave(how)


def _delivered(draft: TransitionBuilder, happened: inputs.Delivered) -> None:
    run = draft.run
    draft.out.received, draft.keeps_ticket = list(happened.messages), True
    for message in happened.messages:
        if message.kind in (InboxKind.SIGNAL, InboxKind.EVENT):
            _mail(draft, message)
            continue
        news = json.loads(message.payload or "{}")
        if message.kind is InboxKind.CANCEL:
            _cancel_message(draft, news)
        elif message.kind is InboxKind.ACTION:
            _action(draft, message.name or "", news)
        elif run.status.ended:
            continue
        elif message.kind is InboxKind.CHILD:
            _child(draft, news)
        elif message.kind is InboxKind.RESOURCE_FREE and (run.ticket or run.phase is Phase.ACQUIRE_KEY):
            draft.wake()
        elif message.kind is InboxKind.START_CHILD and run.held:
            run.held = False
            if run.status is Status.PAUSED:
                draft.wake()
                run.due_at, run.tick_at = max(position.at(run.tick_at) or draft.now, draft.now), None
            else:
                draft.set_off()
    if run.status is Status.WAITING and run.phase is Phase.JOIN:
        draft.carry_on()


def _mail(draft: TransitionBuilder, message: InboxMessage) -> None:
    run, name = draft.run, message.name or ""
    # An event is for the visit that subscribed, and that visit may have stopped waiting without being over yet.
    wanted = position.takes(run, name, message.visit) and (message.kind is InboxKind.SIGNAL or run.subscribed)
    draft.record(
        "signal", "received" if wanted else "unused", detail=name, actor=message.sender, output=_shown(draft, message)
    )
    draft.returns_events |= message.kind is InboxKind.EVENT and not wanted
    if wanted and message.id is not None:
        mail = run.mail or {}
        run.mail = {**mail, name: mail.get(name, 0) + 1}
        draft.out.kept.append(message.id)
        # Without the code, only a worker can tell whether the step has gained this signal since the wait began.
        maybe = draft.spec is None and run.listening and run.phase is Phase.TICK
        if (maybe or position.signalled(run)) and not run.ticket:
            draft.wake()


def _shown(draft: TransitionBuilder, message: InboxMessage) -> str | None:
    """The payload as the history keeps it: without redacted values."""
    names = {*(draft.run.home or {}).get("redacted", ()), *(draft.definition.redacted if draft.definition else ())}
    hidden = payloads.hidden_in(message.payload_info)
    if message.payload is None or not (names or hidden):
        return message.payload
    payload = json.loads(message.payload)
    texts = redaction.spelt_out({*hidden, *redaction.values_under(names, payload)})
    return json.dumps(redaction.mask(payload, names, texts))


def _cancel_message(draft: TransitionBuilder, news: dict[str, Any]) -> None:
    run, successor, force = draft.run, news.get("successor"), news.get("force", False)
    if successor and run.status.ended:
        draft.post(successor, InboxKind.RESOURCE_FREE)
    elif successor:
        run.successors = sorted({*(run.successors or ()), successor})
    asked = run.request is not None and run.request["to"] == "end"
    if not run.status.ended and (force or not (asked or position.is_ending(run))):
        _cancel(draft, inputs.Cancel(None, news["reason"], force))


def _child(draft: TransitionBuilder, news: dict[str, Any]) -> None:
    brood = dict(draft.run.brood or {})
    brood["ended"] += news["ended"]
    if news["ended"] and news["no"] >= brood["released"] and draft.run.then is None:
        brood["ahead"] = [*brood.get("ahead", ()), news["no"]]
    if news["failure"]:
        brood["failed"] = brood.get("failed", 0) + 1
        brood.setdefault("failure", news["failure"][:4000])
    if news["stuck"]:
        others = [child for child in brood.get("stuck_ids", ()) if child != news["id"]]
        brood["stuck"] = brood.get("stuck", 0) + news["stuck"]
        brood["stuck_ids"] = [*others, news["id"]][:_NAMED_CHILDREN] if news["stuck"] > 0 else others
    draft.run.brood = brood
