"""The way that one run took through its flow's graph, and what became of each step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from orchestrator.authoring.definition import Definition
from orchestrator.display.drawing import Drawing, Mark, draw
from orchestrator.display.graph import END, RACE, START, Node, graph_of, handled_in, node_of
from orchestrator.display.text import counted
from orchestrator.machine import position
from orchestrator.machine.results import COMPLETED
from orchestrator_stores.enums import Phase, Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.reports.browsing import AttemptGroup

_FAULTS = ("error", "timeout", "crashed")
_ENDINGS = ("finished", "failed", "cancelled")
_BESIDE_THE_BODY = ("compensate", "on_exit", "on_reset", "after", "handler")  # skipping one of these skips no step


def drawing_of(run: RunRow, definition: Definition | None, groups: Sequence[AttemptGroup]) -> Drawing:
    groups = [
        group._replace(step=_name(definition, group.step), source=group.source and _name(definition, group.source))
        for group in groups
    ]
    here = _name(definition, run.step)
    # An undo run begins at its compensations, and takes no way.
    moves = [] if run.restart.undoes else _moves(run, here, definition, groups)
    taken = list(dict.fromkeys(_by_handlers(definition, groups, moves) if definition else moves))
    graph = graph_of(definition, taken)
    by_step: dict[str, list[AttemptGroup]] = {}
    for group in sorted(groups, key=lambda group: group.last_id):
        by_step.setdefault(group.step, []).append(group)
        if handler := _handler_in(definition, group):
            by_step.setdefault(handler, []).append(group)
    at_work = definition.handler_of(run) if definition else None
    marks = {}
    for name, node in graph.nodes.items():
        own = by_step.get(name, [])
        if node.handler:
            marks[name] = _handler_mark(run, node, at_work is not None and name == node_of(at_work), own)
        else:
            marks[name] = _mark(run, name == here, own, node)
    marks[START] = Mark("done", "")
    marks[END] = Mark(run.status, run.status) if run.status.ended else Mark("idle", "")
    return draw(graph, marks, set(taken))


def _name(definition: Definition | None, step: str) -> str:
    spec = definition.find(step) if definition else None
    return spec.name if spec else step


def _handler_in(definition: Definition | None, group: AttemptGroup) -> str | None:
    """The node of the handler that returned in these attempts."""
    if definition is None or group.handled is None:
        return None
    spec = definition.handlers.get(handled_in(definition, group.handled)[0])
    return node_of(spec) if spec else None


def _by_handlers(
    definition: Definition, groups: Sequence[AttemptGroup], moves: Iterable[tuple[str, str]]
) -> list[tuple[str, str]]:
    """The moves, with each that a handler made leading from that handler."""
    made, replaced = [], set()
    for group in groups:
        handler = _handler_in(definition, group)
        if handler is None or group.outcome not in ("goto", *_ENDINGS):
            continue
        target = definition.finalizer or END
        if group.outcome == "goto":
            target = _name(definition, handled_in(definition, group.handled or "")[1] or "")
        made.append((handler, target))
        replaced.add((group.step, target))
    # In another visit, the step may have gone the same way by itself.
    went_on = {group.step for group in groups if group.hook is None and group.outcome in ("done", "goto")}
    return [*(move for move in moves if move not in replaced or (move[0] in went_on and move[1] != END)), *made]


def _handler_mark(run: RunRow, node: Node, at_work: bool, groups: Sequence[AttemptGroup]) -> Mark:
    if at_work and not run.status.ended:
        return Mark(run.status, "retrying" if run.status is Status.READY and run.attempts.failures else run.status)
    if handled := sum(group.size for group in groups if group.outcome != "skipped"):
        return Mark("done", f"handled {counted(handled, 'message')}")
    return Mark("idle" if run.status.ended else "outline", node.notes[0])


def _moves(
    run: RunRow, here: str, definition: Definition | None, groups: Sequence[AttemptGroup]
) -> Iterable[tuple[str, str]]:
    """Compensations go back over the steps, and are no moves."""
    finalizer = definition and definition.finalizer
    forward = [group for group in groups if group.hook != "compensate"]
    last = max(forward, key=lambda group: group.last_id, default=None)
    # What comes before the finalizer in the history may be a compensation, or a step that had not begun.
    ended_at = _name(definition, run.cleanup.ending.place.step) if run.cleanup.ending else here
    yield START, forward[0].step if forward else ended_at
    for group in forward:
        if group.source:
            yield ended_at if group.step == finalizer else group.source, group.step
    if last and run.visit > last.last_visit and run.phase is not Phase.COMPENSATE:
        yield ended_at if here == finalizer else last.step, here
    if run.status.ended:
        yield last.step if last and last.last_visit > run.visit else here, END


def _mark(run: RunRow, here: bool, groups: Sequence[AttemptGroup], node: Node) -> Mark:
    """`groups` are the step's own, the latest last."""
    bodies = [group for group in groups if group.hook is None and group.outcome not in ("skipped", "rejected")]
    tries = sum(group.size for group in bodies)
    often = f" · {tries:,} attempts" if tries > 1 else ""
    if here and not run.status.ended:
        return Mark(run.status, _doing(run) + often)
    if any(group.hook == "compensate" and group.outcome == "done" for group in groups):
        return Mark("undone", (f"{run.status}, undone" if here else "undone") + often)
    if any(group.hook == "compensate" and group.outcome == "skipped" for group in groups):
        return Mark("paused", (f"{run.status}, not undone" if here else "ran, not undone") + often)
    if any(group.hook == "compensate" and group.outcome == "spawned" for group in groups):
        return Mark("undone", "its children were undone")
    if here and run.status is not Status.FINISHED:
        return Mark(run.status, run.status + often)
    telling = [group for group in groups if group.hook is None or group.outcome in ("skipped", "deadline")]
    telling = [group for group in telling if group.hook not in _BESIDE_THE_BODY]
    left_at = [group.last_id for group in groups if group.hook == "handler" and group.outcome in ("goto", *_ENDINGS)]
    groups = [group for group in groups if group.hook != "handler"]
    if not groups:
        return Mark("idle", "not run")
    outcome = (telling or groups)[-1].outcome
    if outcome == "spawned" and telling and max(left_at, default=0) > telling[-1].last_id:
        return Mark("skipped", "left early")
    if outcome in COMPLETED and telling:
        return Mark("done", ("race over" if RACE in node.notes else "done") + often)
    if outcome in (*_FAULTS, "failed"):
        return Mark("failed", outcome + often)
    return Mark("skipped", {"deadline": "deadline passed", "skipped": "skipped"}.get(outcome, "left early") + often)


def _doing(run: RunRow) -> str:
    if run.phase is Phase.COMPENSATE:
        return "paused while undoing" if run.status is Status.PAUSED else "undoing"
    if run.phase is Phase.JOIN_REST and run.status is Status.WAITING:
        return "waiting for children"
    if run.phase is Phase.HANDLE and run.status is not Status.PAUSED:
        return "waiting for a handler"
    if run.status is Status.WAITING and run.wait.awaits:
        return "waiting for " + ", ".join(run.wait.awaits)
    children = run.related.child_group
    if run.status is Status.WAITING and children and position.spawned_here(run):
        if children.until is not None:
            return f"race: {len(children.winners or ()):,} of {children.until:,} finished"
        return f"{children.ended:,} of {children.total:,} ended"
    return "retrying" if run.status is Status.READY and run.attempts.failures else run.status.value
