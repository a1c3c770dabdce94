"""Code that holds a worker longer than it should."""

from __future__ import annotations

import ast

from orchestrator.check.calls import Call
from orchestrator.check.model import QUICK, WORKING, Model, Place, Site
from orchestrator.check.rules.effects import ASKS, uses, waits_on_io
from orchestrator.check.rules.registry import Hits, at_call, rule
from orchestrator.check.syntax import argument, is_none
from orchestrator.check.values import ORCHESTRATOR, Api, Pattern

_SLEEP = Pattern("{time,asyncio,gevent,eventlet,anyio,trio}.sleep")
_FLOW_RESULT = Pattern(f"{ORCHESTRATOR}.{{,a}}result")
_WATCH = Pattern(f"{ORCHESTRATOR}.{{,a}}watch")
_TASK_RESULT = Pattern(
    "*.{delay,apply_async,send_task,AsyncResult,GroupResult}().{get,wait,join,join_native}",
    "celery{,.canvas}.{group,chain,chord}()().{get,wait,join,join_native}",
)


def _is_zero(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Constant) and node.value == 0


def _remedy_for_wait(call: Call) -> str | None:
    if call.callee in _SLEEP and not _is_zero(argument(call.node, "delay", 0)):
        return "Return ctx.stay(after=...), or give the next step a delay."
    if call.callee in _FLOW_RESULT and not _is_zero(argument(call.node, "timeout", 1)):
        return "Return ctx.spawn([...]) and read ctx.results in the next step."
    if call.callee in ASKS and not _is_zero(argument(call.node, "timeout")):
        return "Send it with flows.signal, and take the answer as a signal, with wait_for or @on."
    if call.callee in _WATCH and not _is_zero(argument(call.node, "timeout", 2)):
        return "Return ctx.spawn([...]), or have the other run publish an event."
    if call.callee in _TASK_RESULT:
        return "Return ctx.spawn([task.s(...)]) and read ctx.results in the next step."
    return None


def _move_it(site: Site) -> str:
    is_listener = site.place.kind == "listener"
    return "Send a Celery task that does it." if is_listener else "Do it in a step, and keep the answer in a field."


@rule("ORC001", "error", "Blocking in a step, or waiting for I/O in a quick place")
def blocking(model: Model) -> Hits:
    for site, call in model.calls(QUICK, deep=True):
        if _remedy_for_wait(call) or waits_on_io(call):
            yield at_call(call, f"waits in {site}, which must be quick. {_move_it(site)}")
    for site, call in model.calls(WORKING):
        if remedy := _remedy_for_wait(call):
            if site.place.kind == "handler" and call.callee not in ASKS:
                remedy = "A handler cannot stay or spawn: return ctx.goto(...), and wait in that step."
            yield at_call(call, f"holds a worker while {site} waits. {remedy}")


@rule("ORC002", "error", "A provider's SDK called in a quick place, or in a step without a timeout")
def unbounded_sdk(model: Model) -> Hits:
    sdks = Api(*model.settings.sdks, *model.settings.extend_sdks)

    def lacks_timeout(place: Place) -> bool:
        return place.step is not None and not place.step.may_have("timeout")

    for site, call in model.calls(QUICK, deep=True):
        if uses(call, sdks):
            yield at_call(call, f"calls a provider in {site}, which must be quick. {_move_it(site)}")
    for site, call in model.calls({"step", "handler"}, lacks_timeout, deep=True):
        if uses(call, sdks) and not _has_own_timeout(model, call):
            option = "@step(timeout=...)" if site.place.kind == "step" else "timeout=... to its @on"
            yield at_call(call, f"can hang, and {site} has no timeout. Add {option}.")


def _has_own_timeout(model: Model, call: Call) -> bool:
    """Whether the call, or the client that makes it, is given a `timeout`."""
    node: ast.AST = call.node
    while isinstance(node, ast.expr):
        made = node if isinstance(node, ast.Call) else model.of(node, call).node
        given = argument(made, "timeout") if isinstance(made, ast.Call) else None
        if given and not is_none(given):
            return True
        if not isinstance(node, ast.Call | ast.Attribute):
            break
        node = node.func if isinstance(node, ast.Call) else node.value
    return False
