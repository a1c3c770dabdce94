"""Where a step may lead, for drawing."""

from __future__ import annotations

from orchestrator.authoring.definition import Definition, StepSpec
from orchestrator.authoring.descriptions import FlowDescription
from orchestrator.authoring.exits import Exits, exits_in_source


def exits_of(definition: Definition, spec: StepSpec) -> Exits:
    source = definition.source
    if isinstance(source, type):
        return exits_in_source(source, spec)
    if isinstance(source, FlowDescription):
        return next(step.exits for step in (*source.steps, *source.handlers.values()) if step.name == spec.name)
    place = source.steps[spec.name]  # a pipeline, which knows
    if spec is definition.steps[spec.name]:
        return Exits(True, list(place.jumps), False, [], races=place.task is not None and place.task.type == "race")
    # Its handlers are named for the tasks that an event cancels.
    if place.task.then == "cancel":
        return Exits(False, [], False, ["cancel"])
    following = definition.steps[spec.name].next
    return Exits(False, [following], False, []) if following else Exits(False, [], False, ["finish"])
