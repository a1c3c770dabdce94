"""What can be a child. A Celery signature runs as a built-in flow of one step."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from orchestrator import validation
from orchestrator.authoring.definition import Definition, NewRun, StepSpec
from orchestrator.authoring.flow import Flow
from orchestrator.authoring.options import Limit, Retry
from orchestrator.authoring.results import StepResult
from orchestrator.authoring.state import FlowCodec
from orchestrator.errors import StepMisuse, UnknownFlow
from orchestrator.runtime.current import active_step
from orchestrator.runtime.engine import Engine
from orchestrator.validation import one_of, whole
from orchestrator_stores.records import RunRow
from orchestrator_tasks import headers, serializing, signatures
from orchestrator_tasks.canvas import reading
from orchestrator_tasks.canvas.backend import states

TASK_FLOW = "celery.task"
_PACED = "call at "
_REPLACED = "replaced"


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
        request.update(is_eager=True, delivery_info={"is_eager": True, "exchange": "", "routing_key": run.queue})
        args, kwargs = serializing.decode(state.arguments)
        try:
            called = signatures.invoke(engine.app, state.task, args, kwargs, request)
        except signatures.Unsupported as error:
            raise StepMisuse(str(error)) from None
        # A task may catch its soft limit and then return or retry, so only the hard one makes it late.
        active_step().timeout = state.time_limit
        if called.again:
            state.retries, state.arguments = state.retries + 1, called.again.arguments or state.arguments
            ctx.record(str(called.again.retry))
            return ctx.reattempt(called.again.after)
        if called.calls.replacement is not None:
            try:
                return ctx.spawn([engine.registry.canvases.replacement(called.calls.replacement, task_id, run)])
            except (TypeError, ValueError) as error:
                raise StepMisuse(f"{state.task} cannot be replaced: {error}.") from None
        return ctx.finish(_value_of(engine, state.task, called))

    def after_replacement(state: TaskCall, ctx: Any) -> Any:
        replaced = active_step().run.related.child_group  # if not, an operator has skipped the call
        return ctx.finish(ctx.results[0]) if replaced and not replaced.failed else None

    def missing(run: RunRow) -> str | None:
        return None if run.label in engine.app.tasks else f"A worker does not have the task {run.label!r}."

    # The task's own retries are the only ones: when it gives up, so does the child.
    retry = Retry(max_retries=0, then="fail")
    steps = {"call": StepSpec("call", call, _REPLACED, retry=retry), _REPLACED: StepSpec(_REPLACED, after_replacement)}
    codec = FlowCodec(TaskCall, 1, lambda: engine.bounds)
    return _TaskDefinition(TASK_FLOW, 1, steps, "call", codec, missing=missing, source=TaskCall)


def _value_of(engine: Engine, name: str, called: signatures.Invocation) -> Any:
    """What the task returned. Raises what it raised."""
    if called.state == states.IGNORED:
        return None
    if called.state != states.SUCCESS:
        raise called.value
    try:
        serializers = {engine.app.tasks[name].serializer, engine.app.conf.result_serializer}
        serializing.refuse_changed_result(serializers, called.value)
    except ValueError as error:
        raise StepMisuse(f"{name} has run, but {error}. Resuming runs it again.") from None
    return called.value


def spawn_result(
    engine: Engine, where: str, children: Any, limit: int | None, on_error: str, until: int | None, undo: bool
) -> StepResult:
    """Checks the arguments of `ctx.spawn`."""
    one_of(on_error, ("fail", "collect"), f"on_error in {where}", StepMisuse)
    if limit is not None:
        whole(limit, 1, f"The spawn's limit in {where}", StepMisuse)
    if not isinstance(undo, bool):
        raise StepMisuse(f"undo in {where} must be True or False, not {undo!r}.")
    # A signature is a dict, and a flow can be iterated.
    if not isinstance(children, Iterable) or isinstance(children, signatures.Signature | Flow | str):
        raise StepMisuse(f"{where} must give ctx.spawn a list or a dict of children, even of one.")
    most, names = engine.settings.max_children, None
    chosen = list(itertools.islice(children, most + 1))
    if len(chosen) > most:
        raise StepMisuse(
            f"{where} spawns more than the limit of {most:,} children (max_children). Spawn children that "
            "each take a batch."
        )
    if isinstance(children, Mapping):
        names = tuple(validation.name(name, f"The name of a child in {where}", StepMisuse) for name in chosen)
        chosen = [children[name] for name in chosen]
    if until is not None and whole(until, 1, f"until in {where}", StepMisuse) > len(chosen):
        raise StepMisuse(f"{where} waits until {until} children have finished, but spawns only {len(chosen)}.")
    if until is not None and on_error == "collect":
        raise StepMisuse(f'{where} gives both until and on_error="collect". A race has only its winners\' results.')
    new_runs = tuple(seed_of(engine, child, where) for child in chosen)
    return StepResult("spawn", children=new_runs, limit=limit, on_error=on_error, names=names, until=until, undo=undo)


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
        if reading.needs_interpreter(child):
            return engine.registry.canvases.new_run(child, priority=active_step().run.priority)
        call = signatures.describe(engine.app, child)
    except (TypeError, ValueError) as error:
        raise StepMisuse(f"{where} cannot spawn {child.task}: {error}.") from None
    tasks, (queue, priority, timeout, hard_limit, rate) = engine.registry.built_in[TASK_FLOW], call.placement
    # Made here and of plain values, so the codec's round trip would find nothing.
    text = TaskCall(task=call.task, arguments=call.arguments, time_limit=hard_limit).model_dump_json()
    state, step = engine.bounds.check(text, "The state of TaskCall"), _PACED + rate if rate else None
    return NewRun(tasks, state, queue, priority, timeout, call.task, call.delay, headers=call.headers, step=step)
