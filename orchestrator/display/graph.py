"""A flow as a graph of steps, and that graph as Mermaid text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.authoring.definition import PIPELINE, Definition, StepSpec
from orchestrator.authoring.exits import Exits
from orchestrator.authoring.options import Event
from orchestrator.display.exits import exits_of
from orchestrator.display.text import span

# No step's name is empty or holds NUL, so these clash with none.
START, END = "\0start", "\0end"
RACE = "races its children"


class Node(NamedTuple):
    """`notes` say what is special about the step. A `branch` is reached only by a jump, a `handler` by nothing."""

    title: str
    notes: tuple[str, ...] = ()
    waits: bool = False
    branch: bool = False
    handler: bool = False


@dataclass
class Graph:
    """`edges` maps a source and a target to why one leads to the other: "next", "goto", "deadline" and so on."""

    nodes: dict[str, Node] = field(default_factory=dict)
    edges: dict[tuple[str, str], str] = field(default_factory=dict)


def graph_of(definition: Definition | None, seen: Iterable[tuple[str, str]] = ()) -> Graph:
    """The steps with every way between them that the code shows, and the moves in `seen` that it does not.

    >>> graph_of(flows.engine.registry.named("Checkout")).edges["charge", "review"]
    'next'
    """
    graph, seen = Graph({START: Node("start")}), list(seen)
    if definition:
        graph.edges[START, definition.first] = "next"
        for name, spec in definition.steps.items():
            notes = tuple(_notes(spec, exits_of(definition, spec)))
            graph.nodes[name] = Node(title_of(definition, name), notes, bool(spec.waits), spec.branch)
            for target, why in _ways_out(definition, spec):
                graph.edges.setdefault((name, target), why)
        for spec in handlers_of(definition):
            graph.nodes[node_of(spec)] = _handler_node(definition, spec)
            for target, why in _jumps(definition, exits_of(definition, spec), definition.finalizer or END, "goto"):
                graph.edges.setdefault((node_of(spec), target), why)
        for name, place in _places(definition).items():
            if not (place.task or place.closes or any(name in move for move in seen)):
                _bypass(graph, name)
    for source, target in seen:
        for name in (name for name in (source, target) if name != END):
            graph.nodes.setdefault(name, Node(name, branch=definition is not None))
        graph.edges.setdefault((source, target), "goto" if definition else "next")
    if any(target == END for _, target in graph.edges):
        graph.nodes[END] = Node("end")
    return graph


def handlers_of(definition: Definition) -> list[StepSpec]:
    """Each once, however many names it hears."""
    return list({spec.name: spec for spec in definition.handlers.values()}.values())


def node_of(handler: StepSpec) -> str:
    return f"@{handler.name}"


def _handler_node(definition: Definition, spec: StepSpec) -> Node:
    heard = " or ".join(f"event {wait.name}" if isinstance(wait, Event) else wait.name for wait in spec.waits)
    when = "while its task is under way" if _places(definition) else "at any step"
    return Node(title_of(definition, spec.name), (f"on {heard}", when), branch=True, handler=True)


def handled_in(definition: Definition | None, detail: str) -> tuple[str, str | None]:
    """The message's name, and the reason or the step that follows it, in the `detail` of a handler or a rejection."""
    # A name may itself hold a colon.
    known = [*definition.handlers, *definition.awaited] if definition else []
    fitting = [name for name in known if f"{detail}: ".startswith(f"{name}: ")]
    name = max(fitting, key=len, default=detail.partition(": ")[0])
    return name, detail[len(name) + 2 :] or None


def _places(definition: Definition | None) -> dict[str, Any]:
    """A pipeline's steps. A Python flow has none of these."""
    return definition.source.steps if definition and definition.name.startswith(PIPELINE) else {}


def _bypass(graph: Graph, name: str) -> None:
    """A pipeline's own closing steps are no tasks of its author's, and run only if they have something to do."""
    del graph.nodes[name]
    edges, graph.edges = graph.edges, {}
    following = next(target for source, target in edges if source == name)
    for (source, target), why in edges.items():
        if source != name:
            graph.edges.setdefault((source, following if target == name else target), why)


def title_of(definition: Definition | None, step: str) -> str:
    """What people call a step: a pipeline's task goes by its label."""
    place = _places(definition).get(step)
    return place.title if place else step


def _ways_out(definition: Definition, spec: StepSpec) -> Iterable[tuple[str, str]]:
    exits = exits_of(definition, spec)
    end = END if _closing(definition, spec) else definition.finalizer or END
    if exits.goes_on or spec.skip_if or spec.retry.then == "skip":
        yield spec.next or end, "next"
    if spec.on_deadline:
        yield spec.on_deadline, "deadline"
    if exits.repeats:
        yield spec.name, "repeat"
    yield from _jumps(definition, exits, end, "case" if _places(definition) else "goto")


def _jumps(definition: Definition, exits: Exits, end: str, why: str) -> Iterable[tuple[str, str]]:
    for name in exits.jumps:
        if target := definition.find(name):
            yield target.name, why
    if exits.endings:
        yield end, ", ".join(exits.endings)


def _closing(definition: Definition, spec: StepSpec) -> bool:
    """Whether the step is one of those that run after any ending, which come last."""
    names = list(definition.steps)
    return definition.finalizer is not None and names.index(spec.name) >= names.index(definition.finalizer)


def _notes(spec: StepSpec, exits: Exits) -> Iterable[str]:
    if exits.races:
        yield RACE
    if spec.waits:
        yield "waits for " + " or ".join(wait.name for wait in spec.waits)
    if spec.delay:
        yield "delayed" if callable(spec.delay) else f"after {span(spec.delay)}"
    if spec.deadline is not None:
        yield "has a deadline" if callable(spec.deadline) else f"within {span(spec.deadline)}"
    if spec.skip_if:
        yield "may be skipped"
    if spec.at_most_once:
        yield "at most once"
    if "compensate" in spec.hooks:
        yield f"undone by {spec.hooks['compensate'].name}"
    if exits.undoes_children:
        yield "its children can be undone"


def mermaid(graph: Graph) -> str:
    """A Mermaid flowchart. Nodes get ids of their own, since a step may be called `end`."""
    ids = {name: f"n{number}" for number, name in enumerate(graph.nodes)}
    lines = ["flowchart TD"]
    for name, node in graph.nodes.items():
        text = "<br/>".join(map(_escaped, (node.title, *node.notes)))
        opening, closing = ("{{", "}}") if node.waits else ("[", "]")
        if node.handler:
            opening, closing = ">", "]"
        if name in (START, END):
            opening, closing = "([", "])"
        lines.append(f'    {ids[name]}{opening}"{text}"{closing}')
    for (source, target), why in graph.edges.items():
        arrow = "-->" if why == "next" else f'-. "{_escaped(why)}" .->'
        lines.append(f"    {ids[source]} {arrow} {ids[target]}")
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return "".join(char if char.isalnum() or char in " _.,-/" else f"#{ord(char)};" for char in text)
