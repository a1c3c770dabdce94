"""Recurring schedulers that start flows, and that would do so twice if two of them ran."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from orchestrator.check.model import Model
from orchestrator.check.rules.effects import STARTS
from orchestrator.check.rules.registry import Hit, Hits, rule
from orchestrator.check.syntax import Scope, argument, last_name
from orchestrator.check.values import Pattern, Value

_SETTING = {"beat_schedule", "CELERY_BEAT_SCHEDULE", "CELERYBEAT_SCHEDULE"}
_APSCHEDULER = Pattern("apscheduler.*")
_ONCE = Pattern("apscheduler.*.DateTrigger()")

Job = tuple[ast.AST, Scope, Value]


@rule("ORC016", "error", "A recurring scheduler that starts flows, without an approval comment")
def unapproved_scheduler(model: Model) -> Hits:
    def starts_flows(scope: Scope) -> bool:
        return any(call.callee in STARTS for call in model.graph.made_by(scope))

    jobs = [*_beat_entries(model), *_periodic_tasks(model), *_apscheduler_jobs(model)]
    starters = model.graph.leading_to(starts_flows, filter(None, (job.function for _, _, job in jobs)))
    for node, scope, job in jobs:
        if job in STARTS or job.function in starters:
            message = "This schedule starts flows: twice if two schedulers run, and never if none does."
            remedy = "Use flows.schedule(...), or add `# orchestrator: approved` and a reason."
            yield Hit(node, scope, f"{message} {remedy}")


def _beat_entries(model: Model) -> Iterator[Job]:
    tasks: dict[str | None, Value] = {}
    for function in (*model.decorated_with("task"), *model.decorated_with("shared_task")):
        for given in (argument(node, "name") for node in function.decorators if isinstance(node, ast.Call)):
            tasks[model.names.of(given, function.outer).text] = model.names.defined(function)
    for written, scope in _beat_settings(model):
        schedule = model.names.of(written, scope)
        parts = ast.walk(schedule.node) if schedule.node and schedule.scope else ()
        for entry in parts:
            home = schedule.scope or scope
            if name := model.names.of(_task_of(entry), home).text:
                yield entry, home, tasks.get(name) or model.names.imported(name, home.source)


def _beat_settings(model: Model) -> Iterator[tuple[ast.expr, Scope]]:
    """Each value that is assigned to the beat schedule, or added to it."""
    sources = [source for source in model.files.checked if any(name in source.text for name in _SETTING)]
    for scope in (scope for source in sources for scope in source.scopes):
        for node in scope.parents:
            match node:
                case ast.keyword(arg=name, value=value) if name in _SETTING:
                    yield value, scope
                case ast.Call(ast.Attribute(setting, "update"), [value]) if last_name(setting) in _SETTING:
                    yield value, scope
                case ast.Subscript(value=setting) | setting if last_name(setting) in _SETTING:
                    if assigned := scope.assigned(node):
                        yield assigned, scope


def _task_of(entry: ast.AST) -> ast.expr | None:
    if isinstance(entry, ast.Call):
        return argument(entry, "task")
    pairs = zip(entry.keys, entry.values, strict=True) if isinstance(entry, ast.Dict) else ()
    return next((value for key, value in pairs if isinstance(key, ast.Constant) and key.value == "task"), None)


def _task_behind(model: Model, node: ast.expr | None, scope: Scope) -> Value:
    """`task`, for `task.delay` and for `task.s(1).set(queue="a")`."""
    value = model.names.of(node, scope)
    if value.function or value in STARTS or value.text:
        return value
    node, scope = value.node or node, value.scope or scope
    while isinstance(node, ast.Call | ast.Attribute) and not model.names.of(node, scope).function:
        node = node.func if isinstance(node, ast.Call) else node.value
    return model.names.of(node, scope)


def _periodic_tasks(model: Model) -> Iterator[Job]:
    for call in model.calls_named("add_periodic_task"):
        yield call.node, call.scope, _task_behind(model, argument(call.node, "sig", 1), call.scope)


def _apscheduler_jobs(model: Model) -> Iterator[Job]:
    def recurs(trigger: Value) -> bool:
        return bool(trigger.names or trigger.text) and trigger.text != "date" and trigger not in _ONCE

    for call in model.calls_named("add_job", "add_schedule"):
        if call.callee in _APSCHEDULER and recurs(model.of(argument(call.node, "trigger", 1), call)):
            job = _task_behind(model, argument(call.node, "func", 0), call.scope)
            named = model.names.imported(job.text.replace(":", "."), call.scope.source) if job.text else job
            yield call.node, call.scope, named
    for function in model.decorated_with("scheduled_job"):
        for node in function.decorators:
            trigger = argument(node, "trigger", 0) if isinstance(node, ast.Call) else None
            scheduler = model.names.of(node, function.outer)
            if scheduler in _APSCHEDULER and recurs(model.names.of(trigger, function.outer)):
                yield node, function.outer, model.names.defined(function)
