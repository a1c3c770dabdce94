"""The state of a canvas's run. It holds only the next few nodes, so that a step costs the same in any canvas.

The rest wait in pages of `orchestrator_canvas_pages`, each of which names the next.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, NotRequired, TypedDict
from uuid import uuid4

from orchestrator.errors import StateError
from orchestrator.runtime.current import ActiveStep
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.outages import retry_during_outage
from orchestrator_stores import canvases
from orchestrator_stores.runs import checkpoints
from orchestrator_tasks.canvas.nodes import Chain, Node

PAGE_BYTES = 4000
_OUTLINED = 8
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Page(TypedDict):
    id: str
    left: int  # the nodes in it and in all later pages
    outline: list[str]  # the titles of the first few
    hidden: list[str]  # the redacted values in them, which the run must not forget meanwhile


class Failure(TypedDict):
    id: str  # of the task
    error: str  # as `backend.encode_error` gives it
    traceback: str | None
    cause: NotRequired[str]  # of a `ChordError`: the error of the task


@dataclass
class CanvasState:
    nodes: Chain = field(default_factory=list)  # the first is the one that is due
    later: Page | None = None
    value: str | None = None  # the result of the node before, in Kombu's JSON
    done: Node | None = None  # that node, without what only running it needs
    begun: bool = False  # the first node is a group, and its members have been started
    released: float | None = None  # when the first node fell due, if it expires or has a countdown
    root: str | None = None
    parent: str | None = None
    # Of a member of a group.
    group: str | None = None
    index: int | None = None
    in_chord: bool = False
    added: list[Chain] = field(default_factory=list)  # by `add_to_chord`, and not yet started
    spliced: list[str] | None = None  # the results that it gives its group, if not just its own
    # Given at the start, and passed on to members and callbacks.
    queue: str | None = None
    priority: int | None = None
    reply_to: str | None = None
    # Of a run that has stopped.
    failure: Failure | None = None
    cause: tuple[Node, Failure] | None = None  # of an errback: the task that failed
    sent: str | None = None  # the id of a task that went to another service
    unknown: dict[str, Any] = field(default_factory=dict)  # keys of a newer release

    @property
    def has_more(self) -> bool:
        """Whether a node follows the one that is due."""
        return len(self.nodes) > 1 or self.later is not None


_FIELDS = frozenset(each.name for each in fields(CanvasState))


def load(text: str) -> CanvasState:
    values = json.loads(text)
    unknown = {name: values.pop(name) for name in values.keys() - _FIELDS}
    return CanvasState(**values, unknown=unknown)


class CanvasCodec:
    def load(self, text: str, version: int) -> CanvasState:
        try:
            return load(text)
        except (ValueError, AttributeError) as error:
            raise StateError(f"The saved state is not that of a canvas: {error}.") from None

    def dump(self, state: CanvasState) -> str:
        values: dict[str, Any] = {name: value for name, value in vars(state).items() if value or type(value) is int}
        if state.spliced is not None:
            values["spliced"] = state.spliced
        return _encode(values.pop("unknown", {}) | values)


def title_of(node: Node) -> str:
    return node.get("task") or f"group of {node['size']:,}"


def put_away(step: ActiveStep, state: CanvasState) -> None:
    """Move all but a page's worth of the later nodes out of the state. An attempt that is lost leaves unused pages."""
    if len(state.nodes) < 2 or len(_encode(state.nodes[1:])) <= PAGE_BYTES:
        return
    kept, *rest = _cut(state.nodes[1:], lambda node: len(_encode(node)))
    later, pages = state.later, {}
    for part in reversed(rest):
        page_id = str(uuid4())
        pages[page_id] = _encode({"nodes": part, "later": later})
        after = later or Page(id="", left=0, outline=[], hidden=[])
        outline = [*map(title_of, part[:_OUTLINED]), *after["outline"]][:_OUTLINED]
        hidden = sorted({*step.secrets.within(part), *after["hidden"]})
        later = Page(id=page_id, left=len(part) + after["left"], outline=outline, hidden=hidden)

    def write() -> None:
        with step.engine.database.transaction() as connection:
            # The run may have been erased, and the answer to an earlier try may have been lost.
            if checkpoints.lock(connection, step.run.id) and canvases.read_page(connection, page_id) is None:
                canvases.write_pages(connection, step.run.id, pages)

    if pages:
        retry_during_outage(write)
        state.nodes, state.later = [state.nodes[0], *kept], later


def _cut(chain: Chain, size_of: Callable[[Node], int]) -> list[Chain]:
    """Parts of at most a page each, or of one node. The first may be empty."""
    parts: list[Chain] = [[]]
    room = PAGE_BYTES - 2
    for node in chain:
        size = size_of(node) + 1
        if size > room:
            parts.append([])
            room = PAGE_BYTES - 2
        parts[-1].append(node)
        room -= size
    return parts


def read_page(engine: Engine, page: Page) -> tuple[Chain, Page | None]:
    with engine.database.connect() as connection:
        text = canvases.read_page(connection, page["id"])
    if text is None:
        raise StateError("A page of this canvas is missing from orchestrator_canvas_pages.")
    found = json.loads(text)
    return found["nodes"], found["later"]


def fetch_next(engine: Engine, state: CanvasState) -> None:
    """Make sure that the node after the first is in the state, if there is one."""
    if len(state.nodes) < 2 and (page := state.later):
        more, state.later = retry_during_outage(lambda: read_page(engine, page))
        state.nodes += more


def remaining(engine: Engine, state: CanvasState) -> Iterator[Node]:
    """Every node that is left, beginning with the one that is due."""
    yield from state.nodes
    page = state.later
    while page:
        found, page = read_page(engine, page)
        yield from found
