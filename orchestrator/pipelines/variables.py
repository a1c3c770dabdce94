"""Warns of each variable that an expression names and nothing before it sets.

That is no fault, since a caller may send inputs that are not declared.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from typing import Any

from orchestrator.errors import nearest
from orchestrator.pipelines.errors import Fault
from orchestrator.pipelines.expressions.syntax import variables_in
from orchestrator.pipelines.handlers.base import Evaluation
from orchestrator.pipelines.handlers.registry import Handlers
from orchestrator.pipelines.language.model import (
    BaseTask,
    Branch,
    Each,
    Fork,
    HandlerTask,
    InlineTask,
    Node,
    Parallel,
    Pipeline,
    StepTask,
    Switch,
)
from orchestrator.pipelines.language.reading import Document
from orchestrator.pipelines.values import shown

_MOST_WARNINGS = 100


def unknown_variables(pipeline: Pipeline, document: Document, handlers: Handlers) -> list[Fault]:
    """The warnings for a pipeline, which must have been made from this document."""
    walk, data = _Walk(document, handlers), document.data
    known: set[str] = set()
    for entry, written in zip(pipeline.inputs, data.get("inputs") or (), strict=True):
        walk.node(entry, written, known)
        known.add(_normal(entry.name))
    for stage in ("pre", "tasks", "post", "finalize"):
        walk.tasks(getattr(pipeline, stage), data.get(stage), known)
    for output, written in zip(pipeline.outputs, data.get("outputs") or (), strict=True):
        walk.node(output, written, known)
    return walk.warnings


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)


class _Walk:
    """Goes through each model together with the mapping that it was made from, adding to the names in `known`."""

    def __init__(self, document: Document, handlers: Handlers) -> None:
        self._document, self._handlers = document, handlers
        self.warnings: list[Fault] = []

    def tasks(self, tasks: Iterable[BaseTask], written: Any, known: set[str]) -> None:
        for task, mapping in zip(tasks, written or (), strict=True):
            self._task(task, mapping, known)

    def node(self, node: Node, written: dict[str, Any], known: set[str]) -> None:
        keys = list(node.evaluates)
        if isinstance(node, HandlerTask | InlineTask):
            evaluation = self._handlers.require(node.type).evaluation
            keys += [key for key in node.params if evaluation.get(key) is not Evaluation.NEVER]
        for key in keys:
            if key in written:
                self._value(written, key, known)

    def _task(self, task: BaseTask, written: dict[str, Any], known: set[str]) -> None:
        if isinstance(task, StepTask):
            self.tasks(task.pre, written.get("pre"), known)
        self.node(task, written, known)
        if isinstance(task, Switch):
            self._switch(task, written, known)
        elif isinstance(task, Each):
            self._task(task.iteratee, written["iteratee"], known | {_normal(task.item_var), _normal(task.item_index)})
        elif isinstance(task, Parallel):
            for member, mapping in zip(task.tasks, written["tasks"], strict=True):
                self._task(member, mapping, set(known))
            known.update(_normal(member.output) for member in task.tasks if member.output)
        elif isinstance(task, Fork):
            for branch, mappings in zip(task.branches, written["branches"], strict=True):
                self.tasks(branch, mappings, set(known))
        if task.output:
            known.add(_normal(task.output))
        if isinstance(task, StepTask):
            self.tasks(task.post, written.get("post"), known)
            self.tasks(task.finalize, written.get("finalize"), known)

    def _switch(self, task: Switch, written: dict[str, Any], known: set[str]) -> None:
        mappings = list(written["cases"])
        if isinstance(task.default, Branch):
            mappings.append(written["default"])
        elif task.default and isinstance(task.default[0], Branch):
            mappings.append(written["default"][0])
        elif task.default:
            mappings.append({"tasks": written["default"]})
        before = set(known)
        for branch, mapping in zip(task.branches, mappings, strict=True):
            inside = set(before)
            self.node(branch, mapping, inside)
            self.tasks(branch.tasks, mapping.get("tasks"), inside)
            known.update(inside)

    def _value(self, container: Any, key: str | int, known: set[str]) -> None:
        value = container[key]
        if isinstance(value, dict | list):
            for member in value if isinstance(value, dict) else range(len(value)):
                self._value(value, member, known)
            return
        for name in dict.fromkeys(variables_in(value)):
            if _normal(name) not in known and len(self.warnings) < _MOST_WARNINGS:
                hint = nearest(name, sorted(known)) or " If callers send it, declare it under 'inputs'."
                message = f"{shown(name)} is not an input, and no task that runs before this sets it here.{hint}"
                self.warnings.append(Fault(self._document.line(container, key), message))
