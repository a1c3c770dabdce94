"""The kinds of value that the keys of the language take."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from orchestrator import durations, validation
from orchestrator.pipelines.errors import TaskRefused
from orchestrator.pipelines.expressions.evaluation import Scope
from orchestrator.pipelines.expressions.syntax import has_expression, is_name
from orchestrator.pipelines.values import as_integer, as_list, as_number, as_text, kind_of, shown

T = TypeVar("T")

EXPRESSION_SCHEMA = {"type": "string", "pattern": r"\$\{"}
DURATION_SCHEMA = {"type": "string", "pattern": durations.PATTERN, "examples": ["30s", "5m"]}


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"it must be text, not {kind_of(value)}. Put quotes around it")
    return as_text(value)


def _not_empty(value: T) -> T:
    if not value:
        raise ValueError("it must not be empty")
    return value


def _fixed(value: T) -> T:
    if has_expression(value):
        raise ValueError("it is fixed when the pipeline is saved, so it cannot hold an expression")
    return value


def _name(text: str) -> str:
    if not is_name(text):
        raise ValueError(
            f"{shown(text)} cannot name a variable. Use letters, digits and _, "
            "not a digit first, and not a word such as 'in' or 'true'"
        )
    return text


def _storable(text: str) -> str:
    return validation.name(text, "it", ValueError)


def not_zero(length: timedelta) -> timedelta:
    if not length:
        raise ValueError("it must be longer than zero. Leave it out to set no limit")
    return length


def a_list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"it must be a list, not {kind_of(value)}")
    return value


def named_values(value: Any) -> dict[str, Any]:
    """A mapping, or Piper's list of mappings with one name each."""
    parts = as_list(value)
    if not all(isinstance(part, dict) for part in parts):
        raise ValueError(f"it must be a mapping of names to values, not {kind_of(value)}")
    pairs: list[tuple[str, Any]] = []
    for part in parts:
        # In a list, people also write an entry the way that `outputs` are written.
        if isinstance(value, list) and part.keys() == {"name", "value"}:
            pairs.append((_text(part["name"]), part["value"]))
        else:
            pairs += part.items()
    if len(dict(pairs)) < len(pairs):
        raise ValueError("it gives the same name twice")
    return dict(pairs)


def event_key(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"it must be text or a whole number, not {kind_of(value)}")
    return validation.key(value, "it", ValueError)


def milliseconds(value: Any) -> timedelta:
    amount = float(as_number(value))
    if not 0 <= amount <= durations.LONGEST_WRITTEN.total_seconds() * 1000:
        raise ValueError(f"{shown(value)} milliseconds is not between zero and 100 years")
    return timedelta(milliseconds=amount)


def now_or_later(convert: Callable[[Any], object], schema: dict[str, Any]) -> tuple[object, ...]:
    """Annotations that check a value at saving, unless an expression puts that off until `evaluated`."""

    def check(value: Any) -> Any:
        if not has_expression(value):
            convert(value)
        return value

    return AfterValidator(check), WithJsonSchema({"anyOf": [schema, EXPRESSION_SCHEMA]})


def evaluated(key: str, convert: Callable[[Any], T], written: Any, scope: Scope) -> T:
    value = scope.render(written)
    try:
        return convert(value)
    except ValueError as error:
        raise TaskRefused(f"{key!r}: {error}.") from None


NOT_EMPTY = (AfterValidator(_not_empty), Field(json_schema_extra={"minItems": 1}))
NOT_BLANK = (AfterValidator(_not_empty),)
Text = Annotated[str, BeforeValidator(_text), WithJsonSchema({"type": ["string", "number", "boolean"]})]
Fixed = Annotated[Text, *NOT_BLANK, AfterValidator(_fixed), AfterValidator(_storable)]
Name = Annotated[str, BeforeValidator(_text), AfterValidator(_name)]
Duration = Annotated[timedelta, PlainValidator(durations.parse), WithJsonSchema(DURATION_SCHEMA)]
WHOLE = BeforeValidator(lambda value: as_integer(_fixed(value)))
Count = Annotated[int, Field(ge=0, le=1_000_000), WHOLE]
