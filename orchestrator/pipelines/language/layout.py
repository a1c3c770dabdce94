"""Lays a pipeline's tree of tasks out as steps.

Tasks are numbered in the order of the text, and a task's step is named like `3:io/print`. A sequence is the steps of
one run: the job's, or a branch's. A switch's tasks stay in its sequence. Each branch has a sequence of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from orchestrator.pipelines import credentials
from orchestrator.pipelines.expressions.syntax import normal, variables_in
from orchestrator.pipelines.language.model import (
    Cancellable,
    CeleryTask,
    Each,
    Fork,
    Parallel,
    Pipeline,
    Race,
    SignalWait,
    StepTask,
    Switch,
)
from orchestrator.pipelines.naming import flow_name
from orchestrator_stores.records import NAME_LENGTH

OUTPUTS, END, UNWIND = "outputs", "end", "unwind"


@dataclass(eq=False)
class StepLayout:
    """One step. Those without a `task` end a sequence, or close the switch at `closes`."""

    name: str
    task: StepTask | None = None
    number: int = 0
    within: StepLayout | None = None  # the nearest switch around it, in its own sequence
    closes: StepLayout | None = None
    next: StepLayout | None = None
    choices: list[StepLayout | None] = field(default_factory=list)  # a switch's first step for each branch with tasks
    branches: list[TaskSequence] = field(default_factory=list)  # what it starts in parallel

    @cached_property
    def title(self) -> str:
        if self.closes:
            return f"end of {self.closes.title}"
        if self.task is None:
            return self.name
        title = credentials.in_label(self.task.label or self.task.type)
        if isinstance(self.task, Cancellable):
            return f"{title} (cancelled by {self.task.event})"
        return title

    @property
    def jumps(self) -> list[str]:
        return [choice.name for choice in self.choices if choice]

    @property
    def takes_result(self) -> bool:
        """Whether it needs the result of the task before it."""
        return self.closes is not None or self.name == END


@dataclass(eq=False)
class TaskSequence:
    """The `source` of a pipeline's `Definition`. One for a `celery_task` has no steps."""

    flow: str
    tasks: Sequence[StepTask]
    steps: dict[str, StepLayout] = field(default_factory=dict)
    finalizer: str | None = None
    celery_task: CeleryTask | None = None

    @property
    def family(self) -> Iterator[TaskSequence]:
        """This sequence and all that it leads to."""
        yield self
        for layout in self.steps.values():
            for sequence in layout.branches:
                yield from sequence.family

    @cached_property
    def all_tasks(self) -> list[StepTask]:
        return [layout.task for sequence in self.family for layout in sequence.steps.values() if layout.task]

    @cached_property
    def signals(self) -> frozenset[str]:
        return frozenset(task.signal for task in self.all_tasks if isinstance(task, SignalWait))

    @cached_property
    def reads(self) -> frozenset[str]:
        """The variables that its expressions name, in NFC. A branch is given only these."""
        return frozenset(normal(name) for name in variables_in(self.tasks))


def lay_out(pipeline_id: str, pipeline: Pipeline) -> TaskSequence:
    """The job's sequence."""
    return _Builder(pipeline_id).job(pipeline)


class _Builder:
    """A list of tasks is laid out after `loose` steps, those whose `next` it is, and leaves loose steps of its own."""

    def __init__(self, pipeline_id: str) -> None:
        self._id = pipeline_id
        self._count = 0

    def job(self, pipeline: Pipeline) -> TaskSequence:
        sequence = TaskSequence(flow_name(self._id), (*pipeline.pre, *pipeline.tasks, *pipeline.post))
        loose = self._add_tasks(sequence, sequence.tasks, [], None)
        unwinds, main = _unwinds(sequence), len(sequence.steps)
        if unwinds or pipeline.finalize:
            # The engine goes from any ending to the finalizer, and the outputs come last of all.
            loose = []
            if unwinds:
                loose.append(_add(sequence, StepLayout(UNWIND), []))
            loose = self._add_tasks(sequence, pipeline.finalize, loose, None)
            sequence.finalizer = list(sequence.steps)[main]
        _add(sequence, StepLayout(OUTPUTS), loose)
        return sequence

    def _branch(self, tasks: Sequence[StepTask]) -> TaskSequence:
        sequence = TaskSequence(flow_name(self._id, self._count + 1), tasks)
        _add(sequence, StepLayout(END), self._add_tasks(sequence, tasks, [], None))
        if _unwinds(sequence):
            sequence.finalizer = _add(sequence, StepLayout(UNWIND), []).name
        return sequence

    def _add_tasks(
        self, sequence: TaskSequence, tasks: Sequence[StepTask], loose: list[StepLayout], within: StepLayout | None
    ) -> list[StepLayout]:
        for task in tasks:
            self._count += 1
            layout = StepLayout(f"{self._count}:{task.type}"[:NAME_LENGTH], task, self._count, within)
            if within and not loose:
                within.choices[-1] = layout
            loose = [_add(sequence, layout, loose)]
            if isinstance(task, Switch):
                loose = self._switch(sequence, layout, task)
            elif isinstance(task, CeleryTask):
                flow = flow_name(self._id, layout.number)
                if flow == sequence.flow:  # a branch that begins with this task has that name
                    flow += ".task"
                layout.branches = [TaskSequence(flow, (), celery_task=task)]
            else:
                layout.branches = [self._branch(branch) for branch in _branches(task)]
        return loose

    def _switch(self, sequence: TaskSequence, layout: StepLayout, task: Switch) -> list[StepLayout]:
        loose = [layout]
        for branch in task.branches:
            layout.choices.append(None)
            loose += self._add_tasks(sequence, branch.tasks, [], layout)
        if any(layout.choices) and (task.output or task.post or task.finalize):
            return [_add(sequence, StepLayout(f"{layout.number}-end", within=layout.within, closes=layout), loose)]
        return loose


def _add(sequence: TaskSequence, layout: StepLayout, loose: list[StepLayout]) -> StepLayout:
    sequence.steps[layout.name] = layout
    for before in loose:
        before.next = layout
    return layout


def _branches(task: StepTask) -> Sequence[Sequence[StepTask]]:
    if isinstance(task, Each):
        return [(task.iteratee,)]
    if isinstance(task, Parallel):
        return [(member,) for member in task.tasks]
    if isinstance(task, Cancellable):
        return [task.tasks]
    return task.branches if isinstance(task, Fork | Race) else ()


def _unwinds(sequence: TaskSequence) -> bool:
    """Whether a failure may leave a switch whose `finalize` is still owed."""
    return any(step.closes and step.closes.task and step.closes.task.finalize for step in sequence.steps.values())
