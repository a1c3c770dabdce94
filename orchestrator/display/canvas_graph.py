"""Draws a canvas's run: its chain in one column, and beside each node its members or its callbacks."""

from __future__ import annotations

from collections.abc import Sequence

from orchestrator.canvas.outline import NOT_RUN, Item, Stage
from orchestrator.display.drawing import Drawing, Mark, draw
from orchestrator.display.graph import END, START, Graph, Node
from orchestrator_stores.enums import Status

_TONES = {NOT_RUN: "idle", Status.FINISHED: "done"}


def drawing_of(stages: Sequence[Stage], status: Status) -> Drawing:
    graph, marks, taken = Graph({START: Node("start")}), {START: Mark("done", "")}, set()
    rows, row, before = {}, 1, START

    def add(name: str, source: str, item: Item, why: str, at: int) -> None:
        # A task's module would fill its box, and the tooltip has the whole name.
        graph.nodes[name] = Node(item.title.rpartition(".")[2], (item.title,), branch=why != "next")
        graph.edges[source, name], rows[name] = why, at
        words = "done" if item.status == Status.FINISHED else item.status
        text = item.note if item.title == "group" and item.note else " · ".join(filter(None, (words, item.note)))
        marks[name] = Mark(_TONES.get(item.status, item.status), text)
        if item.status != NOT_RUN:
            taken.add((source, name))

    for number, stage in enumerate(stages):
        add(str(number), before, stage.item, "next", row)
        before = str(number)
        for place, item in enumerate(stage.beside):
            add(f"{number}.{place}", before, item, "", row + place)
        row += max(len(stage.beside), 1)
    graph.nodes[END], graph.edges[before, END] = Node("end"), "next"
    marks[END] = Mark(status, status) if status.ended else Mark("idle", "")
    if status is Status.FINISHED:
        taken.add((before, END))
    return draw(graph, marks, taken, rows | {START: 0, END: row})
