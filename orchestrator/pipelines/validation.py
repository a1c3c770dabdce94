"""From text to a `Pipeline`, or to every fault with its line."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.errors import nearest
from orchestrator.pipelines import credentials
from orchestrator.pipelines.errors import ExpressionError, Fault, Findings, InvalidPipeline, TaskRefused
from orchestrator.pipelines.expressions.syntax import has_expression, parse_expression, split, uses_secret
from orchestrator.pipelines.handlers.base import Evaluation, Handler, explain
from orchestrator.pipelines.handlers.builtin import uppercase, variable
from orchestrator.pipelines.handlers.registry import Handlers
from orchestrator.pipelines.language import spelling
from orchestrator.pipelines.language.inputs import CONVERSIONS, SPELLINGS
from orchestrator.pipelines.language.model import (
    ENGINE_TASKS,
    STAGES,
    BaseTask,
    Cancellable,
    Case,
    CeleryTask,
    Each,
    HandlerTask,
    InlineTask,
    Input,
    Node,
    Pipeline,
    Race,
    StepTask,
    keys_of,
)
from orchestrator.pipelines.language.reading import Document, read_yaml
from orchestrator.pipelines.limits import DEFAULT_LIMITS, Limits
from orchestrator.pipelines.values import as_integer, as_list, member_keys, shown, texts_under
from orchestrator.pipelines.variables import branches_of, warn_of_unknown_variables

_TAKE_NAME = "x-types-that-take-name"
_STORED_SECRET = (
    "A secret cannot be used here, because this value is saved in the database. "
    "Use secret() in a parameter of the task that needs it."
)
_SHAPES = {
    "tuple_type": "it must be a list, with '- ' before each entry",
    "model_type": "it must be a mapping of keys to values",
    "bool_parsing": "it must be true or false",
    "bool_type": "it must be true or false",
    "too_long": "it takes one entry. Put all of its tasks under one 'tasks'",
}


def parse_pipeline(
    source: str | bytes, handlers: Handlers, *, limits: Limits = DEFAULT_LIMITS, stored: bool = False
) -> Pipeline:
    """Validate a pipeline's text, or raise `InvalidPipeline` with every fault.

    `stored=True` reads a version that was validated when it was saved. Its tasks are then checked against
    the handlers only as they run, so that a job can still be shown or cancelled after one was removed.

    >>> parse_pipeline("tasks: [{type: core/pass}]", Handlers()).tasks[0].type
    'core/pass'
    """
    return pipeline_of(read_pipeline(source, handlers, limits), handlers, stored=stored)


def read_pipeline(source: str | bytes, handlers: Handlers, limits: Limits) -> Document:
    """`read_yaml`, using what the language allows to tell which line is indented wrongly."""
    return read_yaml(source, limits, partial(_count_faults, handlers, limits))


def _count_faults(handlers: Handlers, limits: Limits, text: str) -> int:
    try:
        pipeline_of(read_yaml(text, limits), handlers)
    except InvalidPipeline as error:
        return len(error.faults)
    return 0


def check_pipeline(source: str | bytes, handlers: Handlers, limits: Limits = DEFAULT_LIMITS) -> Findings:
    """The faults and the warnings of a pipeline's text, each in the order of the lines."""
    document, faults = Document(), []
    try:
        document = read_pipeline(source, handlers, limits)
        pipeline_of(document, handlers)
        warn_of_unknown_variables(document, handlers)
    except InvalidPipeline as error:
        faults = error.faults
    line, position = 1, 0
    for start, _ in credentials.find(document.text):
        line, position = line + document.text.count("\n", position, start), start
        message = "This looks like a credential. Keep it on the workers, and write ${secret('name')} in its place."
        document.warnings.append(Fault(line, message))
    return Findings(faults, sorted(set(document.warnings)))


def pipeline_of(document: Document, handlers: Handlers, *, stored: bool = False) -> Pipeline:
    if not isinstance(document.data, dict):
        message = "A pipeline is a mapping with a list under 'tasks:'."
        raise InvalidPipeline([Fault(document.mark(document.data).line, message)])
    try:
        pipeline = Pipeline.model_validate(document.data, context=_Inspector(document, handlers, stored))
    except ValidationError as error:
        document.faults += [_locate(detail, document) for detail in error.errors(include_url=False)]
    if document.faults:
        raise InvalidPipeline(document.faults)
    return pipeline


def as_stored(document: Document, handlers: Handlers) -> str:
    """A valid pipeline as JSON that means the same to every process, whichever handlers it has."""
    return json.dumps(document.data | {_TAKE_NAME: handlers.taking_name})


def _in_one_run(written: Any) -> Iterator[dict[str, Any]]:
    """The tasks of a list and of the switches in it. A branch is a run of its own."""
    if isinstance(written, list):
        for entry in written:
            yield from _in_one_run(entry)
    elif isinstance(written, dict):
        if written.get("type") is not None:
            yield written
        if written.get("type") in ("switch", None):
            yield from _in_one_run([written.get(key) for key in ("cases", "default", "tasks")])


def _locate(error: ErrorDetails, document: Document) -> Fault:
    path = [part for part in error["loc"] if not str(part).startswith("<")]
    node: Any = document.data
    line = document.mark(node).line
    for position, part in enumerate(path):
        if part == "output" and isinstance(node, dict) and node.get("output") is None and "name" in node:
            part = path[position] = "name"
        if part not in member_keys(node):
            break
        line, node = document.mark(node, part).line, node[part]
    key = next(part for part in reversed(path) if isinstance(part, str))
    if error["type"] == "missing":
        return Fault(line, f"{key!r} is missing or empty.")
    subject = f"An entry of {key!r}" if isinstance(path[-1], int) else repr(key)
    return Fault(line, f"{subject}: {explain(error, _SHAPES.get(error['type']))}")


class _Inspector:
    """Sees each mapping before its model does, notes what a model cannot say, and hands on the known keys."""

    def __init__(self, document: Document, handlers: Handlers, stored: bool) -> None:
        self.document, self.fault = document, document.fault
        self.handlers = handlers
        self.stored = stored
        self.taking_name = handlers.taking_name
        if stored:
            self.taking_name = document.data.get(_TAKE_NAME, self.taking_name)

    def __call__(self, model: type[Node], written: dict[str, Any]) -> dict[str, Any]:
        keys = keys_of(model)
        handler = self.handlers.get(str(written.get("type")))
        if not self.stored:
            spelling.settle_mapping(self.document, model, written, handler.schema if handler else {})
            for key in (key for key in model.evaluates if key in written):
                self.expressions(written, key)
                if uses_secret(written[key]):
                    self.fault(written, key, _STORED_SECRET)
        # A key with nothing after it counts as left out, except where null is a value like any other.
        known = {k: v for k, v in written.items() if k in keys and (v is not None or k in ("key", "value"))}
        others = {key: value for key, value in written.items() if key not in keys}
        if issubclass(model, BaseTask) and "name" in others and written.get("type") not in self.taking_name:
            known.setdefault("output", others.pop("name"))
        if model.one_of and len(known.keys() & model.one_of) != 1:
            self.fault(written, None, "Give either {!r} or {!r}.".format(*model.one_of))
        if model in (HandlerTask, InlineTask):
            self.handler_task(written, others, handler, inline=model is InlineTask)
            return {**known, "params": others}
        for key in others:
            if not (model is Pipeline and key.startswith("x-")):
                self.unknown(written, key, f"Unknown key {shown(key)}.", keys)
        if model is Pipeline:
            self.unique_names(written.get("inputs"), "input")
            self.unique_names(written.get("outputs"), "output")
            self.finalize(written.get("finalize"))
            self.waits([written.get(stage) for stage in STAGES])
        elif model is Input:
            self.default(written)
        elif model is CeleryTask and not self.stored:
            self.celery_task(written)
        elif model is Race:
            self.winners(written)
        elif model is Cancellable and written.get("key", "") is None:
            self.fault(written, "key", "'key' is empty. Give it a value, or remove it to take the event without a key.")
        elif model is Each and known.get("itemVar", "item") == known.get("itemIndex", "itemIndex"):
            self.fault(written, "itemVar", "'itemVar' and 'itemIndex' need different names.")
        return known

    def unknown(self, written: dict[str, Any], key: str, message: str, choices: Collection[str]) -> None:
        hint = nearest(key, choices) or f" The keys are {', '.join(choices)}."
        if any(key in keys_of(model) for model in (Pipeline, Input, Case, *ENGINE_TASKS.values())):
            hint = f" It belongs elsewhere, so check its indentation.{hint}"
        self.fault(written, key, message + hint)

    def expressions(self, written: dict[str, Any], name: str) -> None:
        for container, key, text in texts_under(written, name):
            try:
                for source in (part for is_expression, part in split(text) if is_expression):
                    try:
                        parse_expression(source)
                    except ExpressionError as error:
                        self.fault(container, key, str(error))
            except ExpressionError as unclosed:
                self.fault(container, key, str(unclosed))

    def handler_task(
        self, written: dict[str, Any], params: dict[str, Any], handler: Handler | None, *, inline: bool
    ) -> None:
        kind = written.get("type")
        if self.stored or not isinstance(kind, str):
            return
        if kind in ENGINE_TASKS:
            message = f"{kind!r} waits or starts other tasks, which a task's pre, post and finalize cannot do."
            self.fault(written, "type", f"{message} Make it a task of its own.")
            return
        for key in params:
            if not handler or handler.evaluation.get(key) is not Evaluation.NEVER:
                self.expressions(written, key)
        if handler is None:
            self.fault(written, "type", self.handlers.why_unknown(kind))
            return
        for key in params:
            if inline and key in keys_of(StepTask):
                message = f"{key!r} has no meaning in a task's pre, post or finalize. Set it on that task."
                self.fault(written, key, message)
            elif key not in handler.parameters and not handler.takes_any:
                choices = (*handler.parameters, *keys_of(InlineTask if inline else HandlerTask))
                self.unknown(written, key, f"{kind!r} has no parameter {shown(key)}.", choices)
        if handler.function in (variable, uppercase) and uses_secret(params):
            self.fault(written, "value", _STORED_SECRET)
        for name, message in handler.check(params):
            self.fault(written, name, message)

    def celery_task(self, written: dict[str, Any]) -> None:
        if not self.handlers.celery_tasks:
            self.fault(written, "type", self.handlers.why_unknown("celery/task"))
        elif isinstance(written.get("task"), str):
            try:
                self.handlers.check_celery_task(written["task"])
            except TaskRefused as error:
                self.fault(written, "task", str(error))

    def winners(self, written: dict[str, Any]) -> None:
        branches = written.get("branches")
        with suppress(ValueError):  # the model reports what is no number
            wanted = as_integer(written.get("winners") or 1)
            if isinstance(branches, list) and 0 < len(branches) < wanted:
                message = f"'winners' is {wanted}, so the race needs that many branches, and it has {len(branches)}."
                self.fault(written, "winners", f"{message} Lower it, or add a branch.")

    def finalize(self, written: Any) -> None:
        for task in _in_one_run(written):
            if task["type"] == "cancellable":
                self.fault(task, "type", "A job that is ending takes no events. Give the task a 'timeout' instead.")
            if task["type"] == "signal/wait":
                self.fault(task, "type", "A job that is ending takes no signals. Wait in 'tasks' or 'post' instead.")
            # A failure in the job's `finalize` ends the job at once, so a switch there could not keep the promise.
            if task["type"] == "switch" and task.get("finalize"):
                message = "A switch in the pipeline's 'finalize' can have no 'finalize' of its own. Use 'post'."
                self.fault(task, "finalize", message)

    def waits(self, written: Any) -> list[dict[str, Any]]:
        """The waits of one run and of its branches. A run keeps a signal that it waits for itself, even later."""
        tasks = list(_in_one_run(written))
        own = {str(task["signal"]): task for task in tasks if task["type"] == "signal/wait" and "signal" in task}
        below = [wait for task in tasks for branch in branches_of(task) for wait in self.waits(branch)]
        for wait in below:
            if rival := own.get(str(wait["signal"])):
                line = self.document.mark(rival, "signal").line
                message = f"The signal {shown(wait['signal'])} would go to the wait on line {line}, not to this branch."
                self.fault(wait, "signal", f"{message} Give them different names.")
        self.events(tasks, [*own.values(), *below])
        return [*own.values(), *below]

    def events(self, tasks: list[dict[str, Any]], waits: list[dict[str, Any]]) -> None:
        """A run tells its messages apart by their names alone."""
        first: dict[str, dict[str, Any]] = {}
        for task in tasks:
            if task["type"] == "cancellable" and "event" in task:
                other = first.setdefault(str(task["event"]), task)
                if ("key" in other) != ("key" in task):
                    line = self.document.mark(other, "event").line
                    message = f"The event {shown(task['event'])} is also on line {line}, and only one has a 'key'."
                    self.fault(task, "event", f"{message} Give a key to both or to neither.")
        for wait in waits:
            if rival := first.get(str(wait["signal"])):
                line = self.document.mark(rival, "event").line
                message = f"{shown(wait['signal'])} is a signal here, and an event on line {line}."
                self.fault(wait, "signal", f"{message} Give them different names.")

    def default(self, written: dict[str, Any]) -> None:
        default = written.get("default")
        if default is not None and not has_expression(default):
            try:
                CONVERSIONS[SPELLINGS.get(str(written.get("type")).lower())](default)
            except ValueError as error:
                self.fault(written, "default", f"'default': {error}.")

    def unique_names(self, entries: Any, what: str) -> None:
        seen: dict[str, int] = {}
        for entry in as_list(entries):
            name = entry.get("name") if isinstance(entry, dict) else None
            if isinstance(name, str):
                if name in seen:
                    self.fault(entry, "name", f"The {what} {shown(name)} is already on line {seen[name]}.")
                seen.setdefault(name, self.document.mark(entry, "name").line)
