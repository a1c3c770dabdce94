"""Checks values against a model's JSON Schema, in a process that lacks the model."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal, InvalidOperation
from ipaddress import IPv4Address, IPv6Address
from typing import TYPE_CHECKING, Any
from uuid import UUID

from pydantic import AnyUrl, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import InitErrorDetails, PydanticCustomError, core_schema, to_jsonable_python

if TYPE_CHECKING:
    from jsonschema.exceptions import ValidationError as Fault  # type: ignore[import-untyped]

Schema = dict[str, Any]

_DECIMAL = "x-decimal"  # marks the schema of a `Decimal`, which is otherwise that of a float or a text

_FORMATS: dict[str, Any] = {
    "date": date,
    "date-time": datetime,
    "time": time,
    "duration": timedelta,
    "uri": AnyUrl,
    "ipv4": IPv4Address,
    "ipv6": IPv6Address,
    **dict.fromkeys(["uuid", *(f"uuid{version}" for version in range(1, 9))], UUID),
}
_SHOULD = {
    "minimum": "be greater than or equal to {}",
    "maximum": "be less than or equal to {}",
    "exclusiveMinimum": "be greater than {}",
    "exclusiveMaximum": "be less than {}",
    "minLength": "have at least {} characters",
    "maxLength": "have at most {} characters",
    "minItems": "have at least {} items",
    "maxItems": "have at most {} items",
    "pattern": "match the pattern {!r}",
    "const": "be {!r}",
    "enum": "be one of {}",
    "type": "be a valid {}",
    "format": "be a valid {}",
}


class _Lenient(GenerateJsonSchema):
    """A field whose type has no schema takes any value, and the others are still checked."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> Schema:
        return {**super().decimal_schema(schema), _DECIMAL: True}


def description_in(model: Any) -> Described | None:
    """The description that stands in for this type, if one does."""
    return next((mark for mark in getattr(model, "__metadata__", ()) if isinstance(mark, Described)), None)


def schema_of(model: Any, *, by_alias: bool = False) -> Schema:
    """The JSON Schema of a type. One that cannot be made allows anything."""
    if described := description_in(model):
        return described.schemas[0]
    try:
        return TypeAdapter(model).json_schema(by_alias=by_alias, schema_generator=_Lenient)
    except Exception:  # the type's own hooks may raise anything
        return {}


class Described:
    """`Annotated[Any, Described(...)]` stands in for a model. A valid value fits one of `schemas`, and becomes JSON."""

    def __init__(self, schemas: Sequence[Schema], bytes_mode: Any = "utf8") -> None:
        self.schemas, self._bytes_mode = schemas, bytes_mode

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(self.validate, core_schema.any_schema())

    def validate(self, value: Any) -> Any:
        """Raises pydantic's `ValidationError`, or a `ValueError` for a value that has no JSON form."""
        plain = to_jsonable_python(value, by_alias=False, round_trip=True, bytes_mode=self._bytes_mode)
        findings = [list(_findings(schema, plain)) for schema in self.schemas]
        if all(findings):
            raise ValidationError.from_exception_data("value", min(findings, key=len), hide_input=True)
        return plain

    def typed(self, value: Any) -> Any:
        """As `validate`, with each fraction as the model would have it: a `Decimal`, a float, or None if unknown."""
        return _typed(self.validate(value), [(schema, schema) for schema in self.schemas])


def _typed(value: Any, schemas: list[tuple[Any, Schema]]) -> Any:
    """`schemas` are those that may apply to the value, each with the whole in which its references are looked up."""
    options = [(option, root) for schema, root in schemas for option in _options(schema, root, frozenset())]
    if isinstance(value, dict):
        return {
            key: _typed(item, [(_of_key(each, key), root) for each, root in options]) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_typed(item, [(_of_item(each, n), root) for each, root in options]) for n, item in enumerate(value)]
    if not isinstance(value, float):
        return value
    if any(each.get("type") == "number" for each, _ in options):
        return float(value)
    return Decimal(value) if any(_DECIMAL in each for each, _ in options) else None


def _options(schema: Any, root: Schema, followed: frozenset[str]) -> Iterator[Schema]:
    """The members of a union, with references followed."""
    if not isinstance(schema, dict):
        return
    if reference := schema.get("$ref"):
        if reference not in followed:
            yield from _options(root.get("$defs", {}).get(reference.rpartition("/")[2]), root, followed | {reference})
    elif _DECIMAL not in schema and (members := schema.get("anyOf") or schema.get("oneOf")):
        for member in members:
            yield from _options(member, root, followed)
    else:
        yield schema


def _of_key(schema: Schema, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _of_item(schema: Schema, index: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items")


def _findings(schema: Schema, value: Any) -> Iterator[InitErrorDetails]:
    seen = set()
    for fault in _validator_factory()(schema).iter_errors(value):
        for place, kind, message in _explained(fault):
            if (place, kind) not in seen:
                seen.add((place, kind))
                error = PydanticCustomError(kind, "{message}", {"message": message})
                yield InitErrorDetails(type=error, loc=place, input=None)


def _explained(fault: Fault) -> Iterator[tuple[tuple[int | str, ...], Any, str]]:
    """Places, kinds and messages as pydantic gives them. The library's own messages quote the value."""
    rule, place, value, schema = str(fault.validator), tuple(fault.absolute_path), fault.instance, fault.schema
    wanted: Any = fault.validator_value
    if fault.context:
        options: dict[Any, list[Fault]] = {}
        for inner in fault.context:
            options.setdefault(inner.relative_schema_path[0], []).append(inner)
        # The member of a union that the value comes nearest to, by its type and by its tag.
        for inner in min(options.values(), key=lambda faults: sum(map(_distance, faults))):
            yield from _explained(inner)
    elif rule == "required" and isinstance(value, dict):
        yield from (((*place, name), "missing", "Field required") for name in wanted if name not in value)
    elif rule == "additionalProperties" and isinstance(value, dict) and isinstance(schema, dict):
        extra = (name for name in value if name not in schema.get("properties", ()))
        yield from (((*place, name), "extra_forbidden", "Extra inputs are not permitted") for name in extra)
    elif rule in _SHOULD:
        yield place, rule, f"Input should {_SHOULD[rule].format(wanted)}"
    else:
        yield place, rule, f"Input should meet the rule {rule!r} of its schema"


def _distance(fault: Fault) -> int:
    if fault.validator == "type" and not fault.relative_path:
        return 10_000
    return 100 if fault.validator == "const" else 1


def _has_format(kind: Any, value: object) -> bool:
    if isinstance(value, str):
        _adapter(kind).validate_python(value)
    return True


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@functools.cache
def _validator_factory() -> Any:
    """Imported here, since a process that has the code never needs it."""
    import jsonschema  # type: ignore[import-untyped]
    import referencing

    base = jsonschema.Draft202012Validator
    formats = jsonschema.FormatChecker(formats=())
    for name, kind in _FORMATS.items():
        formats.checks(name, raises=ValidationError)(functools.partial(_has_format, kind))

    def pattern(*arguments: Any) -> Iterator[Fault]:
        with contextlib.suppress(re.error):  # pydantic's patterns are Rust's, and a few are not Python's
            yield from base.VALIDATORS["pattern"](*arguments)

    def decimal(validator: Any, _: Any, value: Any, schema: Schema) -> Iterator[Fault]:
        """A `Decimal` is sent as text, and its schema has bounds only for a number."""
        if isinstance(value, str) and schema.get("anyOf"):
            with contextlib.suppress(InvalidOperation, ValueError):
                yield from validator.descend(float(Decimal(value)), schema["anyOf"][0])

    # These two would refuse valid values: one that fits two members of a union, and 0.07 as a multiple of 0.01.
    rules: dict[str, Any] = {"pattern": pattern, "oneOf": base.VALIDATORS["anyOf"], "multipleOf": lambda *_: ()}
    rules[_DECIMAL] = decimal
    extend: Any = jsonschema.validators.extend
    # With a registry of its own, it fetches no schema from the network.
    return functools.partial(extend(base, rules), format_checker=formats, registry=referencing.Registry())
