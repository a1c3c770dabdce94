"""Text that is bound for a column: checked when a user gives it, made safe when it comes from an error."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from typing import Any
from uuid import UUID

from pydantic import ValidationError

from orchestrator.errors import DefinitionError, InvalidInput, nearest
from orchestrator_stores.records import NAME_LENGTH


def name(value: object, what: str, error: type[Exception] = InvalidInput) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= NAME_LENGTH or storable(value) != value:
        shown = repr(value)[:60]
        raise error(f"{what} must be text of 1 to {NAME_LENGTH} characters, without NUL or surrogates, not {shown}.")
    return value


def key(value: object, what: str, error: type[Exception] = InvalidInput) -> str:
    """An identifier as text, so that `42` and `"42"` are the same key."""
    plain = isinstance(value, int | UUID) and not isinstance(value, bool)
    return name(str(value) if plain else value, what, error)


def storable(text: str, limit: int = 4000) -> str:
    """Text that every database takes. A long one loses its middle, since a traceback ends with its cause."""
    if len(text) > limit:
        text = f"{text[: limit // 2 - 3]} ... {text[-(limit // 2 - 3) :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def new_run_id() -> str:
    """A version 7 UUID with the time's fraction of a millisecond, so that ids sort in the order they were made."""
    millis, nanos = divmod(time.time_ns(), 1_000_000)
    ordered = millis << 16 | 7 << 12 | nanos * 4096 // 1_000_000
    return str(UUID(int=ordered << 64 | 1 << 63 | int.from_bytes(os.urandom(8)) >> 2))


def actor(by: object) -> str | None:
    """A `by=` argument as the history keeps it."""
    if by is None:
        return None
    return storable(str(by))[:NAME_LENGTH] or None


def one_of(value: object, choices: Collection[str], what: str, error: type[Exception] = DefinitionError) -> None:
    if not isinstance(value, str) or value not in choices:
        raise error(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}.{nearest(value, choices)}")


def whole(value: object, least: int, what: str, error: type[Exception] = DefinitionError) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
        raise error(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return value


def explain(error: ValidationError, known: Any = ()) -> str:
    """Pydantic's findings on one line, without the values, which may be private."""
    parts = []
    for item in error.errors()[:5]:
        place = ".".join(map(str, item["loc"]))
        hint = nearest(place, known) if item["type"] == "extra_forbidden" else ""
        parts.append(f"{place}: {item['msg']}.{hint}" if place else f"{item['msg']}.")
    return " ".join(parts)
