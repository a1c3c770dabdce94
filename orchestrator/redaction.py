"""Keeps the values of fields marked `Redacted` out of what people are shown. The state itself is saved whole."""

from __future__ import annotations

import dataclasses
import json
import re
import typing
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pydantic import BaseModel, RootModel

MASK = "[redacted]"
_SHORTEST = 3  # masking shorter values inside other text would only garble it
_CUT = re.compile(r"( ?\.\.\. ?)")  # how the engine, pydantic and reprlib shorten a text
_SHORTEST_PART, _LONGEST_PART = 6, 15_000


class Redacted:
    """Marks a field whose value is masked in the console, the HTTP API, the command line, errors and logs.

    >>> class Payout(Flow):
    ...     iban: Annotated[str, Redacted]
    """


class RedactedError(Exception):
    """What Celery is shown in place of an exception that quotes a redacted value."""


def marked_names(kind: Any, seen: set[Any] | None = None) -> set[str]:
    """The names of the marked fields in a type, at any depth. A name is masked wherever it occurs."""
    seen = set() if seen is None else seen
    found: set[str] = set()
    for inner in _parts(kind):
        if not isinstance(inner, type) or inner in seen:
            continue
        seen.add(inner)
        for name, annotation in field_types(inner).items():
            found |= {name} if _is_marked(annotation, set()) else marked_names(annotation, seen)
    return found


def is_marked_whole(kind: Any) -> bool:
    """True if a type has a mark that no field's name stands for, as `list[Annotated[str, Redacted]]` does."""
    return _is_marked(kind, set())


def _is_marked(annotation: Any, seen: set[type]) -> bool:
    """A NamedTuple or a RootModel is saved without its fields' names, so a mark inside one counts for all of it."""
    for part in _parts(annotation):
        if part is Redacted or isinstance(part, Redacted):
            return True
        if isinstance(part, type) and issubclass(part, tuple | RootModel) and part not in seen:
            seen.add(part)
            if _is_marked(list(field_types(part).values()), seen):
                return True
    return False


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    # `__value__` is what a `type` statement names. One level of it is enough, and an alias may be recursive.
    value = getattr(annotation, "__value__", None)
    if value is not None:
        yield from (value, *typing.get_args(value))
    arguments = annotation if isinstance(annotation, list) else typing.get_args(annotation)
    for argument in arguments:
        yield from _parts(argument)


def field_types(kind: type) -> dict[str, Any]:
    """The annotations of a model, dataclass, TypedDict or NamedTuple."""
    if issubclass(kind, BaseModel):
        return {name: [field.annotation, *field.metadata] for name, field in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind) or (issubclass(kind, dict | tuple) and hasattr(kind, "__annotations__")):
        try:
            return typing.get_type_hints(kind, include_extras=True)
        except NameError:  # a local name in a postponed annotation
            return {name: Redacted for name, text in kind.__annotations__.items() if "Redacted" in str(text)}
    return {}


def values_under(names: Collection[str], *values: Any) -> set[str]:
    """What is under these names in JSON values or models, as texts."""
    found: set[str] = set()
    seen: set[tuple[int, bool]] = set()
    pending = [(value, False) for value in values] if names else []
    while pending:
        value, marked = pending.pop()
        members = vars(value) if isinstance(value, BaseModel) else value
        if dataclasses.is_dataclass(value):
            members = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if not isinstance(members, dict | list | tuple | set | frozenset):
            if marked and value is not None and not isinstance(value, bool):
                found.add(str(value))
        elif (id(value), marked) not in seen:
            seen.add((id(value), marked))
            pairs = members.items() if isinstance(members, dict) else ((None, item) for item in members)
            pending += [(item, marked or name in names) for name, item in pairs]
    return {text for text in found if len(text) >= _SHORTEST}


def spellings(value: str) -> set[str]:
    """A value as it is, and as `repr` and JSON escape it."""
    return {value, repr(value)[1:-1], json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}


def spelt_out(values: Iterable[str]) -> list[str]:
    """Every spelling of these values, longest first, as `scrub` and `mask` take them."""
    return sorted({text for value in values for text in spellings(value)}, key=len, reverse=True)


def scrub(text: str, hidden: Collection[str]) -> str:
    for secret in hidden:
        text = text.replace(secret, MASK)
    if not hidden or "..." not in text:
        return text
    pieces = _CUT.split(text)
    for secret in hidden:
        head, tail = secret[:_LONGEST_PART], secret[-_LONGEST_PART:][::-1]
        for cut in range(1, len(pieces), 2):
            if length := _overlap(pieces[cut - 1], head):
                pieces[cut - 1] = pieces[cut - 1][:-length] + MASK
            if length := _overlap(pieces[cut + 1][: len(tail)][::-1], tail):
                pieces[cut + 1] = MASK + pieces[cut + 1][length:]
    return "".join(pieces)


def _overlap(text: str, secret: str) -> int:
    """How many of the text's last characters are the secret's first, if they are enough to tell."""
    text, opening = text[-len(secret) :], secret[:_SHORTEST_PART]
    start = text.find(opening)
    while start >= 0 and not secret.startswith(text[start:]):
        start = text.find(opening, start + 1)
    return 0 if start < 0 else len(text) - start


def mask(value: Any, names: Collection[str], hidden: Collection[str]) -> Any:
    """A JSON value without the marked fields' values, or copies of them elsewhere."""
    if isinstance(value, dict):
        return {
            scrub(key, hidden): MASK if key in names and item is not None else mask(item, names, hidden)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [mask(item, names, hidden) for item in value]
    if type(value) in (int, float) and str(value) in hidden:
        return MASK
    return scrub(value, hidden) if isinstance(value, str) else value
