"""Reads from a step's source where it may lead, for drawing. Nothing that runs a flow depends on it."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from orchestrator.authoring.definition import StepSpec

_ENDINGS = ("finish", "fail", "cancel")
_STAYS_OR_JUMPS = {*_ENDINGS, "goto", "repeat", "stay", "wait", "reattempt", "pause"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Exits(NamedTuple):
    """`goes_on` is False only where the source shows that the step never leads to the next one."""

    goes_on: bool
    jumps: list[str]
    repeats: bool
    endings: list[str]
    races: bool = False  # it spawns with `until=`
    undoes_children: bool = False  # it spawns with `undo=`


def exits_in_source(flow: type, spec: StepSpec) -> Exits:
    hooks = [hook.code for hook in (*spec.hooks.values(), *spec.reminders)]
    calls = list(_results(flow, [spec.body, *hooks]))
    kinds = {kind for kind, _ in calls}
    body = _parsed(spec.body)
    goes_on = body is None or bool(kinds & {"done", "skip", "spawn"}) or _may_return_nothing(body, spec.branch)
    jumps = [name for kind, call in calls if kind == "goto" for name in _named(call)]
    endings = [kind for kind in _ENDINGS if kind in kinds]
    options = {name for kind, call in calls if kind == "spawn" for name in _options_set(call)}
    return Exits(goes_on, jumps, "repeat" in kinds, endings, "until" in options, "undo" in options)


def _options_set(call: ast.Call) -> Iterator[str | None]:
    for keyword in call.keywords:
        if not isinstance(keyword.value, ast.Constant) or keyword.value.value:
            yield keyword.arg


@lru_cache(maxsize=4096)
def _parsed(function: Any) -> _Function | None:
    try:
        source = inspect.getsource(function)
        # A block keeps a method's indentation legal even where a long string in it has none.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):
        return None
    return next((node for node in ast.walk(tree) if isinstance(node, _Function)), None)


def _results(flow: Any, functions: list[Any]) -> Iterator[tuple[str, ast.Call]]:
    """Calls on the context in these functions, and in the flow's own methods that they call."""
    for function in functions:
        tree = _parsed(function)
        parameters = [given.arg for given in (*tree.args.posonlyargs, *tree.args.args)] if tree else []
        for call in ast.walk(tree) if tree else ():
            match call:
                case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr=name)) if owner in parameters:
                    if owner != parameters[0]:
                        yield name, call
                    elif inspect.isfunction(method := getattr(flow, name, None)) and method not in functions:
                        functions.append(method)


def _named(call: ast.Call) -> list[str]:
    def choices(node: ast.expr) -> list[str]:
        match node:
            case ast.Constant(value=str(name)) | ast.Attribute(attr=name):
                return [name]
            case ast.IfExp(body=first, orelse=second):
                return choices(first) + choices(second)
            case ast.Subscript(value=ast.Dict(values=values)):
                return [name for value in values for name in choices(value)]
        return []

    return [name for given in (*call.args, *(keyword.value for keyword in call.keywords)) for name in choices(given)]


def _may_return_nothing(function: _Function, branch: bool) -> bool:
    """A branch that returns nothing is an error, so only its results count."""
    returns = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
    return not branch and (_falls_off(function.body) or not all(map(_holds_back, returns)))


def _holds_back(value: ast.expr | None) -> bool:
    match value:
        case ast.IfExp(body=first, orelse=second):
            return _holds_back(first) and _holds_back(second)
        case ast.Call(func=ast.Attribute(value=ast.Name(), attr=kind)):
            return kind in _STAYS_OR_JUMPS
    return False


def _falls_off(block: list[ast.stmt]) -> bool:
    match block[-1] if block else None:
        case ast.Return():
            return False
        case ast.If(body=first, orelse=second):
            return _falls_off(first) or _falls_off(second)
    return True
