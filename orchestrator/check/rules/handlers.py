"""Handlers, and the signals and events that code has in hand."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from orchestrator.authoring.compiler import HANDLER_RESULTS
from orchestrator.check.flows import Step
from orchestrator.check.model import IN_FLOW, Model, Place
from orchestrator.check.rules.registry import Hit, Hits, at_call, rule
from orchestrator.check.rules.structure import RESULT_NAMES
from orchestrator.check.syntax import argument
from orchestrator.check.values import CONTEXT, Pattern

_NOT_FOR_HANDLERS = Pattern(*(f"{CONTEXT}.{name}" for name in RESULT_NAMES if name not in HANDLER_RESULTS))
_NAMED = Pattern("orchestrator.{Signal,Event}{,[]}()")
_NEEDS_MESSAGE = Pattern(f"{CONTEXT}.{{reply,received}}")


@rule("ORC022", "error", "A result that a handler may not return")
def wrong_result(model: Model) -> Hits:
    remedy = f"Return nothing to leave the run where it is, or one of {', '.join(HANDLER_RESULTS)}."
    for site, call in model.calls({"handler"}, deep=True):
        if call.callee in _NOT_FOR_HANDLERS and not site.may_be_for_others(call):
            yield at_call(call, f"is a result that {site} may not return. {remedy}")


@rule("ORC023", "error", "A name that is both handled and waited for, or handled twice")
def contested_name(model: Model) -> Hits:
    for flow in model.whole_flows:
        handlers = model.handlers_of(flow)
        if not handlers:
            continue
        waiting = {name: step for step in flow.steps for name in _names(model, step)}
        handled: dict[str, Step] = {}
        for handler in handlers:
            for name in _names(model, handler):
                node, first = handler.decorator.node, handled.setdefault(name, handler)
                if node and name in waiting:
                    message = f"{handler.label} handles {name!r}, and {waiting[name].label} waits for it."
                    yield Hit(node, handler.scope, f"{message} Let the handler go to a step, or use two names.")
                elif node and first.name != handler.name:
                    yield Hit(node, handler.scope, f"{first.label} and {handler.label} both handle {name!r}. Keep one.")


def _names(model: Model, step: Step) -> Iterator[str]:
    for value in model.awaited(step):
        name = value.text
        if value in _NAMED and value.scope and isinstance(value.node, ast.Call):
            name = model.names.of(argument(value.node, "name", 0), value.scope).text
        if name:
            yield name


@rule("ORC024", "error", "ctx.reply or ctx.received where no signal or event is in hand")
def no_message(model: Model) -> Hits:
    def has_no_message(place: Place) -> bool:
        if place.kind in ("step", "guard", "on_resume"):
            return place.step is not None and not place.step.may_have("wait_for")
        return place.kind != "handler"

    remedy = "Do it in a handler or in the body of a wait_for step, and keep in a field what later code needs."
    for site, call in model.calls(IN_FLOW, has_no_message, deep=True):
        if call.callee in _NEEDS_MESSAGE and not site.may_be_for_others(call):
            read = (model.of(node, call) for node in site.scope.find(ast.Attribute))
            if not any(f"{CONTEXT}.signal" in value.names for value in read):  # or else it may have looked first
                yield at_call(call, f"raises in {site}, which runs for no signal or event. {remedy}")
