"""A page of a run's children, each with the item that it was spawned for."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from orchestrator.authoring.definition import CANVAS, Definition
from orchestrator.client import browsing, spawns
from orchestrator.errors import InvalidInput
from orchestrator.pipelines import naming
from orchestrator.pipelines.language.model import Each
from orchestrator.snapshots import Run
from orchestrator.validation import one_of
from orchestrator.web.console.call import Call, whole_number
from orchestrator.worker.children import TASK_FLOW
from orchestrator_stores.enums import Status

PAGE = 25


class ChildPage(NamedTuple):
    """`items` has, by id, a child and what it was given."""

    spawn: spawns.Spawn
    status: str | None
    start: int
    runs: list[Run]
    items: dict[str, tuple[spawns.Child, str]]


def page_of(call: Call, parent: browsing.RunDetail) -> ChildPage | None:
    status, start = call.query.get("children") or None, whole_number(call.query, "child") or 0
    if status:
        one_of(status, list(map(str, Status)), "children", InvalidInput)
    spawn = spawns.read(call.engine, parent, whole_number(call.query, "spawn"), status, start, PAGE)
    if spawn is None:
        return None
    items = {
        each.run.id: (each, _given(each.run, parent.definition) if each.run.state else "") for each in spawn.children
    }
    return ChildPage(spawn, status, start, [each.run for each in spawn.children], items)


def _given(child: Run, parent: Definition | None) -> str:
    """A loop's item, a task's arguments, a job's inputs or a flow's fields."""
    state = child.state
    if child.flow == TASK_FLOW or ("arguments" in state and naming.is_branch(child.flow)):
        return f"{state.get('task')} {state.get('arguments')}"
    if child.flow.startswith(CANVAS):
        node = next(iter(state.get("nodes", ())), None) or state.get("done", {})
        return f"{node.get('task', 'group')} {node.get('arguments', '')}".strip()
    if naming.is_branch(child.flow):
        inputs, name = state.get("inputs", {}), _item_name(child.flow, parent)
        return _compact(inputs[name]) if name in inputs else ""
    fields = state.get("inputs", {}) if naming.is_job(child.flow) else state
    return ", ".join(f"{name}={_compact(value)}" for name, value in fields.items() if value is not None)


def _item_name(branch: str, parent: Definition | None) -> str | None:
    """The variable that holds a branch's item, if the branch is one of a loop."""
    for place in parent.source.steps.values() if parent else ():
        if isinstance(place.task, Each) and any(each.flow == branch for each in place.branches):
            return place.task.item_var
    return None


def _compact(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
