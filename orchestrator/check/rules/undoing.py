"""Effects that a compensation leaves in place, unless the flow says otherwise."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from orchestrator.check.calls import Call
from orchestrator.check.flows import FlowClass, Step
from orchestrator.check.model import Model
from orchestrator.check.rules.paths import leading_onward, may_return_nothing, next_steps
from orchestrator.check.rules.registry import Hit, Hits, at_call, rule
from orchestrator.check.syntax import Scope, argument, last_name


def _is_given(node: ast.AST, option: str) -> bool:
    """Whether a call has this option, or `**options` that may hold it."""
    return isinstance(node, ast.Call) and any(keyword.arg in (option, None) for keyword in node.keywords)


def _compensations(model: Model, flow: FlowClass) -> dict[str, Scope]:
    """By the name of their step. A subclass's replaces that of its base."""
    hooks = (hook for cls in reversed(flow.lineage) for hook in model.reader.hooks(cls))
    return {name: method for name, kind, method in hooks if kind == "compensate"}


@rule("ORC025", "warning", "A compensated step in a loop, without each_visit=")
def undone_once(model: Model) -> Hits:
    onward = cache(lambda: leading_onward(model))
    for flow in model.whole_flows:
        unchosen = {
            name: (decorator, method)
            for name, method in _compensations(model, flow).items()
            for decorator in method.decorators
            if _compensated_by(decorator) == name and not _is_given(decorator, "each_visit")
        }
        for name in _visited_again(model, flow, onward(), unchosen) if unchosen else ():
            decorator, method = unchosen[name]
            message = (
                f"{flow.scope.name} can visit {name} more than once, and {method.name} undoes only the last visit."
            )
            remedy = "Write compensate(each_visit=True), or each_visit=False if one call undoes them all."
            yield Hit(decorator, method.outer, f"{message} {remedy}")


def _compensated_by(decorator: ast.expr) -> str | None:
    match getattr(decorator, "func", decorator):
        case ast.Attribute(step, "compensate"):
            return last_name(step)
    return None


def _visited_again(model: Model, flow: FlowClass, onward: set[Scope], names: Iterable[str]) -> Iterator[str]:
    """Those of these steps that lead back to themselves, or that a handler's jump leads to."""
    scopes: dict[Step | None, list[Scope]] = defaultdict(list)
    for scope, owner in model.entries(flow).items():
        scopes[owner].append(scope)
    following, exits = next_steps(flow), dict[str, set[str]]()
    places = {step.name: number for number, step in enumerate(flow.steps)}
    for step in flow.steps:
        named = [
            *model.jumps(flow, scopes[step], set()),
            *model.steps_named(flow, step.option("on_deadline"), step.scope),
        ]
        exits[step.name] = {name for _, name, _ in named if name in places}
        if any(model.context_calls(flow, scopes[step], set(), "repeat")):
            exits[step.name].add(step.name)
        falls_through = not step.body or may_return_nothing(step.body) or step.option("skip_if")
        if (after := following[step]) and (falls_through or not onward.isdisjoint(scopes[step])):
            exits[step.name].add(after.name)
    after_handlers = _reached(exits, [name for _, name, _ in model.jumps(flow, model.handler_bodies(flow), set())])
    goes_back = any(places[target] <= places[name] for name, targets in exits.items() for target in targets)
    for name in names:
        if name in after_handlers or (goes_back and name in _reached(exits, exits.get(name, ()))):
            yield name


def _reached(exits: dict[str, set[str]], starts: Iterable[str]) -> set[str]:
    found, pending = set(), list(starts)
    while pending:
        name = pending.pop()
        if name in exits and name not in found:
            found.add(name)
            pending += exits[name]
    return found


@rule("ORC026", "warning", "A spawn among compensations, without undo=")
def children_left_in_place(model: Model) -> Hits:
    remedy = "Write undo=True to have their own hooks undo them, or undo=False to keep their work."

    @cache
    def can_be_undone(cls: Scope) -> bool:
        flow = model.reader.read(cls)
        if flow is None:
            return False
        spawns = model.context_calls(flow, model.entries(flow), set(), "spawn")
        undoes = any(getattr(argument(call.node, "undo"), "value", None) is True for call in spawns)
        return undoes or bool(_compensations(model, flow))

    for flow in model.whole_flows:
        compensated, entries, seen = _compensations(model, flow), model.entries(flow), set[Scope]()
        for scope, step in entries.items():
            for call in model.context_calls(flow, [scope], seen, "spawn") if step else ():
                if _is_given(call.node, "undo"):
                    continue
                if child := next(filter(can_be_undone, _classes_spawned(model, call)), None):
                    message = f"leaves each finished {child.name} uncompensated if {flow.scope.name} then fails."
                    yield at_call(call, f"{message} {remedy}")
                # A hook on the step that spawns is there to undo what its children did.
                elif compensated and step and step.name not in compensated:
                    message = f"leaves its finished children as they are when {flow.scope.name} is compensated."
                    yield at_call(call, f"{message} {remedy}")


def _classes_spawned(model: Model, call: Call) -> Iterator[Scope]:
    """The classes that are called to make a spawn's children: in place, in a variable or in a function."""
    given = argument(call.node, "children", 0)
    pending: list[tuple[ast.AST, Scope]] = [(given, call.scope)] if given else []
    seen = set()
    while pending:
        node, scope = pending.pop()
        if node in seen or isinstance(node, ast.Lambda):
            continue
        seen.add(node)
        callee = model.names.of(node.func if isinstance(node, ast.Call) else None, scope)
        if callee.cls:
            yield callee.cls
        elif callee.function:
            pending += [(value, callee.function) for value in callee.function.returned]
        elif isinstance(node, ast.Name) and scope.home_of(node.id) is scope:
            pending += [(value, scope) for value in _put_into(node.id, scope)]
        else:
            pending += [(part, scope) for part in ast.iter_child_nodes(node)]


def _put_into(variable: str, scope: Scope) -> Iterator[ast.expr]:
    """What a function assigns or adds to one of its variables."""
    for node in scope.parents:
        match node:
            case (
                ast.Assign([ast.Name(name) | ast.Subscript(ast.Name(name))], value)
                | ast.AnnAssign(target=ast.Name(name), value=ast.expr() as value)
                | ast.AugAssign(target=ast.Name(name), value=value)
                | ast.Call(ast.Attribute(ast.Name(name), "append" | "extend" | "update"), [value])
            ) if name == variable:
                yield value
