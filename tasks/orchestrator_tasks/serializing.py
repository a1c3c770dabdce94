"""A child's arguments and result are saved as JSON. This refuses those that another serializer would keep better."""

from __future__ import annotations

import json
from collections.abc import Iterable
from datetime import datetime, time
from typing import Any

from celery.canvas import Signature
from kombu import serialization
from kombu.exceptions import DecodeError, EncodeError, SerializerNotInstalled
from kombu.utils import json as kombu_json


def encode_arguments(serializer: str, signature: Signature) -> str:
    """Raises TypeError or ValueError if the task would not get what a broker would give it."""
    given = [list(signature.args), dict(signature.kwargs)]
    text: str = kombu_json.dumps(given)
    if serializer == "json":
        return text
    if change := _change(_through(serializer, given), kombu_json.loads(text)):
        raise ValueError(
            f"its arguments are saved as JSON, not {serializer}, so {change}. Pass values that JSON keeps, such as "
            "lists, and dicts with text for keys"
        )
    return text


def refuse_changed_result(serializers: Iterable[str], value: Any) -> None:
    """Raises ValueError if an application that uses these serializers would expect more than the result's JSON."""
    for serializer in sorted(set(serializers) - {"json"}):
        expected = _through(serializer, value)
        try:
            change = _change(expected, json.loads(json.dumps(value)))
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
