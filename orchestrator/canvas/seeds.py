"""Makes the runs of a canvas: its own, those of its groups' members, and those of its links and errbacks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from orchestrator.authoring.definition import CANVAS, Definition, NewRun
from orchestrator.canvas import placing
from orchestrator.canvas.state import CanvasState
from orchestrator.errors import StateError
from orchestrator.runtime.engine import Engine
from orchestrator_stores.records import NAME_LENGTH
from orchestrator_tasks.canvas import backend, nodes
from orchestrator_tasks.canvas.nodes import Chain, Node

_STATES_A_CANVAS = 8  # a whole canvas may be this many times `max_state_bytes`


def name_of(chain: Chain) -> str:
    """The flow's name, which has the first task and the last. Runs are listed by it, and a `key` holds within it."""
    first, last = next(nodes.tasks_in(chain), None), next(nodes.tasks_in(chain[-1:]), None)
    names = dict.fromkeys(node["task"] for node in (first, last) if node)
    return (CANVAS + ("|".join(names) or "empty"))[:NAME_LENGTH]


def seed(engine: Engine, definition: Definition, state: CanvasState, here: str | None = None) -> NewRun:
    step, route = placing.step_for(engine, state, here)
    delay = placing.release(state, engine.database.estimate())
    state.released = None  # it counts from the run's creation, so that equal canvases have equal states
    text = definition.codec.dump(state)
    if len(text) > (most := _STATES_A_CANVAS * engine.settings.max_state_bytes):
        raise StateError(
            f"The canvas is over the limit of {most:,} bytes ({_STATES_A_CANVAS} times max_state_bytes). Keep large "
            "data elsewhere and pass its id"
        )
    return NewRun(definition, text, route.queue, route.priority, route.timeout, delay=delay, step=step)


def whole(engine: Engine, definition: Definition, state: CanvasState) -> NewRun:
    """The run of a whole canvas. Its ending is reported if somebody may wait for it in the result backend."""
    last = state.nodes[-1]
    awaited = "id" in last and backend.has_backend(engine.app)
    awaited = awaited and (nodes.is_group(last) or backend.is_stored(engine.app, last, backend.states.FAILURE))
    return replace(seed(engine, definition, state), reports_end=awaited)


def following(state: CanvasState, chain: Chain, **fields: Any) -> CanvasState:
    """The first state of a run that comes from this one."""
    shared = {name: getattr(state, name) for name in ("root", "queue", "priority", "reply_to")}
    return CanvasState(nodes=list(chain), **(shared | fields))


def summary(node: Node) -> Node:
    """Enough of a node to write its state to the result backend."""
    kept: Any = {name: value for name, value in node.items() if name in ("id", "task", "size")}
    if "ignore_result" in node.get("options", ()):
        kept["options"] = {"ignore_result": node["options"]["ignore_result"]}
    return kept  # type: ignore[no-any-return]
