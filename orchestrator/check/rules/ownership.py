"""Code that does what is the engine's to do: running steps, deciding, starting workers, committing."""

from __future__ import annotations

import ast

from orchestrator.check.calls import Call
from orchestrator.check.model import IN_FLOW, Model
from orchestrator.check.rules.effects import CONTROLS
from orchestrator.check.rules.registry import Hit, Hits, at_call, rule
from orchestrator.check.rules.structure import RESULT_NAMES
from orchestrator.check.syntax import Scope, alternatives, is_none, last_name
from orchestrator.check.values import CONTEXT, ORCHESTRATOR, Pattern

_HARNESS = Pattern("orchestrator.Harness{,().tick,().drain,().advance,().speedrun}")
_SIGNATURE = Pattern("*.{s,si,signature,subtask}()", "celery{,.canvas}.{chain,group,chord}()")
_TASK_DECORATOR = Pattern("*.{task,shared_task}")
_RUNTIME = Pattern(
    "celery{,.app,.app.base}.Celery",
    "celery{,.app,.app.base}.{Celery(),current_app}.{start,worker_main,Worker,WorkController,Beat}",
    "celery.*.{Worker,WorkController,start_worker}",
    "orchestrator.Orchestrator",
    f"{ORCHESTRATOR}.worker",
)
_CONNECT = Pattern("celery.signals.*.connect", "celery.{Celery(),current_app}.on_*.connect")
_ENDS_TRANSACTION = Pattern(f"{CONTEXT}.session.{{commit,rollback}}")


def _is_task(model: Model, function: Scope | None) -> bool:
    return function is not None and any(each in _TASK_DECORATOR for each in model.names.decorators(function))


def _calls_another_step(model: Model, call: Call) -> bool:
    step = model.reader.step_of(call.callee.function)
    if not step or not step.body or not step.body.is_method:
        return False
    is_override = call.scope.name == step.name and step.cls in model.names.lineage(call.scope.outer)[1:]
    return not is_override


@rule("ORC003", "error", "A step that drives another step, flow or task by hand")
def driving_by_hand(model: Model) -> Hits:
    for site, call in model.calls(IN_FLOW):
        receiver = model.of(call.receiver, call)
        if _calls_another_step(model, call):
            remedy = "Return ctx.goto(...) or ctx.spawn([...]), or move the shared code to a plain method."
            yield at_call(call, f"runs a step inside {site}, with no checkpoint or retry of its own. {remedy}")
        elif call.callee in _HARNESS:
            yield at_call(call, f"drives flows by hand in {site}. Return ctx.spawn([...]).")
        elif call.method == "apply" and (receiver in _SIGNATURE or _is_task(model, receiver.function)):
            yield at_call(call, f"runs a task inside {site}. Return ctx.spawn([task.s(...)]).")


@rule("ORC010", "error", "A listener or Celery callback that controls a run or returns a result")
def deciding_listener(model: Model) -> Hits:
    remedy = "Decide in a step, a guard or cancel_if; to tell a run something, send it a signal."
    for site, call in model.calls({"listener", "callback"}):
        if call.callee in CONTROLS:
            yield at_call(call, f"controls a run from {site}, which a crash can skip. {remedy}")
    for place in model.places:
        returned = place.scope.returned if place.kind == "listener" else []
        for node in filter(_is_verdict, (each for value in returned for each in alternatives(value))):
            yield Hit(node, place.scope, f"Nothing reads what {place.label} returns. {remedy}")


def _is_verdict(node: ast.expr) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr in RESULT_NAMES and last_name(node.func.value) in {"ctx", "event"}
    return isinstance(node, ast.Constant | ast.Compare) and not is_none(node)


@rule("ORC011", "error", "A step that builds or starts Celery, an Orchestrator or a worker")
def owning_the_runtime(model: Model) -> Hits:
    for site, call in model.calls(IN_FLOW):
        if call.callee in _RUNTIME:
            remedy = "Build the app once, at import, and start workers with `celery worker`."
            yield at_call(call, f"makes a second runtime inside {site}. {remedy}")


@rule("ORC012", "warning", "A Celery signal connected inside a step")
def connecting_a_signal(model: Model) -> Hits:
    for site in model.sites(IN_FLOW):
        decorators = [node for child in site.scope.children for node in child.decorators]
        for node in (*decorators, *(call.func for call in site.scope.calls)):
            if model.names.of(node, site.scope) in _CONNECT:
                remedy = "Connect it at import, or use flows.listen."
                yield Hit(node, site.scope, f"A signal connected in {site} is heard in one process only. {remedy}")


@rule("ORC021", "error", "ctx.session committed or rolled back in a step")
def committing(model: Model) -> Hits:
    for site, call in model.calls(IN_FLOW, deep=True):
        if call.callee in _ENDS_TRANSACTION and not site.may_be_for_others(call):
            remedy = "Remove it; flush() gives you generated ids, and raising rolls back."
            yield at_call(call, f"raises in {site}: the engine commits ctx.session with the checkpoint. {remedy}")
