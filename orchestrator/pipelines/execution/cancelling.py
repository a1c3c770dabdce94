"""The engine's handlers for the events that `cancellable` tasks name.

The run that has such a task spawns the tasks inside it as one branch. It is then idle, so it hears the event at once,
and leaving the step cancels the branch.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from orchestrator.authoring.definition import StepSpec
from orchestrator.authoring.options import Event, Retry
from orchestrator.authoring.results import StepResult
from orchestrator.pipelines.execution.compiled import Compiled
from orchestrator.pipelines.execution.job import Job
from orchestrator.pipelines.execution.steps import Step
from orchestrator.pipelines.language.layout import TaskSequence
from orchestrator.pipelines.language.model import Cancellable
from orchestrator.runtime.current import active_step
from orchestrator.worker.context import StepContext


def event_handlers(compiled: Compiled, sequence: TaskSequence) -> dict[str, StepSpec]:
    """One for each event's name, called after the first task that has it."""
    by_event: dict[str, dict[str, Cancellable]] = {}
    for name, layout in sequence.steps.items():
        if isinstance(layout.task, Cancellable):
            by_event.setdefault(layout.task.event, {})[name] = layout.task
    handlers = {}
    for event, tasks in by_event.items():
        name, first = next(iter(tasks.items()))
        handlers[event] = StepSpec(
            name,
            partial(_hear, compiled, sequence, tasks),
            retry=Retry(compiled.pipeline.retry, then="fail"),
            waits=[Event(event, key=None if first.key is None else partial(_key, tasks))],
        )
    return handlers


def _key(tasks: Mapping[str, Cancellable], job: Job) -> str | None:
    return job.event_key if job.cancellable in tasks else None


def _hear(
    compiled: Compiled, sequence: TaskSequence, tasks: Mapping[str, Cancellable], job: Job, ctx: StepContext
) -> StepResult | None:
    run, task = active_step().run, tasks.get(job.cancellable)
    if task is None:
        return None
    step = Step(compiled, sequence, sequence.steps[job.cancellable])
    if run.step == job.cancellable and run.control.next_move is None:
        return step.interrupt(job, ctx)
    # The event came as the task was ending. A run gets a keyed one only once, so no later task could obey it.
    if task.key is not None and task.then == "cancel":
        return ctx.cancel(step.cancel_reason)
    return None
