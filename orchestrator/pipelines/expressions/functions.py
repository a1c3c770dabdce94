"""The functions that expressions may call. Each gets the scope first, for its clock and its limits."""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any, Protocol

from orchestrator.pipelines.expressions.formatting import EPOCH, format_date, format_text
from orchestrator.pipelines.limits import Limits
from orchestrator.pipelines.values import (
    as_boolean,
    as_decimal,
    as_integer,
    as_list,
    as_number,
    as_text,
    check_size,
    is_number,
    kind_of,
)

_MOST_PLACES = 15


class Scope(Protocol):
    """What the functions need of the scope that calls them."""

    now: datetime
    limits: Limits

    def secret(self, name: str) -> str: ...


def _list(function: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{function}() needs a list, not {kind_of(value)}")
    return value


def _range(scope: Scope, first: Any, last: Any) -> list[int]:
    first, last = as_integer(first), as_integer(last)
    if last - first >= scope.limits.max_range:
        raise ValueError(f"the range is longer than the limit of {scope.limits.max_range:,} (max_range)")
    return list(range(first, last + 1))


def _join(scope: Scope, separator: Any, items: Any) -> str:
    texts, separator = [as_text(item) for item in _list("join", items)], as_text(separator)
    check_size(len(separator) * (len(texts) - 1), scope.limits)
    return str(separator.join(texts))


def _concat(scope: Scope, first: Any, *others: Any) -> Any:
    parts = (first, *others)
    if any(isinstance(part, list) for part in parts):
        return [item for part in parts for item in _list("concat", part)]
    return "".join(map(as_text, parts))


def _flatten(scope: Scope, lists: Any) -> list[Any]:
    return [item for part in _list("flatten", lists) for item in as_list(part)]


def _sort(scope: Scope, items: Any) -> list[Any]:
    if not (all(map(is_number, _list("sort", items))) or all(isinstance(item, str) for item in items)):
        raise ValueError("sort() needs a list of only numbers or only text")
    spelt = all(isinstance(item, str) and as_decimal(item) is not None for item in items)
    return sorted(items, key=Decimal if spelt else None)


def _len(scope: Scope, value: Any) -> int:
    return len(value if isinstance(value, str | dict) else _list("len", value))


def _round(scope: Scope, value: Any, places: Any = 0) -> int | float:
    number, places = as_number(value), as_integer(places)
    if not 0 <= places <= _MOST_PLACES:
        raise ValueError(f"round() keeps from 0 to {_MOST_PLACES} decimal places")
    rounded = number.quantize(Decimal(1).scaleb(-places), context=Context(prec=400, rounding=ROUND_HALF_UP))
    return float(rounded) if places else int(rounded)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "range": _range,
    "join": _join,
    "concat": _concat,
    "flatten": _flatten,
    "sort": _sort,
    "len": _len,
    "round": _round,
    "secret": lambda scope, name: scope.secret(name),
    "stringf": lambda scope, pattern, *values: format_text(as_text(pattern), values, scope.limits),
    "uuid": lambda scope: str(uuid.uuid4()),
    "now": lambda scope: scope.now.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
    "timestamp": lambda scope: (scope.now - EPOCH) // timedelta(milliseconds=1),
    "dateFormat": lambda scope, date, pattern, zone=None: format_date(date, as_text(pattern), zone),
    "boolean": lambda scope, value: as_boolean(value),
    "int": lambda scope, value: int(as_number(value)),
    "long": lambda scope, value: int(as_number(value)),
    "float": lambda scope, value: float(as_number(value)),
    "double": lambda scope, value: float(as_number(value)),
}


def check_call(name: str, count: int) -> None:
    """Raise `ValueError` unless the function takes this many arguments."""
    signature = inspect.signature(FUNCTIONS[name])
    try:
        signature.bind(None, *range(count))
    except TypeError:
        usage = ", ".join(list(signature.parameters)[1:])
        raise ValueError(f"the number of arguments is wrong. Write {name}({usage})") from None
