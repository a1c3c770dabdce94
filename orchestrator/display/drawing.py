"""Lays a graph out for the SVG: the main line of steps in one column, and its branches in a second."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple
from unicodedata import east_asian_width

from orchestrator.display.graph import END, START, Graph

_WIDTH, _HEIGHT, _PILL, _PITCH = 184, 46, 22, 70
_LANE, _CORNER, _MARGIN = 10, 6, 6
_Edge = tuple[str, str]


class Mark(NamedTuple):
    """How a step is shown: `tone` is a class of the style sheet, and `text` stands under the title."""

    tone: str
    text: str


class Box(NamedTuple):
    name: str
    x: int
    y: int
    width: int
    height: int
    title: str
    text: str
    tone: str
    tooltip: str
    handler: bool = False


class Line(NamedTuple):
    path: str
    why: str
    taken: bool
    label_at: tuple[int, int] | None


class Drawing(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    lines: list[Line]


def draw(
    graph: Graph, marks: Mapping[str, Mark], taken: Collection[_Edge] = (), rows: Mapping[str, int] | None = None
) -> Drawing:
    """`rows` gives each node its row, where the caller knows better."""
    places = {name: (int(graph.nodes[name].branch), row) for name, row in rows.items()} if rows else _places(graph)
    sideways = [edge for edge in graph.edges if not _straight(places, edge) and not _level(places, edge)]
    left = _lanes(places, [edge for edge in sideways if places[edge[0]][0] == places[edge[1]][0] == 0])
    middle = _lanes(places, [edge for edge in sideways if edge not in left])
    first = _MARGIN + (_LANE * (max(left.values()) + 2) if left else 0)
    columns = (first, first + _WIDTH + max(64, _LANE * (max(middle.values(), default=0) + 4)))
    boxes = {name: _box(graph, name, columns[column], row, marks[name]) for name, (column, row) in places.items()}

    lines = []
    for edge, why in graph.edges.items():
        source, target, label_at = boxes[edge[0]], boxes[edge[1]], None
        if _straight(places, edge):
            path = f"M{source.x + source.width // 2} {source.y + source.height}V{target.y - 1}"
        elif _level(places, edge):
            height = source.y + source.height // 2 - 3
            path = f"M{source.x + source.width} {height}H{target.x - 1}"
            label_at = ((source.x + source.width + target.x) // 2 - 2, height - 6)
            if source.x > target.x:
                path, label_at = f"M{source.x} {height + 10}H{target.x + target.width + 1}", None
        elif edge in left:
            path = _around(source, target, first - _LANE * (left[edge] + 2))
        else:
            path = _around(source, target, first + _WIDTH + _LANE * (middle[edge] + 2))
        lines.append(Line(path, why, edge in taken, label_at))
    width = max(box.x + box.width for box in boxes.values()) + _MARGIN
    height = max(box.y + box.height for box in boxes.values()) + _MARGIN
    return Drawing(width, height, list(boxes.values()), sorted(lines, key=lambda line: line.taken))


def _places(graph: Graph) -> dict[str, tuple[int, int]]:
    """Each node's column and row. A branch stands beside the first step that leads to it, or below."""
    main = [name for name, node in graph.nodes.items() if not node.branch]
    places = {name: (0, row) for row, name in enumerate(main)}
    for name in _beside(graph):
        rows = [places[source][1] for source, target in graph.edges if target == name and source in places]
        if graph.nodes[name].handler:  # nothing leads to it, so it stands beside a step that it leads to
            rows = [places[to][1] for source, to in graph.edges if source == name and to in main and to != END]
        row = min(rows, default=1)
        while (1, row) in places.values() or row == 0:
            row += 1
        places[name] = (1, row)
    if END in places:
        places[END] = (0, max(row for name, (_, row) in places.items() if name != END) + 1)
    return places


def _beside(graph: Graph) -> list[str]:
    """The second column's nodes. A branch that only handlers lead to comes right after the first of those."""
    handlers = [name for name, node in graph.nodes.items() if node.handler]
    from_steps = {target for source, target in graph.edges if source not in (*handlers, target)}
    branches = [name for name, node in graph.nodes.items() if node.branch and not node.handler]
    order = [name for name in branches if name in from_steps or not handlers]
    for handler in handlers:
        order += [handler, *(name for name in branches if (handler, name) in graph.edges)]
    return list(dict.fromkeys([*order, *branches]))


def _straight(places: Mapping[str, tuple[int, int]], edge: _Edge) -> bool:
    (column, row), (other_column, other_row) = places[edge[0]], places[edge[1]]
    between = ((column, each) in places.values() for each in range(row + 1, other_row))
    return column == other_column and row < other_row and not any(between)


def _level(places: Mapping[str, tuple[int, int]], edge: _Edge) -> bool:
    return edge[0] != edge[1] and places[edge[0]][1] == places[edge[1]][1]


def _lanes(places: Mapping[str, tuple[int, int]], edges: list[_Edge]) -> dict[_Edge, int]:
    """Edges to one target share a lane. Shorter bundles lie closer in, so that few lines cross."""
    rows: dict[str, list[int]] = {}
    for source, target in edges:
        rows.setdefault(target, [places[target][1]]).append(places[source][1])
    used: list[set[int]] = []
    lane_of = {}
    for target in sorted(rows, key=lambda name: max(rows[name]) - min(rows[name])):
        stretch = set(range(min(rows[target]), max(rows[target]) + 1))
        lane = lane_of[target] = next((n for n, busy in enumerate(used) if not busy & stretch), len(used))
        if lane == len(used):
            used.append(set())
        used[lane] |= stretch
    return {edge: lane_of[edge[1]] for edge in edges}


def _box(graph: Graph, name: str, x: int, row: int, mark: Mark) -> Box:
    node, y = graph.nodes[name], _MARGIN + row * _PITCH - (_HEIGHT - _PILL)
    if name in (START, END):
        title = mark.text or node.title
        return Box("", x + _WIDTH // 2 - 38, max(y, _MARGIN), 76, _PILL, title, "", mark.tone, title)
    tooltip = "\n".join(dict.fromkeys((node.title, mark.text, *node.notes)))
    title, text = _fit(node.title, 18), _fit(mark.text, 25)
    return Box(name, x, y, _WIDTH, _HEIGHT, title, text, mark.tone, tooltip, node.handler)


def _fit(text: str, room: int) -> str:
    for place, char in enumerate(text):
        room -= 2 if east_asian_width(char) in "WF" else 1
        if room < 0:
            return text[: place - 1] + "…"
    return text


def _around(source: Box, target: Box, lane: int) -> str:
    """Out of the side that faces the lane, along the lane, and into the target's side."""

    def port(box: Box, shift: int) -> tuple[int, int, int]:
        y = box.y + box.height // 2 + (shift if box.height == _HEIGHT else 0)
        return (box.x + box.width, y, 1) if lane > box.x else (box.x, y, -1)

    (x1, y1, out), (x2, y2, back) = port(source, 12), port(target, -12)
    turn = _CORNER if y2 > y1 else -_CORNER
    return (
        f"M{x1} {y1}H{lane - out * _CORNER}Q{lane} {y1} {lane} {y1 + turn}V{y2 - turn}"
        f"Q{lane} {y2} {lane - back * _CORNER} {y2}H{x2 + back}"
    )
