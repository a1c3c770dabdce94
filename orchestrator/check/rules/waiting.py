"""Waits that may never end, or that a restart would break."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterable, Iterator
from functools import cache

from orchestrator.check.model import IN_FLOW, Model, Place
from orchestrator.check.rules.effects import changes, shared_state
from orchestrator.check.rules.registry import Hit, Hits, at_call, rule
from orchestrator.check.syntax import Scope, Source, spelling
from orchestrator.check.values import CONTEXT, Pattern

_PER_PROCESS = (
    "random.{random,rand*,uniform,choice*,sample,getrandbits,gauss,expovariate,triangular}",
    "random.SystemRandom().*",
    "secrets.{token_*,choice,rand*}",
    "uuid.uuid{1,4,6,7}",
    "os.{getpid,urandom}",
    "builtins.id",
)
_RANDOM = Pattern(*_PER_PROCESS)
_RANDOM_OR_CLOCK = Pattern(
    *_PER_PROCESS,
    "time.{time,monotonic,perf_counter}{,_ns}",
    "datetime.{datetime,date}.{now,utcnow,today}",
    "django.utils.timezone.now",
)
_COUNTER = Pattern("itertools.count()")


@rule("ORC004", "warning", "stay() in a step without a deadline")
def endless_polling(model: Model) -> Hits:
    def lacks_deadline(place: Place) -> bool:
        return place.step is not None and not place.step.may_have("deadline")

    for site, call in model.calls(IN_FLOW - {"handler"}, lacks_deadline, deep=True):
        if f"{CONTEXT}.stay" in call.callee.names:
            yield at_call(call, f"can keep {site} polling forever. Add @step(deadline=...).")


@rule("ORC018", "warning", "wait_for without a deadline")
def endless_wait(model: Model) -> Hits:
    for step in model.steps:
        wait = step.option("wait_for")
        if wait and not step.may_have("deadline"):
            remedy = "Add deadline=..., and on_deadline=... if the run should then go on."
            yield Hit(wait, step.scope, f"The step {step.label} can wait forever. {remedy}")


@rule("ORC019", "error", "An event key or a deadline that a restart would change")
def unstable_wait(model: Model) -> Hits:
    @cache
    def changing(source: Source) -> set[str]:
        made = [(each, scope) for scope in source.scopes if scope.is_function for each in changes(scope)]
        return {spelling(each.changed) for each, scope in made if shared_state(model, each, scope)}

    def is_unstable(node: ast.AST, scope: Scope) -> bool:
        if isinstance(node, ast.Call):
            # A function is meant to read the clock. At import, that is the time when the worker started.
            return model.names.of(node.func, scope) in (_RANDOM if scope.is_function else _RANDOM_OR_CLOCK)
        if isinstance(node, ast.Name) and scope.home_of(node.id) is scope.source.top:
            return node.id in changing(scope.source) or model.names.of(node, scope) in _COUNTER
        return False

    seen: set[Hashable] = set()
    remedy = "Save the value in a field in an earlier step, and read that field."
    for step in (*model.steps, *model.handlers):
        pending: list[tuple[ast.AST, Scope, str]] = [(*key, "event key") for key in model.keys(step)]
        if deadline := step.option("deadline"):
            pending.append((deadline, step.scope, "deadline"))
        while pending:
            node, scope, noun = pending.pop()
            if is_unstable(node, scope):
                yield Hit(node, scope, f"{spelling(node)} gives {step.label} another {noun} after a restart. {remedy}")
            else:
                pending += [(*part, noun) for part in _ingredients(model, node, scope, seen)]


def _ingredients(model: Model, node: ast.AST, scope: Scope, seen: set[Hashable]) -> Iterator[tuple[ast.AST, Scope]]:
    """What a value is made from: its parts, what a function returns, or what a variable was assigned."""
    if not isinstance(node, ast.Lambda):
        yield from ((part, scope) for part in ast.iter_child_nodes(node))
    if not isinstance(node, ast.Name | ast.Attribute | ast.Lambda):
        return
    value = model.names.of(node, scope)
    # Of a table or an object of settings, only some part is used.
    if value.cls or isinstance(value.node, ast.Dict):
        return
    made: Iterable[ast.expr | None]
    key: Hashable
    if value.function:
        key, home, made = value.function, value.function, value.function.returned
    elif value.node and value.scope:
        key, home, made = value.node, value.scope, [value.node]
    elif isinstance(node, ast.Name):
        found = scope.home_of(node.id)
        if found is None:
            return
        key, home, made = (found, node.id), found, map(found.assigned, found.bindings[node.id])
    else:
        return
    if key not in seen:
        seen.add(key)
        yield from ((part, home) for part in made if part)
