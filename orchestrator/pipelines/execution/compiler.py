"""Turns one version of a pipeline into the engine's definitions: one for its jobs, and one for each branch."""

from __future__ import annotations

from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from orchestrator.authoring.definition import Code, Definition, Hook, StepSpec
from orchestrator.authoring.options import Retry, Signal
from orchestrator.pipelines import credentials
from orchestrator.pipelines.execution import cancelling, spawning
from orchestrator.pipelines.execution.compiled import Catalog, Compiled
from orchestrator.pipelines.execution.job import JobCodec
from orchestrator.pipelines.execution.steps import Step
from orchestrator.pipelines.language.layout import END, OUTPUTS, UNWIND, StepLayout, TaskSequence, lay_out
from orchestrator.pipelines.language.model import (
    Cancellable,
    CeleryTask,
    HandlerTask,
    Parallel,
    Pipeline,
    Race,
    SignalWait,
    Sleep,
    StepTask,
    Subflow,
    Switch,
)
from orchestrator.worker.children import TASK_FLOW
from orchestrator_stores.engine_state import End
from orchestrator_stores.enums import Phase
from orchestrator_stores.records import RunRow

_LONGEST_WAIT = timedelta(days=365)


def compile_pipeline(catalog: Catalog, pipeline_id: str, version: int, pipeline: Pipeline, data: Any) -> Compiled:
    """`data` is what `pipeline` was made from."""
    compiled, main = Compiled(catalog, pipeline, credentials.values_in(data)), lay_out(pipeline_id, pipeline)
    why_not_start, redacted = partial(catalog.why_not_start, pipeline_id), _redacted(compiled, main)
    for sequence in main.family:
        if sequence.celery_task:
            # The engine's own flow for a Celery task, with the pipeline's retries.
            plain, retry = catalog.engine.registry.built_in[TASK_FLOW], _retry(pipeline, sequence.celery_task)
            steps = {name: replace(spec, retry=retry) for name, spec in plain.steps.items()}
            definition = replace(plain, name=sequence.flow, version=version, steps=steps, why_not_start=why_not_start)
        else:
            definition = Definition(
                sequence.flow,
                version,
                {name: _spec(compiled, sequence, layout) for name, layout in sequence.steps.items()},
                next(iter(sequence.steps)),
                JobCodec(catalog.engine),
                finalizer=sequence.finalizer,
                missing=partial(_missing, catalog, sequence),
                relay=partial(spawning.relay, compiled, sequence),
                why_not_start=why_not_start,
                redacted=redacted,
                source=sequence,
                handlers=cancelling.event_handlers(compiled, sequence),
            )
        compiled.definitions[sequence.flow] = definition
    return compiled


def _spec(compiled: Compiled, sequence: TaskSequence, layout: StepLayout) -> StepSpec:
    step, task = Step(compiled, sequence, layout), (layout.closes or layout).task
    following = layout.next.name if layout.next else None
    if task is None:
        body = {OUTPUTS: step.outputs, END: step.end, UNWIND: step.unwind}[layout.name]
        # The run has already failed when it unwinds, and the job's own `finalize` is still to come.
        retry = Retry(compiled.pipeline.retry, then="skip" if layout.name == UNWIND else "fail")
        return StepSpec(layout.name, step.as_code(body), following, retry=retry)
    limit = task.timeout.total_seconds() if task.timeout else None
    hooks: dict[str, Code] = {}
    options: dict[str, Any]
    if isinstance(task, HandlerTask):
        options = {"body": step.handle, "timeout": limit}
    elif isinstance(task, Switch):
        options = {"body": step.close if layout.closes else step.choose, "timeout": limit}
    elif isinstance(task, Sleep):
        options = {"body": step.sleep}
    elif isinstance(task, SignalWait):
        options = {"body": step.receive, "deadline": limit, "waits": [Signal(task.signal)]}
        if task.pre:
            hooks["on_enter"] = step.as_code(step.enter)
    else:
        options = {"body": step.spawn, "deadline": None if isinstance(task, CeleryTask) else limit}
        if isinstance(task, Cancellable):
            # A checkpoint of its own, so that an event which has been published already comes before the spawn.
            hooks["on_enter"] = step.as_code(step.listen)
        if _joins(layout, task):
            hooks["on_exit"] = step.as_code(step.join)
    if isinstance(task, Sleep | SignalWait) and task.finalize:
        hooks["on_exit"] = step.as_code(step.leave)
    if not following:
        hooks["guard"] = step.unless_done
    return StepSpec(
        layout.name,
        step.as_code(options.pop("body")),
        following,
        retry=_retry(compiled.pipeline, task),
        # A Celery task's own queue may have workers that lack the application's handlers.
        queue=None if isinstance(task, CeleryTask) else task.node,
        hooks={kind: Hook(f"{layout.name}.{kind}", code) for kind, code in hooks.items()},
        **options,
    )


def _retry(pipeline: Pipeline, task: StepTask) -> Retry:
    retries = pipeline.retry if task.retry is None else task.retry
    return Retry(retries, task.retry_delay, task.retry_delay_factor, _LONGEST_WAIT, then="fail")


def _missing(catalog: Catalog, sequence: TaskSequence, run: RunRow) -> str | None:
    """During a deploy, a worker without a handler leaves the task to one that has it."""
    layout = sequence.steps.get(run.step)
    task = layout and (layout.closes or layout).task
    if not task or run.phase in (Phase.LEAVE, Phase.COMPENSATE, Phase.PLAN_COMPENSATION):
        return None
    needed = task.finalize if isinstance(run.control.next_move, End) else task.calls
    for call in needed:
        if catalog.handlers.get(call.type) is None:
            return f"A worker does not have the handler {call.type!r}."
    return None


def _redacted(compiled: Compiled, main: TaskSequence) -> frozenset[str]:
    """The inputs that are `secret` or whose default holds a credential, and the fields that a subflow may hide."""
    inputs, flows = compiled.pipeline.inputs, compiled.catalog.engine.registry.flows
    names = {e.name for e in inputs if e.secret or credentials.values_in({"name": e.name, "default": e.default})}
    # A job may reach any allowed Python flow through another pipeline.
    if any(isinstance(task, Subflow) for task in main.all_tasks):
        names.update(*(flows[name].redacted for name in compiled.catalog.handlers.flows if name in flows))
    return frozenset(names)


def _joins(layout: StepLayout, task: StepTask) -> bool:
    """Whether anything is left to do once the children have ended. If not, that takes no message."""
    if isinstance(task, Race | Cancellable):
        return True
    stores = task.output or (isinstance(task, Parallel) and any(member.output for member in task.tasks))
    return bool(stores or task.post or task.finalize or not layout.next or layout.next.takes_result)
