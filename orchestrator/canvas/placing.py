"""Which step of the engine runs a node, and on which queue. A task's step has the task's name."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from orchestrator.authoring.results import Route
from orchestrator.canvas.state import CanvasState
from orchestrator.runtime.engine import Engine
from orchestrator_tasks import signatures
from orchestrator_tasks.canvas import nodes
from orchestrator_tasks.canvas.nodes import Node

GROUP = "celery.group"  # starts a group's members
JOIN = "celery.join"  # goes on after them, or after a step that an operator has skipped
FIND = "celery.find"  # for a task that the process before did not know
SEND = "celery.send"
WAIT = "celery.wait"
PACED = " at "


def placement_of(engine: Engine, state: CanvasState, node: Node) -> signatures.Placement:
    """The queue and priority that the run was started with outrank a task's route, but not its signature."""
    options: dict[str, Any] = node.get("options", {})
    if state.queue and not ("exchange" in options or "routing_key" in options):
        options = {"queue": state.queue} | options
    if state.priority is not None:
        options = {"priority": state.priority} | options
    return signatures.place(engine.app, node["task"], options, lambda: nodes.arguments_of(node, state.value))


def task_step(node: Node, placement: signatures.Placement) -> str:
    return f"{node['task']}{PACED}{placement.rate}" if placement.rate else node["task"]


def is_step_of(step: str, node: Node) -> bool:
    return step.partition(PACED)[0] == node["task"].partition(PACED)[0]


def step_for(engine: Engine, state: CanvasState, here: str | None, inherited: int | None = None) -> tuple[str, Route]:
    """The step and the route of the node that is due.

    `here` is a queue that is known to have a worker with this library. `inherited` is the predecessor's priority.
    """
    node = state.nodes[0]
    if nodes.is_group(node):
        first = next(nodes.first_tasks([node]), None)
        if here is None and first and first["task"] in engine.app.tasks:
            here = placement_of(engine, state, first).queue
        return GROUP, Route(here or state.queue, state.priority if inherited is None else inherited, None)
    placement = placement_of(engine, state, node)
    priority = inherited if placement.priority is None else placement.priority
    if node["task"] not in engine.app.tasks:
        return FIND, Route(here or state.queue, priority, None)
    return task_step(node, placement), Route(placement.queue, priority, placement.timeout)


def release(state: CanvasState, now: datetime) -> float | datetime | None:
    """Note that the first node falls due now. Returns its countdown or its eta."""
    options = state.nodes[0].get("options", {})
    state.released = now.timestamp() if "expires" in options or "countdown" in options else None
    return signatures.delay_of(options) if options else None
