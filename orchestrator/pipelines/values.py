"""The plain JSON values that pipelines work with: their text, their size and their conversions."""

from __future__ import annotations

import json
import math
import re
import reprlib
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

from orchestrator.pipelines.limits import Limits

MAX_INTEGER_BITS = 1024
NUMBER_TOO_LARGE = f"the number is past the limit of 2**{MAX_INTEGER_BITS}"

_NUMBER = re.compile(r"[-+]?(\d{1,300}(\.\d{0,300})?|\.\d{1,300})([eE][-+]?\d{1,3})?")
# Longer text is not looked at, since one search may compare it with every item of a list.
_LONGEST_SPELLING = 700
_TRUTH = {
    **dict.fromkeys(("true", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0"), False),
}
_KINDS = {str: "text", bool: "a boolean", list: "a list", dict: "an object", type(None): "null"}
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 80, 2
# What a value costs apart from its text, so that a million empty lists are not free.
_OVERHEAD = 8


def shown(value: object) -> str:
    """A value for a message: quoted, on one line, and short."""
    return _BRIEF.repr(value)


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), "a number")


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def as_list(value: Any) -> list[Any]:
    """A list as it is; anything else as the only item of one."""
    return value if isinstance(value, list) else [value]


def member_keys(value: object) -> Collection[Any]:
    """A dict's keys or a list's indexes. Any other value has none."""
    if isinstance(value, list):
        return range(len(value))
    return value if isinstance(value, dict) else ()


def texts_under(container: Any, key: str | int) -> Iterator[tuple[Any, str | int, str]]:
    """Each text in a member of a list or dict, at any depth, with its own container and key."""
    value = container[key]
    if isinstance(value, str):
        yield container, key, value
    for member in member_keys(value):
        yield from texts_under(value, member)


def as_text(value: Any) -> str:
    """Text as it is; anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_decimal(value: Any) -> Decimal | None:
    """The number that a value is or spells, if any."""
    if is_number(value):
        return Decimal(repr(value))
    if isinstance(value, str) and len(value) <= _LONGEST_SPELLING and _NUMBER.fullmatch(value.strip()):
        return Decimal(value.strip())
    return None


def fits_a_float(written: str) -> bool:
    """Whether a float keeps every digit of a number that is written so."""
    number = float(written)
    return math.isfinite(number) and Decimal(repr(number)) == as_decimal(written)


def exact_number(written: str) -> float | str:
    """A JSON fraction as a float or, if that would round it, as its text."""
    return float(written) if fits_a_float(written) else written


def unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Raises `ValueError` for a name that is there twice, of which `json` would keep the last."""
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"the name {shown(name)} is there twice")
        members[name] = value
    return members


def as_number(value: Any) -> Decimal:
    number = as_decimal(value)
    if number is None or not math.isfinite(number):
        raise ValueError(f"{shown(value)} is not a number, such as 42 or 1234.5")
    return number


def as_integer(value: Any) -> int:
    number = as_decimal(value)
    if number is None or not math.isfinite(number) or number != int(number):
        raise ValueError(f"{shown(value)} is not a whole number, such as 1234")
    return int(number)


def as_boolean(value: Any) -> bool:
    truth = _TRUTH.get(as_text(value).strip().lower())
    if truth is None:
        raise ValueError(f"{shown(value)} is not true or false")
    return truth


def _truth_of(text: str) -> bool | None:
    return _TRUTH.get(text.strip().lower()) if len(text) <= _LONGEST_SPELLING else None


def same(left: Any, right: Any) -> bool:
    """Equality in which text equals the number or boolean that it spells, since forms send only text."""
    if isinstance(right, str):
        left, right = right, left
    if isinstance(left, str) and isinstance(right, bool):
        return _truth_of(left) is right and not left.strip().isdigit()  # "1" spells a number, which is no boolean
    if isinstance(left, str) and is_number(right):
        return as_decimal(left) == as_decimal(right)
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def holds(condition: Any) -> bool:
    """Whether a value counts as true. A form's "no" equals false and its "0.00" zero, so neither may pass for true."""
    if isinstance(condition, str) and (_truth_of(condition) is False or as_decimal(condition) == 0):
        raise ValueError(f"the text {shown(condition)} is no condition. Give the input a type, or use boolean()")
    return bool(condition)


def check_size(size: int, limits: Limits) -> None:
    if size > limits.max_state_bytes:
        limit = f"{limits.max_state_bytes:,} bytes (max_state_bytes)"
        raise ValueError(f"the value is larger than the limit of {limit}")


def weigh(value: Any, limits: Limits) -> int:
    """Roughly the size of a value as JSON. Raises `ValueError` once it is past a limit, or is not JSON."""
    size, level = _OVERHEAD, [value]
    for _ in range(limits.max_depth + 1):
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is str:
                size += len(item) if item.isascii() else len(item.encode())
            elif kind is int:
                if item.bit_length() > MAX_INTEGER_BITS:
                    raise ValueError(NUMBER_TOO_LARGE)
                size += item.bit_length() // 32 * 10
            elif kind is list:
                size += _OVERHEAD * len(item)
                below += item
            elif kind is dict and all(type(key) is str for key in item):
                size += _OVERHEAD * len(item)
                below += (*item, *item.values())
            elif not (item is None or kind is bool or (kind is float and math.isfinite(item))):
                raise ValueError(f"JSON cannot hold this {kind.__name__}")
            if size > limits.max_state_bytes:
                check_size(size, limits)
        if not below:
            return size
        level = below
    raise ValueError(f"the value is nested deeper than the limit of {limits.max_depth} levels (max_depth)")
