"""The steps that start a group's members as children, and go on once all of them have ended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.authoring.results import StepResult
from orchestrator.canvas import seeds
from orchestrator.canvas.moves import Moves
from orchestrator.canvas.state import CanvasState, Failure, load, remaining
from orchestrator.errors import StepMisuse
from orchestrator.runtime.outages import retry_during_outage
from orchestrator_stores import canvases
from orchestrator_stores.enums import Status
from orchestrator_tasks.canvas import backend, nodes
from orchestrator_tasks.canvas.nodes import Node

_NO_BODY = "A chord's body did not run. "


class _Member(NamedTuple):
    run: canvases.Member
    state: CanvasState


def start_members(moves: Moves) -> StepResult:
    state, node = moves.state, moves.node
    if not node["size"]:
        moves.advance("[]")
        return moves.go_on()
    group, index = state.group if "offset" in node else node["id"], node.get("offset", 0)
    shared = {"value": state.value, "parent": state.parent, "in_chord": state.in_chord or state.has_more}
    children = []
    for member in node.pop("members"):  # they are their own runs from here on
        first = seeds.following(state, member, group=group, index=index, **shared)
        children.append(seeds.seed(moves.engine, moves.step.definition, first, moves.run.queue))
        index += 1
    state.value, state.begun = None, True
    return StepResult("spawn", children=tuple(children), on_error="collect")


def join(moves: Moves) -> StepResult:
    if not moves.state.begun:  # an operator has skipped the node
        if moves.state.nodes:
            _skip(moves)
        return moves.go_on()
    group = moves.run.related.child_group
    assert group is not None

    def read() -> list[canvases.Member]:
        with moves.engine.database.connect() as connection:
            return canvases.members(connection, group.parent, group.visit)

    members = [_Member(run, load(run.state)) for run in retry_during_outage(read)]
    if len(members) != group.total:
        raise StepMisuse(f"The members of this group, the children of run {group.parent}, have been pruned.")
    unfinished = [member for member in members if member.run.status != Status.FINISHED]
    if unfinished and group.parent != moves.run.id:
        return StepResult("spawn", on_error="collect", continues_children=True)
    return _unfinished(moves, unfinished) if unfinished else _finished(moves, members)


def _skip(moves: Moves) -> None:
    node = moves.node
    if "task" in node:
        moves.store(node, backend.states.SUCCESS, None, {"reply_to": moves.state.reply_to})
    moves.advance("[]" if nodes.is_group(node) else "null")
    for link in node.get("link", ()):
        moves.start(link, value="null", parent=node["id"])


def _finished(moves: Moves, members: Sequence[_Member]) -> StepResult:
    state, results = moves.state, []
    for member in members:
        results += [member.state.value or "null"] if member.state.spliced is None else member.state.spliced
    last = max(members, key=lambda member: member.run.ended_at).state
    state.root, state.parent = state.root or last.root, last.parent
    if "offset" not in moves.node:
        moves.advance(f"[{','.join(results)}]")
    elif state.spliced is None:  # a batch
        moves.advance("null")
        state.spliced = results
    else:  # what a member has added to its chord
        own, done = state.spliced[0], state.done
        moves.advance(own)
        state.spliced, state.done = [own, *results], done
    return moves.go_on()


def _unfinished(moves: Moves, members: Sequence[_Member]) -> StepResult:
    """A revoked member fails a chord, as in Celery. One that was ignored or cancelled only stops it."""
    has_body = moves.state.has_more
    failed = [each for each in members if each.run.status == Status.FAILED or (has_body and each.state.failure)]
    if not failed:
        first = next((member for member in members if member.state.failure), members[0])
        return moves.stop(_reason(first, "was cancelled"), first.state.failure)
    first = failed[0]
    failure = first.state.failure or Failure(
        id=first.run.id, error=backend.encode_error(backend.ChordError(first.run.reason)), traceback=None
    )
    original = failure.get("cause", failure["error"])
    cause = backend.decode_error(moves.app, original)
    if not has_body:
        return moves.fail(failure, cause, _reason(first, "failed"))
    error = backend.ChordError(f"Dependency {failure['id']} raised {cause!r}")
    error.__cause__ = cause
    for body, given in retry_during_outage(lambda: list(_bodies(moves, error, cause))):
        body = nodes.with_ids([body])[0]
        args, kwargs = nodes.arguments_of(body)
        request = {"id": body["id"], "task": body["task"], "args": args, "kwargs": kwargs, "delivery_info": {}}
        moves.call_errbacks(body, request, given, None)
    failure = Failure(
        id=failure["id"], error=backend.encode_error(error), traceback=failure["traceback"], cause=original
    )
    return moves.fail(failure, cause, _NO_BODY + _reason(first, "failed"))


def _reason(member: _Member, what: str) -> str:
    """The deepest member's own reason, however many groups lie between."""
    reason = member.run.reason or ""
    if member.state.begun and reason.startswith(("Run ", _NO_BODY)):
        return reason.removeprefix(_NO_BODY)
    return f"Run {member.run.id} {what}: {reason}"


def _bodies(moves: Moves, error: BaseException, cause: BaseException) -> Iterator[tuple[Node, BaseException]]:
    """The tasks whose errbacks hear of a failed header, and what each hears."""
    later = remaining(moves.engine, moves.state)
    node = next(later)
    for node in later:
        if "task" in node:
            yield node, error
            return
    for last in _last_tasks(node):
        yield last, cause


def _last_tasks(node: Node) -> Iterator[Node]:
    if "task" in node:
        yield node
    for member in node.get("members", ()):
        yield from _last_tasks(member[-1])
