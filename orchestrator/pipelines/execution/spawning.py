"""The children of `each`, `map`, `parallel`, `fork`, `subflow` and `celery/task`, and what comes back from them."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from orchestrator.authoring.definition import NewRun
from orchestrator.authoring.results import LargeResults
from orchestrator.client import starting
from orchestrator.errors import InvalidInput, InvalidTransition, StaleSignal, UnknownFlow
from orchestrator.pipelines.errors import TaskRefused
from orchestrator.pipelines.execution.attempt import Attempt
from orchestrator.pipelines.execution.job import Job
from orchestrator.pipelines.expressions.evaluation import Scope
from orchestrator.pipelines.language.layout import Place, Track
from orchestrator.pipelines.language.model import CeleryTask, Each, Parallel, StepTask, Subflow
from orchestrator.pipelines.values import shown, weigh
from orchestrator.runtime.current import active_step
from orchestrator.runtime.outages import retry_during_outage
from orchestrator.worker.children import seed_of
from orchestrator.worker.context import StepContext
from orchestrator_stores.records import RunRow
from orchestrator_stores.reports import jobs

if TYPE_CHECKING:
    from orchestrator.pipelines.execution.compiler import Compiled

MAX_DEPTH = 20
_STATES_PER_SPAWN = 8


def children(compiled: Compiled, place: Place, job: Job, scope: Scope, ctx: StepContext) -> list[NewRun]:
    task = place.task
    if isinstance(task, Subflow):
        return [_subflow(compiled, task, job, scope)]
    if isinstance(task, CeleryTask):
        return [_celery_task(compiled, place.tracks[0], task, scope)]
    settings = compiled.catalog.engine.settings
    bindings = task.bindings(scope) if isinstance(task, Each) else [{}]
    if (count := len(bindings) * len(place.tracks)) > settings.max_children:
        raise TaskRefused(
            f"It has {count:,} branches, and the limit is {settings.max_children:,} (max_children). Use batches."
        )
    seeds, room = [], _STATES_PER_SPAWN * settings.max_state_bytes
    for seed in _branches(compiled, place, job, bindings, active_step().run.options.overrides.queue):
        seeds.append(seed)
        if (room := room - len(seed.state)) < 0:
            raise TaskRefused(
                "Each branch gets a copy of the variables that it names, and together they are over the limit of "
                f"{_STATES_PER_SPAWN} times max_state_bytes. Put what a branch needs in its item."
            )
    return seeds


def _branches(
    compiled: Compiled, place: Place, job: Job, bindings: list[dict[str, Any]], queue: str | None
) -> Iterator[NewRun]:
    spelt = [(unicodedata.normalize("NFC", name), name, value) for name, value in job.names.items()]
    for track in place.tracks:
        definition = compiled.definitions[track.flow]
        shared = {name: value for normal, name, value in spelt if normal in track.reads}
        for own in bindings:
            yield NewRun(definition, definition.codec.dump(Job(shared | own, depth=job.depth)), queue)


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


def _celery_task(compiled: Compiled, track: Track, task: CeleryTask, scope: Scope) -> NewRun:
    engine = compiled.catalog.engine
    # The allow list may have shrunk since the pipeline was saved.
    compiled.catalog.handlers.check_celery_task(task.task)
    args, kwargs = task.arguments(scope)
    given = {"queue": task.node, "time_limit": task.timeout and task.timeout.total_seconds()}
    options = {name: value for name, value in given.items() if value}
    seed = seed_of(engine, engine.app.signature(task.task, args, kwargs, **options), track.flow)
    return replace(seed, definition=replace(compiled.definitions[track.flow], first=seed.definition.first))


def gather(task: StepTask, ctx: StepContext, attempt: Attempt) -> Any:
    """The task's result, once all of its children have finished."""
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
    return results[0] if isinstance(task, Subflow | CeleryTask) else results


def relay(compiled: Compiled, track: Track, run: RunRow, name: str) -> str | None:
    """The branch that takes a signal which was sent to its job."""
    if name not in track.signals:
        return None
    flows = [each.flow for place in track.places.values() for each in place.tracks if name in each.signals]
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
