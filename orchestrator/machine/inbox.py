"""What each kind of inbox message does to a run. None of it needs the flow's code."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import get_args

from orchestrator import redaction
from orchestrator.authoring.payloads import hidden_in
from orchestrator.machine import beginning, branches, handlers, inputs, operators, position, refusals, undoing
from orchestrator.machine.builder import TransitionBuilder
from orchestrator.machine.payloads import ActionRequest, CancelRequest, ChildUpdate, Successor, UndoRequest
from orchestrator_stores.engine_state import End
from orchestrator_stores.enums import InboxKind, Outcome, PausedFrom, Phase, Status
from orchestrator_stores.records import NO_VISIT, InboxMessage, RunRow

_ACTIONS: dict[str | None, type[inputs.Action]] = {kind.__name__.lower(): kind for kind in get_args(inputs.Action)}


def action_message(run: RunRow, action: inputs.Action) -> InboxMessage:
    """An action that takes effect once its caller has committed, unless the run has by then left this position."""
    request = ActionRequest(options=asdict(action))
    if isinstance(action, inputs.Wake):
        request = ActionRequest(options=request.options, visit=run.visit)
    elif isinstance(action, inputs.Skip):
        phase, fence = refusals.phase_to_skip(run), refusals.fence_to_skip(run)
        request = ActionRequest(options=request.options, visit=run.visit, phase=phase, fence=fence)
    elif isinstance(action, inputs.Resume) and run.control.paused_from is PausedFrom.ATTEMPT:
        # Not a later pause, which may be at a step that must never run twice.
        request = ActionRequest(options=request.options, fence=run.fence)
    return InboxMessage(run.id, InboxKind.ACTION, type(action).__name__.lower(), request.text())


def needs_state(message: InboxMessage) -> bool:
    """True if the message can only be delivered to a row that was read with its state."""
    return message.kind is InboxKind.UNDO or (message.kind is InboxKind.ACTION and message.name == "patch")


def cancels(message: InboxMessage) -> bool:
    return message.kind is InboxKind.CANCEL or (message.kind is InboxKind.ACTION and message.name == "cancel")


def answers_for_pruned_run(messages: Sequence[InboxMessage]) -> list[InboxMessage]:
    """Tells the runs that wait for one which no longer exists that it has gone."""
    answers = []
    for message in messages:
        successor = None
        if message.kind is InboxKind.UNDO:
            answers.append(undoing.nothing_to_undo(message.run_id, UndoRequest.of(message)))
        elif message.kind is InboxKind.AWAIT_END:
            successor = Successor.of(message).successor
        elif message.kind is InboxKind.CANCEL:
            successor = CancelRequest.of(message).successor
        if successor:
            answers.append(InboxMessage(successor, InboxKind.RESOURCE_FREE))
    return answers


def deliver(builder: TransitionBuilder, messages: Sequence[InboxMessage]) -> None:
    run = builder.run
    builder.out.received, builder.keeps_ticket = list(messages), True
    for message in messages:
        if message.kind in (InboxKind.SIGNAL, InboxKind.EVENT):
            _signal(builder, message)
        elif message.kind is InboxKind.CANCEL:
            _cancel(builder, CancelRequest.of(message))
        elif message.kind is InboxKind.AWAIT_END:
            _add_successor(builder, Successor.of(message).successor)
        elif message.kind is InboxKind.UNDO:
            undoing.undo(builder, UndoRequest.of(message))
        elif message.kind is InboxKind.ACTION:
            _action(builder, message)
        elif run.status.ended:
            continue
        elif message.kind is InboxKind.CHILD:
            branches.count(builder, ChildUpdate.of(message))
        elif message.kind is InboxKind.RESOURCE_FREE and run.phase is Phase.ACQUIRE_KEY:
            beginning.look_again(builder)
        elif message.kind is InboxKind.RESOURCE_FREE and run.ticket:
            builder.wake()
        elif message.kind is InboxKind.START_CHILD and run.control.held:
            _start_child(builder)
    if run.status is Status.WAITING and run.phase in (Phase.JOIN, Phase.JOIN_REST):
        builder.schedule_next()


def _signal(builder: TransitionBuilder, message: InboxMessage) -> None:
    run, wait, name = builder.run, builder.run.wait, message.name or ""
    # An event is for the visit that subscribed, and that visit may have stopped waiting without being over yet.
    listening = message.kind is InboxKind.SIGNAL or wait.subscribed or message.visit == NO_VISIT
    wanted = position.takes(run, name, message.visit) and listening
    if message.visit == NO_VISIT:
        handlers.learn_names(builder, [name])
    if message.asked and not wanted:
        builder.out.answers = True
    outcome = Outcome.RECEIVED if wanted else Outcome.UNUSED
    builder.record("signal", outcome, detail=name, actor=message.sender, output=_masked_payload(builder, message))
    if message.kind is InboxKind.EVENT and not wanted:
        builder.returns_events = True
    if wanted and message.id is not None:
        wait.unread = {**wait.unread, name: wait.unread.get(name, 0) + 1}
        builder.out.kept.append(message.id)
        # Without the code, only a worker can tell whether the step has gained this signal since the wait began.
        maybe = builder.spec is None and wait.listening and run.phase is Phase.TICK and name not in wait.handled
        if (maybe or position.signalled(run)) and not run.ticket:
            builder.wake()


def _masked_payload(builder: TransitionBuilder, message: InboxMessage) -> str | None:
    names = {*builder.run.options.overrides.redacted, *(builder.definition.redacted if builder.definition else ())}
    hidden = hidden_in(message.payload_info)
    if message.payload is None or not (names or hidden):
        return message.payload
    if message.name in names:
        return json.dumps(redaction.MASK)
    payload = json.loads(message.payload)
    texts = redaction.spelt_out({*hidden, *redaction.values_under(names, payload)})
    return json.dumps(redaction.mask(payload, names, texts))


def _add_successor(builder: TransitionBuilder, successor: str) -> None:
    run = builder.run
    if run.status.ended:
        builder.post(successor, InboxKind.RESOURCE_FREE)
    else:
        run.related.successors = tuple(sorted({*run.related.successors, successor}))


def _cancel(builder: TransitionBuilder, request: CancelRequest) -> None:
    run = builder.run
    if request.successor:
        _add_successor(builder, request.successor)
    action = inputs.Cancel(None, request.reason, request.force)
    repeated = isinstance(run.control.request, End) and not request.force
    if not repeated and not refusals.refusal(run, action, builder.spec):
        operators.apply(builder, action)


def _action(builder: TransitionBuilder, message: InboxMessage) -> None:
    run, request = builder.run, ActionRequest.of(message)
    action = _ACTIONS[message.name](**request.options)
    reason = refusals.refusal(run, action, builder.spec)
    if _has_moved_on(run, action, request):
        reason = f"The run had moved on by the time that this {message.name} was committed."
    if reason:
        builder.record("operator", Outcome.REFUSED, actor=action.by, detail=reason)
    else:
        operators.apply(builder, action)


def _has_moved_on(run: RunRow, action: inputs.Action, request: ActionRequest) -> bool:
    if request.visit not in (None, run.visit) or request.phase not in (None, refusals.phase_to_skip(run)):
        return True
    if request.fence is not None:
        # The request's fence counts the actions before it, which raise the run's only when this delivery ends.
        return run.fence > request.fence
    # A resume that was meant for an attempt's pause has a fence. This one's caller saw an operator's pause.
    return isinstance(action, inputs.Resume) and run.control.paused_from is PausedFrom.ATTEMPT


def _start_child(builder: TransitionBuilder) -> None:
    builder.run.control.held = False
    if builder.run.status is Status.PAUSED:
        builder.wake()
        builder.run.due_at = builder.take_start_time()
    else:
        builder.start_after_hold()
