"""Starts a new job in place of an ended one, from its first task."""

from __future__ import annotations

import json
from dataclasses import replace

from orchestrator.authoring.definition import NewRun
from orchestrator.authoring.hidden_values import Secrets
from orchestrator.client import inserting
from orchestrator.client.reading import not_found
from orchestrator.client.targets import RunTarget
from orchestrator.runtime import restarts
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.transactions import writing
from orchestrator_stores.records import INHERITED, RunRow
from orchestrator_stores.runs import checkpoints


def rerun(engine: Engine, old: RunRow, new: NewRun, by: str | None, seen: RunTarget | None) -> RunRow:
    """Start `new` with the old job's hero, key, context and queue, and link the two in their histories."""
    new = replace(new, queue=old.options.overrides.queue, priority=old.priority)
    fields = {name: getattr(old, name) for name in (*INHERITED, "hero_type", "hero_id", "run_key")}
    fields["hero_model"] = old.options.hero_model
    # An input that was secret stays masked, even if the latest version does not mark it.
    if hidden := Secrets(old).within(json.loads(new.state), json.loads(old.context or "{}")):
        fields["hidden"] = json.dumps(sorted(hidden))
    with writing(engine, None) as unit:
        # The lock keeps a second rerun, and pruning, waiting. A caller's transaction may lock no run.
        if not unit.joined and checkpoints.lock(unit.connection, old.id) is None:
            raise not_found(old.id)
        if seen:
            seen.check(unit.connection, old)
        run = inserting.insert(engine, unit, new, fields, "reject" if old.options.exclusive else "allow")
        checkpoints.record(unit.connection, restarts.notes(old, run, by))
    return run
