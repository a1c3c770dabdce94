"""The names of steps, and the results that lead from one step to another."""

from __future__ import annotations

import ast
from typing import get_args

from orchestrator.authoring.results import Kind
from orchestrator.check.calls import Call
from orchestrator.check.flows import FlowClass, Step
from orchestrator.check.model import IN_FLOW, Model
from orchestrator.check.rules.registry import Hit, Hits, at_call, rule
from orchestrator.check.syntax import FUNCTIONS, Scope, last_name
from orchestrator.check.values import CONTEXT, Pattern
from orchestrator.errors import nearest

RESULT_NAMES = get_args(Kind)
_RESULT = Pattern(*(f"{CONTEXT}.{name}" for name in RESULT_NAMES))
_MOST_SUGGESTED = 200


def _former_names(model: Model, step: Step) -> list[str]:
    return [value.text for value in model.names.elements(model.option(step, "was")) if value.text]


def _possible_steps(model: Model, flow: FlowClass) -> set[str]:
    """The steps, and what may be one: a decorator or a factory of the project's own can hide `step`."""
    found = {step.name for step in flow.steps}
    for cls in flow.lineage:
        hooks = model.reader.attached(cls)
        found.update(method.name for method in cls.children if method.decorators and method not in hooks)
        assigned = [node for node in cls.body if isinstance(node, ast.Assign)]
        found.update(last_name(node.targets[0]) for node in assigned if not isinstance(node.value, ast.Constant))
    return found


@rule("ORC009", "error", "goto or on_deadline names no step")
def missing_step(model: Model) -> Hits:
    for flow in model.whole_flows:
        possible = _possible_steps(model, flow)
        former = {name for step in flow.steps for name in _former_names(model, step)}
        # The engine takes a former name from goto, but not from on_deadline.
        named = [jump for jump in model.jumps(flow, model.entries(flow), set()) if jump[1] not in former]
        for step in flow.steps:
            named += model.steps_named(flow, step.option("on_deadline"), step.scope)
        for node, name, scope in named:
            if name not in possible:
                steps = [step.name for step in flow.steps[:_MOST_SUGGESTED]]
                remedy = nearest(name, steps) or " Name one of its @step methods."
                yield Hit(node, scope, f"{flow.scope.name} has no step named {name!r}.{remedy}")


@rule("ORC013", "error", "Two steps with one name")
def repeated_name(model: Model) -> Hits:
    for flow in model.flows:
        yield from _redefinitions(model, flow.scope)
        yield from _hidden_steps(model, flow)
        owners = {step.name: step for step in flow.steps}
        for step in flow.steps:
            for name in _former_names(model, step):
                other, was = owners.setdefault(name, step), step.option("was")
                if was and other is not step:
                    message = f"{step.label} and {other.label} both answer to {name!r}."
                    yield Hit(was, step.scope, f"{message} Drop it from was=, or rename the other step.")


def _redefinitions(model: Model, cls: Scope) -> Hits:
    """Definitions under an `if` are left out, since they may be alternatives."""
    unconditional = set(cls.body)
    names = {method.name for method in cls.children if model.reader.decorated(method)}
    for name in names | {method.name for method in model.reader.attached(cls)}:
        nodes = [node for node in cls.bindings[name] if _statement(node, cls) in unconditional]
        for node in nodes[1:]:
            message = f"{cls.name}.{name} is also defined on line {getattr(nodes[0], 'lineno', 0)}"
            yield Hit(node, cls, f"{message}, and only the last counts. Rename one of them.")


def _statement(binding: ast.AST, cls: Scope) -> ast.AST:
    return binding if isinstance(binding, FUNCTIONS) else cls.parents[binding]


def _hidden_steps(model: Model, flow: FlowClass) -> Hits:
    """A plain method, a hook or a handler with the name of an inherited step."""
    cls = flow.scope
    inherited = {step.name: step for step in flow.steps if step.cls is not cls}
    hooks = model.reader.attached(cls)
    for method in cls.children:
        if method.name in inherited and (method in hooks or not method.decorators):
            message = f"{method.qualname} hides the step {inherited[method.name].label}."
            yield Hit(method.node, cls, f"{message} Mark it with @step to override that, or rename it.")


@rule("ORC020", "error", "A result that is made but not returned")
def lost_result(model: Model) -> Hits:
    def is_returned(call: Call) -> bool:
        return isinstance(call.scope.consumer(call.node), ast.Return | ast.Lambda)

    def returns_result(scope: Scope) -> bool:
        return any(call.callee in _RESULT and is_returned(call) for call in model.graph.made_by(scope))

    makers = model.graph.leading_to(returns_result, (place.scope for place in model.places), is_returned)
    for site in model.sites(IN_FLOW, deep=True):
        read = _names_read(site.scope)
        for call in model.graph.made_by(site.scope):
            if (call.callee in _RESULT or call.callee.function in makers) and _is_dropped(call, read):
                yield at_call(call, f"makes a result that {site} does not return. Put `return` before it.")


def _names_read(scope: Scope) -> set[str]:
    """The names that a function, or one nested in it, reads or shares with an outer scope."""
    nodes = list(ast.walk(scope.node))
    shared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    return shared | {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _is_dropped(call: Call, read: set[str]) -> bool:
    match call.scope.consumer(call.node):
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name not in read
        case ast.Expr() | ast.Raise():
            return True
    return False
