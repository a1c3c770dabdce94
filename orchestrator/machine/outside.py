"""What operators and letters do to a run. None of it needs the flow's code or its state."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, assert_never

from orchestrator import payloads, redaction
from orchestrator.errors import InvalidTransition
from orchestrator.machine import happenings as on
from orchestrator.machine import position
from orchestrator.machine.draft import NEXT, Draft, ending
from orchestrator_stores.records import Letter, Phase, Post, RunRow, Status

_NAMED_CHILDREN = 5


def replacement(run_id: str, successor: str) -> Letter:
    """Asks a run to end, and to tell its successor when it has."""
    payload = {"reason": f"Replaced by run {successor}.", "successor": successor}
    return Letter(run_id, Post.CANCEL, payload=json.dumps(payload))


def turns_owed(letters: Sequence[Letter]) -> list[Letter]:
    """The answers to those letters that ask a run which no longer exists to make way."""
    asked = [json.loads(letter.payload or "{}") for letter in letters if letter.kind is Post.CANCEL]
    return [Letter(news["successor"], Post.TURN) for news in asked if "successor" in news]


_ACTIONS: dict[str, type[on.Action]] = {"pause": on.Pause, "resume": on.Resume, "skip": on.Skip, "cancel": on.Cancel}


def action_letter(run: RunRow, action: on.Action) -> Letter:
    """An action that takes effect once its caller has committed, unless the run has by then left this position."""
    expected: dict[str, Any] = {}
    if isinstance(action, on.Skip):
        expected = {"visit": run.visit, "phase": run.phase.value}
    elif isinstance(action, on.Resume) and run.paused_from == "attempt":
        expected = {"fence": run.fence}  # not a later pause, which may be at a step that must never run twice
    payload = json.dumps({"options": asdict(action), "expected": expected})
    return Letter(run.id, Post.ACTION, type(action).__name__.lower(), payload)


def _action(draft: Draft, name: str, news: dict[str, Any]) -> None:
    action = _ACTIONS[name](**news["options"])
    try:
        if any(getattr(draft.run, field) != value for field, value in news["expected"].items()):
            raise InvalidTransition(f"The run had moved on by the time that this {name} was committed.")
        apply(draft, action)
    except InvalidTransition as refusal:
        draft.record("operator", "refused", actor=action.by, detail=str(refusal))


def apply(draft: Draft, happened: on.Outside) -> None:
    run = draft.run
    if isinstance(happened, on.Delivered):
        _delivered(draft, happened)
        return
    if isinstance(happened, on.Wake):
        if run.status is Status.WAITING and run.phase is Phase.TICK and not run.ticket:
            draft.ready()
        return
    action = type(happened).__name__.lower()
    if run.status.ended:
        raise InvalidTransition(
            f"Cannot {action} run {run.id}: it has {_ENDED[run.status]}. Use restart for a new run."
        )
    match happened:
        case on.Pause():
            _pause(draft, happened)
        case on.Resume():
            _resume(draft, happened)
        case on.Skip():
            _skip(draft, happened)
        case on.Cancel():
            if position.doomed(run) and not happened.force:
                raise InvalidTransition(
                    f"Run {run.id} is already ending. Let it clean up, resume or skip it if it is paused, or cancel "
                    "it with force."
                )
            _cancel(draft, happened)
        case _:
            assert_never(happened)


_ENDED = {Status.FINISHED: "finished", Status.FAILED: "failed", Status.CANCELLED: "been cancelled"}


def _pause(draft: Draft, happened: on.Pause) -> None:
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


def _resume(draft: Draft, happened: on.Resume) -> None:
    run = draft.run
    withdraws = run.request is not None and run.request["to"] == "pause" and happened.step is None
    if run.status is not Status.PAUSED and not withdraws:
        raise InvalidTransition(f"Cannot resume run {run.id}: it is {run.status}, not paused.")
    if happened.step and (position.doomed(run) or run.phase is Phase.SUCCEED):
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
    elif run.phase is Phase.SUCCEED:
        draft.ready()
    else:
        draft.carry_on()


def _forget_missing_step(draft: Draft) -> None:
    """A step that no worker has cannot run its on_exit, and must not keep the run from leaving it."""
    if position.parked(draft.run):
        draft.stop_waiting()  # first, or its signals would count as early ones for a later step
        draft.forget_entry()


def _skip(draft: Draft, happened: on.Skip) -> None:
    run = draft.run
    if run.status is Status.RUNNING:
        raise InvalidTransition(f"Cannot skip {run.step} of run {run.id} while it is running. Pause the run first.")
    unwinding = run.phase is Phase.UNWIND and position.parked(run)
    between = run.phase in (Phase.SUCCEED, Phase.LEAVE, Phase.UNWIND) or (run.phase is Phase.JOIN and run.then)
    if (between or run.held) and not unwinding:
        raise InvalidTransition(f"Run {run.id} is between steps, so there is nothing to skip.")
    if position.parked(run) and draft.spec is None and run.ending is None:
        raise InvalidTransition(f"No worker knows what follows {run.step} in run {run.id}. Resume it at a step.")
    draft.record("operator", "skipped", actor=happened.by, hook=position.PHASE_HOOKS.get(run.phase))
    if unwinding:
        run.compensable = None
        draft.begin(Phase.UNWIND)
        draft.ready()
    elif run.phase is Phase.UNDO:
        run.undo = (run.undo or [])[1:] or None
        draft.undo_next()
    elif run.phase is Phase.REMIND and not position.parked(run):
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


def _cancel(draft: Draft, happened: on.Cancel) -> None:
    run = draft.run
    draft.record("operator", "forced" if happened.force else "cancelled", actor=happened.by, detail=happened.reason)
    how = ending(Status.CANCELLED, happened.reason or f"Cancelled by {happened.by or 'an operator'}.")
    if happened.force:
        if position.live_children(run):
            payload = {"reason": f"Its parent {run.id} was cancelled by force.", "force": True}
            draft.out.cancel_children = json.dumps(payload)
        if run.status is Status.RUNNING and position.pending_hook(run) in (None, "on_enter"):
            run.lost = "crashed"  # its attempt will never report
        run.task_id = None
        draft.set_aside(exited=False)
        draft.mark_ending(how)
        draft.end()
    elif run.status is Status.RUNNING:
        run.request, run.reason = how, "It will be cancelled when this attempt ends."
    else:
        _forget_missing_step(draft)
        draft.leave(how)


def _delivered(draft: Draft, happened: on.Delivered) -> None:
    run = draft.run
    draft.out.received, draft.keeps_ticket = list(happened.letters), True
    for letter in happened.letters:
        if letter.kind in (Post.SIGNAL, Post.EVENT):
            _mail(draft, letter)
            continue
        news = json.loads(letter.payload or "{}")
        if letter.kind is Post.CANCEL:
            _cancel_letter(draft, news)
        elif letter.kind is Post.ACTION:
            _action(draft, letter.name or "", news)
        elif run.status.ended:
            continue
        elif letter.kind is Post.CHILD:
            _child(draft, news)
        elif letter.kind is Post.TURN and (run.ticket or run.phase is Phase.SUCCEED):
            draft.wake()
        elif letter.kind is Post.RELEASE and run.held:
            run.held = False
            if run.status is Status.PAUSED:
                draft.wake()
                run.due_at, run.tick_at = max(position.at(run.tick_at) or draft.now, draft.now), None
            else:
                draft.set_off()
    if run.status is Status.WAITING and run.phase is Phase.JOIN:
        draft.carry_on()


def _mail(draft: Draft, letter: Letter) -> None:
    run, name = draft.run, letter.name or ""
    # An event is for the visit that subscribed, and that visit may have stopped waiting without being over yet.
    wanted = position.takes(run, name, letter.visit) and (letter.kind is Post.SIGNAL or run.subscribed)
    draft.record(
        "signal", "received" if wanted else "unused", detail=name, actor=letter.sender, output=_shown(draft, letter)
    )
    draft.returns_events |= letter.kind is Post.EVENT and not wanted
    if wanted and letter.id is not None:
        mail = run.mail or {}
        run.mail = {**mail, name: mail.get(name, 0) + 1}
        draft.out.kept.append(letter.id)
        # Without the code, only a worker can tell whether the step has gained this signal since the wait began.
        maybe = draft.spec is None and run.listening and run.phase is Phase.TICK
        if (maybe or position.signalled(run)) and not run.ticket:
            draft.wake()


def _shown(draft: Draft, letter: Letter) -> str | None:
    """The payload as the history keeps it: without redacted values."""
    names = {*(draft.run.home or {}).get("redacted", ()), *(draft.plan.redacted if draft.plan else ())}
    hidden = payloads.hidden_in(letter.payload_info)
    if letter.payload is None or not (names or hidden):
        return letter.payload
    payload = json.loads(letter.payload)
    texts = redaction.spelt_out({*hidden, *redaction.values_under(names, payload)})
    return json.dumps(redaction.mask(payload, names, texts))


def _cancel_letter(draft: Draft, news: dict[str, Any]) -> None:
    run, successor, force = draft.run, news.get("successor"), news.get("force", False)
    if successor and run.status.ended:
        draft.post(successor, Post.TURN)
    elif successor:
        run.successors = sorted({*(run.successors or ()), successor})
    asked = run.request is not None and run.request["to"] == "end"
    if not run.status.ended and (force or not (asked or position.doomed(run))):
        _cancel(draft, on.Cancel(None, news["reason"], force))


def _child(draft: Draft, news: dict[str, Any]) -> None:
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
