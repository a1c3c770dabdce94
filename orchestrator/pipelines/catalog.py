"""`flows.pipelines`: saves pipelines, starts their jobs, and finds their definitions for the engine."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property, lru_cache
from typing import Any

import sqlalchemy as sa

from orchestrator import validation
from orchestrator.authoring.definition import Definition, NewRun
from orchestrator.authoring.timetables import Schedule
from orchestrator.client import reading, starting
from orchestrator.client.debouncing import Debouncing
from orchestrator.client.targets import RunTarget
from orchestrator.client.views import snapshot
from orchestrator.durations import Duration
from orchestrator.errors import InvalidInput, InvalidTransition, UnknownFlow, nearest
from orchestrator.pipelines import naming, reruns, triggers
from orchestrator.pipelines.errors import Findings, InvalidPipeline
from orchestrator.pipelines.execution.compiled import Compiled
from orchestrator.pipelines.execution.compiler import compile_pipeline
from orchestrator.pipelines.execution.job import Job, JobCodec
from orchestrator.pipelines.execution.joblog import JobLog
from orchestrator.pipelines.expressions.evaluation import Scope
from orchestrator.pipelines.handlers.registry import Handlers
from orchestrator.pipelines.language.model import Input, Pipeline, Subflow
from orchestrator.pipelines.language.reading import Document
from orchestrator.pipelines.limits import Limits
from orchestrator.pipelines.saved import SavedPipeline, SavedVersion, check_unchanged, saved_pipeline
from orchestrator.pipelines.validation import as_stored, check_pipeline, parse_pipeline, pipeline_of, read_pipeline
from orchestrator.runtime.engine import Engine, log
from orchestrator.snapshots import Run
from orchestrator.validation import whole
from orchestrator_stores import pipelines as store
from orchestrator_stores import schedules
from orchestrator_stores.db.database import Database
from orchestrator_stores.pipelines import PipelineRow, VersionRow
from orchestrator_stores.reports import jobs

_KEPT_VERSIONS = 256


class Pipelines:
    """The pipelines in an Orchestrator's database.

    >>> flows.pipelines.save("greet", "tasks: [{type: io/print, text: 'Hello ${name}'}]")
    >>> run = flows.pipelines.start("greet", {"name": "world"})
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.handlers = Handlers()
        # By database too, since a harness swaps it for one whose version 1 is another pipeline.
        self._cached = lru_cache(_KEPT_VERSIONS)(self._compile)
        if not any(isinstance(observer, JobLog) for observer in engine.observers):
            engine.observers.append(JobLog())

    @cached_property
    def limits(self) -> Limits:
        settings = self.engine.settings
        return Limits(settings.max_pipeline_bytes, settings.max_depth, settings.max_state_bytes)

    def validate(self, text: str | bytes) -> Pipeline:
        """Check a pipeline against this application's handlers, or raise `InvalidPipeline`. It needs no database."""
        return parse_pipeline(text, self.handlers, limits=self.limits)

    def check(self, text: str | bytes) -> Findings:
        """A pipeline's `faults`, which stop a save, and its `warnings`, which do not. It needs no database."""
        return check_pipeline(text, self.handlers, self.limits)

    def save(
        self,
        id: str,
        text: str | bytes | None = None,
        *,
        name: str | None = None,
        description: str | None = None,
        active: bool | None = None,
        cron: str | None = None,
        every: str | timedelta | None = None,
        at: str | datetime | None = None,
        manual: bool = False,
        timezone: str | None = None,
        by: str | None = None,
        expect_version: int | None = None,
        expect_revision: str | None = None,
    ) -> SavedPipeline:
        """Save `text` as the pipeline's next version. Jobs keep the version that they started with.

        What is left out stays as it was, the text included. `manual=True` removes the schedule. An inactive pipeline
        starts no jobs. Raises `InvalidPipeline` with every fault, or `InvalidInput`; and `PipelineChanged` unless the
        latest version is `expect_version`, where 0 is a new pipeline, and the `revision` is `expect_revision`.

        >>> flows.pipelines.save("report", text, cron="0 9 * * MON-FRI", timezone="Asia/Seoul")
        """
        id, changes = naming.checked_id(id), _settings(name, description, active, timezone)
        changes |= _trigger({"cron": cron, "every": every, "at": at, "manual": "" if manual else None})
        if not isinstance(text, str | bytes | None):
            raise InvalidInput(f"A pipeline is saved from its YAML as text or bytes, not {type(text).__name__}.")
        document = None if text is None else read_pipeline(text, self.handlers, self.limits)
        pipeline = pipeline_of(document, self.handlers) if document else None
        if pipeline is None and expect_revision is None:
            self._row(id)
        now = self.engine.database.now()
        with self.engine.database.transaction() as connection:
            old = store.lock(connection, id, now)
            check_unchanged(connection, old, expect_version, expect_revision)
            if not (document or old.version):
                raise UnknownFlow(f"There is no pipeline {id!r}. Save it first.")
            version = store.last_version(connection, id) + 1 if document else old.version
            row = replace(old, **changes, updated_at=now, version=version)
            # Turning a pipeline off must work even if its text or its trigger cannot be read here.
            if row.trigger_kind != "manual" and (document or changes != {"active": False}):
                pipeline = pipeline or self._parse_stored(_stored_data(connection, id, version))
                self._reschedule(connection, old, row, pipeline, now)
            store.update(connection, row)
            if document:
                values = as_stored(document, self.handlers)
                store.add_version(
                    connection, VersionRow(id, row.version, document.text, values, validation.actor(by), now)
                )
            return saved_pipeline(row, store.read_version(connection, id, row.version))

    def set_active(self, id: str, active: bool, *, expect_revision: str | None = None) -> SavedPipeline:
        """Turn a pipeline on or off. Its text and its other settings stay as they are."""
        return self.save(id, active=active, expect_revision=expect_revision)

    def delete(self, id: str, *, expect_revision: str | None = None) -> None:
        """Remove a pipeline and its schedule. Its ended jobs can still be read.

        Raises `InvalidTransition` with the reason that `why_not_delete` gives.
        """
        id = naming.checked_id(id)
        if reason := self.why_not_delete(id):
            raise InvalidTransition(reason)
        now = self.engine.database.now()
        with self.engine.database.transaction() as connection:
            check_unchanged(connection, store.lock(connection, id, now), None, expect_revision)
            store.delete(connection, id)
            schedules.forget(connection, naming.flow_name(id))

    def why_not_delete(self, id: str) -> str | None:
        """What still needs the pipeline, if anything: its live jobs, or active pipelines that name it as a subflow."""
        id = self._row(id).id
        with self.engine.database.connect() as connection:
            live, rows = jobs.live_count(connection, id), store.read_all(connection)
        if live:
            count = "1 live job" if live == 1 else f"{live:,} live jobs"
            return f"The pipeline {id!r} has {count}. Turn it off, and cancel its jobs or let them end."
        callers = [repr(row.id) for row in rows if row.active and row.id != id and id in self._subflows_of(row)]
        if callers:
            return f"The pipeline {id!r} is a subflow of {', '.join(callers)}. Remove it there first."
        return None

    def why_not_start(self, id: str) -> str | None:
        """Why the pipeline starts and restarts no jobs, if it is inactive or deleted."""
        with self.engine.database.connect() as connection:
            row = store.read(connection, naming.checked_id(id))
        if row is None:
            return f"The pipeline {id!r} has been deleted, so it starts no jobs. Save it again first."
        return None if row.active else _inactive(row)

    def next_time(self, id: str) -> datetime | None:
        """When its schedule is next due. None if it is manual or inactive, or if its one time has passed."""
        row = self._row(id)
        if not row.active or row.trigger_kind == "manual":
            return None
        with self.engine.database.connect() as connection:
            progress = schedules.read_all(connection).get(naming.flow_name(row.id))
        since = progress.handled_until if progress else self.engine.database.now()
        return next((schedule.times.after(since) for schedule in self.schedules([row])), None)

    def get(self, id: str, version: int | None = None) -> SavedPipeline:
        """A pipeline with the text of this version, by default the latest. Raises `UnknownFlow`."""
        row = self._row(id)
        with self.engine.database.connect() as connection:
            return saved_pipeline(row, store.read_version(connection, row.id, _number(row, version)))

    def list(self) -> Sequence[SavedPipeline]:
        """Every pipeline, by id, without its text."""
        with self.engine.database.connect() as connection:
            return [saved_pipeline(row) for row in store.read_all(connection)]

    def versions(self, id: str, limit: int | None = 100) -> Sequence[SavedVersion]:
        """Who saved each version and when, newest first."""
        row = self._row(id)
        with self.engine.database.connect() as connection:
            return [SavedVersion(**found._asdict()) for found in store.read_versions(connection, row.id, limit)]

    def start(
        self,
        id: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        hero: Any = None,
        key: Any = None,
        on_duplicate: str = "reject",
        dedupe: Any = None,
        debounce: Duration | None = None,
        max_wait: Duration | None = None,
        session: Any = None,
        context: Mapping[str, Any] | None = None,
        delay: Duration | datetime | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fair_key: Any = None,
    ) -> Run:
        """Start a job of the latest version. The options are those of `flows.start`.

        Raises `InvalidInput` naming each wrong input, and `InvalidTransition` for an inactive pipeline.
        """
        where = starting.Placement(context, delay, queue, priority, fair_key)
        new, debouncing = self.seed(id, inputs), Debouncing.of(debounce, max_wait)
        return snapshot(starting.start(self.engine, new, where, hero, key, on_duplicate, session, dedupe, debouncing))

    def rerun(
        self, job_id: str, *, expect_revision: str | None = None, by: str | None = None, seen: RunTarget | None = None
    ) -> Run:
        """Start a job of the latest version with an ended job's inputs, hero, key and context.

        With `seen`, it is refused if someone has acted on the job since the caller looked at it.
        """
        old = reading.load(self.engine, job_id)
        if not naming.is_job(old.flow):
            raise InvalidInput(f"Run {old.id} is not a pipeline's job. Restart it instead.")
        if not old.status.ended:
            raise InvalidTransition(f"Cannot run job {old.id} again: it is {old.status}. Cancel it first.")
        id = naming.id_in(old.flow)
        if reason := self.why_not_start(id):
            raise InvalidTransition(reason)
        row = self._row(id)
        with self.engine.database.connect() as connection:
            check_unchanged(connection, row, None, expect_revision)
        new = self._new_job(row, JobCodec(self.engine).load(old.state or "", old.version).inputs, 0)
        return snapshot(reruns.rerun(self.engine, old, new, validation.actor(by), seen))

    def seed(self, id: str, inputs: Mapping[str, Any] | None = None, *, depth: int = 0) -> NewRun:
        """A job that has not started, for `ctx.spawn`, `flows.start_many` or `flows.astart`.

        >>> return ctx.spawn([flows.pipelines.seed("invoice", {"order": id}) for id in self.orders])
        """
        return self._new_job(self._row(id), inputs, depth)

    def _new_job(self, row: PipelineRow, inputs: Mapping[str, Any] | None, depth: int) -> NewRun:
        if not row.active:
            raise InvalidTransition(_inactive(row))
        compiled = self._version(row, None)
        job = Job(self._bind(compiled.pipeline, {} if inputs is None else inputs), depth=depth)
        return NewRun(compiled.job, compiled.job.codec.dump(job))

    def inputs(self, id: str) -> Sequence[Input]:
        """The inputs that the latest version declares, in order. Raises `UnknownFlow`."""
        return self._version(self._row(id), None).pipeline.inputs

    def definition(self, id: str, version: int | None = None) -> Definition:
        """What the engine makes of a version's jobs, for drawing."""
        return self._version(self._row(id), version).job

    def find(self, flow: str, version: int) -> Definition | None:
        """The definition for a run, job or branch. A version is parsed once in each process."""
        try:
            return self._cached(self.engine.database, naming.id_in(flow), version).definitions.get(flow)
        except UnknownFlow:
            return None
        except InvalidPipeline as error:  # saved by a later release, whose workers will take its runs
            log.warning("Cannot read version %d of %s: %s", version, flow, error.faults[0].message)
            return None

    def schedules(self, rows: Iterable[PipelineRow]) -> Iterator[Schedule]:
        """The schedules of these active pipelines with a trigger."""
        for row in rows:
            try:
                yield self._schedule(row)
            except InvalidInput as error:  # such as a time zone that this machine lacks
                log.warning("The pipeline %r will not start by itself. %s", row.id, error)

    def _subflows_of(self, row: PipelineRow) -> set[str]:
        definition = self.find(naming.flow_name(row.id), row.version)
        if definition is None:
            return set()
        return {task.pipeline_id for task in definition.source.all_tasks if isinstance(task, Subflow)}

    def _schedule(self, row: PipelineRow) -> Schedule:
        times = triggers.timetable_of(row, self.engine.timezone)
        return Schedule(naming.flow_name(row.id), lambda due: self.seed(row.id), times)

    def _bind(self, pipeline: Pipeline, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
            raise InvalidInput("A job's inputs are a dict of values by name.")
        return pipeline.bind(inputs, Scope({}, self.engine.database.estimate(), self.limits))

    def _row(self, id: str) -> PipelineRow:
        id = naming.checked_id(id)
        with self.engine.database.connect() as connection:
            if row := store.read(connection, id):
                return row
            hint = nearest(id, [other.id for other in store.read_all(connection)])
        raise UnknownFlow(f"There is no pipeline {id!r}.{hint or ' Save it first.'}")

    def _version(self, row: PipelineRow, version: int | None) -> Compiled:
        return self._cached(self.engine.database, row.id, _number(row, version))

    def _compile(self, database: Database, id: str, version: int) -> Compiled:
        with database.connect() as connection:
            data = _stored_data(connection, id, version)
        return compile_pipeline(self, id, version, self._parse_stored(data), data)

    def _parse_stored(self, data: Any) -> Pipeline:
        return pipeline_of(Document(data), self.handlers, stored=True)

    def _reschedule(
        self, connection: sa.Connection, old: PipelineRow, row: PipelineRow, pipeline: Pipeline, now: datetime
    ) -> None:
        """Check the trigger. A new, changed or reactivated one counts from now, so it makes up for no missed time."""
        schedule = self._schedule(row)
        try:
            self._bind(pipeline, {})
        except InvalidInput as error:
            raise InvalidInput(f"A schedule sends no inputs, so each required one needs a default. {error}") from None
        same = all(getattr(old, key) == getattr(row, key) for key in ("trigger_kind", "trigger_when", "timezone"))
        if not same and schedule.times.after(now) is None:
            raise InvalidInput(f"The schedule would never start a job: {row.trigger_when} has passed.")
        if not same or row.active != old.active:
            schedules.count_from(connection, schedules.ScheduleRow(schedule.name, schedule.spec, now))


def _stored_data(connection: sa.Connection, id: str, version: int) -> Any:
    stored = store.read_version(connection, id, version)
    if stored is None:
        raise UnknownFlow(f"The pipeline {id!r} has no version {version}.")
    return json.loads(stored.document)


def _inactive(row: PipelineRow) -> str:
    return f"The pipeline {row.id!r} is not active, so it starts no jobs. Activate it first."


def _number(row: PipelineRow, version: int | None) -> int:
    if version is not None and whole(version, 1, "A version", InvalidInput) > row.version:
        raise UnknownFlow(f"The pipeline {row.id!r} has no version {version}. Its latest is {row.version}.")
    return version or row.version


def _settings(name: str | None, description: str | None, active: bool | None, zone: str | None) -> dict[str, Any]:
    """Empty text clears a setting."""
    if not isinstance(active, bool | None):
        raise InvalidInput(f"active is True or False, not {active!r}.")
    if description and (not isinstance(description, str) or validation.storable(description, 10_000) != description):
        raise InvalidInput("A description must be text of at most 10,000 characters, without NUL or surrogates.")
    given = {
        "name": name and validation.name(name, "A pipeline's name"),
        "description": description,
        "timezone": zone and validation.name(zone, "A time zone"),
        "active": active,
    }
    return {key: None if value == "" else value for key, value in given.items() if value is not None}


def _trigger(choices: dict[str, Any]) -> dict[str, Any]:
    given = [(kind, when) for kind, when in choices.items() if when is not None]
    if len(given) > 1:
        raise InvalidInput("A pipeline has one trigger. Give only one of cron, every, at and manual.")
    if not given:
        return {}
    kind, when = given[0]
    return {"trigger_kind": kind, "trigger_when": triggers.as_stored(when) or None}
