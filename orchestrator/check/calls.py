"""Follows calls from function to function. Each walk visits a function once, however many callers it has."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from orchestrator.check.names import Names
from orchestrator.check.syntax import Scope, last_name
from orchestrator.check.values import CONTEXT, Pattern, Value

T = TypeVar("T")

_RUNS_ONCE = Pattern("functools.{cache,lru_cache,cached_property}")
_THREADED = Pattern("asyncio.to_thread")


@dataclass(frozen=True)
class Call:
    """A call, and what is called."""

    node: ast.Call
    scope: Scope
    callee: Value

    @property
    def method(self) -> str:
        return last_name(self.node.func)

    @property
    def arguments(self) -> list[ast.expr]:
        return [*self.node.args, *(keyword.value for keyword in self.node.keywords)]

    @property
    def receiver(self) -> ast.expr | None:
        return self.node.func.value if isinstance(self.node.func, ast.Attribute) else None


class Calls:
    """The call graph of the project's own functions."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self._made: dict[Scope, list[Call]] = {}

    def made_by(self, scope: Scope) -> list[Call]:
        if scope not in self._made:
            self._made[scope] = [Call(node, scope, self._callee(node, scope)) for node in scope.calls]
        return self._made[scope]

    def _callee(self, node: ast.Call, scope: Scope) -> Value:
        func = node.func
        if isinstance(func, ast.Attribute) and last_name(getattr(func.value, "func", func)) == "super":
            home = self.names.owner(scope.outer, func.attr, inherited=True) if scope.is_method else None
            return self.names.variable(home, func.attr) if home else Value()
        callee = self.names.of(func, scope)
        return self.names.of(node.args[0], scope) if node.args and callee in _THREADED else callee

    def target(self, call: Call, cls: Scope | None = None) -> Scope | None:
        """The function that a call runs every time. `cls` is the class of `self`, where that is known."""
        callee = call.callee
        if cls:
            receiver = self.names.of(call.receiver, call.scope)
            if receiver.is_self and receiver.cls in self.names.lineage(cls):
                callee = self.names.attribute(self.names.defined(cls), call.method)
        function = callee.function
        if function and any(decorator in _RUNS_ONCE for decorator in self.names.decorators(function)):
            return None
        return function

    def pass_arguments(self, roots: Iterable[Scope]) -> None:
        """Tells `names` which parameters receive a flow, its `ctx` or a part of that, such as the session."""
        for scope, _ in self.reached({root: root for root in roots}):
            for call in self.made_by(scope):
                if function := call.callee.function:
                    for parameter, node in self._pairs(call, function):
                        value = self.names.of(node, scope)
                        if value.is_self or any(name.startswith(CONTEXT) for name in value.names):
                            self.names.given.setdefault(parameter, value)
        self.names.forget()
        self._made.clear()

    def _pairs(self, call: Call, function: Scope) -> Iterator[tuple[ast.arg, ast.expr]]:
        arguments = call.node.args[1:] if self.names.of(call.node.func, call.scope) in _THREADED else call.node.args
        parameters = function.parameters
        if function.is_method and "staticmethod" not in map(last_name, function.decorators):
            receiver = self.names.of(call.receiver, call.scope)
            names_self = receiver.cls and not receiver.is_instance and parameters[:1] and parameters[0].arg == "self"
            parameters = parameters[1:]
            if names_self:
                arguments = arguments[1:]
        yield from zip(parameters, arguments, strict=False)
        for keyword in call.node.keywords:
            for binding in function.bindings.get(keyword.arg or "", ()):
                if isinstance(binding, ast.arg):
                    yield binding, keyword.value

    def reached(
        self,
        roots: dict[Scope, T],
        follow: Callable[[Call, Scope], bool] | None = None,
        cls: Scope | None = None,
    ) -> Iterator[tuple[Scope, T]]:
        """The roots and all that they call, each with the value of the nearest root."""
        origins = dict(roots)
        queue = list(roots)
        for scope in queue:
            yield scope, origins[scope]
            for call in self.made_by(scope):
                target = self.target(call, cls)
                if target and target not in origins and (not follow or follow(call, target)):
                    origins[target] = origins[scope]
                    queue.append(target)

    def leading_to(
        self,
        test: Callable[[Scope], object],
        roots: Iterable[Scope],
        follow: Callable[[Call], bool] | None = None,
    ) -> set[Scope]:
        """Of the roots and all that they call, those that pass the test or call something that does."""
        callers = defaultdict(list)
        queue = []
        for scope, _ in self.reached(dict.fromkeys(roots)):
            if test(scope):
                queue.append(scope)
            for call in self.made_by(scope):
                if not follow or follow(call):
                    callers[self.target(call)].append(scope)
        found = set(queue)
        for scope in queue:
            fresh = set(callers[scope]) - found
            queue.extend(fresh)
            found |= fresh
        return found
