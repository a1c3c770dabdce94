"""Sends signals to one run and events to many."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from orchestrator import courier, names, payloads
from orchestrator.engine import Engine, log
from orchestrator.errors import InvalidInput, StaleSignal, UnknownSignal, nearest
from orchestrator.machine import position
from orchestrator.options import Signal, whole
from orchestrator.reading import not_found, run_id_of
from orchestrator.state import encode_payload
from orchestrator.writing import Writing, schema_map_of, step_of, writing
from orchestrator_stores import checkpoints, events, inbox
from orchestrator_stores.columns import digest
from orchestrator_stores.records import Letter, Post, RunRow


@dataclass(frozen=True, slots=True)
class _Sending:
    name: str
    payload: Any
    token: str | None
    sender: str | None
    session: Any


def signal(
    engine: Engine,
    run_id: Any,
    name: str,
    payload: Any,
    dedupe: Any,
    visit: int | None,
    session: Any,
    *,
    by: object = None,
    answers: int | None = None,
) -> bool:
    """With `answers`, only if the run has still been sent exactly that many signals."""
    run_id, name = run_id_of(run_id), names.name(name, "A signal's name")
    dedupe = None if dedupe is None else names.key(dedupe, "dedupe")
    if visit is not None:
        whole(visit, 1, "visit", InvalidInput)
    # A dedupe belongs to the run that the sender named, whichever of its children takes the signal.
    sending = _Sending(name, payload, dedupe and digest(run_id, name, dedupe), names.actor(by), session)
    while True:
        try:
            return _signal(engine, run_id, sending, visit, answers)
        except UnknownSignal:
            if not (child := _relayed_to(engine, run_id, name, visit)):
                raise
        run_id, visit, answers = child, None, None


def answers(engine: Engine, run_id: Any) -> int:
    """How many signals the run has been sent."""
    with engine.database.connect() as connection:
        return inbox.count_signals(connection, run_id_of(run_id))


def _relayed_to(engine: Engine, run_id: str, name: str, visit: int | None) -> str | None:
    """The child that takes this signal in the run's place, as a pipeline's branch does."""
    with engine.database.connect() as connection:
        run = checkpoints.read(connection, run_id)
    plan = run and engine.registry.find(run)
    if not (run and plan and plan.relay and (child := plan.relay(run, name))):
        return None
    _check_visit(run, visit)
    return child


def _signal(engine: Engine, run_id: str, sending: _Sending, visit: int | None, answers: int | None) -> bool:
    database, name, token = engine.database, sending.name, sending.token
    with writing(engine, sending.session) as unit:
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
            return False
        if answers is not None and unit.latest(lambda connection: inbox.count_signals(connection, run_id)) != answers:
            raise _already_answered(run)
        letter = Letter(run_id, Post.SIGNAL, name, text, _visit_for(engine, run, awaited, visit), token, sending.sender)
        letter.payload_info = _payload_info(engine, sending.payload, text)
        if not inbox.post_once(unit.connection, letter, now):
            return False
        if unit.joined:
            unit.after_commit(lambda: courier.deliver(engine, [run_id]))
            return True
        if token:
            run = checkpoints.lock(unit.connection, run_id)
            if run is None:
                raise not_found(run_id)
            if answers is not None and inbox.count_signals(unit.connection, run_id) != answers + 1:
                raise _already_answered(run)
            _check_taken(engine, run, name, visit, letter.visit)
        if transition := courier.read_letters(engine, unit.connection, run)[0]:
            unit.after_commit(lambda: courier.dispatch(engine, transition))
    return True


def _payload_info(engine: Engine, payload: Any, text: str) -> str | None:
    step = step_of(engine)
    return payloads.info(payload, text, step._secrets if step else None)


def _already_answered(run: RunRow) -> StaleSignal:
    return StaleSignal(f"Run {run.id} was already answered since you looked at it. Look at it again.")


def _awaited(engine: Engine, run: RunRow, name: str) -> Signal:
    plan = engine.registry.find(run) or engine.registry.named(run.flow)
    if name not in plan.signals:
        is_event = any(wait.name == name for spec in plan.steps.values() for wait in spec.waits)
        known = ", ".join(map(repr, plan.signals)) or "no signal"
        hint = (
            " That is an Event: use publish." if is_event else nearest(name, plan.signals) or f" It waits for {known}."
        )
        raise UnknownSignal(f"{run.flow} never waits for a signal {name!r}.{hint}")
    return plan.signals[name]


def _check_visit(run: RunRow, asked: int | None) -> None:
    if asked not in (None, run.visit):
        raise StaleSignal(f"Run {run.id} is at visit {run.visit} ({run.step}), not {asked}. Read the run again.")


def _visit_for(engine: Engine, run: RunRow, awaited: Signal, asked: int | None) -> int | None:
    """The visit that a signal is bound to, so that it cannot reach a later one. An early signal has none."""
    visit = run.visit if not awaited.queue and awaited.name in (run.spent or ()) else None
    _check_taken(engine, run, awaited.name, asked, visit)
    return visit


def _check_taken(engine: Engine, run: RunRow, name: str, asked: int | None, bound: int | None) -> None:
    if run.status.ended or position.doomed(run):
        raise StaleSignal(f"Run {run.id} takes no more signals: it is {run.status if run.status.ended else 'ending'}.")
    _check_visit(run, asked)
    # A deploy may have given the step this signal since the run began to wait there.
    plan = engine.registry.find(run)
    spec = plan.find(run.step) if plan else None
    awaited = name in (run.awaits or ()) or (spec is not None and name in (spec.awaits or ()))
    if not position.takes(run, name, bound) or (bound is not None and not awaited):
        raise StaleSignal(f"Run {run.id} has stopped waiting for {name!r}, and {run.step} is not waiting for it now.")


def publish(engine: Engine, name: str, payload: Any, key: Any, dedupe: Any, session: Any) -> bool:
    name = names.name(name, "An event's name")
    key = None if key is None else names.key(key, "An event's key")
    dedupe = None if dedupe is None else names.key(dedupe, "dedupe")
    what = f"The payload of event {name!r}"
    specs = [spec for plan in engine.registry.flows.values() for spec in plan.steps.values()]
    awaited = [event for spec in specs for event in spec.events if event.name == name]
    if key is None and awaited and all(wait.key for wait in awaited):
        raise InvalidInput(f"Every step that waits for {name!r} has a key, so without key= it would reach nobody.")
    if specs and not any(bool(event.key) == (key is not None) for event in awaited):
        _warn_of_unawaited(engine, name)
    # Flows may read one event through different models, so each checks it and the payload is stored as given.
    text = engine.bounds.encode(payload, what)
    for wait in awaited:
        encode_payload(wait.adapter, json.loads(text), engine.bounds, what)
    schema_map = schema_map_of(engine, session)
    with writing(engine, session, one_statement=True) as unit:
        info = _payload_info(engine, payload, text)
        event_id = events.add(unit.connection, name, key, text, dedupe, engine.database.now(), info, schema_map)
        if event_id is None and key is not None and dedupe is not None:
            event_id = _renew(engine, unit, events.token(name, key, dedupe, schema_map))
        if event_id is not None:
            unit.after_commit(lambda: courier.broadcast(engine, event_id))
    return event_id is not None


def _renew(engine: Engine, unit: Writing, token: str) -> int | None:
    """A repeat counts if the first event expired without reaching a run. Returns its id in that case."""
    now = engine.database.now()
    before = now - timedelta(seconds=engine.settings.keep_events)
    event_id = unit.committed(lambda connection: events.expired(connection, token, before))
    if event_id is not None and events.renew(unit.connection, event_id, before, now):
        return event_id
    return None


@functools.lru_cache(maxsize=256)
def _warn_of_unawaited(engine: Engine, name: str) -> None:
    """Once for each name. It is no error: a flow that this process has not imported may wait for the event."""
    plans = engine.registry.flows.values()
    known = {event.name for plan in plans for spec in plan.steps.values() for event in spec.events}
    if name in known:
        hint = " Its steps wait for it without a key, so publish it without one."
    elif any(name in plan.signals for plan in plans):
        hint = " That is a signal: send it with flows.signal."
    else:
        hint = nearest(name, known)
    log.warning("No flow in this process waits for the event %r as it was published.%s", name, hint)
