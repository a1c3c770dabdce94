"""Lays a pipeline's tree of tasks out as steps.

Tasks are numbered in the order of the text, and a task's step is named like `3:io/print`. A *track* is the steps of one
run: the job's, or a branch's. A switch's tasks stay on its track. What runs in parallel gets tracks of its own.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from orchestrator.pipelines import credentials
from orchestrator.pipelines.expressions.syntax import variables_in
from orchestrator.pipelines.language.model import (
    CeleryTask,
    Each,
    Fork,
    Parallel,
    Pipeline,
    SignalWait,
    StepTask,
    Switch,
)
from orchestrator.pipelines.naming import flow_name
from orchestrator_stores.records import NAME_LENGTH

OUTPUTS, END, UNWIND = "outputs", "end", "unwind"


@dataclass(eq=False)
class Place:
    """One step. Those without a `task` end a track, or close the switch at `closes`."""

    name: str
    task: StepTask | None = None
    number: int = 0
    within: Place | None = None  # the nearest switch around it, on its own track
    closes: Place | None = None
    next: Place | None = None
    choices: list[Place | None] = field(default_factory=list)  # a switch's first step for each branch with tasks
    tracks: list[Track] = field(default_factory=list)  # what it starts in parallel

    @cached_property
    def title(self) -> str:
        if self.closes:
            return f"end of {self.closes.title}"
        return credentials.in_label(self.task.label or self.task.type) if self.task else self.name

    @property
    def jumps(self) -> list[str]:
        return [choice.name for choice in self.choices if choice]

    @property
    def takes_result(self) -> bool:
        """Whether it needs the result of the task before it."""
        return self.closes is not None or self.name == END


@dataclass(eq=False)
class Track:
    """The `source` of a pipeline's `Definition`. A track for a Celery task has no places."""

    flow: str
    tasks: Sequence[StepTask]
    places: dict[str, Place] = field(default_factory=dict)
    finalizer: Place | None = None

    @property
    def family(self) -> Iterator[Track]:
        """This track and all that it leads to."""
        yield self
        for place in self.places.values():
            for track in place.tracks:
                yield from track.family

    @cached_property
    def _all_tasks(self) -> list[StepTask]:
        return [place.task for track in self.family for place in track.places.values() if place.task]

    @cached_property
    def queues(self) -> list[str]:
        return sorted({task.node for task in self._all_tasks if task.node})

    @cached_property
    def signals(self) -> frozenset[str]:
        return frozenset(task.signal for task in self._all_tasks if isinstance(task, SignalWait))

    @cached_property
    def reads(self) -> frozenset[str]:
        """The variables that its expressions name, in NFC. A branch is given only these."""
        return frozenset(unicodedata.normalize("NFC", name) for name in variables_in(self.tasks))


def lay_out(pipeline_id: str, pipeline: Pipeline) -> Track:
    """The job's track."""
    return _Layout(pipeline_id).job(pipeline)


class _Layout:
    """A list of tasks is laid out after `loose` steps, those whose `next` it is, and leaves loose steps of its own."""

    def __init__(self, pipeline_id: str) -> None:
        self._id = pipeline_id
        self._count = 0

    def job(self, pipeline: Pipeline) -> Track:
        track = Track(flow_name(self._id), (*pipeline.pre, *pipeline.tasks, *pipeline.post))
        loose = self._sequence(track, track.tasks, [], None)
        unwinds, main = _unwinds(track), len(track.places)
        if unwinds or pipeline.finalize:
            # The engine goes from any ending to the finalizer, and the outputs come last of all.
            loose = [_add(track, Place(UNWIND), [])] if unwinds else []
            loose = self._sequence(track, pipeline.finalize, loose, None)
            track.finalizer = list(track.places.values())[main]
        _add(track, Place(OUTPUTS), loose)
        return track

    def _branch(self, tasks: Sequence[StepTask]) -> Track:
        track = Track(flow_name(self._id, self._count + 1), tasks)
        _add(track, Place(END), self._sequence(track, tasks, [], None))
        if _unwinds(track):
            track.finalizer = _add(track, Place(UNWIND), [])
        return track

    def _sequence(
        self, track: Track, tasks: Sequence[StepTask], loose: list[Place], within: Place | None
    ) -> list[Place]:
        for task in tasks:
            self._count += 1
            place = _add(track, Place(f"{self._count}:{task.type}"[:NAME_LENGTH], task, self._count, within), loose)
            if within and not loose:
                within.choices[-1] = place
            loose = self._switch(track, place, task) if isinstance(task, Switch) else [place]
            if isinstance(task, CeleryTask):
                place.tracks = [Track(flow_name(self._id, place.number), ())]
            else:
                place.tracks = [self._branch(branch) for branch in _branches(task)]
        return loose

    def _switch(self, track: Track, place: Place, task: Switch) -> list[Place]:
        loose = [place]
        for branch in task.branches:
            place.choices.append(None)
            loose += self._sequence(track, branch.tasks, [], place)
        if any(place.choices) and (task.output or task.post or task.finalize):
            return [_add(track, Place(f"{place.number}-end", within=place.within, closes=place), loose)]
        return loose


def _add(track: Track, place: Place, loose: list[Place]) -> Place:
    track.places[place.name] = place
    for before in loose:
        before.next = place
    return place


def _branches(task: StepTask) -> Sequence[Sequence[StepTask]]:
    if isinstance(task, Each):
        return [(task.iteratee,)]
    if isinstance(task, Parallel):
        return [(member,) for member in task.tasks]
    return task.branches if isinstance(task, Fork) else ()


def _unwinds(track: Track) -> bool:
    """Whether a failure may leave a switch whose `finalize` is still owed."""
    return any(place.closes and place.closes.task and place.closes.task.finalize for place in track.places.values())
