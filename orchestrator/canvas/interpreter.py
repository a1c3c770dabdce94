"""The `Definition` that runs canvases, and the ways to start one."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from orchestrator.authoring.definition import CANVAS, Definition, Hook, NewRun, StepSpec
from orchestrator.authoring.options import Limit, Retry
from orchestrator.canvas import endings, groups, placing, remote, seeds, tasks
from orchestrator.canvas.moves import Moves
from orchestrator.canvas.state import CanvasCodec, CanvasState
from orchestrator.client import starting
from orchestrator.errors import InvalidInput, StepTimeout
from orchestrator.runtime.engine import Engine
from orchestrator.worker.children import TASK_FLOW
from orchestrator_stores.enums import HookName
from orchestrator_stores.records import RunRow
from orchestrator_tasks import carriers
from orchestrator_tasks.canvas import backend, handles, nodes, reading
from orchestrator_tasks.canvas.nodes import Chain

# A task's own errors never get this far. After a timeout, the next attempt fails the task and calls its errbacks.
_RETRY = Retry(max_retries=3, delay=0, on=(Exception, StepTimeout))
_RATE = re.compile(rf".*{placing.PACED}(\d+/\d+s)", re.DOTALL)


class _CanvasDefinition(Definition):
    """Any name that is not one of the interpreter's own steps is that of a task."""

    def find(self, step: str) -> StepSpec | None:
        return self.steps.get(step) or self.source.task_spec(step)


class Interpreter:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._mirror = engine, backend.Mirror(engine.app)
        self.definition = lru_cache(maxsize=1024)(self._definition)
        self.task_spec = lru_cache(maxsize=4096)(self._task_spec)
        self._steps = {
            placing.GROUP: self._spec(placing.GROUP, groups.start_members),
            placing.JOIN: self._spec(placing.JOIN, groups.join),
            placing.FIND: self._spec(placing.FIND, remote.find),
            placing.SEND: replace(self._spec(placing.SEND, remote.send), at_most_once=True),
            placing.WAIT: replace(
                self._spec(placing.WAIT, remote.wait), hooks={HookName.ON_EXIT: Hook("tidy", self._tidy)}
            ),
        }
        engine.observers.append(endings.Reopening(engine, self._mirror))

    def _spec(self, name: str, body: Callable[[Moves], Any]) -> StepSpec:
        def code(state: CanvasState, ctx: Any) -> Any:
            return body(Moves(state, self._mirror))

        return StepSpec(name, code, placing.JOIN, carriers.LABEL, retry=_RETRY)

    def _tidy(self, state: CanvasState, ctx: Any) -> None:
        remote.tidy(self._engine.app, state)

    def _task_spec(self, step: str) -> StepSpec:
        spec = self._spec(step, tasks.run_task)
        if paced := _RATE.fullmatch(step):
            name = step.removesuffix(placing.PACED + paced[1])
            return replace(spec, limit=Limit(rate=paced[1], key=lambda state: name, name=TASK_FLOW))
        return spec

    def _definition(self, name: str) -> Definition:
        report = partial(endings.report, self._engine, self._mirror)
        options: dict[str, Any] = {"missing": self._missing, "report": report, "takes_jumps": False, "source": self}
        return _CanvasDefinition(name, 1, self._steps, placing.GROUP, CanvasCodec(), **options)

    def _missing(self, run: RunRow) -> str | None:
        known = self._engine.app.tasks
        if run.step in known or run.step in self._steps or run.step.rpartition(placing.PACED)[0] in known:
            return None
        return f"A worker does not have the task {run.step!r}."

    def find(self, flow: str, version: int) -> Definition | None:
        return self.definition(flow) if flow.startswith(CANVAS) else None

    def new_run(self, canvas: Any, queue: str | None = None, priority: int | None = None) -> NewRun:
        """Raises TypeError or ValueError for what cannot run."""
        chain = reading.read(self._engine.app, canvas)
        reading.check_first_arguments(self._engine.app, chain)
        return self._new_run(CanvasState(chain, queue=queue, priority=priority))

    def replacement(self, canvas: Any, task_id: str, run: RunRow) -> NewRun:
        """The run that stands in for a spawned task which has replaced itself."""
        chain = reading.read_replacement(self._engine.app, canvas)
        chain = [*chain[:-1], chain[-1] | {"id": task_id}]
        return self._new_run(CanvasState(chain, priority=run.priority, root=run.root_id, parent=task_id))

    def _new_run(self, state: CanvasState) -> NewRun:
        return seeds.whole(self._engine, self.definition(seeds.name_of(state.nodes)), state)

    def durable(self, canvas: Any) -> Any:
        if not reading.is_signature(canvas):
            raise InvalidInput(
                f"durable takes a signature or a canvas that has not been sent, not {type(canvas).__name__}. Write "
                "task.s() for a task, and chord(header, body) for chord(header)(body)."
            )
        return canvas if isinstance(canvas, handles.Durable) else handles.Durable(canvas, self._engine.app, self._start)

    def _start(self, read: Callable[[], Chain]) -> Any:
        app = self._engine.app
        try:
            chain = nodes.with_ids(read())
        except ValueError as error:
            raise starting.refused_canvas(error) from None
        reading.check_first_arguments(app, chain)
        result, (root, parent) = handles.result_of(app, chain), handles.sender_ids(app)
        new = self._new_run(CanvasState(chain, root=root, parent=parent, reply_to=handles.reply_queue(app, result.id)))
        result.run_id = starting.start(self._engine, new, starting.Placement(), None, None, "allow", None).id
        return result
