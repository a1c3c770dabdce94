"""Finds what a run that has failed or been cancelled must undo, a page at a time."""

from __future__ import annotations

from orchestrator.authoring.definition import Definition
from orchestrator.machine import inputs, position
from orchestrator.machine.results import COMPLETED
from orchestrator_stores.db.database import Database
from orchestrator_stores.engine_state import Compensation
from orchestrator_stores.enums import HookName
from orchestrator_stores.records import Entry, RunRow
from orchestrator_stores.runs import checkpoints, effects

_VISITS_AT_ONCE = 50
_CHILDREN_AT_ONCE = 200


def plan(database: Database, run: RunRow, definition: Definition) -> inputs.CompensationPlanned:
    """Newest visit first. A step's children come before the step itself, since they began after it."""
    before = run.cleanup.unplanned_before or run.visit + 1
    looped = [name for name in definition.compensable if _undoes_each_visit(definition, name)]
    others = [name for name in definition.compensable if name not in looped]
    with database.connect() as connection:
        owner = (checkpoints.read(connection, run.restart.effects_in) if run.restart.effects_in else run) or run
        entries = _one_for_each_step(definition, effects.of_steps(connection, owner.id, others))
        if looped:
            entries += effects.of_visits(connection, owner.id, looped, before, _VISITS_AT_ONCE)
        spawns = (
            effects.spawns_to_undo(connection, owner.id, before, _VISITS_AT_ONCE) if run.cleanup.undoes_children else []
        )
    found = [
        Compensation(step=step, completed=True, key="", visit=visit, children_before=highest + 1)
        for visit, step, highest in spawns
    ]
    found += [_of_entry(definition, owner, entry) for entry in entries if entry.visit < before]
    found.sort(key=lambda compensation: -(compensation.visit or 0))
    visits = list(dict.fromkeys(compensation.visit for compensation in found))
    if len(visits) < _VISITS_AT_ONCE:
        return inputs.CompensationPlanned(found)
    last = visits[_VISITS_AT_ONCE - 1] or 0
    return inputs.CompensationPlanned([each for each in found if (each.visit or 0) >= last], last)


def _undoes_each_visit(definition: Definition, step: str) -> bool:
    spec = definition.find(step)
    return spec is not None and spec.hooks[HookName.COMPENSATE].each_visit


def _name_now(definition: Definition, step: str) -> str:
    spec = definition.find(step)
    return spec.name if spec else step


def _one_for_each_step(definition: Definition, entries: list[Entry]) -> list[Entry]:
    """A step that was renamed may have an entry under each of its names. The newest counts."""
    return list({_name_now(definition, entry.step): entry for entry in reversed(entries)}.values())


def _of_entry(definition: Definition, owner: RunRow, entry: Entry) -> Compensation:
    key = position.idempotency_key(owner, entry.visit, entry.tick or 0, entry.hook)
    completed = entry.hook is None and entry.outcome in COMPLETED
    return Compensation(step=_name_now(definition, entry.step), completed=completed, key=key, visit=entry.visit)


def next_children(database: Database, run: RunRow) -> inputs.ChildrenToUndo:
    """No more of them than their spawn's `limit` allows at once."""
    spawn, parent_id = run.cleanup.compensations[0], run.restart.effects_in or run.id
    assert spawn.visit is not None and spawn.children_before is not None
    with database.connect() as connection:
        page = effects.finished_children(connection, parent_id, spawn.visit, spawn.children_before, _CHILDREN_AT_ONCE)
    chosen = [child for child in page if position.can_be_undone(child)]
    limit = next((child.options.branch.limit for child in chosen if child.options.branch), None)
    if limit is not None and len(chosen) > limit:
        return inputs.ChildrenToUndo([child.id for child in chosen[:limit]], chosen[limit - 1].child_no)
    before = page[-1].child_no if len(page) == _CHILDREN_AT_ONCE else None
    return inputs.ChildrenToUndo([child.id for child in chosen], before)
