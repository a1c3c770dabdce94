"""`Orchestrator`: the one object that an application holds. Each method hands over to the module that does the work."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime, tzinfo
from functools import cache, cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

from celery import Celery
from celery.canvas import Signature

from orchestrator.async_calls import NO_PAYLOAD, AsyncCalls, Canvas, OnDuplicate
from orchestrator.authoring.compiler import compile_flow, refuse_conflicting_limits
from orchestrator.authoring.definition import PIPELINE, Definition
from orchestrator.authoring.flow import Flow, Result
from orchestrator.authoring.options import Event, Payload, Signal
from orchestrator.authoring.timetables import Schedule, timetable
from orchestrator.canvas.interpreter import Interpreter
from orchestrator.client import (
    actions,
    admin,
    asking,
    broadcasting,
    bulk_actions,
    erasing,
    reading,
    signalling,
    starting,
    streams,
)
from orchestrator.client.debouncing import Debouncing
from orchestrator.client.reading import Filters, run_id_of
from orchestrator.client.targets import RunTarget
from orchestrator.client.views import snapshot
from orchestrator.display import dump
from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, InvalidInput
from orchestrator.maintenance import repair
from orchestrator.maintenance.in_process import in_process_worker
from orchestrator.maintenance.scheduling import add_schedule
from orchestrator.maintenance.threads import MaintenanceThreads
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.integration import Integration
from orchestrator.runtime.live import Live
from orchestrator.runtime.observers import Listening, RunEvent
from orchestrator.runtime.sqlalchemy_integration import SqlAlchemyIntegration
from orchestrator.settings import read_settings
from orchestrator.snapshots import HistoryEntry, Run, RunUpdate
from orchestrator.worker.children import TASK_FLOW, task_flow
from orchestrator.worker.executor import execute
from orchestrator_stores import pipelines as saved_pipelines
from orchestrator_stores.db.connections import Target
from orchestrator_stores.errors import ConfigurationError
from orchestrator_tasks import embedded
from orchestrator_tasks.install import Installation

if TYPE_CHECKING:
    from orchestrator.pipelines import Handlers
    from orchestrator.pipelines.catalog import Pipelines

Function = TypeVar("Function", bound=Callable[..., Any])
F = TypeVar("F", bound=Flow)
Listener = TypeVar("Listener", bound=Callable[[RunEvent], Any])


class Orchestrator(AsyncCalls):
    """Durable flows on a Celery application. It connects to nothing until it is used.

    >>> flows = Orchestrator(app, "postgresql://localhost/shop")   # a URL or a SQLAlchemy Engine
    >>> flows = Orchestrator(app, django="default")                # a Django database alias
    >>> flows = Orchestrator()                                     # embedded: no broker, and a SQLite file
    """

    def __init__(
        self,
        app: Celery | None = None,
        database: Target | None = None,
        *,
        django: str | None = None,
        **settings: Any,
    ) -> None:
        if app is not None and not isinstance(app, Celery):
            raise ConfigurationError(
                "The first argument is the Celery application. For embedded mode, write database=..."
            )
        if hasattr(app, "flows"):
            raise ConfigurationError(
                "This Celery application already has an Orchestrator. Register every flow with it."
            )
        read_settings(settings)
        integration = _integration(app, database, django)
        self.app = app or embedded.memory_app()
        self.engine = engine = Engine(self.app, integration, settings, None if app else embedded.private_queue(), Live)
        engine.registry.built_in[TASK_FLOW] = task_flow(engine)
        self._canvases = engine.registry.canvases = Interpreter(engine)
        engine.registry.sources += [self._canvases.find, self._find_pipeline]
        engine.schedule_sources.append(self._pipeline_schedules)
        maintenance, send_events = partial(MaintenanceThreads, engine), engine.environment.sender.send_events
        Installation(self.app, partial(execute, engine), maintenance, self._modules, send_events)
        self.app.flows = self

    def _modules(self) -> list[str]:
        """What a new process must import to have this object with all its flows: the modules that name any of them."""
        flows = (definition.source for definition in self.engine.registry.flows.values())
        wanted = set(map(id, (self, self.app, *flows)))
        loaded = [(name, module) for name, module in sys.modules.copy().items() if type(module) is ModuleType]
        return [
            name
            for name, module in loaded
            if name not in ("__main__", "__mp_main__") and not wanted.isdisjoint(map(id, list(vars(module).values())))
        ]

    # Definitions.

    def register(self, cls: type[F]) -> type[F]:
        """Check a flow and make it known. Use it as a class decorator, in a module that workers import."""
        definition = compile_flow(cls, lambda: self.engine.bounds)
        for spec in definition.listeners:
            if problem := self.engine.integration.check(definition.name, spec):
                raise DefinitionError(problem)
        refuse_conflicting_limits([*self.engine.registry.flows.values(), definition])
        self.engine.registry.add(definition)
        return cls

    def schedule(
        self,
        flow: type[Flow] | Callable[..., Flow | Signature] | Signature,
        *,
        name: str | None = None,
        cron: str | None = None,
        every: Duration | None = None,
        at: datetime | None = None,
        timezone: str | tzinfo | None = None,
        overlap: Literal["skip", "allow"] = "skip",
        catch_up: bool = False,
    ) -> None:
        """At each due time start a class, a canvas, or what a function makes, which may take the due time.

        >>> flows.schedule(NightlyImport, name="import", cron="30 2 * * *", timezone="America/New_York")
        """
        add_schedule(self.engine, flow, name, timetable(cron, every, at, timezone), overlap, catch_up)

    def listen(self, listener: Listener) -> Listener:
        """Call `listener(event)` after each commit, in the process that made it. Works as a decorator."""
        if not callable(listener):
            raise DefinitionError(f"A listener is a function of one RunEvent, not {type(listener).__name__}.")
        self.engine.observers.append(Listening(listener))
        return listener

    def prepare_session(self, hook: Function) -> Function:
        """Call `hook(session, ctx)` before a step's session is used, and before the check for a deleted hero.

        Under Django, `session` is the alias's connection.

        >>> @flows.prepare_session
        ... def choose_tenant(session, ctx):
        ...     session.execute(text("SELECT set_config('app.tenant', :tenant, true)"), dict(ctx.context))
        """
        self.engine.integration.set_session_hook(hook)
        return hook

    # Pipelines. Their code is imported only once an application, or a saved pipeline, calls for it.

    @cached_property
    def pipelines(self) -> Pipelines:
        """Flows written in YAML and saved in the database.

        >>> flows.pipelines.save("greet", text)
        >>> run = flows.pipelines.start("greet", {"name": "world"})
        """
        if not _has_pipelines_extra():
            raise ConfigurationError("Pipelines need the `pipelines` extra of celery-orchestrator. Install it.")
        catalog: Pipelines = importlib.import_module("orchestrator.pipelines.catalog").Pipelines(self.engine)
        return catalog

    @property
    def handlers(self) -> Handlers:
        """The types of task that pipelines may use: `flows.handlers.enable_http(allow=[...])`."""
        return self.pipelines.handlers

    def handler(self, type: str) -> Callable[[Function], Function]:
        """Offer a function to pipelines. Its parameters are the task's keys, and it may ask for `ctx`.

        >>> @flows.handler("text/reverse")
        ... def reverse(value: str) -> str:
        ...     return value[::-1]
        """
        return self.handlers.register(type)

    def _find_pipeline(self, flow: str, version: int) -> Definition | None:
        wanted = flow.startswith(PIPELINE) and _has_pipelines_extra()
        return self.pipelines.find(flow, version) if wanted else None

    def _pipeline_schedules(self) -> Iterable[Schedule]:
        if not _has_pipelines_extra():
            return ()
        with self.engine.database.connect() as connection:
            triggered = saved_pipelines.read_all(connection, scheduled=True)
        return self.pipelines.schedules(triggered) if triggered else ()

    # Starting and signalling.

    def durable(self, canvas: Signature) -> Signature:
        """The canvas as a signature that starts one run when it is sent. It returns Celery's own result.

        >>> result = flows.durable(fetch.s(url) | group(a.s(), b.s()) | merge.s()).delay()
        >>> result.get(), result.run_id
        """
        return self._canvases.durable(canvas)

    def start(
        self,
        flow: Flow[Result] | Canvas | str,
        *,
        state: Mapping[str, Any] | None = None,
        hero: Any = None,
        key: Any = None,
        on_duplicate: OnDuplicate = "reject",
        dedupe: Any = None,
        debounce: Duration | None = None,
        max_wait: Duration | None = None,
        session: Any = None,
        context: Mapping[str, Any] | None = None,
        delay: Duration | datetime | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fair_key: Any = None,
    ) -> Run[Result]:
        """Start a run, and return once its row is written. With a session or a hero, it commits when that does.

        A repeated `dedupe` starts nothing and returns the first run, even if that has ended. With `debounce`, starts
        with one hero or key make one run, which begins with the latest state once they have stopped for that long.

        >>> run = flows.start(Checkout(order_id=order.id), hero=order)
        """
        where = starting.Placement(context, delay, queue, priority, fair_key)
        new = starting.new_run_for(self.engine, flow, state, where)
        debouncing = Debouncing.of(debounce, max_wait)
        return snapshot(starting.start(self.engine, new, where, hero, key, on_duplicate, session, dedupe, debouncing))

    def start_many(
        self,
        flows: Iterable[Flow[Result] | Canvas],
        *,
        session: Any = None,
        context: Mapping[str, Any] | None = None,
        delay: Duration | datetime | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fair_key: Any = None,
    ) -> list[Run[Result]]:
        """Start all of these runs in one transaction, or none."""
        where = starting.Placement(context, delay, queue, priority, fair_key)
        return [snapshot(run) for run in starting.start_many(self.engine, flows, where, session)]

    def signal(
        self,
        id: str | Run,
        name: str | Signal[Payload],
        payload: Payload = NO_PAYLOAD,
        *,
        dedupe: Any = None,
        visit: int | None = None,
        session: Any = None,
        by: str | None = None,
    ) -> bool:
        """Send a signal to one run. False if this `dedupe` has been sent before.

        >>> flows.signal(run.id, "approval", {"ok": True}, visit=run.visit)
        """
        return signalling.signal(self.engine, id, name, payload, dedupe, visit, session, by=by)

    def ask(
        self,
        id: str | Run,
        name: str | Signal[Payload],
        payload: Payload = NO_PAYLOAD,
        *,
        timeout: Duration | None = asking.TIMEOUT,
        dedupe: Any = None,
        by: str | None = None,
    ) -> Any:
        """Send a signal and return what its handler or step gave `ctx.reply`. It joins no transaction.

        Raises `Rejected`, `StaleSignal` or `TimeoutError`. Asking again with the same `dedupe` gives the same answer.

        >>> flows.ask(run.id, "card", {"token": token}, timeout=5)
        """
        return asking.ask(self.engine, id, name, payload, timeout, dedupe, by)

    def publish(
        self,
        name: str | Event[Payload],
        payload: Payload = NO_PAYLOAD,
        *,
        key: Any = None,
        dedupe: Any = None,
        session: Any = None,
    ) -> bool:
        """Send an event to every run that waits for it. False if this `dedupe` has been published before.

        >>> flows.publish("payment.settled", body, key=body["charge_id"], dedupe=body["event_id"])
        """
        return broadcasting.publish(self.engine, name, payload, key, dedupe, session)

    # Reading.

    def get(self, id: str | Run[Result], *, session: Any = None) -> Run[Result]:
        """The run as it is now, or as the caller's transaction has left it. Raises `RunNotFound`."""
        return reading.get(self.engine, id, session)

    def runs(
        self,
        *,
        limit: int | None = 100,
        after: str | Run | None = None,
        session: Any = None,
        **filters: Unpack[Filters],
    ) -> list[Run]:
        """A page of runs, newest first. For the next page, pass the last one as `after`.

        >>> flows.runs(flow="Checkout", status="paused", since=timedelta(hours=12))
        """
        return reading.runs(self.engine, filters, limit, after, session)

    def count(
        self, group_by: Sequence[str] = (), *, session: Any = None, **filters: Unpack[Filters]
    ) -> list[dict[str, Any]]:
        """How many runs there are of each flow, status, step, error or queue; the largest group first."""
        return reading.count(self.engine, filters, group_by, session)

    def history(
        self, id: str | Run, *, limit: int | None = None, after: int | None = None, session: Any = None
    ) -> list[HistoryEntry]:
        """A run's attempts, signals and operator actions, oldest first. `after` is an entry's id."""
        return reading.history(self.engine, id, limit, after, session)

    def result(self, id: str | Run[Result], timeout: Duration | None = None) -> Result:
        """Wait for a run's result. Raises `RunFailed`, `RunCancelled`, `RunPaused` or `TimeoutError`.

        Given a `Run`, the result has the type that its flow declares. Given an id, it is JSON values.
        """
        result: Result = reading.result(self.engine, id, timeout)
        return result

    def watch(self, id: str | Run, after: str | None = None, timeout: Duration | None = None) -> Iterator[RunUpdate]:
        """Yield what a run emits and does until it ends. `after` is the `cursor` of the last update that was seen.

        >>> for update in flows.watch(run.id):
        ...     print(update.kind, update.value)
        """
        return streams.watch(self.engine, id, after, timeout)

    def dump(self, limit: int = 1000) -> dict[str, Any]:
        """Definitions, schedules, workers, counts and the newest live runs, as JSON values. It holds no state."""
        return dump.dump(self.engine, limit)

    # Operating. Each of these raises `InvalidTransition` where it makes no sense, keeps `by` in the history, and
    # joins the caller's transaction as `start` does.

    def pause(
        self, id: str | Run[Result], reason: str | None = None, *, by: str | None = None, session: Any = None
    ) -> Run[Result]:
        """Hold a run, once its running attempt has ended. No due time or deadline moves."""
        return self._act("pause", id, session, by=by, reason=reason)

    def resume(
        self, id: str | Run[Result], step: str | None = None, *, by: str | None = None, session: Any = None
    ) -> Run[Result]:
        """Let a paused run go on with a fresh retry budget, where it was or at `step`."""
        return self._act("resume", id, session, by=by, to_step=step)

    def skip(
        self, id: str | Run[Result], *, by: str | None = None, visit: int | None = None, session: Any = None
    ) -> Run[Result]:
        """Go on without the step or hook that the run is at. With `visit`, only if it is still that one."""
        return self._act("skip", id, session, visit, by=by)

    def cancel(
        self,
        id: str | Run[Result],
        reason: str | None = None,
        force: bool = False,
        *,
        by: str | None = None,
        session: Any = None,
    ) -> Run[Result]:
        """End a run and its children, after their hooks and compensations; or, with `force`, at once and without."""
        return self._act("cancel", id, session, by=by, reason=reason, force=force)

    def restart(
        self, id: str | Run[Result], step: str | None = None, *, by: str | None = None, session: Any = None
    ) -> Run[Result]:
        """A new run from an ended run's last state: where it ended, with the same idempotency keys, or at `step`."""
        return self._act("restart", id, session, by=by, to_step=step)

    def wake(self, id: str | Run[Result], *, by: str | None = None, session: Any = None) -> Run[Result]:
        """Make due now what a delay, a retry's wait or `ctx.stay` holds back."""
        return self._act("wake", id, session, by=by)

    def patch(
        self, id: str | Run[Result], changes: Mapping[str, Any], *, by: str | None = None, session: Any = None
    ) -> Run[Result]:
        """Change fields of a run that is not running. The flow validates them.

        >>> flows.patch(run.id, {"email": "new@example.com"}, by="support")
        """
        return actions.perform(self.engine, actions.Patch.of(changes, by), RunTarget(run_id_of(id)), session)

    def _act(self, name: str, id: str | Run[Any], session: Any, visit: int | None = None, **options: Any) -> Run:
        target = RunTarget(run_id_of(id), visit)
        return actions.perform(self.engine, actions.action_named(name, **options), target, session)

    def bulk(
        self,
        action: Literal["pause", "resume", "skip", "cancel", "restart", "wake"],
        *,
        dry_run: bool = False,
        rate: float | None = None,
        progress: Callable[[int, int], Any] | None = None,
        by: str | None = None,
        reason: str | None = None,
        force: bool = False,
        to_step: str | None = None,
        session: Any = None,
        **filters: Unpack[Filters],
    ) -> bulk_actions.BulkReport:
        """Act on every matching run, oldest first, at most `rate` a second.

        >>> flows.bulk("resume", flow="Checkout", error="ConnectionError", rate=20)
        """
        chosen = actions.action_named(action, by=by, reason=reason, force=force, to_step=to_step)
        if rate is not None and not (isinstance(rate, int | float) and rate > 0):
            raise InvalidInput(f"rate is in runs a second and must be above 0, not {rate!r}.")
        targets = bulk_actions.select(self.engine, action, filters, session)
        if dry_run:
            return bulk_actions.BulkReport([target.run_id for target in targets])
        return bulk_actions.perform_many(self.engine, chosen, targets, rate, progress, session)

    def repair(self, dry_run: bool = False, *, limit: int | None = None) -> repair.RepairReport:
        """Send due runs again and recover lost attempts, now. Harmless to runs that are doing well.

        The report counts all runs by cause. `limit` shortens its lists of single runs, and never the repair.
        """
        return repair.repair(self.engine, dry_run, limit)

    def prune(self, older_than: Duration, *, dry_run: bool = False) -> int:
        """Delete runs that ended at least this long ago, with their history, and return how many."""
        return admin.prune(self.engine, seconds(older_than, "older_than"), dry_run)

    def erase(
        self,
        id: str | Run | None = None,
        *,
        hero: Any = None,
        key: Any = None,
        dry_run: bool = False,
        force: bool = False,
        session: Any = None,
    ) -> int:
        """Delete these runs and all that holds their data, and return how many. Live ones need `force`."""
        return erasing.erase(self.engine, id, hero, key, dry_run, force, session)

    def migrate(self) -> None:
        """Create or upgrade the tables. Safe from several processes at once."""
        self.engine.database.migrate()

    def worker(self, concurrency: int = 4) -> AbstractContextManager[None]:
        """Run a real Celery worker in this process for the length of the block. It resumes unfinished runs.

        >>> with flows.worker():
        ...     flows.result(flows.start(Checkout(order_id=1)).id)
        """
        return in_process_worker(self.engine, concurrency)


@cache
def _has_pipelines_extra() -> bool:
    return all(importlib.util.find_spec(name) for name in ("simpleeval", "ruamel", "ruamel.yaml"))


def _integration(app: Celery | None, database: Target | None, django: str | None) -> Integration:
    if django is not None:
        if database is not None:
            raise ConfigurationError("Give either a database or django=, not both.")
        integration: Integration = importlib.import_module("orchestrator.contrib.django").DjangoIntegration(django)
        return integration
    if database is None and app is None:
        database = f"sqlite:///{Path('orchestrator.db').resolve()}"
    elif database is None and app is not None:
        database = app.conf.get("orchestrator_database") or os.environ.get("ORCHESTRATOR_DATABASE")
    if not database:
        raise ConfigurationError(
            "An Orchestrator with a Celery application needs a database that all of its workers share. Pass its URL, "
            "or first set orchestrator_database in Celery's configuration or ORCHESTRATOR_DATABASE."
        )
    return SqlAlchemyIntegration(database)
