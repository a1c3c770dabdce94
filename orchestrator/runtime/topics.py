"""Works out the topics under which a run's handlers listen, from its state."""

from __future__ import annotations

from typing import Any

from orchestrator import validation
from orchestrator.authoring.definition import Definition
from orchestrator.authoring.options import Event
from orchestrator_stores.messages.events import topic
from orchestrator_tasks.step_task import SoftTimeLimitExceeded


def of_handlers(definition: Definition, state: Any, error: type[Exception]) -> dict[str, list[str]]:
    """By the event's name. An event has no topic while its key is None, or while there is no `state` to ask."""
    found: dict[str, set[str]] = {event.name: set() for event in definition.handler_events}
    for event in definition.handler_events:
        if event.key is None:
            found[event.name].add(topic(event.name, None))
        elif state is not None and (key := _key(definition, event, state, error)):
            found[event.name].add(topic(event.name, key))
    return {name: sorted(topics) for name, topics in found.items()}


def _key(definition: Definition, event: Event, state: Any, error: type[Exception]) -> str | None:
    assert event.key is not None
    what = f"The key of {event.name!r} in {definition.name}.{definition.handlers[event.name].name}"
    try:
        key = event.key(state)
    except SoftTimeLimitExceeded:
        raise
    except Exception as cause:
        raise error(f"{what} raised {type(cause).__name__}. It must return None while it is not known.") from cause
    return None if key in (None, "") else validation.key(key, what, error)
