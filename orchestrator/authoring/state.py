"""Saves state so that it comes back as it went in, and refuses what would not."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import typing
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, Literal

import pydantic
from pydantic import BaseModel, TypeAdapter, ValidationError

from orchestrator.authoring import unknown_keys, zones
from orchestrator.authoring.bounds import Bounds
from orchestrator.authoring.flow import Flow
from orchestrator.errors import DefinitionError, StateError, nearest
from orchestrator.redaction import field_types
from orchestrator.validation import explain

_SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)
_EXTRA_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_OURS = (unknown_keys.ATTRIBUTE, unknown_keys.TABLE)
_ADVICE = "Declare its exact type, and keep validators from changing a value that is already valid."


class FlowCodec:
    def __init__(self, cls: type[Flow], version: int, bounds: Callable[[], Bounds]) -> None:
        self._cls = cls
        self._name = cls.__name__
        self._version = version
        self._bounds = bounds

    def make(self, values: Mapping[str, Any]) -> Flow:
        try:
            return self._cls.model_validate(values, by_name=True)
        except ValidationError as error:
            raise StateError(
                f"The state of {self._name} is not valid. {explain(error, self._cls.model_fields)}"
            ) from None

    def patched(self, text: str, version: int, changes: Mapping[str, Any]) -> str:
        """The saved state with these fields changed. It need not load as it is, so a patch can mend it."""
        fields = self._cls.model_fields
        for name in changes:
            if name not in fields and self._cls.model_config.get("extra") != "allow":
                raise StateError(f"{self._name} has no field {name!r}.{nearest(name, fields)}")
        if version < self._version:
            text = self._upgrade(text, version)
        text = with_changes(text, changes, self._bounds())
        try:
            return self.dump(self._restore(text))
        except ValidationError as error:
            raise StateError(f"The state of {self._name} would not be valid. {explain(error)}") from None

    def load(self, text: str, version: int) -> Flow:
        try:
            if version < self._version:
                text = self._upgrade(text, version)
            return self._restore(text)
        except ValidationError as error:
            raise StateError(f"The saved state does not fit {self._name}. {explain(error)}") from None

    def _restore(self, text: str) -> Flow:
        if f'"{zones.STATE_KEY}"' not in text:
            return self._load(text)
        values = json.loads(text)
        saved_zones = values.pop(zones.STATE_KEY, {})
        flow: Flow = zones.restore(self._load(_json(values)), saved_zones)
        return flow

    def _upgrade(self, text: str, version: int) -> str:
        state = json.loads(text)
        saved_zones = state.pop(zones.STATE_KEY, {})
        upgraded = self._cls.upgrade(version, state)  # type: ignore[attr-defined]
        if not isinstance(upgraded, dict):
            raise StateError(f"{self._name}.upgrade must return the state as a dict, not {type(upgraded).__name__}.")
        text = self._bounds().encode(upgraded, "The upgraded state")
        return _with_zones(text, saved_zones | zones.collect(upgraded))

    def _parse(self, text: str, extra: Literal["ignore"] | None = None) -> Flow:
        return self._cls.model_validate_json(text, by_alias=False, by_name=True, extra=extra)

    def _load(self, text: str) -> Flow:
        """Keys that a newer deploy added stay with the flow unseen, so that this code does not drop them."""
        try:
            flow = self._parse(text)
        except ValidationError as error:
            return self._load_without_refused_keys(text, error)
        if self._holds_all_of(flow, text):
            return flow
        unknown_keys.attach(flow, json.loads(text), [])
        return flow

    def _holds_all_of(self, flow: Flow, text: str) -> bool:
        """A quick test that passes for nearly every state without unknown keys."""
        if text.count("{") == 1 and self._cls.model_config.get("extra") == "forbid":
            return True
        try:
            return self._serialize(flow) == text
        except StateError:
            return False

    def _load_without_refused_keys(self, text: str, error: ValidationError) -> Flow:
        refused = {item["loc"][-1] for item in error.errors() if item["type"] in _EXTRA_KEY and item["loc"]}
        if not refused:
            raise error
        # An error's place does not tell which member of a union was meant. Loading leniently does.
        saved = json.loads(text)
        removed = unknown_keys.remove(self._parse(text, extra="ignore"), saved, refused)
        flow = self._parse(_json(saved))
        unknown_keys.attach(flow, saved, removed)
        return flow

    def dump(self, state: Flow) -> str:
        contents = self._bounds().weigh(state, f"The state of {self._name}")
        if contents.carriers:
            with _set_aside(contents.carriers):
                validated, text = self._validated(state)
            text = self._with_unknown_keys(state, validated, text)
        else:
            validated, text = self._validated(state)
        if contents.has_zones or validated is not state:
            text = _with_zones(text, zones.collect(validated))
        return text

    def _validated(self, state: Flow) -> tuple[Flow, str]:
        """The state, or a corrected copy of it, and its JSON."""
        try:
            return state, self._faithful(state)
        except StateError:
            # Assignments are not validated as they happen, so "3" may yet become 3.
            corrected = self._revalidate(state)
            return corrected, self._faithful(corrected)

    def _with_unknown_keys(self, state: Flow, validated: Flow, text: str) -> str:
        written = json.loads(text)
        kinds: dict[tuple[type, str], list[unknown_keys.Carried]] = defaultdict(list)
        for carried in unknown_keys.find(state, validated, written):
            kinds[carried.owner, carried.key].append(carried)
        if not self._add_unless_read(written, [each for kind in kinds.values() for each in kind], validated):
            for kind in kinds.values():
                self._add_unless_read(written, kind, validated)
        return _json(written)

    def _add_unless_read(self, written: Any, keys: list[unknown_keys.Carried], state: Flow) -> bool:
        """Leave out keys that a validator reads, such as a field's former name: they would undo the step's work."""
        for carried in keys:
            carried.node[carried.key] = carried.value
        with contextlib.suppress(ValidationError):
            if same(state, self._load(_json(written))):
                return True
        for carried in keys:
            del carried.node[carried.key]
        return False

    def _revalidate(self, state: Flow) -> Flow:
        try:
            values = {field: getattr(state, field) for field in self._cls.model_fields} | (state.model_extra or {})
            return self._cls.model_validate(values, by_alias=False, by_name=True)
        except ValidationError as error:
            raise StateError(f"The state of {self._name} is not valid. {explain(error)}") from None

    def _faithful(self, state: Flow) -> str:
        text = self._bounds().check(self._serialize(state), f"The state of {self._name}")
        try:
            again = self._parse(text)
        except ValidationError as error:
            raise StateError(f"The state of {self._name} would not load again. {explain(error)} {_ADVICE}") from None
        for field in (*self._cls.model_fields, *(state.model_extra or ())):
            if not same(getattr(state, field), getattr(again, field, None)):
                raise StateError(f"{self._name}.{field} would not come back from the database as it is now. {_ADVICE}")
        return text

    def _serialize(self, state: Flow, only: str | None = None) -> str:
        try:
            include = {only} if only else None
            return state.model_dump_json(include=include, by_alias=False, round_trip=True, warnings=False)
        except ValueError as error:
            if only:
                raise StateError(f"{self._name}.{only} cannot be saved as JSON: {error}") from None
            for field in self._cls.model_fields:
                self._serialize(state, field)
            raise StateError(f"The state of {self._name} cannot be saved as JSON: {error}") from None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def with_changes(text: str, changes: Mapping[str, Any], bounds: Bounds) -> str:
    """A saved state with these values in place of its own, not yet validated."""
    values = json.loads(text)
    saved_zones = values.pop(zones.STATE_KEY, {})
    values |= json.loads(bounds.encode(dict(changes), "The patch"))
    return _with_zones(_json(values), saved_zones | zones.collect(dict(changes)))


def _with_zones(text: str, found: zones.Zones) -> str:
    return _json({**json.loads(text), zones.STATE_KEY: found}) if found else text


@contextlib.contextmanager
def _set_aside(carriers: list[Any]) -> Iterator[None]:
    """Pydantic takes an object with an attribute of ours for the wrong member of a union."""
    taken = [(vars(each), name, vars(each).pop(name)) for each in carriers for name in _OURS if name in vars(each)]
    try:
        yield
    finally:
        for attributes, name, value in taken:
            attributes[name] = value


def same(one: Any, other: Any) -> bool:
    if one == other:
        return True
    # Python calls a time in a repeated hour unequal to the same instant in any other zone.
    if isinstance(one, datetime) and isinstance(other, datetime):
        return bool(one.tzinfo and other.tzinfo) and one.timestamp() == other.timestamp()
    if type(one) is not type(other):
        return False
    if isinstance(one, BaseModel) or dataclasses.is_dataclass(one):
        return same(unknown_keys.fields_of(one), unknown_keys.fields_of(other))
    if isinstance(one, set | frozenset):
        return len(one) == len(other) and all(any(same(item, twin) for twin in other - one) for item in one - other)
    if isinstance(one, dict) and one.keys() == other.keys():
        return all(same(one[key], other[key]) for key in one)
    if isinstance(one, dict):
        return same(list(one.items()), list(other.items()))
    return isinstance(one, list | tuple | deque) and len(one) == len(other) and all(map(same, one, other))


def encode_payload(adapter: TypeAdapter[Any] | None, payload: Any, bounds: Bounds, what: str) -> str:
    if adapter is None:
        return bounds.encode(payload, what)
    bounds.weigh(payload, what)
    try:
        try:
            value = adapter.validate_python(payload, by_name=True)
        except ValidationError:
            # A strict model takes a date as text only from JSON, which is what a webhook's body was.
            value = adapter.validate_json(bounds.encode(payload, what), by_name=True)
        text = bounds.check(adapter.dump_json(value, by_alias=False, round_trip=True).decode(), what)
        if not same(value, adapter.validate_json(text, by_name=True)):
            raise StateError(f"{what} would not come back from the database as it is now. {_ADVICE}")
    except ValidationError as error:
        raise StateError(f"{what} is not valid. {explain(error)}") from None
    except StateError:
        raise
    except ValueError as error:
        raise StateError(f"{what} cannot be saved as JSON: {error}") from None
    return text


def refuse_unsaved_fields(cls: type[Flow]) -> None:
    for name, field in cls.model_fields.items():
        for kind, excluded in [(field.annotation, field.exclude), *_within(field.annotation, {cls})]:
            origin = typing.get_origin(kind) or kind
            if excluded:
                raise DefinitionError(f"{cls.__name__}.{name} has an excluded field, which the next step would lack.")
            if isinstance(origin, type) and issubclass(origin, _SECRETS):
                raise DefinitionError(
                    f"{cls.__name__}.{name} holds a secret, which would be saved as asterisks. Save an id, and fetch "
                    "the secret in the step that needs it."
                )


def _within(kind: Any, seen: set[Any]) -> Iterator[tuple[Any, bool | None]]:
    inner: list[tuple[Any, bool | None]] = [(argument, None) for argument in typing.get_args(kind)]
    if isinstance(kind, type) and not inner and kind not in seen:
        seen.add(kind)
        if issubclass(kind, BaseModel):
            inner = [(field.annotation, field.exclude) for field in kind.model_fields.values()]
        else:
            inner = [(annotation, None) for annotation in field_types(kind).values()]
    for item in inner:
        yield item
        yield from _within(item[0], seen)
