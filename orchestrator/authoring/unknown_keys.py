"""Carries the keys that newer code saved in a state, so that a step of older code does not erase them.

They belong to the model, dataclass or dict that they were found in, and go wherever a step moves it.
"""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

# An object keeps its keys under this name in its `__dict__`, so its copies have them too.
ATTRIBUTE = "__unknown_fields__"
# Dicts and objects with slots have no room for that, so the flow keeps theirs.
TABLE = "__unknown_fields_within__"

SCALARS = {str, int, float, bool, type(None)}
Node = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Carried:
    """One unknown key, and the JSON object that it is to be written into."""

    owner: type
    node: Node
    key: str
    value: Any


def remove(state: Any, saved: Node, refused: Collection[Any]) -> list[tuple[Node, str, Any]]:
    """Take the unknown keys that have these names out of `saved`, and return them with their places."""
    places = [(node, key) for owner, node in _objects(state, saved) for key in _unknown(owner, node) if key in refused]
    return [(node, key, node.pop(key)) for node, key in places]


def attach(state: BaseModel, saved: Node, removed: list[tuple[Node, str, Any]]) -> None:
    """Give each object of a state that was loaded from `saved` its unknown keys."""
    refused: dict[int, Node] = defaultdict(dict)
    for node, key, value in removed:
        refused[id(node)][key] = value
    for owner, node in _objects(state, saved):
        unknown = refused[id(node)]
        # A model that forbids extra keys and yet took one has a validator for it.
        if not (isinstance(owner, BaseModel) and owner.model_config.get("extra") == "forbid"):
            unknown |= {key: node[key] for key in _unknown(owner, node)}
        if unknown and hasattr(owner, "__dict__"):
            vars(owner)[ATTRIBUTE] = unknown
        elif unknown:
            vars(state).setdefault(TABLE, []).append((owner, unknown))


def find(state: BaseModel, validated: BaseModel, written: Node) -> list[Carried]:
    """The unknown keys to add to `written`, which is the JSON of `validated`: the state, or a corrected copy."""
    table = vars(state).get(TABLE, ())
    objects = list(_objects(validated, written))
    found = {id(node): getattr(owner, "__dict__", {}).get(ATTRIBUTE) for owner, node in objects}
    found[id(written)] = vars(state).get(ATTRIBUTE)

    by_identity = {id(owner): unknown for owner, unknown in table}
    present = {id(owner) for owner, _ in objects}
    # Validation copies dicts, and so may a step. An equal one takes the place of one that is gone.
    gone: dict[str, deque[Any]] = defaultdict(deque)
    for owner, _ in table:
        if id(owner) not in present:
            gone[_fingerprint(owner)].append(owner)
    for owner, node in objects:
        if id(owner) in by_identity:
            found[id(node)] = by_identity[id(owner)]
        elif gone and gone.get(_fingerprint(owner)):
            found[id(node)] = by_identity[id(gone[_fingerprint(owner)].popleft())]
    # A copy in which validation also turned "3" into 3 is known by its place.
    left = {id(owner) for originals in gone.values() for owner in originals}
    if left:
        for owner, node in _objects(state, written):
            if id(owner) in left and not found.get(id(node)):
                found[id(node)] = by_identity[id(owner)]

    return [
        Carried(type(owner), node, key, value)
        for owner, node in objects
        for key, value in (found[id(node)] or {}).items()
        if key not in node
    ]


def _fingerprint(value: Any) -> str:
    return json.dumps(_plain(value), sort_keys=True)


def _plain(value: Any) -> Any:
    return to_jsonable_python(value, by_alias=False, bytes_mode="base64", serialize_unknown=True)


def fields_of(value: Any) -> dict[str, Any] | None:
    """The members of what is saved as a JSON object with their names as keys."""
    if isinstance(value, BaseModel):
        return {name: getattr(value, name, None) for name in type(value).model_fields} | (value.model_extra or {})
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return value
    return None


def _unknown(owner: Any, node: Node) -> list[str]:
    known = fields_of(owner) or {}
    return [key for key in node if key not in known]


def _objects(value: Any, node: Any) -> Iterator[tuple[Any, Node]]:
    """Each model, dataclass and dict in a value, with its part of the value's JSON."""
    if type(value) in SCALARS or not isinstance(node, dict | list):
        return
    pairs: Any = ()
    fields = fields_of(value)
    if isinstance(value, RootModel):
        pairs = [(value.root, node)]
    elif isinstance(node, dict) and fields is not None:
        yield value, node
        pairs = [(member, node[name]) for name, member in fields.items() if name in node]
    elif isinstance(value, dict) and isinstance(node, dict) and len(value) == len(node):
        pairs = zip(value.values(), node.values(), strict=True)
    elif isinstance(value, list | tuple | deque) and isinstance(node, list) and len(value) == len(node):
        pairs = zip(value, node, strict=True)
    elif isinstance(value, set | frozenset) and isinstance(node, list) and node:
        pairs = _set_pairs(value, node)
    for member, part in pairs:
        yield from _objects(member, part)


def _set_pairs(members: Collection[Any], nodes: list[Any]) -> Iterator[tuple[Any, Any]]:
    """A set has no order, so each member is matched with the saved item that holds its values."""
    by_scalars: dict[frozenset[str], dict[str, list[Any]]] = {}
    for member in members:
        plain = _plain(member)
        if not isinstance(plain, dict | list):
            continue
        # Looking among the items that have the same simple values keeps this from being quadratic.
        names: frozenset[str] = frozenset()
        if isinstance(plain, dict) and isinstance(nodes[0], dict):
            names = frozenset(name for name in plain.keys() & nodes[0].keys() if type(plain[name]) in SCALARS)
        if names not in by_scalars:
            by_scalars[names] = defaultdict(list)
            for node in nodes:
                by_scalars[names][_values_of(node, names)].append(node)
        for node in by_scalars[names][_values_of(plain, names)]:
            if _agree(plain, node):
                yield member, node
                break


def _values_of(node: Any, names: frozenset[str]) -> str:
    return repr([node.get(name) for name in sorted(names)]) if isinstance(node, dict) else ""


def _agree(one: Any, other: Any) -> bool:
    """Whether two JSON values are equal, leaving out the keys that only one of them has."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_agree(one[key], other[key]) for key in one.keys() & other.keys())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_agree, one, other))
    return bool(one == other)
