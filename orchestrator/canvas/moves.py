"""What a canvas's run does once a node has succeeded, failed or stopped it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from orchestrator import validation
from orchestrator.authoring.definition import NewRun
from orchestrator.authoring.results import StepResult
from orchestrator.canvas import placing, seeds
from orchestrator.canvas.state import CanvasState, Failure, fetch_next, put_away
from orchestrator.machine import position
from orchestrator.runtime.current import active_step, outside_steps
from orchestrator_tasks import serializing
from orchestrator_tasks.canvas import backend, errbacks
from orchestrator_tasks.canvas.nodes import Chain, Node


class Moves:
    """Serves one attempt. Each public method changes the state, and gives the result that commits the change."""

    def __init__(self, state: CanvasState, mirror: backend.Mirror) -> None:
        self.state, self.mirror = state, mirror
        self.step = step = active_step()
        self.engine, self.run, self.app = step.engine, step.run, step.engine.app
        self.starts: list[NewRun] = []
        self.after_commit: list[Callable[[], object]] = []
        self.task_id: str | None = None  # of the task that this attempt is about
        state.failure = None  # a restart has taken it over
        if state.nodes and "id" not in state.nodes[0]:
            # The same after a retry, a crash or a restart.
            state.nodes[0] = state.nodes[0] | {"id": position.idempotency_key(self.run, self.run.visit, 0, None)}
        if self.run.visit == 1:
            put_away(step, state)

    @property
    def node(self) -> Node:
        return self.state.nodes[0]

    @property
    def now(self) -> datetime:
        return self.engine.database.estimate()

    @property
    def is_restarted(self) -> bool:
        """Whether a restart began at this visit."""
        origin = self.run.options.origin
        return origin is not None and origin.visit == self.run.visit

    def result(self, result: StepResult) -> StepResult:
        """The result, with all that is to commit with it or follow it."""
        if result.reason:
            result = replace(result, reason=validation.storable(result.reason))
        return replace(result, task_id=self.task_id, starts=tuple(self.starts), after_commit=tuple(self.after_commit))

    def store(self, node: Node, status: str, value: Any, request: dict[str, Any], trace: str | None = None) -> None:
        """Give the result backend this state once the checkpoint has committed."""
        if backend.is_stored(self.app, node, status):
            self.after_commit.append(
                lambda: self.mirror.attempt(lambda: self.mirror.store(node, status, value, request, trace))
            )

    def start(self, chain: Chain, **fields: Any) -> None:
        """Start a link or an errback, for which nothing waits."""
        state = seeds.following(self.state, chain, **fields)
        definition = self.engine.registry.canvases.definition(seeds.name_of(chain))
        self.starts.append(seeds.seed(self.engine, definition, state, self.run.queue))

    def go_to_node(self, *, released: bool = True) -> StepResult:
        """Go to the step of the node that is due. Unless it is `released` now, it has served its countdown."""
        inherited = self.run.priority if self.app.conf.task_inherit_parent_priority else None
        step, route = placing.step_for(self.engine, self.state, self.run.queue, inherited)
        delay = placing.release(self.state, self.now) if released else None
        after = (delay - self.now).total_seconds() if isinstance(delay, datetime) else delay
        return self.result(StepResult("goto", max(after or 0, 0), step, route=route))

    def advance(self, value: str) -> None:
        """The node that is due has this result."""
        state = self.state
        self.engine.bounds.check(value, f"The result of {self.node.get('task', 'a group')}")
        fetch_next(self.engine, state)
        node = state.nodes.pop(0)
        state.value, state.done, state.begun = value, seeds.summary(node), False
        if "task" in node:
            state.root, state.parent = state.root or node["id"], node["id"]

    def go_on(self) -> StepResult:
        state = self.state
        if state.added and not state.nodes:
            added, state.added, state.spliced = state.added, [], [state.value or "null"]
            state.nodes = [Node(members=added, size=len(added), offset=state.index or 0)]
        if state.nodes:
            return self.go_to_node()
        return self.result(StepResult("finish", value=serializing.without_types(state.value or "null")))

    def call_errbacks(self, node: Node, request: dict[str, Any], error: BaseException, trace: str | None) -> None:
        with outside_steps():
            others = errbacks.call(self.app, node, request, error, trace)
        for errback in others:
            cause = (seeds.summary(node), Failure(id=node["id"], error=backend.encode_error(error), traceback=trace))
            fields = {"root": self.state.root or node["id"], "parent": node["id"], "cause": cause}
            self.start(errback, value=serializing.encode_result(node["id"]), **fields)

    def fail(self, failure: Failure, error: BaseException, reason: str) -> StepResult:
        """The node that is due stays so, for a restart."""
        return self._end(failure, StepResult("fail", reason=reason, error=error))

    def stop(self, reason: str, failure: Failure | None = None) -> StepResult:
        """End the run as cancelled. A chord takes that for a failure if there is a `failure`."""
        return self._end(failure, StepResult("cancel", reason=reason))

    def _end(self, failure: Failure | None, result: StepResult) -> StepResult:
        added: Sequence[Chain] = self.state.added
        self.state.failure, self.state.added = failure, []
        for chain in added:  # Celery has sent these already
            self.start(chain)
        return self.result(result)
