"""What can be a child. A Celery signature runs as a built-in flow of one step."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from orchestrator.authoring.definition import Definition, NewRun, StepSpec
from orchestrator.authoring.flow import Flow
from orchestrator.authoring.options import Limit, Retry
from orchestrator.authoring.state import FlowCodec
from orchestrator.errors import StepMisuse, UnknownFlow
from orchestrator.runtime.current import active_step
from orchestrator.runtime.engine import Engine
from orchestrator_stores.records import RunRow
from orchestrator_tasks import headers, signatures

TASK_FLOW = "celery.task"
_PACED = "call at "


class TaskCall(Flow):
    task: str
    arguments: str
    retries: int = 0
    time_limit: float | None = None


class _TaskDefinition(Definition):
    """A task with a `rate_limit` runs as a step that is named for it, such as "call at 1/6s", and has that limit."""

    def find(self, step: str) -> StepSpec | None:
        if not step.startswith(_PACED):
            return super().find(step)
        limit = Limit(rate=step.removeprefix(_PACED), key=lambda call: call.task, name=TASK_FLOW)
        return replace(self.steps["call"], name=step, limit=limit)


def task_flow(engine: Engine) -> Definition:
    def call(state: TaskCall, ctx: Any) -> Any:
        run = active_step().run
        if run.restart.earlier:
            # A restart gives the task all of its retries again: only those of this run count.
            state.retries = max(min(state.retries, run.attempt - 1 - run.attempts.crashes), 0)
        task_id = run.options.origin[0] if run.options.origin else run.id
        request = headers.request_fields(run.headers)
        request.update(id=task_id, root_id=run.root_id, parent_id=run.parent_id)
        request.update(hostname=run.worker, retries=state.retries)
        try:
            value = signatures.invoke(engine.app, state.task, state.arguments, run.queue, request)
        except signatures.Unsupported as error:
            raise StepMisuse(str(error)) from None
        # A task may catch its soft limit and then return or retry, so only the hard one makes it late.
        run.timeout = state.time_limit
        if not isinstance(value, signatures.Again):
            return ctx.finish(value)
        state.retries, state.arguments = state.retries + 1, value.arguments
        ctx.record(value.cause)
        return ctx.reattempt(value.after)

    def missing(run: RunRow) -> str | None:
        return None if run.label in engine.app.tasks else f"A worker does not have the task {run.label!r}."

    # The task's own retries are the only ones: when it gives up, so does the child.
    steps = {"call": StepSpec("call", call, retry=Retry(max_retries=0, then="fail"))}
    codec = FlowCodec(TaskCall, 1, lambda: engine.bounds)
    return _TaskDefinition(TASK_FLOW, 1, steps, "call", codec, missing=missing, source=TaskCall)


def seed_of(engine: Engine, child: Any, where: str) -> NewRun:
    if isinstance(child, NewRun):
        return child
    if isinstance(child, Flow):
        try:
            definition = engine.registry.of_class(type(child))
        except UnknownFlow as error:
            raise StepMisuse(f"{where} cannot spawn it: {error}") from None
        return NewRun(definition, definition.codec.dump(child))
    if not isinstance(child, signatures.Signature):
        raise StepMisuse(f"{where} spawns {type(child).__name__}; a child is a flow instance or a Celery signature.")
    try:
        call = signatures.describe(engine.app, child)
    except (TypeError, ValueError) as error:
        raise StepMisuse(f"{where} cannot spawn {child.task}: {error}.") from None
    tasks = engine.registry.built_in[TASK_FLOW]
    if call.rate:
        tasks = replace(tasks, first=_PACED + call.rate)
    state = tasks.codec.dump(TaskCall(task=call.task, arguments=call.arguments, time_limit=call.hard_limit))
    return NewRun(tasks, state, call.queue, call.priority, call.timeout, call.task, call.delay, headers=call.headers)
