"""A flow as a graph of steps, and that graph as Mermaid text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.authoring.definition import PIPELINE, Definition, StepSpec
from orchestrator.display.exits import exits_of
from orchestrator.display.text import span

# No step's name is empty or holds NUL, so these clash with none.
START, END = "\0start", "\0end"


class Node(NamedTuple):
    """`notes` say what is special about the step. A `branch` is reached only by a jump."""

    title: str
    notes: tuple[str, ...] = ()
    waits: bool = False
    branch: bool = False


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
            graph.nodes[name] = Node(title_of(definition, name), tuple(_notes(spec)), bool(spec.waits), spec.branch)
            for target, why in _ways_out(definition, spec):
                graph.edges.setdefault((name, target), why)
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
    for name in exits.jumps:
        if target := definition.find(name):
            yield target.name, "case" if _places(definition) else "goto"
    if exits.repeats:
        yield spec.name, "repeat"
    if exits.endings:
        yield end, ", ".join(exits.endings)


def _closing(definition: Definition, spec: StepSpec) -> bool:
    """Whether the step is one of those that run after any ending, which come last."""
    names = list(definition.steps)
    return definition.finalizer is not None and names.index(spec.name) >= names.index(definition.finalizer)


def _notes(spec: StepSpec) -> Iterable[str]:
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


def mermaid(graph: Graph) -> str:
    """A Mermaid flowchart. Nodes get ids of their own, since a step may be called `end`."""
    ids = {name: f"n{number}" for number, name in enumerate(graph.nodes)}
    lines = ["flowchart TD"]
    for name, node in graph.nodes.items():
        text = "<br/>".join(map(_escaped, (node.title, *node.notes)))
        opening, closing = ("{{", "}}") if node.waits else ("[", "]")
        if name in (START, END):
            opening, closing = "([", "])"
        lines.append(f'    {ids[name]}{opening}"{text}"{closing}')
    for (source, target), why in graph.edges.items():
        arrow = "-->" if why == "next" else f'-. "{_escaped(why)}" .->'
        lines.append(f"    {ids[source]} {arrow} {ids[target]}")
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return "".join(char if char.isalnum() or char in " _.,-/" else f"#{ord(char)};" for char in text)
