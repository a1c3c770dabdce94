"""Works out what an expression means, through imports, aliases, assignments and inheritance.

Where a name could mean several things, it means only what they share: a rule then stays silent.
"""

from __future__ import annotations

import ast
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from pathlib import Path

from orchestrator.check.files import Files
from orchestrator.check.syntax import DEFINITIONS, Scope, Source, alternatives, is_none, last_name
from orchestrator.check.values import ORCHESTRATOR, Pattern, Value

_DEEPEST = 60
_UNKNOWN = Value()
_PARTIAL = Pattern("functools.partial")
_UNWRAPPED = Pattern("builtins.{staticmethod,classmethod}", "asgiref.sync.{async_to_sync,sync_to_async}")


class Names:
    """Resolves each expression and each variable once."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.given: dict[ast.AST, Value] = {}
        """What the engine, or a step, passes for a parameter."""
        self._known: dict[Hashable, Value] = {}
        self._lineages: dict[Scope, list[Scope]] = {}
        self._depth = 0

    def forget(self) -> None:
        """Drops what was worked out before `given` was complete."""
        self._known.clear()

    def _once(self, key: Hashable, work: Callable[[], Value]) -> Value:
        if key not in self._known:
            if self._depth > _DEEPEST:
                return _UNKNOWN
            # Circular imports and `x = x.next` come back to this key before it has a value.
            self._known[key] = _UNKNOWN
            self._depth += 1
            self._known[key] = work()
            self._depth -= 1
        return self._known[key]

    def of(self, node: ast.expr | None, scope: Scope) -> Value:
        """The value of an expression that is written in `scope`."""
        return self._once(node, lambda: self._evaluate(node, scope)) if node else _UNKNOWN

    def _evaluate(self, node: ast.expr, scope: Scope) -> Value:
        match node:
            case ast.Name():
                return _UNKNOWN if scope.is_loop_variable(node) else self._lookup(node, scope)
            case ast.Attribute():
                return self.attribute(self.of(node.value, scope), node.attr)
            case ast.Call():
                return self._call(node, scope)
            case ast.Await() | ast.NamedExpr():
                return self.of(node.value, scope)
            case ast.Lambda():
                return Value(definition=scope.nested(node))
            case ast.Subscript():
                whole = self.of(node.value, scope)
                return whole if whole.cls and not whole.is_instance else Value().named(*whole.extended("[]"))
            case ast.IfExp() | ast.BoolOp():
                options = [self.of(option, scope) for option in alternatives(node) if not is_none(option)]
                return replace(_shared(options), node=node, scope=scope)
        return Value(node=node, scope=scope)

    def _lookup(self, node: ast.Name, scope: Scope) -> Value:
        home = scope.home_of(node.id)
        if home is None:
            return self._starred(scope.source, node.id).named(f"builtins.{node.id}")
        bindings = home.bindings[node.id]
        if home is scope and len(bindings) > 1:
            before = bisect_left(bindings, node.lineno, key=lambda binding: getattr(binding, "end_lineno", 0))
            if before and isinstance(bindings[before - 1], DEFINITIONS):
                return self._bound(bindings[before - 1], home)
        return self.variable(home, node.id)

    def variable(self, home: Scope, name: str) -> Value:
        """The value of a name that `home` binds."""

        def work() -> Value:
            bindings = [node for node in home.bindings[name] if not is_none(home.assigned(node))]
            if all(isinstance(node, DEFINITIONS) for node in bindings):
                bindings = bindings[-1:]
            elif all(isinstance(node, ast.alias) for node in bindings):
                bindings = bindings[:1]
            value = _shared([self._bound(node, home) for node in bindings])
            if name == "flows" and not value.definition and isinstance(value.node, ast.Call | None):
                # By convention: a fixture, a factory's result, or an import from outside the project.
                value = value.named(ORCHESTRATOR)
            return value if home.parent else value.named(f"{home.source.name}.{name}")

        return self._once((home, name), work)

    def _bound(self, node: ast.AST, home: Scope) -> Value:
        if isinstance(node, DEFINITIONS):
            return self.defined(home.nested(node))
        if isinstance(node, ast.arg):
            return self._parameter(node, home)
        statement = home.parents[node]
        if isinstance(node, ast.alias):
            if isinstance(statement, ast.ImportFrom):
                return self.attribute(self._origin(statement, home.source), node.name)
            return self.imported(node.name if node.asname else node.name.partition(".")[0], home.source)
        if isinstance(statement, ast.AnnAssign) and not statement.value:
            return self._annotated(statement.annotation, home)
        return self.of(home.assigned(node), home)

    def defined(self, scope: Scope) -> Value:
        return Value((f"{scope.source.name}.{scope.qualname}",), scope)

    def _parameter(self, node: ast.arg, function: Scope) -> Value:
        if node in self.given:
            return self.given[node]
        marks = {last_name(decorator) for decorator in function.decorators}
        is_first = function.is_method and function.parameters[:1] == [node]
        if is_first and "staticmethod" not in marks and not isinstance(function.node, ast.Lambda):
            cls = self.defined(function.outer)
            return cls if "classmethod" in marks else replace(self.instance(cls), is_self=True)
        return self._annotated(node.annotation, function.outer)

    def _annotated(self, node: ast.expr | None, scope: Scope) -> Value:
        if isinstance(node, ast.BinOp) and is_none(node.right):
            node = node.left
        return self.instance(self.of(node, scope))

    def instance(self, cls: Value) -> Value:
        """What calling a class gives. It also answers to the names of its bases."""
        bases = self.bases(cls.cls) if cls.cls else []
        inherited = [name for base in bases for name in base.extended("()")]
        return Value(definition=cls.cls, is_instance=True).named(*cls.extended("()"), *inherited)

    def _call(self, node: ast.Call, scope: Scope) -> Value:
        callee = self.of(node.func, scope)
        if node.args and (callee in _PARTIAL or callee in _UNWRAPPED):
            return replace(self.of(node.args[0], scope), node=node, scope=scope)
        if "builtins.type" in callee.names and len(node.args) == 1:
            return self.attribute(self.of(node.args[0], scope), "__class__")
        if function := callee.function:
            returned = [self.of(value, function) for value in function.returned if not is_none(value)]
            made = _shared(returned).named(*callee.extended("()"))
            return made if made.node and len(returned) == 1 else replace(made, node=node, scope=scope)
        made = Value().named(*callee.extended("()")) if callee.is_instance else self.instance(callee)
        return replace(made, node=node, scope=scope)

    def attribute(self, owner: Value, name: str) -> Value:
        found = Value()
        if owner.cls and name == "__class__":
            return self.defined(owner.cls)
        if owner.cls:
            if home := self.owner(owner.cls, name):
                found = self.variable(home, name)
            # A field's default says nothing about the value that an instance has.
            if home and owner.is_instance and not found.function and _is_field(home, name):
                found = Value()
        elif owner.folder:
            found = self._member(owner, owner.folder, name)
        return found.named(*owner.extended(f".{name}"))

    def _member(self, module: Value, folder: Path, name: str) -> Value:
        top = module.definition
        # `from . import name` in a package's __init__ binds the name to its own submodule.
        if top and name in top.bindings and self.variable(top, name).names:
            return self.variable(top, name)
        submodule = self._module(folder / name)
        if submodule.definition or (folder / name).is_dir():
            return submodule
        return self._starred(top.source, name) if top else _UNKNOWN

    def _starred(self, source: Source, name: str) -> Value:
        def work() -> Value:
            found = [self.attribute(self._origin(star, source), name) for star in source.top.star_imports]
            best = max(found, key=lambda value: bool(value.definition or value.node), default=_UNKNOWN)
            return best.named(*(alias for value in found for alias in value.names))

        return self._once((source, name), work)

    def _module(self, stem: Path | None) -> Value:
        def work() -> Value:
            source = self.files.module(stem) if stem else None
            return Value((source.name,), source.top, folder=stem) if source else Value(folder=stem)

        return self._once(stem, work)

    def imported(self, dotted: str, importer: Source) -> Value:
        """What an absolute dotted name means to a file."""
        first, *rest = dotted.split(".")
        if not first.isidentifier() or not all(part.isidentifier() for part in rest):
            return _UNKNOWN
        return self._descend(self._module(self.files.locate(first, importer)).named(first), rest)

    def _origin(self, statement: ast.ImportFrom, importer: Source) -> Value:
        if not statement.level:
            return self.imported(statement.module or "", importer)
        if statement.level > len(importer.path.parents):
            return _UNKNOWN
        package = self._module(importer.path.parents[statement.level - 1])
        return self._descend(package, statement.module.split(".") if statement.module else [])

    def _descend(self, value: Value, parts: list[str]) -> Value:
        for part in parts:
            # In an import path, a submodule wins over a variable of the same name in its package.
            inner = self._module(value.folder / part) if value.folder else _UNKNOWN
            found = inner.named(*value.extended(f".{part}"))
            value = found if inner.definition else self.attribute(value, part)
        return value

    def bases(self, cls: Scope) -> list[Value]:
        written: list[ast.expr] = getattr(cls.node, "bases", [])
        return [self.of(base.value if isinstance(base, ast.Subscript) else base, cls.outer) for base in written]

    def lineage(self, cls: Scope) -> list[Scope]:
        """A class and those of its ancestors that are in the project, in the order of method lookup."""
        if cls not in self._lineages and self._depth <= _DEEPEST:
            self._lineages[cls] = [cls]
            self._depth += 1
            above = [each for base in self.bases(cls) if base.cls for each in self.lineage(base.cls)]
            self._depth -= 1
            self._lineages[cls] = list(dict.fromkeys(reversed([cls, *above])))[::-1]
        return self._lineages.get(cls, [cls])

    def owner(self, cls: Scope, name: str, *, inherited: bool = False) -> Scope | None:
        """The class that gives `cls` this attribute."""
        lineage = self.lineage(cls)[1:] if inherited else self.lineage(cls)
        return next((each for each in lineage if name in each.bindings), None)

    def decorators(self, scope: Scope) -> list[Value]:
        """A definition's decorators. `@a.b(c)` has both the name `a.b` and the name `a.b()`."""
        return [
            self.of(node, scope.outer).named(*self.of(getattr(node, "func", None), scope.outer).names)
            for node in scope.decorators
        ]

    def elements(self, value: Value) -> Iterator[Value]:
        """The items of a list, tuple or set, the branches of a conditional, or else the value itself."""
        if value.scope and isinstance(value.node, ast.List | ast.Tuple | ast.Set):
            yield from (self.of(item, value.scope) for item in value.node.elts)
        elif value.scope and isinstance(value.node, ast.IfExp | ast.BoolOp):
            yield from (self.of(option, value.scope) for option in alternatives(value.node))
        else:
            yield value


def _shared(values: list[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    names = values[0].names if values else ()
    return Value(tuple(name for name in names if all(name in value.names for value in values)))


def _is_field(cls: Scope, name: str) -> bool:
    statement = cls.parents.get(cls.bindings[name][0])
    return isinstance(statement, ast.AnnAssign) and not is_class_variable(statement)


def is_class_variable(statement: ast.AnnAssign) -> bool:
    marks = (last_name(node) or str(getattr(node, "value", "")) for node in ast.walk(statement.annotation))
    return any(mark.startswith(("ClassVar", "typing.ClassVar")) for mark in marks)
