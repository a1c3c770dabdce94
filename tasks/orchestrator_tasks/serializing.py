"""A child's arguments and result are saved as JSON. This refuses those that another serializer would keep better."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, time
from typing import Any

from celery.result import ResultBase
from kombu import serialization
from kombu.exceptions import DecodeError, EncodeError, SerializerNotInstalled
from kombu.utils import json as kombu_json

__all__ = ["EncodeError"]


def encode_arguments(serializer: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Raises TypeError or ValueError if the task would not get what a broker would give it."""
    given = [list(args), dict(kwargs)]
    text: str = kombu_json.dumps(given)
    if serializer == "json":
        return text
    if change := _change(_through(serializer, given), kombu_json.loads(text)):
        raise ValueError(
            f"its arguments are saved as JSON, not {serializer}, so {change}. Pass values that JSON keeps, such as "
            "lists, and dicts with text for keys"
        )
    return text


def encode_result(value: Any) -> str:
    """A result with its types, as the next task gets it. Raises `EncodeError`."""
    try:
        return str(kombu_json.dumps(value.as_tuple() if isinstance(value, ResultBase) else value))
    except (TypeError, ValueError, RecursionError) as error:
        raise EncodeError(error) from None


def check_result(serializer: str, value: Any) -> None:
    """Raises `EncodeError` if a result backend with this serializer could not store the result."""
    if serializer != "json" and not isinstance(value, ResultBase):
        serialization.dumps(value, serializer)


def decode(text: str) -> Any:
    return kombu_json.loads(text)


def without_types(text: str) -> str:
    """Kombu's JSON as plain JSON, in which a decimal, a date or a UUID is text."""
    if '"__type__"' not in text and "NaN" not in text and "Infinity" not in text:
        return text

    def plain(found: dict[str, Any]) -> Any:
        if found.keys() != {"__type__", "__value__"}:
            return found
        return str(kombu_json.object_hook(found)) if found["__type__"] == "uuid" else found["__value__"]

    return json.dumps(json.loads(text, object_hook=plain, parse_constant=str))


def _as_plain_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def with_types(value: Any) -> Any:
    return kombu_json.loads(kombu_json.dumps(value))


def refuse_changed_result(serializers: Iterable[str], value: Any, saved: Callable[[Any], Any] = _as_plain_json) -> None:
    """Raises ValueError if an application that uses these serializers would expect more than the result's JSON."""
    for serializer in sorted(set(serializers) - {"json"}):
        expected = _through(serializer, value)
        try:
            change = _change(expected, saved(value))
        except (TypeError, ValueError) as error:
            change = f"it cannot be saved as it is ({error})"
        if change:
            raise ValueError(f"its result is saved as JSON, not {serializer}, so {change}. Return JSON values")


def _through(serializer: str, value: Any) -> Any:
    """A value of this process, as it would arrive in a message."""
    try:
        content_type, encoding, data = serialization.dumps(value, serializer)
        return serialization.loads(data, content_type, encoding, force=True)
    except (EncodeError, DecodeError, SerializerNotInstalled):
        return value


def _change(expected: Any, saved: Any) -> str | None:
    """Words for the first difference. They name types only, since a value may be private."""
    if type(expected) is not type(saved):
        return f"a value of type {type(expected).__name__} would arrive as {type(saved).__name__}"
    if isinstance(expected, dict):
        for key in expected:
            if type(key) is not str:
                return f"a key of type {type(key).__name__} would arrive as str"
        return _change(sorted(expected.items()), sorted(saved.items()))
    if isinstance(expected, list | tuple):
        return next(filter(None, map(_change, expected, saved)), None)
    if isinstance(expected, datetime | time) and expected.tzinfo and expected.tzinfo.utcoffset(None) is None:
        return f"a {type(expected).__name__} would lose its time zone"
    return None
