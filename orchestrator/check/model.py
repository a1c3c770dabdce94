"""The one model that all rules read: the flows, and each place where the engine calls the project's code."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from orchestrator.authoring.steps import HOOKS
from orchestrator.check.calls import Call, Calls
from orchestrator.check.files import Files
from orchestrator.check.flows import FlowClass, Flows, Step
from orchestrator.check.names import Names
from orchestrator.check.syntax import Scope, alternatives, argument, last_name
from orchestrator.check.values import CONTEXT, ORCHESTRATOR, Pattern, Value

CONDITIONS = {"guard", "skip_if", "cancel_if"}
_OPTIONS = {"skip_if", "key", "delay", "deadline"}
QUICK = {*CONDITIONS, *_OPTIONS, "listener"}
WORKING = {"step", "handler", "finalize", *HOOKS} - QUICK
IN_FLOW = (WORKING | QUICK) - {"listener"}

_LISTEN = Pattern(f"{ORCHESTRATOR}.listen")
_TASK_CALLBACK = Pattern("celery.signals.task_*.connect")
_KEYED = Pattern("orchestrator.{Event,Limit}()")
_EVENT = Pattern("orchestrator.Event()")


@dataclass(frozen=True)
class Place:
    """A function that the engine calls. `kind` is one of `WORKING` or `QUICK`, or "callback"."""

    kind: str
    scope: Scope
    label: str
    step: Step | None = None


@dataclass(frozen=True)
class Site:
    """A function that runs in a place: the place's own, or one that it calls."""

    place: Place
    scope: Scope

    def __str__(self) -> str:
        through = "" if self.scope is self.place.scope else f" (through {self.scope.name})"
        return self.place.label + through

    def may_be_for_others(self, call: Call) -> bool:
        """Whether a shared function may make this call only for its other callers, as in `if commit: commit()`."""
        conditions = (around for around in self.scope.ancestors(call.node) if isinstance(around, ast.If | ast.IfExp))
        return self.scope is not self.place.scope and any(conditions)


class Model:
    """Places are those of the checked files. What they inherit or call may be anywhere in the project."""

    def __init__(self, files: Files) -> None:
        self.files, self.settings = files, files.settings
        self.names = Names(files)
        self.graph = Calls(self.names)
        self.reader = Flows(self.names)
        self.scopes = [scope for source in files.checked for scope in source.scopes]
        self.flows = list(filter(None, (self.reader.read(scope) for scope in self.scopes if scope.is_class)))
        self.steps = [step for flow in self.flows for step in self.reader.own_steps(flow.scope).values()]
        self.handlers = [handler for flow in self.flows for handler in self.reader.handlers(flow.scope)]
        self.flow_classes = dict.fromkeys(cls for flow in self.flows for cls in flow.lineage)
        """The flows and all that they inherit from, whether checked or not."""
        inherited = {cls: [*self._own_places(cls)] for cls in self.flow_classes}
        self.places = [place for flow in self.flows for place in inherited[flow.scope]]
        self.places += self._listeners()
        methods = [method for cls in self.flow_classes for method in cls.children if method.is_function]
        for parameter in (each for method in methods for each in method.parameters if each.arg == "ctx"):
            self.names.given[parameter] = Value((CONTEXT,))
        self.graph.pass_arguments([*(place.scope for place in self.places), *methods])

    def _own_places(self, cls: Scope) -> Iterator[Place]:
        found = [place for step in self.reader.own_steps(cls).values() for place in self._step_places(step)]
        found += [place for handler in self.reader.handlers(cls) for place in self._step_places(handler, "handler")]
        for name, kind, method in self.reader.hooks(cls):
            steps = (self.reader.own_steps(each).get(name) for each in self.names.lineage(cls))
            label = f"the {kind} hook {cls.name}.{method.name}"
            found.append(Place(kind, method, label, next(filter(None, steps), None)))
        for kind in ("cancel_if", "finalize"):
            if method_scope := self.names.attribute(self.names.defined(cls), kind).function:
                found.append(Place(kind, method_scope, f"{cls.name}.{kind}"))
        this = Value(definition=cls, is_instance=True, is_self=True)
        for place in found:
            passed = (this,) if place.kind in _OPTIONS else (this, Value((CONTEXT,)))
            is_foreign = place.scope.is_method and place.scope.outer not in self.names.lineage(cls)
            parameters = place.scope.parameters
            if is_foreign and "staticmethod" not in map(last_name, place.scope.decorators):
                parameters = parameters[1:]
            for parameter, value in zip(parameters, passed, strict=False):
                self.names.given.setdefault(parameter, value)
        yield from found

    def _step_places(self, step: Step, noun: str = "step") -> Iterator[Place]:
        if step.body:
            yield Place(noun, step.body, f"the {noun} {step.label}", step)
        given = [(kind, self.option(step, kind)) for kind in ("skip_if", "delay", "deadline")]
        for kind, value in given + [("key", self.names.of(*key)) for key in self.keys(step, _KEYED)]:
            if value.function:
                yield Place(kind, value.function, f"the {kind} function of {step.label}", step)

    def _listeners(self) -> Iterator[Place]:
        for call in self.calls_named("listen"):
            if call.callee in _LISTEN:
                listener = self.names.of(argument(call.node, "listener", 0), call.scope)
                if function := listener.function or self.names.attribute(listener, "__call__").function:
                    yield Place("listener", function, f"the listener {function.qualname}")
        for kind, pattern in (("listener", _LISTEN), ("callback", _TASK_CALLBACK)):
            for function in self.decorated_with("listen" if kind == "listener" else "connect"):
                if any(decorator in pattern for decorator in self.names.decorators(function)):
                    yield Place(kind, function, f"the {kind} {function.qualname}")
        for call in self.calls_named("connect"):
            function = self.of(argument(call.node, "receiver", 0), call).function
            if function and call.callee in _TASK_CALLBACK:
                yield Place("callback", function, f"the callback {function.qualname}")

    def option(self, step: Step, name: str) -> Value:
        return self.names.of(step.option(name), step.scope)

    def awaited(self, step: Step) -> Iterator[Value]:
        """The names, signals and events that a step waits for, or that a handler takes."""
        given = step.option("wait_for")
        for node in [given] if given else getattr(step.decorator.node, "args", []):
            yield from self.names.elements(
                self.names.of(node.value if isinstance(node, ast.Starred) else node, step.scope)
            )

    def keys(self, step: Step, kinds: Pattern = _EVENT) -> Iterator[tuple[ast.expr, Scope]]:
        """The `key` of each event that a step or a handler takes, and where it is written."""
        for made in (*self.awaited(step), self.option(step, "limit")):
            key = argument(made.node, "key") if isinstance(made.node, ast.Call) else None
            if key and made.scope and made in kinds:
                yield key, made.scope

    def decorated_with(self, name: str) -> Iterator[Scope]:
        """The checked definitions that have a decorator such as `@anything.name`."""
        for scope in self.scopes:
            if any(last_name(getattr(node, "func", node)) == name for node in scope.decorators):
                yield scope

    def calls_named(self, *methods: str) -> Iterator[Call]:
        """The calls such as `anything.method()`, anywhere in the checked files."""
        for source in self.files.checked:
            if any(f"{method}(" in source.text for method in methods):
                for scope in source.scopes_and_lambdas:
                    for node in scope.calls:
                        if last_name(node.func) in methods:
                            yield Call(node, scope, self.names.of(node.func, scope))

    def sites(
        self, kinds: Iterable[str], where: Callable[[Place], object] | None = None, *, deep: bool = False
    ) -> Iterator[Site]:
        """The functions that run in places of these kinds.

        Calls are followed within a file and to methods of `self`. With `deep`, they are followed through the
        whole project, which suits what is wrong wherever it is written. A call of a step is not followed,
        since a step is a place of its own.
        """

        def follow(call: Call, target: Scope) -> bool:
            is_near = target.source is call.scope.source or self.of(call.receiver, call).is_self
            return (deep or is_near) and not self.reader.step_of(target)

        chosen = [place for place in self.places if place.kind in kinds and (not where or where(place))]
        roots: dict[Scope, Place] = {}
        for place in chosen:
            roots.setdefault(place.scope, place)
        return (Site(place, scope) for scope, place in self.graph.reached(roots, follow))

    def calls(
        self, kinds: Iterable[str], where: Callable[[Place], object] | None = None, *, deep: bool = False
    ) -> Iterator[tuple[Site, Call]]:
        """Each call that those `sites` make."""
        for site in self.sites(kinds, where, deep=deep):
            yield from ((site, call) for call in self.graph.made_by(site.scope))

    def of(self, node: ast.expr | None, call: Call) -> Value:
        """The value of a part of a call."""
        return self.names.of(node, call.scope)

    @cached_property
    def whole_flows(self) -> list[FlowClass]:
        """The flows that can be run as they are, unlike a base class that expects more steps."""
        if not self.flows:
            return []
        extended = {base for flow in self.flows for base in flow.lineage[1:]}
        registered = {*self.decorated_with("register")}
        for call in self.calls_named("register"):
            registered.update(filter(None, (self.of(node, call).cls for node in call.node.args)))

        def stands_alone(cls: Scope) -> bool:
            is_abstract = any("abc.ABC" in base.names for base in self.names.bases(cls))
            return cls not in extended and not is_abstract and cls.name not in self.files.extended_elsewhere

        complete = (flow for flow in self.flows if flow.is_complete)
        return [flow for flow in complete if flow.scope in registered or stands_alone(flow.scope)]

    def entries(self, flow: FlowClass) -> dict[Scope, Step | None]:
        """The steps, hooks and handlers that a flow really has, inherited or not, each with its step."""
        steps = {step.name: step for step in flow.steps}
        found: dict[Scope, Step | None] = {}
        for step in flow.steps:
            if body := self.names.attribute(self.names.defined(flow.scope), step.name).function or step.body:
                found[body] = step
        hooks = [(name, method.name) for cls in flow.lineage for name, _, method in self.reader.hooks(cls)]
        for name, method in [*hooks, ("", "cancel_if"), ("", "finalize")]:
            if body := self.names.attribute(self.names.defined(flow.scope), method).function:
                found.setdefault(body, steps.get(name))
        return dict.fromkeys(self.handler_bodies(flow)) | found

    def handlers_of(self, flow: FlowClass) -> list[Step]:
        """A flow's handlers, inherited or not. An `@on` on an override replaces those of what it overrides."""
        nearest: dict[str, Scope] = {}
        declared = (handler for cls in flow.lineage for handler in self.reader.handlers(cls))
        return [each for each in declared if nearest.setdefault(each.name, each.cls) is each.cls]

    def handler_bodies(self, flow: FlowClass) -> list[Scope]:
        cls = self.names.defined(flow.scope)
        return list(filter(None, (self.names.attribute(cls, each.name).function for each in self.handlers_of(flow))))

    def context_calls(self, flow: FlowClass, roots: Iterable[Scope], seen: set[Scope], method: str) -> Iterator[Call]:
        """The calls of one method of `ctx` from these roots, outside `seen`, to which they are added."""

        def has_ctx(_: Call, target: Scope) -> bool:
            values = (self.names.variable(target, parameter.arg) for parameter in target.parameters)
            return target not in seen and (target.outer.is_function or any(CONTEXT in v.names for v in values))

        for scope, _ in self.graph.reached(dict.fromkeys(roots), has_ctx, flow.scope):
            seen.add(scope)
            yield from (call for call in self.graph.made_by(scope) if f"{CONTEXT}.{method}" in call.callee.names)

    def jumps(self, flow: FlowClass, roots: Iterable[Scope], seen: set[Scope]) -> Iterator[tuple[ast.expr, str, Scope]]:
        """The steps that those calls of `ctx.goto` name."""
        for call in self.context_calls(flow, roots, seen, "goto"):
            yield from self.steps_named(flow, argument(call.node, "step", 0), call.scope)

    def steps_named(
        self, flow: FlowClass, written: ast.expr | None, scope: Scope
    ) -> Iterator[tuple[ast.expr, str, Scope]]:
        """The names that `"ship"`, a constant or `self.ship` can give, unless only a run can tell."""
        for node in alternatives(written):
            value = self.names.of(node, scope)
            name = value.function.name if value.function and self.reader.step_of(value.function) else value.text
            if isinstance(node, ast.Attribute) and self.names.of(node.value, scope).cls in flow.lineage:
                member = self.names.attribute(self.names.instance(self.names.defined(flow.scope)), node.attr)
                marks = map(last_name, member.function.decorators if member.function else ())
                is_method = member.function and not any("property" in mark for mark in marks)
                name = node.attr if is_method or not self.names.owner(flow.scope, node.attr) else member.text
            if name is not None:
                yield node, name, scope
