"""A pipeline's declared inputs, and turning what a caller sent into variables."""

from __future__ import annotations

import difflib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, Protocol

from pydantic_core import to_jsonable_python

from orchestrator.errors import InvalidInput, nearest
from orchestrator.pipelines.errors import ExpressionError, sentence
from orchestrator.pipelines.expressions.evaluation import Scope
from orchestrator.pipelines.expressions.syntax import normal
from orchestrator.pipelines.values import (
    as_boolean,
    as_integer,
    as_number,
    as_text,
    exact_number,
    fits_a_float,
    kind_of,
    shown,
    unique_members,
    weigh,
)

InputType = Literal["string", "integer", "number", "boolean", "list", "object"]

SPELLINGS: dict[str, InputType] = {
    **dict.fromkeys(("string", "str", "text"), "string"),
    **dict.fromkeys(("integer", "int", "long"), "integer"),
    **dict.fromkeys(("number", "float", "double"), "number"),
    **dict.fromkeys(("boolean", "bool"), "boolean"),
    **dict.fromkeys(("list", "array"), "list"),
    **dict.fromkeys(("object", "map", "dict"), "object"),
}
_ALIKE = 0.65  # `dry` is like `dryRun`, and `userId` is not like `userName`
_MOST_COMPARED = 100


class Declared(Protocol):
    """An entry of a pipeline's `inputs`."""

    name: str
    type: InputType | None
    required: bool
    secret: bool
    default: Any


@dataclass(frozen=True)
class WrittenNumber:
    """A fraction from a caller's JSON. A `string` input gets its text, such as "3.10", and any other its value."""

    text: str


def input_type(spelling: object) -> InputType:
    """The type that one of its usual spellings means."""
    if found := SPELLINGS.get(str(spelling).lower()):
        return found
    hint = nearest(spelling, SPELLINGS) or " Use string, integer, number, boolean, list or object."
    raise ValueError(f"{shown(spelling)} is not an input type.{hint}")


def _string(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"it must be text, not {kind_of(value)}")
    return as_text(value)


def _number(value: Any) -> int | float:
    number = as_number(value)
    if number.as_tuple().exponent == 0:
        return int(number)
    # A program may print a float with 17 digits, of which the last is noise.
    if not fits_a_float(str(number)) and Decimal(f"{float(number):.17g}") != number:
        raise ValueError(f"{shown(value)} has more digits than a number keeps. Round it, or make the input a string")
    return float(number)


def _json(kind: type, example: str) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        parsed = value
        if isinstance(value, str):
            try:
                parsed = json.loads(value, parse_float=exact_number, object_pairs_hook=unique_members)
            except (json.JSONDecodeError, RecursionError):
                parsed = None
        if not isinstance(parsed, kind):
            raise ValueError(f"{shown(value)} is not {kind_of(kind())}. Write it as JSON, such as {example}")
        return parsed

    return convert


CONVERSIONS: dict[InputType | None, Callable[[Any], Any]] = {
    None: lambda value: value,
    "string": _string,
    "integer": as_integer,
    "number": _number,
    "boolean": as_boolean,
    "list": _json(list, '["a", "b"]'),
    "object": _json(dict, '{"a": 1}'),
}


def bind_inputs(
    declared: Iterable[Declared], given: Mapping[str, Any], scope: Scope, used: Callable[[], Iterable[str]]
) -> None:
    """Put a job's first variables in `scope`, or raise `InvalidInput` naming each input that is wrong.

    `used` gives the variables that the pipeline's expressions name.
    """
    inputs = {entry.name: entry for entry in declared}
    undeclared = [name for name in given if name not in inputs]
    misspelt = _misspelt(undeclared, inputs, given, used)
    problems = []
    for name in (*undeclared, *inputs):
        entry, value = inputs.get(name), given.get(name)
        try:
            if name in misspelt:
                sent = shown(misspelt[name])
                if entry and entry.required and name not in given:
                    raise ValueError(f"it is required, and {sent} was sent instead")
                raise ValueError(f"{sent} was sent, which the pipeline does not use. Correct it, or leave it out")
            if isinstance(value, WrittenNumber):
                value = value.text if entry and entry.type == "string" else exact_number(value.text)
            value = to_jsonable_python(value)
            if entry is not None:
                value = _bind(entry, value, scope)
            weigh(value, scope.limits)
            scope.variables[name] = value
        except (ValueError, ExpressionError) as error:
            problem = str(error)
            if entry and entry.secret and value:
                problem = problem.replace(shown(value), "its value")
            problems.append(sentence(f"Input {shown(name)}: {problem}"))
    if problems:
        raise InvalidInput("\n".join(problems))


def _misspelt(
    undeclared: list[str], inputs: Mapping[str, Declared], given: Mapping[str, Any], used: Callable[[], Iterable[str]]
) -> dict[str, str]:
    """By declared input: a name that was sent, that the pipeline never reads, and that looks like the input's."""
    by_letters = {_letters(name): name for name in inputs}
    unsent = [letters for letters, name in by_letters.items() if name not in given]
    alike = []
    for number, name in enumerate(undeclared):
        letters = _letters(name)
        if letters in by_letters:
            alike.append((by_letters[letters], name))
        elif number < _MOST_COMPARED:
            alike += [(by_letters[found], name) for found in difflib.get_close_matches(letters, unsent, 1, _ALIKE)]
    if not alike:
        return {}
    # Another encoding of a declared name is read by expressions as that name, and so is no input of its own.
    read = {normal(name) for name in used() if name not in inputs}
    return {meant: name for meant, name in alike if normal(name) not in read}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name[:200]).casefold())


def _bind(entry: Declared, value: Any, scope: Scope) -> Any:
    # A form sends a field that was left blank as empty text.
    takes_blank = entry.type in ("string", None) and not entry.required
    if value is None or (_is_blank(value) and not takes_blank):
        value = scope.render(entry.default)
    if entry.required and (value is None or _is_blank(value)):
        raise ValueError("it is required")
    return None if value is None else CONVERSIONS[entry.type](value)


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()
