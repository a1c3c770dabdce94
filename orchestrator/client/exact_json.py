"""Reads JSON that a person gave, without rounding an amount or dropping one of two equal keys."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter, deque
from decimal import Decimal
from typing import Any, NoReturn

from pydantic import BaseModel, RootModel

from orchestrator.errors import InvalidInput


class _Number(float):
    """A number with a fraction or an exponent, and the digits that it was written with."""

    text: str

    def __new__(cls, text: str) -> _Number:
        number = super().__new__(cls, text)
        number.text = text
        return number

    @property
    def fits_a_float(self) -> bool:
        digits = self.text.lower().partition("e")[0].lstrip("-").replace(".", "").strip("0")
        if not digits:
            return True
        if abs(self) in (0, float("inf")):
            return False
        return Decimal(self.text) in (Decimal(repr(self)), Decimal(f"{self:.{len(digits) - 1}e}"))


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.doubled = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def parse(text: str | bytes) -> Any:
    """Raises ValueError or RecursionError. What it returns must go through `settle` before it is used."""
    return json.loads(text, parse_float=_Number, parse_constant=_no_constant, object_pairs_hook=_Object)


def refuse_doubled_key(value: Any, place: str) -> None:
    if isinstance(value, _Object) and value.doubled:
        raise InvalidInput(f"{place} has the key {value.doubled[0]!r} twice. Keep one of them.")


def settle(value: Any, made: Any = None) -> Any:
    """Plain JSON values. `made` is what a model made of them: where it has a `Decimal`, the number becomes text."""
    try:
        return _settle(value, made, "")
    except RecursionError:
        raise InvalidInput("The value is nested too deeply.") from None


def _settle(value: Any, made: Any, place: str) -> Any:
    if isinstance(made, RootModel):
        made = made.root
    if isinstance(value, dict):
        refuse_doubled_key(value, place or "The value")
        members = _members(made, value)
        return {key: _settle(item, members.get(key), f"{place}.{key}".removeprefix(".")) for key, item in value.items()}
    if isinstance(value, list):
        items = _items(made, len(value))
        return [_settle(item, items[index], f"{place}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, _Number):
        return value
    if isinstance(made, Decimal):
        return value.text
    if type(made) is not float and not value.fits_a_float:
        what = place or "The value"
        raise InvalidInput(f"{what} is a number that would be rounded. Put it in double quotes, as text.")
    return float(value)


def _members(made: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The parts of a validated value, by the keys under which they may have been given."""
    if isinstance(made, BaseModel):
        members = dict(made)
        for name, field in type(made).model_fields.items():
            if isinstance(field.validation_alias, str):
                members[field.validation_alias] = members.get(name)
        return members
    if dataclasses.is_dataclass(made):
        return {field.name: getattr(made, field.name, None) for field in dataclasses.fields(made)}
    if not isinstance(made, dict):
        return {}
    if len(made) == len(given) and made.keys() != given.keys():  # keys that became numbers or dates
        return dict(zip(given, made.values(), strict=True))
    return made


def _items(made: Any, count: int) -> list[Any]:
    if isinstance(made, list | tuple | deque) and len(made) == count:
        return list(made)
    if isinstance(made, set | frozenset):  # its items are of one type
        return [next(iter(made), None)] * count
    return [None] * count
