"""A parsed file and its scopes. Each index is built on first use, so code without flows costs little."""

from __future__ import annotations

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path
from typing import TypeVar

N = TypeVar("N", bound=ast.AST)

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

# The parser reports code that is nested too deeply as one of the last two.
UNREADABLE = (OSError, SyntaxError, ValueError, LookupError, RecursionError, MemoryError)


class Source:
    """One Python file. Raises one of `UNREADABLE` if Python itself could not load it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = decode_source(path.read_bytes())
        with warnings.catch_warnings(action="ignore"):
            self.top = Scope(ast.parse(self.text), None, self)
        self.import_root = path.parent
        while (self.import_root / "__init__.py").is_file() and self.import_root.name:
            self.import_root = self.import_root.parent
        self.package = path.parent.relative_to(self.import_root).parts
        self.name = ".".join(self.package if path.stem == "__init__" else (*self.package, path.stem))

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def scopes(self) -> list[Scope]:
        """The module, and every class and `def` in it, outer ones first."""
        found = [self.top]
        for scope in found:
            found.extend(scope.children)
        return found

    @cached_property
    def scopes_and_lambdas(self) -> list[Scope]:
        """Dearer than `scopes`, since it reads every expression."""
        found = list(self.scopes)
        for scope in found:
            found.extend(map(scope.nested, scope.find(ast.Lambda)))
        return found


class Scope:
    """A module, class, function or lambda, without the bodies of those nested in it."""

    def __init__(self, node: ast.AST, parent: Scope | None, source: Source) -> None:
        self.node, self.parent, self.source = node, parent, source
        self.name: str = getattr(node, "name", "<lambda>" if parent else "")
        self.qualname: str = f"{parent.qualname}.{self.name}".lstrip(".") if parent else ""
        self.decorators: list[ast.expr] = getattr(node, "decorator_list", [])
        self.is_class = isinstance(node, ast.ClassDef)
        self.is_function = parent is not None and not self.is_class
        self.is_method = self.is_function and parent is not None and parent.is_class
        body = getattr(node, "body", [])
        self.body: list[ast.AST] = body if isinstance(body, list) else [body]
        self._nested: dict[ast.AST, Scope] = {}

    @property
    def outer(self) -> Scope:
        """The scope in which this one's decorators, bases and annotations are evaluated."""
        return self.parent or self

    def nested(self, node: ast.AST) -> Scope:
        if node not in self._nested:
            self._nested[node] = Scope(node, self, self.source)
        return self._nested[node]

    @cached_property
    def children(self) -> list[Scope]:
        """The classes and `def`s directly inside, in the order of the source."""
        found, pending = [], self.body[::-1]
        while pending:
            node = pending.pop()
            if isinstance(node, DEFINITIONS):
                found.append(self.nested(node))
            elif not isinstance(node, ast.expr):
                for block in ("finalbody", "orelse", "cases", "handlers", "body"):
                    pending.extend(reversed(getattr(node, block, ())))
        return found

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        """Every node that is evaluated in this scope, in the order of the source, with its parent."""
        found = {}
        pending = [(node, self.node) for node in reversed(self.body)]
        while pending:
            node, parent = pending.pop()
            found[node] = parent
            pending.extend((child, node) for child in reversed(_evaluated_parts(node)))
        return found

    def find(self, kind: type[N]) -> list[N]:
        return [node for node in self.parents if isinstance(node, kind)]

    @cached_property
    def calls(self) -> list[ast.Call]:
        return self.find(ast.Call)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while self.parents.get(node, self.node) is not self.node:
            node = self.parents[node]
            yield node

    @cached_property
    def parameters(self) -> list[ast.arg]:
        """The parameters that can be given by position."""
        if isinstance(self.node, (*FUNCTIONS, ast.Lambda)):
            return [*self.node.args.posonlyargs, *self.node.args.args]
        return []

    @cached_property
    def returned(self) -> list[ast.expr]:
        if isinstance(self.node, ast.Lambda):
            return [self.node.body]
        return [node.value for node in self.find(ast.Return) if node.value]

    @cached_property
    def globals(self) -> set[str]:
        return {name for node in self.find(ast.Global) for name in node.names}

    @cached_property
    def star_imports(self) -> list[ast.ImportFrom]:
        return [node for node in self.find(ast.ImportFrom) if node.names[0].name == "*"]

    @cached_property
    def bindings(self) -> dict[str, list[ast.AST]]:
        """For each local name, the nodes that bind it."""
        found: dict[str, list[ast.AST]] = defaultdict(list)
        if isinstance(self.node, (*FUNCTIONS, ast.Lambda)):
            rest = self.node.args
            for parameter in filter(None, (*self.parameters, *rest.kwonlyargs, rest.vararg, rest.kwarg)):
                found[parameter.arg].append(parameter)
        for node in self.parents:
            if isinstance(node, ast.Name):
                if isinstance(node.ctx, ast.Store) and node not in self._loop_variables:
                    found[node.id].append(node)
            elif isinstance(node, ast.alias):
                found[node.asname or node.name.partition(".")[0]].append(node)
            elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler, ast.MatchAs)) and node.name:
                found[node.name].append(node)
        return {name: nodes for name, nodes in found.items() if not (self.parent and name in self.globals)}

    @cached_property
    def _loop_variables(self) -> set[ast.AST]:
        return {node for loop in self.find(ast.comprehension) for node in ast.walk(loop.target)}

    @cached_property
    def _loop_names(self) -> set[str]:
        return {node.id for node in self._loop_variables if isinstance(node, ast.Name)}

    def is_loop_variable(self, name: ast.Name) -> bool:
        """Whether a comprehension around this name binds it."""
        return name.id in self._loop_names and any(
            isinstance(target, ast.Name) and target.id == name.id
            for around in self.ancestors(name)
            if isinstance(around, _COMPREHENSIONS)
            for loop in around.generators
            for target in ast.walk(loop.target)
        )

    def home_of(self, name: str) -> Scope | None:
        """The scope whose variable a name means here, by Python's rules."""
        scope: Scope | None = self.source.top if name in self.globals else self
        while scope and not (name in scope.bindings and (scope is self or not scope.is_class)):
            scope = scope.parent
        return scope

    def assigned(self, target: ast.AST) -> ast.expr | None:
        """The expression that is assigned to exactly this target."""
        match self.parents.get(target):
            case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.NamedExpr(value=value):
                return value
            case ast.withitem(context_expr=manager):
                return manager
            case ast.Tuple():
                return self._unpacked.get(target)
        return None

    @cached_property
    def _unpacked(self) -> dict[ast.AST, ast.expr]:
        pairs: dict[ast.AST, ast.expr] = {}
        for node in self.find(ast.Assign):
            match node.targets[0], node.value:
                case ast.Tuple(elts=targets), ast.Tuple(elts=values):
                    if not any(isinstance(item, ast.Starred) for item in (*targets, *values)):
                        pairs.update(zip(targets, values, strict=False))
        return pairs

    def consumer(self, node: ast.AST) -> ast.AST:
        """What takes a value, past the `await`, `and`, `or` and `if`-`else` that only hand it on."""
        for parent in self.ancestors(node):
            match parent:
                case ast.IfExp(test=test) if test is not node:
                    node = parent
                case ast.BoolOp(values=values) if values[-1] is node:
                    node = parent
                case ast.Await():
                    node = parent
                case _:
                    return parent
        return self.node


def _evaluated_parts(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.ClassDef):
        return [*node.decorator_list, *node.bases, *node.keywords]
    if isinstance(node, FUNCTIONS):
        return [*node.decorator_list, *node.args.defaults]
    if isinstance(node, ast.Lambda | ast.Name | ast.Constant):
        return []
    return [part for part in ast.iter_child_nodes(node) if part._fields]


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    """An argument, given by name or by position."""
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def alternatives(node: ast.expr | None) -> Iterator[ast.expr]:
    """Each expression whose value a conditional expression may take."""
    pending = [node]
    while pending:
        match pending.pop():
            case ast.IfExp(body=body, orelse=orelse):
                pending += [orelse, body]
            case ast.BoolOp(op=ast.Or(), values=values):
                pending += reversed(values)
            case ast.BoolOp(values=values):
                pending.append(values[-1])
            case ast.Await(value=value):
                pending.append(value)
            case ast.expr() as plain:
                yield plain


def last_name(node: ast.AST) -> str:
    """`c`, for `a.b.c` and for `c`."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def spelling(node: ast.AST) -> str:
    """A short form of a name as it was written, with arguments left out: `client().send`."""
    text = ""
    while len(text) < 60 and isinstance(node, ast.Attribute | ast.Call | ast.Subscript):
        if isinstance(node, ast.Call):
            node, text = node.func, f"(){text}"
        else:
            node, text = node.value, (f".{node.attr}" if isinstance(node, ast.Attribute) else "[...]") + text
    return (node.id if isinstance(node, ast.Name) else "(...)") + text
