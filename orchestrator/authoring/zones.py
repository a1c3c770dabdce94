"""Keeps the time zone of a datetime, of which JSON holds only the offset.

The zones are saved beside the JSON, by each time's ISO text and not by its place. So they still apply after code that
knows nothing of them has reordered a list or renamed a field.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import datetime, time, tzinfo
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import BaseModel

from orchestrator.authoring.unknown_keys import SCALARS
from orchestrator.errors import StateError

STATE_KEY = "__zones__"

# Where equal texts differ in their zones, the list has one for each, in the order in which `_convert` meets them.
Zones = dict[str, list[str | None]]


def name_of(zone: tzinfo | None) -> str | None:
    """The IANA name of a zone from zoneinfo, pytz or dateutil. A fixed offset has none."""
    path = getattr(zone, "_filename", "").partition("zoneinfo/")[2]
    name = getattr(zone, "key", None) or getattr(zone, "zone", None) or path
    return name or None


def collect(value: Any) -> Zones:
    """The zones of the datetimes and times in a value, at any depth."""
    found: Zones = defaultdict(list)

    def note(moment: datetime | time) -> datetime | time:
        found[moment.isoformat()].append(name_of(moment.tzinfo))
        return moment

    _convert(value, note)
    return {text: names if len(set(names)) > 1 else names[:1] for text, names in sorted(found.items()) if any(names)}


def restore(value: Any, zones: Zones) -> Any:
    """Give a value that was just loaded its zones. Models and dataclasses are changed in place."""
    names = {text: itertools.cycle(listed) for text, listed in zones.items()}

    def place(moment: datetime | time) -> datetime | time:
        text = moment.isoformat()
        name = next(names[text]) if text in names else None
        return _in_zone(moment, name) if name else moment

    return _convert(value, place) if zones else value


def _in_zone(moment: datetime | time, name: str) -> datetime | time:
    try:
        zone = ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError):
        raise StateError(f"The time zone {name!r} is unknown here. Install or upgrade the tzdata package.") from None
    if isinstance(moment, time):
        return moment.replace(tzinfo=zone)
    # `astimezone` alone would move a time in the hour that a clock change skips.
    for fold in (0, 1):
        local = moment.replace(tzinfo=zone, fold=fold)
        if local.utcoffset() == moment.utcoffset():
            return local
    return moment.astimezone(zone)


def _convert(value: Any, change: Callable[[datetime | time], datetime | time]) -> Any:
    """The value with each time passed through `change`. What holds no changed time stays the same object."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, datetime | time):
        return change(value)
    if isinstance(value, BaseModel):
        extra = value.model_extra or {}
        for name in sorted({*type(value).model_fields, *extra}):
            members = extra if name in extra else vars(value)
            if name in members:
                members[name] = _convert(members[name], change)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for name in sorted(field.name for field in dataclasses.fields(value)):
            member = getattr(value, name, None)
            changed = _convert(member, change)
            if changed is not member:
                object.__setattr__(value, name, changed)
    elif isinstance(value, dict):
        # Sorted, because loading puts the keys of a TypedDict in the order of its declaration.
        pairs = {key: (_convert(key, change), _convert(value[key], change)) for key in sorted(value, key=str)}
        if any(new is not key or item is not value[key] for key, (new, item) in pairs.items()):
            in_order = [pairs[key] for key in value]
            value.clear()
            value.update(dict(in_order))
    elif isinstance(value, list | tuple | set | frozenset | deque):
        items = [_convert(item, change) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return _rebuilt(value, items)
    return value


def _rebuilt(sequence: Any, items: list[Any]) -> Any:
    if isinstance(sequence, deque):
        return deque(items, sequence.maxlen)
    if hasattr(sequence, "_make"):  # a NamedTuple
        return sequence._make(items)
    return type(sequence)(items)
