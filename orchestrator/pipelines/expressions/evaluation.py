"""Evaluating `${…}` against a job's variables."""

from __future__ import annotations

import ast
import json
import unicodedata
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

from simpleeval import SimpleEval

from orchestrator.errors import nearest
from orchestrator.pipelines.effects import Effects, of_this_attempt
from orchestrator.pipelines.expressions.functions import FUNCTIONS
from orchestrator.pipelines.expressions.operators import OPERATORS
from orchestrator.pipelines.expressions.syntax import normal, parse_expression, refusal, split
from orchestrator.pipelines.limits import DEFAULT_LIMITS, Limits
from orchestrator.pipelines.values import NUMBER_TOO_LARGE, as_text, check_size, holds, kind_of, shown, weigh

# The expressions of one scope may read and make this many values of the largest size, which bounds its time.
_WORK_FACTOR = 4


def _no_secrets(name: str) -> str:
    raise ValueError("secret() works only on a worker, in a task's parameters")


@dataclass
class Scope:
    """The variables that expressions see, and the time that `now()` gives. Each attempt has one of its own.

    >>> Scope({"n": 2}).render({"double": "${n * 2}", "text": "n is ${n}"})
    {'double': 4, 'text': 'n is 2'}
    """

    variables: MutableMapping[str, Any]
    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    limits: Limits = DEFAULT_LIMITS
    find_secret: Callable[[str], str] = _no_secrets
    work: int = field(default=0, init=False)
    effects: Effects = field(default_factory=of_this_attempt, init=False)

    def render(self, value: Any) -> Any:
        """A fresh JSON value with every expression evaluated, or `ExpressionError`."""
        return Rendering(self).value(value)

    def secret(self, name: str) -> str:
        """The value of one of the worker's secrets, which is then kept out of the attempt's results."""
        value = self.find_secret(name)
        self.effects.secrets.add(value)
        return value

    def spend(self, size: int) -> None:
        """Count data that an expression has handled. Raises `ValueError` past the limit."""
        self.work += size
        if self.work > _WORK_FACTOR * self.limits.max_state_bytes:
            limit = f"{_WORK_FACTOR} times max_state_bytes"
            raise ValueError(f"it handles more data than the limit of {limit}. Do this work in a handler")


class Rendering:
    """Values that are evaluated together, and so share one allowance of size."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.size = 0
        self.evaluator: _Evaluator | None = None

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.value(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return self.text(value) if isinstance(value, str) and "${" in value else value

    def text(self, text: str, escape: Callable[[str], str] = str) -> Any:
        """`escape` is applied to the values that are written after the start of the text."""
        parts = list(split(text))
        # A YAML block ends with a line break that its author does not think of as text.
        if parts and parts[0][0] and parts[1:] in ([], [(False, "\n")]):
            result = self.evaluate(parts[0][1])
            return json.loads(json.dumps(result)) if isinstance(result, list | dict) else result
        return "".join(
            (escape if index else str)(as_text(self.evaluate(part))) if is_expression else part
            for index, (is_expression, part) in enumerate(parts)
        )

    def evaluate(self, source: str) -> Any:
        tree = parse_expression(source)
        self.evaluator = self.evaluator or _Evaluator(self.scope)
        try:
            self.scope.spend(0)  # a job's inputs go on after a refusal, to name every wrong one
            result = self.evaluator.eval(source, tree)
            size = weigh(result, self.scope.limits)
            self.size += size
            check_size(self.size, self.scope.limits)
            self.scope.spend(size)
        except ZeroDivisionError:
            raise refusal(source, "division by zero") from None
        except OverflowError:
            raise refusal(source, NUMBER_TOO_LARGE) from None
        except ValueError as error:
            raise refusal(source, error) from None
        return result


def _look_up(members: Mapping[str, Any], name: str, what: str) -> Any:
    for spelling in (name, normal(name), unicodedata.normalize("NFD", name)):
        if spelling in members:
            return members[spelling]
    candidates = [member for member, _ in zip(members, range(1000), strict=False) if len(member) < 200]
    raise ValueError(f"there is no {what} {shown(name)}.{nearest(name, candidates)}")


class _Evaluator(SimpleEval):  # type: ignore[misc]
    """simpleeval over JSON values only: a dot reads a key, never a Python attribute."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(operators={}, functions={}, names={})
        self.scope = scope
        self.operators = {node: partial(self.apply, apply, scope.limits) for node, apply in OPERATORS.items()}
        self.nodes |= {ast.List: self._eval_list, ast.Set: self._eval_list, ast.Dict: self._eval_dict}

    def charge(self, value: Any) -> Any:
        self.scope.spend(weigh(value, self.scope.limits))
        return value

    def apply(self, function: Callable[..., Any], first: Any, *operands: Any) -> Any:
        for operand in operands:
            self.charge(operand)
        return self.charge(function(first, *operands))

    def _check_disallowed_items(self, item: Any) -> None:
        """simpleeval would walk each value again at every node; `weigh` refuses all that is not JSON."""

    def _eval_name(self, node: ast.Name) -> Any:
        return _look_up(self.scope.variables, node.id, "variable")

    def _eval_call(self, node: Any) -> Any:
        return self.apply(FUNCTIONS[node.func.id], self.scope, *map(self._eval, node.args))

    def _eval_ifexp(self, node: ast.IfExp) -> Any:
        return self._eval(node.body if holds(self._eval(node.test)) else node.orelse)

    def _eval_boolop(self, node: ast.BoolOp) -> Any:
        for operand in node.values[:-1]:
            value = self._eval(operand)
            if holds(value) == isinstance(node.op, ast.Or):
                return value
        return self._eval(node.values[-1])

    def _eval_list(self, node: ast.List | ast.Set) -> list[Any]:
        return [self._eval(item) for item in node.elts]

    def _eval_dict(self, node: ast.Dict) -> dict[str, Any]:
        keys = [key.id if isinstance(key, ast.Name) else self.key(self._eval(key)) for key in node.keys]
        return dict(zip(keys, map(self._eval, node.values), strict=True))

    def _eval_attribute(self, node: ast.Attribute) -> Any:
        container = self._eval(node.value)
        if not isinstance(container, dict):
            raise ValueError(f"{kind_of(container)} has no key {shown(node.attr)}")
        return _look_up(container, node.attr, "key")

    def _eval_subscript(self, node: ast.Subscript) -> Any:
        container, index = self._eval(node.value), self._eval(node.slice)
        if isinstance(container, dict) and not isinstance(index, slice):
            return _look_up(container, self.key(index), "key")
        if not isinstance(container, list | str):
            raise ValueError(f"{kind_of(container)} cannot be indexed like this")
        try:
            return self.charge(container[index]) if isinstance(index, slice) else container[index]
        except IndexError:
            raise ValueError(f"there is no index {shown(index)}: the length is {len(container)}") from None
        except TypeError:
            raise ValueError("an index must be a whole number") from None

    def key(self, value: Any) -> str:
        return as_text(self.charge(value))
