"""Publishes events to the runs that listen for them."""

from __future__ import annotations

import functools
import json
from datetime import timedelta
from typing import Any

from orchestrator import validation
from orchestrator.authoring.options import Event
from orchestrator.authoring.state import encode_payload
from orchestrator.client.signalling import name_of, payload_info
from orchestrator.errors import InvalidInput, nearest
from orchestrator.runtime import delivery
from orchestrator.runtime.engine import Engine, log
from orchestrator.runtime.transactions import UnitOfWork, schema_map_of, writing
from orchestrator_stores.messages import events


def publish(engine: Engine, source: str | Event, payload: Any, key: Any, dedupe: Any, session: Any) -> bool:
    name = name_of(source, Event)
    key = None if key is None else validation.key(key, "An event's key")
    dedupe = None if dedupe is None else validation.key(dedupe, "dedupe")
    what = f"The payload of event {name!r}"
    definitions = list(engine.registry.flows.values())
    if not any(event.name == name for definition in definitions for event in definition.events):
        definitions = engine.registry.known()  # only then, since this may read what the workers have stored
    awaited = [event for definition in definitions for event in definition.events if event.name == name]
    if isinstance(source, Event) and source not in awaited:
        awaited.append(source)
    if key is None and awaited and all(wait.key for wait in awaited):
        raise InvalidInput(f"Every step that waits for {name!r} has a key, so without key= it would reach nobody.")
    unawaited = bool(definitions) and not any(bool(event.key) == (key is not None) for event in awaited)
    # Flows may read one event through different models, so each checks it and the payload is stored as given.
    text = engine.bounds.encode(payload, what)
    for wait in awaited:
        encode_payload(wait.adapter, json.loads(text), engine.bounds, what)
    schema_map = schema_map_of(engine, session)
    with writing(engine, session, one_statement=True) as unit:
        if unawaited and not events.has_subscribers(unit.connection, name, key):  # such as a pipeline's job
            _warn_of_unawaited(engine, name)
        info = payload_info(engine, payload, text)
        event_id = events.add(unit.connection, name, key, text, dedupe, engine.database.now(), info, schema_map)
        if event_id is None and key is not None and dedupe is not None:
            event_id = _renew(engine, unit, events.token(name, key, dedupe, schema_map))
        if event_id is not None:
            unit.after_commit(lambda: delivery.broadcast(engine, event_id))
    return event_id is not None


def _renew(engine: Engine, unit: UnitOfWork, token: str) -> int | None:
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
    definitions = engine.registry.known()
    known = {event.name for definition in definitions for event in definition.events}
    if name in known:
        hint = " Its steps wait for it without a key, so publish it without one."
    elif any(name in definition.signals for definition in definitions):
        hint = " That is a signal: send it with flows.signal."
    else:
        hint = nearest(name, known)
    log.warning("No flow in this process waits for the event %r as it was published.%s", name, hint)
