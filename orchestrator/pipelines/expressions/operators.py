"""The operators of expressions. Each refuses a result that would be too large before making it."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from orchestrator.pipelines.limits import Limits
from orchestrator.pipelines.values import (
    MAX_INTEGER_BITS,
    NUMBER_TOO_LARGE,
    as_decimal,
    as_text,
    check_size,
    holds,
    is_number,
    kind_of,
    same,
    weigh,
)

_EXACT_DIGITS = 15  # a float holds every decimal of this many digits
_LARGEST_EXACT_POWER = 100


def _in_decimal(function: Callable[..., Any], *operands: Any) -> Any:
    """Calculate with numbers as they are written, so that 19.99 * 100 is 1999 and not just below it.

    A longer fraction, such as the result of 1 / 3, is rounded already, and binary arithmetic suits it better.
    """
    fractions = [Decimal(repr(operand)) for operand in operands if isinstance(operand, float)]
    if not fractions or any(len(each.as_tuple().digits) > _EXACT_DIGITS or each.is_infinite() for each in fractions):
        return function(*operands)
    return float(function(*(Fraction(repr(operand)) for operand in operands)))


def _mismatch(sign: str, *operands: Any) -> ValueError:
    message = f"{sign} does not work on {' and '.join(map(kind_of, operands))}"
    if any(isinstance(operand, str) for operand in operands):
        message += ". To use text as a number, give the input a type, or use int() or float()"
    return ValueError(message)


def _is_words(value: Any) -> bool:
    """Text that spells no number: a form's "5" times 2 must not quietly give "55"."""
    return isinstance(value, str) and as_decimal(value) is None


def _arithmetic(sign: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(limits: Limits, *operands: Any) -> Any:
        if not all(map(is_number, operands)):
            raise _mismatch(sign, *operands)
        return function(*operands) if sign == "**" else _in_decimal(function, *operands)

    return apply


def _ordering(sign: str, function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def apply(limits: Limits, left: Any, right: Any) -> Any:
        if kind_of(left) != kind_of(right) or not (is_number(left) or isinstance(left, str)):
            raise _mismatch(sign, left, right)
        if isinstance(left, str) and not _is_words(left) and not _is_words(right):
            return function(as_decimal(left), as_decimal(right))
        return function(left, right)

    return apply


def _add(limits: Limits, left: Any, right: Any) -> Any:
    if all(isinstance(operand, str) and not _is_words(operand) for operand in (left, right)):
        raise ValueError("+ got two texts that spell numbers. Add them with int() or float(), or join with concat()")
    if is_number(left) and is_number(right):
        return _in_decimal(operator.add, left, right)
    if kind_of(left) == kind_of(right) and isinstance(left, str | list):
        return left + right
    if (_is_words(left) and is_number(right)) or (is_number(left) and _is_words(right)):
        return as_text(left) + as_text(right)
    raise _mismatch("+", left, right)


def _multiply(limits: Limits, left: Any, right: Any) -> Any:
    if is_number(left) and is_number(right):
        return _in_decimal(operator.mul, left, right)
    repeated, times = (right, left) if is_number(left) else (left, right)
    if type(times) is not int or not (_is_words(repeated) or isinstance(repeated, list)):
        raise _mismatch("*", left, right)
    check_size((weigh(repeated, limits) - weigh("", limits)) * times, limits)
    return repeated * times


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > MAX_INTEGER_BITS:
        raise ValueError(NUMBER_TOO_LARGE)
    if isinstance(exponent, int) and abs(exponent) <= _LARGEST_EXACT_POWER:
        return _in_decimal(operator.pow, base, exponent)
    return base**exponent


def _contains(limits: Limits, member: Any, container: Any) -> bool:
    if isinstance(container, list):
        return any(same(member, item) for item in container)
    if isinstance(container, str | dict) and (isinstance(member, str) or is_number(member)):
        return as_text(member) in container
    raise _mismatch("in", member, container)


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: _add,
    ast.Mult: _multiply,
    ast.Sub: _arithmetic("-", operator.sub),
    ast.Div: _arithmetic("/", operator.truediv),
    ast.FloorDiv: _arithmetic("//", operator.floordiv),
    ast.Mod: _arithmetic("%", operator.mod),
    ast.Pow: _arithmetic("**", _power),
    ast.USub: _arithmetic("-", operator.neg),
    ast.UAdd: _arithmetic("+", operator.pos),
    ast.Lt: _ordering("<", operator.lt),
    ast.LtE: _ordering("<=", operator.le),
    ast.Gt: _ordering(">", operator.gt),
    ast.GtE: _ordering(">=", operator.ge),
    ast.Eq: lambda limits, left, right: same(left, right),
    ast.NotEq: lambda limits, left, right: not same(left, right),
    ast.In: _contains,
    ast.NotIn: lambda limits, member, container: not _contains(limits, member, container),
    ast.Not: lambda limits, value: not holds(value),
    ast.Invert: lambda limits, value: not holds(value),
}
