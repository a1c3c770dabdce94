"""A canvas as plain data: a chain is a list of nodes, and a node is a task or a group of chains.

A group with a node after it is a chord. Nodes are shared, so each function here copies those that it changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypedDict
from uuid import uuid4

from kombu.utils import json

BATCH = 1000  # the most members that one run starts


class Node(TypedDict, total=False):
    id: str  # Celery's id of the task or the group
    # A task.
    task: str
    arguments: str  # the positional and keyword arguments, in Kombu's JSON
    immutable: bool
    options: dict[str, Any]
    headers: str
    stamps: str
    link: list[list[Node]]
    link_error: list[list[Node]]
    retries: int
    redelivered: bool
    nesting: int  # how many replacements led to it
    stops: bool  # it replaces a task that had cleared its request's chain
    # A group.
    members: list[list[Node]]
    size: int  # with the members of its batches
    offset: int  # set if its members belong to the group around it, from this index on


Chain = list[Node]


def is_group(node: Node) -> bool:
    return "size" in node


def group_of(members: list[Chain], group_id: str | None = None) -> Node:
    """A large group is a group of batches."""
    node = Node(members=members, size=len(members))
    if len(members) > BATCH:
        parts = ((start, members[start : start + BATCH]) for start in range(0, len(members), BATCH))
        node["members"] = [[Node(members=part, size=len(part), offset=start)] for start, part in parts]
    if group_id:
        node["id"] = group_id
    return node


def members_of(node: Node) -> Iterator[Chain]:
    """A group's members, out of their batches."""
    for member in node.get("members", ()):
        if "offset" in member[0]:
            yield from members_of(member[0])
        else:
            yield member


def tasks_in(chain: Iterable[Node]) -> Iterator[Node]:
    """Every task of the chain and its groups, without links and errbacks."""
    for node in chain:
        if "task" in node:
            yield node
        for member in node.get("members", ()):
            yield from tasks_in(member)


def first_tasks(chain: Chain) -> Iterator[Node]:
    if "task" in chain[0]:
        yield chain[0]
    for member in chain[0].get("members", ()):
        yield from first_tasks(member)


def arguments_of(node: Node, given: str | None = None) -> tuple[list[Any], dict[str, Any]]:
    """What the task is called with. `given` is its predecessor's result."""
    args, kwargs = json.loads(node["arguments"]) if "arguments" in node else ([], {})
    if given is not None and not node.get("immutable"):
        args.insert(0, json.loads(given))
    return args, kwargs


def change_first(chain: Chain, change: Callable[[Node], Node]) -> Chain:
    """The chain with `change` applied to each task that it begins with."""
    if not chain:
        return chain
    node = chain[0]
    if is_group(node):
        return [node | {"members": [change_first(member, change) for member in node["members"]]}, *chain[1:]]
    return [change(node), *chain[1:]]


def change_last(chain: Chain, change: Callable[[Node], Node]) -> Chain:
    """The chain with `change` applied to each task that it ends with."""
    if not chain:
        return chain
    node = chain[-1]
    if is_group(node):
        return [*chain[:-1], node | {"members": [change_last(member, change) for member in node["members"]]}]
    return [*chain[:-1], change(node)]


def immutable(chain: Chain) -> Chain:
    return change_first(chain, lambda node: node | {"immutable": True})


def with_callbacks(node: Node, kind: Literal["link", "link_error"], callbacks: Sequence[Chain]) -> Node:
    """An equal callback is kept once."""
    known = node.get(kind, [])
    changed = node.copy()
    changed[kind] = [*known, *(callback for callback in callbacks if callback not in known)]
    return changed


def with_links(chain: Chain, links: Sequence[Chain]) -> Chain:
    return change_last(chain, lambda node: with_callbacks(node, "link", links)) if links else chain


def with_errbacks(chain: Chain, errbacks: Sequence[Chain], *, in_headers: bool = False) -> Chain:
    """Errbacks on the whole chain. A chord's header does not get them, since its body reports for it."""
    if not errbacks:
        return chain
    changed = []
    for number, node in enumerate(chain, 1):
        if not is_group(node):
            changed.append(with_callbacks(node, "link_error", errbacks))
        elif in_headers or number == len(chain):
            members = [with_errbacks(member, errbacks, in_headers=in_headers) for member in node["members"]]
            changed.append(node | {"members": members})
        else:
            changed.append(node)
    return changed


def with_ids(chain: Chain) -> Chain:
    """The chain with an id for each task and group that has none."""
    changed = [node if "id" in node else node | {"id": str(uuid4())} for node in chain]
    return [node | {"members": list(map(with_ids, node["members"]))} if is_group(node) else node for node in changed]
