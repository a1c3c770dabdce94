"""Works out the state that an operator's patch gives a run."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from orchestrator import redaction
from orchestrator.authoring.definition import CANVAS, PIPELINE, Definition, FieldCodec
from orchestrator.authoring.hidden_values import Secrets
from orchestrator.errors import InvalidTransition
from orchestrator.machine import inputs, position
from orchestrator.runtime.engine import Engine
from orchestrator_stores.records import RunRow


def has_fields(engine: Engine, run: RunRow) -> bool:
    """False for a pipeline, a canvas or a task, whose state is the engine's own."""
    return not run.flow.startswith((PIPELINE, CANVAS)) and run.flow not in engine.registry.built_in


def patch_for(engine: Engine, run: RunRow, changes: Mapping[str, Any], by: str | None) -> inputs.Patch:
    """`run` must have been read with its state. Raises `StateError` if the flow refuses the changes."""
    definition = _definition_of(engine, run)
    assert isinstance(definition.codec, FieldCodec)
    state = definition.codec.patched(run.state or "{}", run.version, changes)
    secrets = Secrets(run, definition.redacted)
    secrets.add_marked(state)
    saved = json.loads(state)
    shown = redaction.mask({name: saved.get(name) for name in changes}, secrets.names, secrets.texts())
    hidden = secrets.to_save(state, run.result)
    return inputs.Patch(by, shown, position.state_digest(run), state, definition.version, hidden)


def _definition_of(engine: Engine, run: RunRow) -> Definition:
    if not has_fields(engine, run):
        raise InvalidTransition(f"Run {run.id} is a pipeline, a canvas or a task, and has no fields to patch.")
    definition = engine.registry.named(run.flow)
    if not definition.can_load(run.version):
        raise InvalidTransition(
            f"Run {run.id} was saved by version {run.version}, which version {definition.version} cannot load here."
        )
    return definition
