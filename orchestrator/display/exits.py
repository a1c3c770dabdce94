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
    return Exits(True, list(source.steps[spec.name].jumps), False, [])  # a pipeline, which knows
