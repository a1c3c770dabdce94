"""The steps for a task that this process does not have: find a worker that may, or send it to another service."""

from __future__ import annotations

import contextlib
from datetime import timedelta
from typing import Any

from orchestrator.authoring.results import Route, StepResult
from orchestrator.canvas import placing
from orchestrator.canvas.moves import Moves
from orchestrator.canvas.state import CanvasState
from orchestrator.canvas.tasks import TaskCall
from orchestrator.errors import StepMisuse
from orchestrator.runtime.engine import log
from orchestrator.runtime.outages import retry_during_outage
from orchestrator_stores import workers
from orchestrator_tasks import serializing
from orchestrator_tasks.canvas import backend, remote
from orchestrator_tasks.canvas.backend import states

_REMEMBERED = timedelta(hours=1)
_AFTER_OUTAGE = 2.0
_LONGEST_POLL = 10.0


def find(moves: Moves) -> StepResult:
    """A task is another service's if no worker with this library consumes its queue."""
    engine, node = moves.engine, moves.node
    if node["task"] in moves.app.tasks:
        return moves.go_to_node(released=False)
    placement = placing.placement_of(engine, moves.state, node)

    def read() -> list[workers.WorkerRow]:
        with engine.database.connect() as connection:
            return workers.seen_since(connection, moves.now - _REMEMBERED)

    known = retry_during_outage(read)
    queues = {moves.run.queue, *(queue for worker in known for queue in worker.report.queues or ())}
    if placement.queue in queues or not engine.environment.missing_worker(placement.queue, known):
        return StepResult(
            "goto", step=node["task"], route=Route(placement.queue, placement.priority, placement.timeout)
        )
    return StepResult("goto", step=placing.SEND)


def send(moves: Moves) -> StepResult:
    call, app = TaskCall(moves), moves.app
    if not backend.has_backend(app) or backend.sends_replies(app.backend):
        raise StepMisuse(
            f"No worker with an Orchestrator consumes the queue {call.placement.queue!r} of {call.name}, so it would "
            "be sent as a plain task. Its result can come back only through a result_backend that both sides share."
        )
    if instead := call.held_back():
        return instead
    with contextlib.ExitStack() as stack:
        try:
            connection = stack.enter_context(remote.connected(app))
            app.backend.forget(call.node["id"])  # the outcome of an earlier sending
        except Exception as error:
            reason = f"{call.name} is not sent yet: the broker or the result backend is away ({type(error).__name__})."
            return StepResult("stay", _AFTER_OUTAGE, reason=reason)
        remote.send(app, connection, call.node, call.request)
    moves.state.sent = call.node["id"]
    return StepResult("goto", step=placing.WAIT)


def wait(moves: Moves) -> StepResult:
    call, app = TaskCall(moves), moves.app
    what = f"{call.name} ({call.node['id']}), a plain task on the queue {call.placement.queue!r}"
    try:
        found = app.backend.get_task_meta(call.node["id"], cache=False)
        waiting = found["status"] == states.PENDING and moves.state.sent is not None
        lost = waiting and remote.was_lost(app, call.node["id"])
    except Exception as error:
        reason = f"Waiting for {what}. The broker or the result backend is away ({type(error).__name__})."
        return StepResult("stay", _AFTER_OUTAGE, reason=reason)
    if found["status"] == states.SUCCESS:
        return call.succeeded(found["result"], serializing.encode_result(found["result"]))
    if moves.state.sent is None:  # it has been resumed or restarted
        return StepResult("goto", step=placing.SEND)
    if found["status"] == states.FAILURE:
        return call.failed(found["result"], found.get("traceback"))
    if found["status"] == states.REVOKED:
        return call.revoked("revoked")
    if lost:
        tidy(app, moves.state)
        return StepResult(
            "pause",
            reason=f"The broker has lost its messages since {what} was sent. Check whether it ran, then resume the "
            "run, which sends it again unless its result has come, or skip or cancel.",
        )
    pause = min(0.1 * 1.5 ** min(moves.run.tick, 20), _LONGEST_POLL)
    return StepResult("stay", pause, reason=f"Waiting for the result of {what}.")


def tidy(app: Any, state: CanvasState) -> None:
    """When the wait is over, however it ended."""
    sent, state.sent = state.sent, None
    if sent:
        try:
            remote.remove_marker(app, sent)
        except Exception as error:
            log.warning("The queue orchestrator.sent.%s was left in the broker: %r", sent, error)
