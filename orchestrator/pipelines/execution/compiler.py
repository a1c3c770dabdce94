"""Turns one version of a pipeline into the engine's definitions: one for its jobs, and one for each branch."""

from __future__ import annotations

from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator.authoring.definition import Code, Definition, Hook, StepSpec
from orchestrator.authoring.options import Retry, Signal
from orchestrator.pipelines import credentials
from orchestrator.pipelines.execution import spawning
from orchestrator.pipelines.execution.job import JobCodec
from orchestrator.pipelines.execution.printing import with_printed_text
from orchestrator.pipelines.execution.steps import Step
from orchestrator.pipelines.language.layout import END, OUTPUTS, UNWIND, Place, Track, lay_out
from orchestrator.pipelines.language.model import (
    CeleryTask,
    HandlerTask,
    Parallel,
    Pipeline,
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

if TYPE_CHECKING:
    from orchestrator.pipelines.catalog import Pipelines

_LONGEST_WAIT = timedelta(days=365)


class Compiled:
    """`definitions` are by flow name, and `job` is the first of them. `data` is what `pipeline` was made from."""

    def __init__(self, catalog: Pipelines, pipeline_id: str, version: int, pipeline: Pipeline, data: Any) -> None:
        self.catalog, self.version, self.pipeline = catalog, version, pipeline
        self.credentials = credentials.values_in(data)
        self._why_not_start = partial(catalog.why_not_start, pipeline_id)
        self.definitions: dict[str, Definition] = {}
        main = lay_out(pipeline_id, pipeline)
        places = [place for track in main.family for place in track.places.values()]
        self._redacted = self._redacted_in_subflows(places) | self._secret_inputs()
        for track in main.family:
            if track.places:
                self.definitions[track.flow] = self._definition(track)
        for place in places:
            if isinstance(place.task, CeleryTask):
                self.definitions[place.tracks[0].flow] = self._call(place.tracks[0], place.task)
        self.job = self.definitions[main.flow]

    def _definition(self, track: Track) -> Definition:
        return Definition(
            track.flow,
            self.version,
            {name: self._spec(track, place) for name, place in track.places.items()},
            next(iter(track.places)),
            JobCodec(self.catalog.engine),
            finalizer=track.finalizer.name if track.finalizer else None,
            missing=partial(self._missing, track),
            relay=partial(spawning.relay, self, track),
            why_not_start=self._why_not_start,
            redacted=self._redacted,
            source=track,
        )

    def _call(self, track: Track, task: CeleryTask) -> Definition:
        """The engine's own flow for a Celery task, with the pipeline's retries."""
        plain = self.catalog.engine.registry.built_in[TASK_FLOW]
        steps = {name: replace(spec, retry=self._retry(task)) for name, spec in plain.steps.items()}
        return replace(plain, name=track.flow, version=self.version, steps=steps, why_not_start=self._why_not_start)

    def _spec(self, track: Track, place: Place) -> StepSpec:
        step, task = Step(self, track, place), (place.closes or place).task
        following = place.next.name if place.next else None
        if task is None:
            body = {OUTPUTS: step.outputs, END: step.end, UNWIND: step.unwind}[place.name]
            # The run has already failed when it unwinds, and the job's own `finalize` is still to come.
            retry = Retry(self.pipeline.retry, then="skip" if place.name == UNWIND else "fail")
            return StepSpec(place.name, with_printed_text(body), following, retry=retry)
        limit = task.timeout.total_seconds() if task.timeout else None
        hooks: dict[str, Code | None] = {}
        options: dict[str, Any]
        if isinstance(task, HandlerTask):
            options = {"body": step.handle, "timeout": limit}
        elif isinstance(task, Switch):
            options = {"body": step.close if place.closes else step.choose, "timeout": limit}
        elif isinstance(task, Sleep):
            options, hooks = {"body": step.sleep}, {"on_exit": step.leave if task.finalize else None}
        elif isinstance(task, SignalWait):
            options = {"body": step.receive, "deadline": limit, "waits": [Signal(task.signal)]}
            hooks = {"on_enter": step.enter if task.pre else None, "on_exit": step.leave if task.finalize else None}
        else:
            options = {"body": step.spawn, "deadline": None if isinstance(task, CeleryTask) else limit}
            hooks = {"on_exit": step.join if _joins(place, task) else None}
        options["body"] = with_printed_text(options["body"])
        hooks = {kind: with_printed_text(code) for kind, code in hooks.items() if code}
        hooks["guard"] = None if following else step.unless_done
        return StepSpec(
            place.name,
            next=following,
            retry=self._retry(task),
            # A Celery task's own queue may have workers that lack the application's handlers.
            queue=None if isinstance(task, CeleryTask) else task.node,
            hooks={kind: Hook(f"{place.name}.{kind}", code) for kind, code in hooks.items() if code},
            **options,
        )

    def _retry(self, task: StepTask) -> Retry:
        retries = self.pipeline.retry if task.retry is None else task.retry
        return Retry(retries, task.retry_delay, task.retry_delay_factor, _LONGEST_WAIT, then="fail")

    def _missing(self, track: Track, run: RunRow) -> str | None:
        """During a deploy, a worker without a handler leaves the task to one that has it."""
        place = track.places.get(run.step)
        task = place and (place.closes or place).task
        if not task or run.phase in (Phase.LEAVE, Phase.COMPENSATE, Phase.PLAN_COMPENSATION):
            return None
        own = [task] if isinstance(task, HandlerTask) else []
        ends = isinstance(run.control.next_move, End)
        for each in task.finalize if ends else (*own, *task.pre, *task.post, *task.finalize):
            if self.catalog.handlers.get(each.type) is None:
                return f"A worker does not have the handler {each.type!r}."
        return None

    def _secret_inputs(self) -> set[str]:
        """The inputs that are marked `secret`, and those whose default holds a credential."""
        return {
            entry.name
            for entry in self.pipeline.inputs
            if entry.secret or credentials.values_in({"name": entry.name, "default": entry.default})
        }

    def _redacted_in_subflows(self, places: list[Place]) -> frozenset[str]:
        """What a Python flow keeps from people's eyes stays hidden in any job that may reach it, however indirectly."""
        if not any(isinstance(place.task, Subflow) for place in places):
            return frozenset()
        flows = self.catalog.engine.registry.flows
        allowed = [flows[name] for name in self.catalog.handlers.flows if name in flows]
        return frozenset(field for flow in allowed for field in flow.redacted)


def _joins(place: Place, task: StepTask) -> bool:
    """Whether anything is left to do once the children have ended. If not, that takes no message."""
    stores = task.output or (isinstance(task, Parallel) and any(member.output for member in task.tasks))
    return bool(stores or task.post or task.finalize or not place.next or place.next.takes_result)
