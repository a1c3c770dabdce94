"""The children of tasks with branches, of `subflow` and of `celery/task`, and what comes back from them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from orchestrator.authoring.definition import NewRun
from orchestrator.authoring.results import LargeResults
from orchestrator.client import starting
from orchestrator.errors import InvalidInput, InvalidTransition, StaleSignal, UnknownFlow
from orchestrator.pipelines.errors import TaskRefused
from orchestrator.pipelines.execution.attempt import Attempt
from orchestrator.pipelines.execution.compiled import Compiled
from orchestrator.pipelines.execution.job import Job
from orchestrator.pipelines.expressions.evaluation import Scope
from orchestrator.pipelines.expressions.syntax import normal
from orchestrator.pipelines.language.layout import StepLayout, TaskSequence
from orchestrator.pipelines.language.model import Cancellable, CeleryTask, Each, Parallel, Race, StepTask, Subflow
from orchestrator.pipelines.values import shown, weigh
from orchestrator.runtime.current import active_step
from orchestrator.runtime.outages import retry_during_outage
from orchestrator.worker.children import seed_of
from orchestrator.worker.context import StepContext
from orchestrator_stores.records import RunRow
from orchestrator_stores.reports import jobs

MAX_DEPTH = 20
_STATES_PER_SPAWN = 8


def children(compiled: Compiled, layout: StepLayout, job: Job, scope: Scope) -> list[NewRun]:
    task = layout.task
    if isinstance(task, Subflow):
        return [_subflow(compiled, task, job, scope)]
    if isinstance(task, CeleryTask):
        return [_celery_task(compiled, layout.branches[0], task, scope)]
    settings = compiled.catalog.engine.settings
    bindings = task.bindings(scope) if isinstance(task, Each) else [{}]
    count = len(bindings) * len(layout.branches)
    if count > settings.max_children:
        raise TaskRefused(
            f"It has {count:,} branches, and the limit is {settings.max_children:,} (max_children). Use batches."
        )
    runs, room = [], _STATES_PER_SPAWN * settings.max_state_bytes
    for sequence in layout.branches:
        definition = compiled.definitions[sequence.flow]
        shared = {name: value for name, value in job.names.items() if normal(name) in sequence.reads}
        for own in bindings:
            state = definition.codec.dump(Job(shared | own, depth=job.depth))
            runs.append(NewRun(definition, state, active_step().run.options.overrides.queue))
            room -= len(state)
            if room < 0:
                raise TaskRefused(
                    "Each branch gets a copy of the variables that it names, and together they are over the limit of "
                    f"{_STATES_PER_SPAWN} times max_state_bytes. Put what a branch needs in its item."
                )
    return runs


def _subflow(compiled: Compiled, task: Subflow, job: Job, scope: Scope) -> NewRun:
    catalog, (target, inputs) = compiled.catalog, task.target(scope)
    engine = catalog.engine
    if job.depth >= MAX_DEPTH:
        raise TaskRefused(f"Subflows are nested past the limit of {MAX_DEPTH}. Does {shown(target)} call itself?")
    try:
        if target in catalog.handlers.flows:
            return starting.new_run_for(engine, target, inputs)
        return retry_during_outage(lambda: catalog.seed(target, inputs, depth=job.depth + 1))
    except (InvalidInput, InvalidTransition, UnknownFlow) as error:
        if target in engine.registry.flows and target not in catalog.handlers.flows and type(error) is UnknownFlow:
            raise TaskRefused(
                f"The Python flow {shown(target)} is off until the application calls "
                "flows.handlers.enable_flows(allow=[...])."
            ) from None
        raise TaskRefused(f"Cannot start {shown(target)}. {error}") from None


def _celery_task(compiled: Compiled, sequence: TaskSequence, task: CeleryTask, scope: Scope) -> NewRun:
    engine = compiled.catalog.engine
    # The allow list may have shrunk since the pipeline was saved.
    compiled.catalog.handlers.check_celery_task(task.task)
    args, kwargs = task.arguments(scope)
    given = {"queue": task.node, "time_limit": task.timeout and task.timeout.total_seconds()}
    options = {name: value for name, value in given.items() if value}
    new = seed_of(engine, engine.app.signature(task.task, args, kwargs, **options), sequence.flow)
    return replace(new, definition=replace(compiled.definitions[sequence.flow], first=new.definition.first))


def gather(task: StepTask, ctx: StepContext, attempt: Attempt) -> Any:
    """The task's result, once all of its children, or a race's winners, have finished."""
    if task.type == "each":
        return None
    results = ctx.results
    if isinstance(results, LargeResults):
        raise TaskRefused("The results cannot be saved: they are larger than max_state_bytes. Use 'each', not 'map'.")
    try:
        weigh(results, attempt.scope.limits)
    except ValueError as error:
        raise TaskRefused(f"The results cannot be saved: {error}.") from None
    if isinstance(task, Parallel):
        for member, result in zip(task.tasks, results, strict=True):
            attempt.store(member, result)
    if isinstance(task, Cancellable):
        return {"cancelled": False, "result": results[0], "payload": None}
    if isinstance(task, Race) and task.winners is None:
        return results[0]
    return results[0] if isinstance(task, Subflow | CeleryTask) else results


def relay(compiled: Compiled, sequence: TaskSequence, run: RunRow, name: str) -> str | None:
    """The branch that takes a signal which was sent to its job."""
    if name not in sequence.signals:
        return None
    flows = [each.flow for layout in sequence.steps.values() for each in layout.branches if name in each.signals]
    visit = run.related.child_group.visit if run.related.child_group else 0
    with compiled.catalog.engine.database.connect() as connection:
        found = jobs.branches(connection, run.id, visit, flows, limit=2)
    if not found:
        raise StaleSignal(f"A branch of run {run.id} takes {name!r}, and none that does is under way.")
    if len(found) > 1:
        raise InvalidInput(
            f"Several branches of run {run.id} take {name!r}. Send it to one of them: "
            f"`orchestrator list --parent {run.id}` shows their ids."
        )
    return found[0]
