"""Opt-in rules for sensitive actions. The project's settings say which those are."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator

from orchestrator.check.calls import Call
from orchestrator.check.flows import FlowClass, Step
from orchestrator.check.model import Model
from orchestrator.check.rules.effects import uses
from orchestrator.check.rules.paths import leading_onward, may_return_nothing, next_steps
from orchestrator.check.rules.registry import Hit, Hits, at_call, rule
from orchestrator.check.syntax import DEFINITIONS, Scope
from orchestrator.check.values import Api

_WHILE_WAITING = ("guard", "on_enter", "after")


def _is_marked(model: Model, scope: Scope, api: Api) -> bool:
    """Whether a function is a part of the API, is decorated by it, or is inside something that is."""
    around: Scope | None = scope
    while around:
        if model.names.defined(around) in api or any(each in api for each in model.names.decorators(around)):
            return True
        around = around.parent
    return False


def _functions(model: Model) -> list[Scope]:
    return [scope for source in model.files.checked for scope in source.scopes_and_lambdas]


def _uncovered_writes(model: Model, is_covered: Callable[[Call], bool]) -> Iterator[Call]:
    """The writes that are not covered. A function that is only called from covered code is covered too."""
    writes = Api(*model.settings.writes)
    scopes = _functions(model)
    calls = [call for scope in scopes for call in model.graph.made_by(scope)]
    called = {call.callee.function for call in calls if call.callee.function is not call.scope}
    entries = [scope for scope in scopes if scope not in called] + [place.scope for place in model.places]
    checked = set(scopes)
    for scope, _ in model.graph.reached(dict.fromkeys(entries), lambda call, _: not is_covered(call)):
        if scope in checked and not _is_marked(model, scope, writes):
            yield from (call for call in model.graph.made_by(scope) if uses(call, writes) and not is_covered(call))


def _handed_to(model: Model, api: Api) -> set[Scope | None]:
    """The functions that are passed to the API, as in `gate.run(lambda: ...)` or `registry.add(refund)`."""
    calls = (call for scope in model.scopes for call in model.graph.made_by(scope) if call.callee in api)
    return {model.of(node, call).function for call in calls for node in call.arguments}


def _callers_of(model: Model, api: Api) -> Callable[[Call], bool]:
    """A test for calls of the API, made directly or through a function that makes no write of its own."""
    writes = Api(*model.settings.writes)

    def asks(call: Call) -> bool:
        consumer = call.scope.consumer(call.node)
        is_about_a_function = isinstance(consumer, DEFINITIONS) or any(
            model.of(node, call).function for node in call.arguments
        )
        is_entered = isinstance(consumer, ast.withitem) and call.callee in api
        return not is_about_a_function and (is_entered or uses(call, api))

    def leading_to(test: Callable[[Call], bool]) -> set[Scope]:
        return model.graph.leading_to(lambda scope: any(map(test, model.graph.made_by(scope))), _functions(model))

    indirect = leading_to(asks) - leading_to(lambda call: uses(call, writes))
    return lambda call: asks(call) or call.callee.function in indirect


@rule("ORC006", "error", "A write made outside the action registry or policy gate", needs=("writes", "gates"))
def ungated_write(model: Model) -> Hits:
    gates = Api(*model.settings.gates)
    handed, asks_gate = _handed_to(model, gates), _callers_of(model, gates)
    asked_at: dict[Scope, tuple[int, int]] = {}
    for scope in _functions(model):
        if asking := [call.node for call in model.graph.made_by(scope) if asks_gate(call)]:
            asked_at[scope] = min((node.end_lineno or 0, node.end_col_offset or 0) for node in asking)
    guarded = {p.step.body for p in model.places if p.kind == "guard" and p.step and p.scope in asked_at}

    def is_gated(call: Call) -> bool:
        here = (call.node.lineno, call.node.col_offset)
        if asked_at.get(call.scope, here) < here or call.scope in guarded or call.scope in handed:
            return True
        return _is_marked(model, call.scope, gates)

    for call in _uncovered_writes(model, is_gated):
        yield at_call(call, f"is a write that passes no gate. Make it through {_either(model.settings.gates)}.")


@rule("ORC007", "error", "A write made without the audit call", needs=("writes", "audit"))
def unaudited_write(model: Model) -> Hits:
    audit = Api(*model.settings.audit)
    records = _callers_of(model, audit)
    audited = {scope for scope in _functions(model) if any(map(records, model.graph.made_by(scope)))}
    audited.update(filter(None, _handed_to(model, audit)))

    def is_audited(call: Call) -> bool:
        scope = call.scope.outer if isinstance(call.scope.node, ast.Lambda) else call.scope
        return call.scope in audited or scope in audited or _is_marked(model, scope, audit)

    for call in _uncovered_writes(model, is_audited):
        yield at_call(call, f"is a write that leaves no record. Call {_either(model.settings.audit)} beside it.")


def _either(names: list[str]) -> str:
    return " or ".join(names)


@rule(
    "ORC008",
    "error",
    "An action that needs approval, reachable without a wait_for step",
    needs=("needs-approval",),
)
def unapproved_action(model: Model) -> Hits:
    marks = Api(*model.settings.needs_approval)
    remedy = "Put a wait_for step on every path to it; a deadline or skip_if is no approval."

    def is_marked(call: Call) -> bool:
        return uses(call, marks) or bool(call.callee.function and _is_marked(model, call.callee.function, marks))

    methods = [method for cls in model.flow_classes for method in cls.children]
    acting = model.graph.leading_to(lambda scope: any(map(is_marked, model.graph.made_by(scope))), methods)

    onward = leading_onward(model)

    def may_act(call: Call, target: Scope) -> bool:
        return not is_marked(call) and (target in acting or target.outer in model.flow_classes)

    for flow in model.whole_flows:
        roots = _run_without_approval(model, flow, onward)
        for scope, name in model.graph.reached(roots, may_act, flow.scope):
            message = f"needs approval, but {flow.scope.name} can reach {name} without one. {remedy}"
            yield from (at_call(call, message) for call in model.graph.made_by(scope) if is_marked(call))
            if scope in roots and any(each in marks for each in model.names.decorators(scope)):
                yield Hit(scope.node, scope.outer, f"{scope.qualname} {message}")


def _run_without_approval(model: Model, flow: FlowClass, onward: set[Scope]) -> dict[Scope, str]:
    """The bodies, hooks and handlers that can run although no step's wait has ended, each with its step's name.

    `onward` are the functions that may give a result that leads to the next step.
    """
    entries = model.entries(flow)
    unapproved = _reachable_without_approval(model, flow, entries, onward)
    unsignalled = _hooks(model, flow, *_WHILE_WAITING, "on_exit")
    return {
        scope: step.name if step else scope.name
        for scope, step in entries.items()
        if step is None or (step in unapproved and (scope in unsignalled or not _waits(step)))
    }


def _hooks(model: Model, flow: FlowClass, *kinds: str) -> set[Scope]:
    return {method for cls in flow.lineage for _, kind, method in model.reader.hooks(cls) if kind in kinds}


def _waits(step: Step) -> bool:
    return step.may_have("wait_for")


def _reachable_without_approval(
    model: Model, flow: FlowClass, entries: dict[Scope, Step | None], onward: set[Scope]
) -> set[Step]:
    """The steps that a run can enter before a signal or an event has ended a step's wait."""
    steps = {step.name: step for step in flow.steps}
    following = next_steps(flow)
    scopes = defaultdict(list)
    for scope, owner in entries.items():
        scopes[owner].append(scope)
    while_waiting = _hooks(model, flow, *_WHILE_WAITING)
    found: set[Step] = set()
    seen: set[Scope] = set()
    # A handler runs at any step, so its jumps pass every wait.
    pending = [
        following[None],
        *(steps.get(name) for _, name, _ in model.jumps(flow, model.handler_bodies(flow), seen)),
    ]
    while pending:
        current = pending.pop()
        if not current or current in found:
            continue
        found.add(current)
        running = [scope for scope in scopes[current] if scope in while_waiting or not _waits(current)]
        named = [
            *model.jumps(flow, running, seen),
            *model.steps_named(flow, current.option("on_deadline"), current.scope),
        ]
        pending += [steps.get(name) for _, name, _ in named]
        falls_through = not _waits(current) and (not current.body or may_return_nothing(current.body))
        if falls_through or current.option("skip_if") or not onward.isdisjoint(running):
            pending.append(following[current])
    return found
