"""Recognises flow classes, their steps, the hooks attached to those, and their handlers."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from orchestrator.authoring.steps import HOOKS
from orchestrator.check.names import Names
from orchestrator.check.syntax import Scope, argument, is_none, last_name
from orchestrator.check.values import Pattern, Value

_STEP = Pattern("orchestrator.step{,()}")
_ON = Pattern("orchestrator.on()")
_FLOW = Pattern("orchestrator.Flow{,[]}")
_ADDS_NO_STEPS = Pattern("orchestrator.Flow{,[]}", "builtins.object", "{abc,typing,pydantic}.*")


@dataclass(eq=False)
class Step:
    """One definition of a step, or one `@on` of a handler, shared by every flow that inherits it."""

    name: str
    cls: Scope
    body: Scope | None
    decorator: Value
    is_wrapped: bool

    @property
    def label(self) -> str:
        return f"{self.cls.name}.{self.name}"

    @property
    def scope(self) -> Scope:
        """Where the options are written."""
        return self.decorator.scope or self.cls

    def option(self, name: str) -> ast.expr | None:
        call = self.decorator.node
        given = argument(call, name) if isinstance(call, ast.Call) else None
        is_empty = is_none(given) or (isinstance(given, ast.List | ast.Tuple) and not given.elts)
        return None if is_empty else given

    def may_have(self, name: str) -> bool:
        """Whether the option is given, or could be hidden in `**options` or a decorator built on `step`."""
        keywords: list[ast.keyword] = getattr(self.decorator.node, "keywords", [])
        return self.is_wrapped or bool(self.option(name)) or any(keyword.arg is None for keyword in keywords)


@dataclass(eq=False)
class FlowClass:
    """A subclass of `Flow`, or a mixin that has steps or handlers."""

    scope: Scope
    lineage: list[Scope]
    steps: list[Step]
    """In running order: a base class's first, and an override in the place of what it overrides."""
    is_complete: bool
    """It inherits from `Flow`, and the checker can see every class that it inherits from."""


class Flows:
    """Reads each class once."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self._own: dict[Scope, dict[str, Step]] = {}
        self._hooks: dict[Scope, list[tuple[str, str, Scope]]] = {}
        self._handlers: dict[Scope, list[Step]] = {}
        self._bodies: dict[Scope, Step] = {}

    def read(self, cls: Scope) -> FlowClass | None:
        lineage = self.names.lineage(cls)
        steps = {name: step for each in reversed(lineage) for name, step in self.own_steps(each).items()}
        unseen = [base for each in lineage for base in self.names.bases(each) if not base.cls]
        is_flow = any(base in _FLOW for base in unseen)
        if not (steps or is_flow or any(map(self.handlers, lineage))):
            return None
        is_complete = is_flow and all(base in _ADDS_NO_STEPS for base in unseen)
        return FlowClass(cls, lineage, list(steps.values()), is_complete)

    def step_of(self, function: Scope | None) -> Step | None:
        """The step whose body this is."""
        if function is None:
            return None
        self.own_steps(function.outer)
        return self._bodies.get(function)

    def own_steps(self, cls: Scope) -> dict[str, Step]:
        if cls not in self._own:
            self._own[cls] = {step.name: step for step in self._declared(cls)} if cls.is_class else {}
            self._bodies.update({step.body: step for step in self._own[cls].values() if step.body})
        return self._own[cls]

    def _declared(self, cls: Scope) -> list[Step]:
        found = [(method.node, step) for method in cls.children if (step := self.decorated(method))]
        for node in cls.body:
            match node:
                case ast.Assign([ast.Name(name)], ast.Call(func, [body], [])):
                    if step := self._step(name, cls, self.names.of(body, cls).function, func):
                        found.append((node, step))
        return [step for _, step in sorted(found, key=lambda pair: getattr(pair[0], "lineno", 0))]

    def decorated(self, method: Scope) -> Step | None:
        """The step that a method's decorators declare, even if a later method replaces it."""
        steps = (self._step(method.name, method.outer, method, node) for node in method.decorators)
        return next(filter(None, steps), None)

    def _step(self, name: str, cls: Scope, body: Scope | None, node: ast.expr, kind: Pattern = _STEP) -> Step | None:
        decorator = self.names.of(node, cls)
        if decorator not in kind:
            return None
        callee = self.names.of(getattr(node, "func", None), cls)
        return Step(name, cls, body, decorator, is_wrapped=bool(callee.node or callee.function))

    def handlers(self, cls: Scope) -> list[Step]:
        """The handlers that a class body declares."""
        if cls not in self._handlers:
            found = (self._step(each.name, cls, each, node, _ON) for each in cls.children for node in each.decorators)
            self._handlers[cls] = list(filter(None, found))
        return self._handlers[cls]

    def attached(self, cls: Scope) -> set[Scope]:
        """The methods of a class body that are hooks or handlers."""
        handlers = filter(None, (handler.body for handler in self.handlers(cls)))
        return {*handlers, *(method for _, _, method in self.hooks(cls))}

    def hooks(self, cls: Scope) -> list[tuple[str, str, Scope]]:
        """The hooks that a class body attaches: the step's name, the kind of hook, and the method."""
        if cls not in self._hooks:
            self._hooks[cls] = []
            for method in cls.children:
                for decorator in method.decorators:
                    match getattr(decorator, "func", decorator):
                        case ast.Attribute(step, kind) if kind in HOOKS and self._may_be_step(step, cls):
                            self._hooks[cls].append((last_name(step), kind, method))
        return self._hooks[cls]

    def _may_be_step(self, node: ast.expr, cls: Scope) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self.own_steps(cls)
        if not isinstance(node, ast.Attribute):
            return False
        owner = self.names.of(node.value, cls)
        if owner.cls:
            return any(node.attr in self.own_steps(each) for each in self.names.lineage(owner.cls))
        return last_name(node.value) in map(last_name, getattr(cls.node, "bases", ()))
