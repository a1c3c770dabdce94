"""Sends a signal to one run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator import validation
from orchestrator.authoring import payloads
from orchestrator.authoring.definition import Definition
from orchestrator.authoring.options import Event, Signal
from orchestrator.authoring.state import encode_payload
from orchestrator.client.reading import not_found, run_id_of
from orchestrator.errors import InvalidInput, StaleSignal, UnknownSignal, nearest
from orchestrator.machine import position
from orchestrator.runtime import delivery
from orchestrator.runtime.current import step_of
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.transactions import writing, writing_apart
from orchestrator.validation import whole
from orchestrator_stores.columns import digest
from orchestrator_stores.enums import InboxKind
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import NO_VISIT, InboxMessage, RunRow, Transition
from orchestrator_stores.runs import checkpoints


@dataclass(frozen=True, slots=True)
class _Sending:
    name: str
    payload: Any
    token: str | None
    sender: str | None
    session: Any
    asked: bool


class _Overtaken(Exception):
    """An older message, such as a cancel, moved the run on as it was delivered with the signal."""


class Sent(NamedTuple):
    """The run that took a signal. `message_id` is None if its `dedupe` had been sent before."""

    run_id: str
    message_id: int | None
    token: str | None


def name_of(source: str | Signal | Event, kind: type[Signal | Event]) -> str:
    """The name of a signal or an event, which may be given as its object."""
    if isinstance(source, Signal | Event) and not isinstance(source, kind):
        remedy = "That is an Event: use publish." if kind is Signal else "That is a Signal: send it with signal or ask."
        raise InvalidInput(f"{source.name!r} cannot be sent this way. {remedy}")
    what = "A signal's name" if kind is Signal else "An event's name"
    return source.name if isinstance(source, Signal | Event) else validation.name(source, what)


def signal(
    engine: Engine,
    run_id: Any,
    name: str | Signal,
    payload: Any,
    dedupe: Any,
    visit: int | None,
    session: Any,
    *,
    by: object = None,
    answers: int | None = None,
) -> bool:
    """With `answers`, only if the run has still been sent exactly that many signals."""
    return send(engine, run_id, name, payload, dedupe, visit, session, by=by, answers=answers).message_id is not None


def send(
    engine: Engine,
    run_id: Any,
    source: str | Signal,
    payload: Any,
    dedupe: Any,
    visit: int | None = None,
    session: Any = None,
    *,
    by: object = None,
    answers: int | None = None,
    asked: bool = False,
) -> Sent:
    """A signal that is `asked` commits by itself, since its sender goes on to wait for the reply."""
    run_id, name = run_id_of(run_id), name_of(source, Signal)
    dedupe = None if dedupe is None else validation.key(dedupe, "dedupe")
    if visit is not None:
        whole(visit, 1, "visit", InvalidInput)
    # A dedupe belongs to the run that the sender named, whichever of its children takes the signal.
    sending = _Sending(name, payload, dedupe and digest(run_id, name, dedupe), validation.actor(by), session, asked)
    while True:
        try:
            return Sent(run_id, _signal(engine, run_id, sending, visit, answers), sending.token)
        except _Overtaken:
            delivery.deliver(engine, [run_id])  # that delivery was rolled back with the signal
            raise StaleSignal(f"Run {run_id} moved on just before {name!r} reached it. Read the run again.") from None
        except UnknownSignal:
            if not (child := _relayed_to(engine, run_id, name, visit)):
                raise
        run_id, visit, answers = child, None, None


def _relayed_to(engine: Engine, run_id: str, name: str, visit: int | None) -> str | None:
    """The child that takes this signal in the run's place, as a pipeline's branch does."""
    with engine.database.connect() as connection:
        run = checkpoints.read(connection, run_id)
    definition = run and engine.registry.find(run)
    if not (run and definition and definition.relay and (child := definition.relay(run, name))):
        return None
    _check_visit(run, visit)
    return child


def _signal(engine: Engine, run_id: str, sending: _Sending, visit: int | None, answers: int | None) -> int | None:
    database, name, token = engine.database, sending.name, sending.token
    with writing_apart(engine) if sending.asked else writing(engine, sending.session) as unit:
        now = database.now()
        # A caller's transaction locks no run: it may hold the hero, which the run's step may be waiting for.
        # A dedupe may have to wait for such a transaction, so then the lock is taken only after the insert.
        if unit.joined or token:
            run = unit.latest(lambda connection: checkpoints.read(connection, run_id))
        else:
            run = checkpoints.lock(unit.connection, run_id)
        if run is None:
            raise not_found(run_id)
        awaited = _awaited(engine, run, name)
        text = encode_payload(awaited.adapter, sending.payload, engine.bounds, f"The payload of signal {name!r}")
        if token and unit.latest(lambda connection: inbox.has_seen(connection, token)):
            return None
        if answers is not None and unit.latest(lambda connection: inbox.count_signals(connection, run_id)) != answers:
            raise _already_answered(run)
        message = InboxMessage(
            run_id, InboxKind.SIGNAL, name, text, _visit_for(engine, run, awaited, visit), token, sending.sender
        )
        message.payload_info = payload_info(engine, sending.payload, text)
        message.asked = sending.asked or None
        message_id = inbox.post_once(unit.connection, message, now)
        if message_id is None:
            return None
        if unit.joined:
            unit.after_commit(lambda: delivery.deliver(engine, [run_id]))
            return message_id
        if token:
            run = checkpoints.lock(unit.connection, run_id)
            if run is None:
                raise not_found(run_id)
            if answers is not None and inbox.count_signals(unit.connection, run_id) != answers + 1:
                raise _already_answered(run)
            _check_taken(engine, run, name, visit, message.visit)
        if transition := delivery.read_messages(engine, unit.connection, run)[0]:
            if _is_overtaken(transition, name, message_id, visit):
                raise _Overtaken
            unit.after_commit(lambda: delivery.dispatch(engine, transition))
    return message_id


def payload_info(engine: Engine, payload: Any, text: str) -> str | None:
    step = step_of(engine)
    return payloads.info(payload, text, step.secrets if step else None)


def _already_answered(run: RunRow) -> StaleSignal:
    return StaleSignal(f"Run {run.id} was already answered since you looked at it. Look at it again.")


def _definition_of(engine: Engine, run: RunRow) -> Definition:
    return engine.registry.find(run) or engine.registry.named(run.flow)


def _awaited(engine: Engine, run: RunRow, name: str) -> Signal:
    definition = _definition_of(engine, run)
    if name not in definition.signals:
        is_event = any(event.name == name for event in definition.events)
        known = ", ".join(map(repr, definition.signals)) or "no signal"
        hint = (
            " That is an Event: use publish."
            if is_event
            else nearest(name, definition.signals) or f" It takes {known}."
        )
        raise UnknownSignal(f"{run.flow} neither waits for nor handles a signal {name!r}.{hint}")
    return definition.signals[name]


def _check_visit(run: RunRow, asked: int | None) -> None:
    if asked not in (None, run.visit):
        raise StaleSignal(f"Run {run.id} is at visit {run.visit} ({run.step}), not {asked}. Read the run again.")


def _visit_for(engine: Engine, run: RunRow, awaited: Signal, asked: int | None) -> int | None:
    """The visit that a signal is bound to, so that it cannot reach a later one. An early signal has none."""
    visit = run.visit if not awaited.queue and awaited.name in (run.wait.closed_signals) else None
    if awaited.name in _definition_of(engine, run).handlers:
        visit = NO_VISIT
    _check_taken(engine, run, awaited.name, asked, visit)
    return visit


def _is_overtaken(transition: Transition, name: str, message_id: int, asked: int | None) -> bool:
    run = transition.run
    if asked not in (None, run.visit):
        return True
    delivered = any(message.id == message_id for message in transition.received)
    return delivered and not (message_id in transition.kept and name in run.wait.unread)


def _check_taken(engine: Engine, run: RunRow, name: str, asked: int | None, bound: int | None) -> None:
    if run.status.ended or position.is_ending(run) or (bound == NO_VISIT and run.wait.handlers_closed):
        raise StaleSignal(f"Run {run.id} takes no more signals: it is {run.status if run.status.ended else 'ending'}.")
    _check_visit(run, asked)
    # A deploy may have given the step this signal since the run began to wait there.
    spec = _definition_of(engine, run).find(run.step)
    awaited = name in (run.wait.awaits) or (spec is not None and name in (spec.awaits))
    if not position.takes(run, name, bound) or (bound not in (None, NO_VISIT) and not awaited):
        raise StaleSignal(f"Run {run.id} has stopped waiting for {name!r}, and {run.step} is not waiting for it now.")
