"""A canvas's run for people: the nodes that it has run, the one that is due and the next few, with their states."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from orchestrator.canvas import placing
from orchestrator.canvas.state import CanvasState, load, title_of
from orchestrator.runtime.engine import Engine
from orchestrator_stores.enums import Outcome, Status
from orchestrator_stores.records import Entry, RunRow
from orchestrator_stores.reports import browsing
from orchestrator_tasks.canvas import nodes
from orchestrator_tasks.canvas.nodes import Node

_ENTRIES = 200
_PAST, _COMING, _MEMBERS = 30, 12, 6
_OWN_STEPS = (placing.GROUP, placing.JOIN, placing.FIND, placing.SEND, placing.WAIT)
NOT_RUN = "not run"


class Item(NamedTuple):
    """`status` is a run's, or "done", "skipped" or `NOT_RUN`."""

    title: str
    status: str
    note: str = ""


class Stage(NamedTuple):
    """A node, and what stands beside it: the first members of a group, or the links and errbacks of a task."""

    item: Item
    beside: Sequence[Item] = ()


def outline(engine: Engine, run: RunRow) -> list[Stage]:
    """It takes a bounded time, apart from counting a group's members. It holds names, and none of the run's values."""
    try:
        state = load(run.state or "{}")
    except (ValueError, AttributeError):  # the run's own reason tells of a damaged state
        state = CanvasState()
    with engine.database.connect() as connection:
        entries = browsing.entries(connection, run.id, _ENTRIES, None, None)
        visits = [list(found) for _, found in itertools.groupby(entries, lambda entry: entry.visit)]
        stages = [stage for found in visits[-_PAST:] if (stage := _past(connection, run, found))]
    if state.nodes and not state.begun:
        if run.status.ended and stages and stages[-1].item.status == run.status:
            state.nodes.pop(0)  # it is the one that ended the run
        else:
            stages.append(_due(run, state.nodes.pop(0)))
    coming = state.nodes[1:] if state.begun else state.nodes
    earlier = len(visits) > _PAST or len(entries) == _ENTRIES or run.restart.earlier
    return [*([Stage(Item("earlier tasks", "done"))] if earlier else []), *stages, *_coming(coming, state)]


def _past(connection: sa.Connection, run: RunRow, entries: Sequence[Entry]) -> Stage | None:
    """The node of one visit, unless that visit is still at it or ran none."""
    attempts = [entry for entry in entries if entry.kind == "attempt" and entry.hook is None]
    step, visit = entries[0].step, entries[0].visit
    if any(entry.outcome == Outcome.SPAWNED for entry in attempts):
        return _group(connection, run, visit)
    title = "another service's task" if step == placing.WAIT else step
    if title in _OWN_STEPS or (visit == run.visit and not run.status.ended):
        return None
    started = browsing.read_runs(connection, [entry.detail or "" for entry in entries if entry.kind == "link"])
    beside = [Item(_name(each), each.status, "callback") for each in reversed(started[-_MEMBERS:])]
    note = f"{len(attempts):,} attempts" if len(attempts) > 1 and step != placing.WAIT else ""
    if visit == run.visit and run.status is not Status.FINISHED:
        return Stage(Item(title, run.status, note), beside)
    skipped = any(entry.outcome == Outcome.SKIPPED for entry in entries)
    return Stage(Item(title, "skipped" if skipped else "done", note), beside)


def _group(connection: sa.Connection, run: RunRow, visit: int) -> Stage:
    counts = browsing.child_counts(connection, run.id, visit)
    total, finished = sum(counts.values()), counts.get(Status.FINISHED, 0)
    trouble = next((each for each in (Status.FAILED, Status.PAUSED, Status.CANCELLED) if each in counts), None)
    members = browsing.children(connection, run.id, visit, trouble if total > _MEMBERS else None, 0, _MEMBERS)
    status = "done" if finished == total else trouble or Status.WAITING
    beside = [Item(_name(each), each.status, "" if each.visit == 1 else f"step {each.visit:,}") for each in members]
    return Stage(Item("group", status, f"{finished:,} of {total:,} finished"), beside)


def _name(run: RunRow) -> str:
    return "group" if run.step in (placing.GROUP, placing.JOIN) else run.step


def _due(run: RunRow, node: Node) -> Stage:
    note = f"attempt {run.attempt:,}" if run.attempt > 1 else ""
    return Stage(Item(title_of(node), run.status, note), _beside(node))


def _coming(chain: Sequence[Node], state: CanvasState) -> Iterator[Stage]:
    stages = [Stage(Item(title_of(node), NOT_RUN), _beside(node)) for node in chain[:_COMING]]
    left = len(chain)
    if state.later:
        stages += [Stage(Item(title, NOT_RUN)) for title in state.later["outline"][: _COMING - len(stages)]]
        left += state.later["left"]
    yield from stages
    if left > len(stages):
        yield Stage(Item(f"{left - len(stages):,} more", NOT_RUN))


def _beside(node: Node) -> list[Item]:
    members = itertools.islice(nodes.members_of(node), _MEMBERS)
    found = [Item(title_of(each[0]), NOT_RUN, f"then {len(each) - 1:,} more" if each[1:] else "") for each in members]
    found += [Item(title_of(each[0]), NOT_RUN, "link") for each in node.get("link", ())]
    found += [Item(title_of(each[0]), NOT_RUN, "errback") for each in node.get("link_error", ())]
    return found[:_MEMBERS]
