"""Tells when one step leads to the next."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from orchestrator.check.flows import FlowClass, Step
from orchestrator.check.model import Model
from orchestrator.check.syntax import Scope, alternatives, is_none
from orchestrator.check.values import CONTEXT, Pattern

_GOES_ON = Pattern(f"{CONTEXT}.{{done,skip,spawn}}")


def next_steps(flow: FlowClass) -> dict[Step | None, Step | None]:
    """The step that follows each in the order of the class body. The first follows None."""
    following: dict[Step | None, Step | None] = {}
    upcoming = None
    for step in reversed(flow.steps):
        following[step] = upcoming
        upcoming = upcoming if getattr(step.option("branch"), "value", None) is True else step
    return following | {None: upcoming}


def leading_onward(model: Model) -> set[Scope]:
    """The functions that may give a result that leads to the next step."""
    methods = [method for cls in model.flow_classes for method in cls.children]
    return model.graph.leading_to(
        lambda scope: any(call.callee in _GOES_ON for call in model.graph.made_by(scope)), methods
    )


def may_return_nothing(body: Scope) -> bool:
    if any(is_none(node) for value in body.returned for node in alternatives(value)):
        return True
    return any(not node.value for node in body.find(ast.Return)) or _has_open_end(body.body)


def _has_open_end(block: Sequence[ast.AST]) -> bool:
    pending = [block]
    while pending:
        match next(reversed(pending.pop()), None):
            case ast.Return() | ast.Raise() | ast.While(test=ast.Constant(value=True)):
                pass
            case ast.If(body=body, orelse=orelse):
                pending += [body, orelse]
            case ast.With(body=body) | ast.AsyncWith(body=body):
                pending.append(body)
            case ast.Try(body=body, orelse=orelse, handlers=handlers):
                pending += [orelse or body, *(handler.body for handler in handlers)]
            case ast.Match(cases=cases):
                pending += [case.body for case in cases]
            case _:
                return True
    return False
