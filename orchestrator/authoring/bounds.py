"""The limits on the size and depth of what is saved."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime, time
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from orchestrator.authoring import unknown_keys, zones
from orchestrator.authoring.results import LargeResults
from orchestrator.errors import StateError

_SEQUENCES = (list, tuple, set, frozenset, deque)
_CONTAINERS = (dict, *_SEQUENCES, BaseModel)


@dataclass(slots=True)
class Contents:
    """What was met while a value was weighed, so that a plain state needs no second walk."""

    has_zones: bool = False
    carriers: list[Any] = field(default_factory=list)  # the objects that carry unknown keys
    dicts: list[dict[Any, Any]] = field(default_factory=list)

    def note(self, member: Any) -> None:
        if isinstance(member, dict):
            self.dicts.append(member)
        elif isinstance(member, datetime | time):
            self.has_zones = self.has_zones or zones.name_of(member.tzinfo) is not None
        else:
            attributes = getattr(member, "__dict__", ())
            if unknown_keys.ATTRIBUTE in attributes or unknown_keys.TABLE in attributes:
                self.carriers.append(member)


@dataclass(frozen=True, slots=True)
class Bounds:
    max_state_bytes: int
    max_depth: int

    def check(self, text: str, what: str) -> str:
        if len(text) > self.max_state_bytes or len(text.encode()) > self.max_state_bytes:
            raise self._too_large(what)
        return text

    def weigh(self, value: Any, what: str) -> Contents:
        """Refuse a value before it is written out: shared references can make its text far larger than itself."""
        contents = Contents()
        least, level = 0, {0: ([value], 1)}
        for _ in range(self.max_depth + 1):
            below: dict[int, tuple[Any, int]] = {}
            for container, copies in level.values():
                members = _members(container)
                least += copies * 2 * len(members)  # a character and a separator each
                if least > self.max_state_bytes:
                    raise self._too_large(what)
                for member in members:
                    if isinstance(member, str | bytes):
                        least += copies * len(member)
                    elif type(member) is LargeResults:
                        raise self._too_large(what)
                    elif type(member) not in unknown_keys.SCALARS:
                        contents.note(member)
                        if _nests(member):
                            below[id(member)] = (member, copies + below.get(id(member), (None, 0))[1])
                if least > self.max_state_bytes:
                    raise self._too_large(what)
            if not below:
                return contents
            level = below
        raise StateError(f"{what} is nested past the limit of {self.max_depth} levels (max_depth).")

    def encode(self, value: Any, what: str) -> str:
        """A result, payload or context as JSON text. Models, dates and decimals take their JSON form."""
        contents = self.weigh(value, what)
        try:
            if any(map(_has_clashing_keys, contents.dicts)):
                raise ValueError('two keys of a dict would become the same text, as 1 and "1" do')
            plain = to_jsonable_python(value, by_alias=False)
            return self.check(json.dumps(plain, ensure_ascii=False, allow_nan=False, separators=(",", ":")), what)
        except StateError:
            raise
        except ValueError as error:
            raise StateError(f"{what} cannot be saved as JSON: {error}") from None

    def _too_large(self, what: str) -> StateError:
        return StateError(
            f"{what} is over the limit of {self.max_state_bytes:,} bytes (max_state_bytes). Keep large data "
            "elsewhere and save its id."
        )


def _nests(value: Any) -> bool:
    return isinstance(value, _CONTAINERS) or hasattr(type(value), "__dataclass_fields__")


def _members(container: Any) -> Collection[Any]:
    if isinstance(container, dict):
        return [*container, *container.values()]
    if isinstance(container, _SEQUENCES):
        return container
    return (unknown_keys.fields_of(container) or {}).values()


def _has_clashing_keys(mapping: dict[Any, Any]) -> bool:
    if all(type(key) is str for key in mapping):
        return False
    return len(to_jsonable_python(dict.fromkeys(mapping))) != len(mapping)
