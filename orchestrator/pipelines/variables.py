"""Warns of each variable that an expression names and nothing before it sets.

That is no fault, since a caller may send inputs that are not declared.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from orchestrator.errors import nearest
from orchestrator.pipelines.expressions.syntax import normal, variables_in
from orchestrator.pipelines.handlers.base import Evaluation
from orchestrator.pipelines.handlers.registry import Handlers
from orchestrator.pipelines.language.model import ENGINE_TASKS, STAGES
from orchestrator.pipelines.language.reading import Document
from orchestrator.pipelines.values import as_list, as_text, shown, texts_under

_MOST_WARNINGS = 100


def warn_of_unknown_variables(document: Document, handlers: Handlers) -> None:
    """Add to the warnings of a document, which must be a valid pipeline."""
    walk, data, known = _Walk(document, handlers), document.data, set[str]()
    for entry in data.get("inputs") or ():
        walk.values(entry, ["default"], known)
        known.add(normal(entry["name"]))
    for stage in STAGES:
        walk.tasks(data.get(stage), known)
    for output in data.get("outputs") or ():
        walk.values(output, ["value"], known)


def branches_of(task: dict[str, Any]) -> list[Any]:
    """What a task, as it is written, runs in parallel. Each is a task or a list of them."""
    if task["type"] in ("each", "map"):
        return [task.get("iteratee")]
    if task["type"] == "cancellable":
        return [task.get("tasks")]
    key = {"parallel": "tasks", "fork": "branches", "race": "branches"}.get(str(task["type"]), "")
    return as_list(task.get(key) or [])


class _Walk:
    """Goes through the tasks in the order in which they run, adding to the names in `known`."""

    def __init__(self, document: Document, handlers: Handlers) -> None:
        self._document, self._handlers = document, handlers
        self._limit = len(document.warnings) + _MOST_WARNINGS

    def tasks(self, written: Any, known: set[str]) -> None:
        for task in as_list(written or []):
            self.tasks(task.get("pre"), known)
            self.values(task, self._evaluated(task), known)
            if task["type"] == "switch":
                self._switch(task, known)
            inside = set(known)
            if "iteratee" in task:
                inside |= {normal(task.get("itemVar") or "item"), normal(task.get("itemIndex") or "itemIndex")}
            for branch in branches_of(task):
                self.tasks(branch, set(inside))
                if task["type"] == "parallel":
                    known |= self._output(branch)
            known |= self._output(task)
            self.tasks(task.get("post"), known)
            self.tasks(task.get("finalize"), known)

    def values(self, written: dict[str, Any], keys: Iterable[str], known: set[str]) -> None:
        texts = [found for name in keys if name in written for found in texts_under(written, name)]
        for container, key, text in texts:
            for name in dict.fromkeys(variables_in(text)):
                if normal(name) not in known and len(self._document.warnings) < self._limit:
                    hint = nearest(name, sorted(known)) or " If callers send it, declare it under 'inputs'."
                    message = f"{shown(name)} is not an input, and no task that runs before this sets it here.{hint}"
                    self._document.warn(container, key, message)

    def _evaluated(self, task: dict[str, Any]) -> Iterable[str]:
        if model := ENGINE_TASKS.get(task["type"]):
            return model.evaluates
        modes = self._handlers.require(task["type"]).evaluation
        return [key for key in task if key not in ("pre", "post", "finalize") and modes.get(key) != Evaluation.NEVER]

    def _output(self, task: dict[str, Any]) -> set[str]:
        name = task.get("output")
        if name is None and task["type"] not in self._handlers.taking_name:
            name = task.get("name")
        return set() if name is None else {normal(as_text(name))}

    def _switch(self, task: dict[str, Any], known: set[str]) -> None:
        before, default = set(known), as_list(task.get("default") or [])
        if default and "type" in default[0]:
            default = [{"tasks": default}]
        for branch in (*task["cases"], *default):
            inside = set(before)
            self.values(branch, ["key", "value"], inside)
            self.tasks(branch.get("tasks"), inside)
            known |= inside
