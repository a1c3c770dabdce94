"""The sweep that every worker makes each second. Sweepers need no leader: each write is conditional."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from datetime import timedelta

from orchestrator import courier, deployed_events, recovery, stalls
from orchestrator.engine import Engine
from orchestrator.errors import DatabaseUnavailable
from orchestrator.lease import Lease
from orchestrator.machine import rollbacks
from orchestrator.machine.happenings import Lost
from orchestrator.resending import Resender
from orchestrator.scheduling import Scheduler
from orchestrator_stores import due, events, limits, pruning, workers
from orchestrator_tasks.worker import Worker

_EXPLAIN_EVERY = 10.0
_TIDY_EVERY = 60.0
_EVENTS_EVERY = 3600.0


class Sweeper:
    def __init__(self, engine: Engine, worker: Worker, lease: Lease) -> None:
        self._engine, self._worker, self._lease = engine, worker, lease
        self._scheduler = Scheduler(engine)
        self._resender = Resender(engine, worker, lease)
        self._events_every = 0.0
        self._last: dict[str, float] = {}

    def sweep(self) -> bool:
        """True when there is more to do at once."""
        engine, settings = self._engine, self._engine.settings
        now = engine.database.now()
        posted = now - timedelta(seconds=settings.sweep_interval)
        horizon = now + timedelta(seconds=settings.horizon)
        found = due.survey(engine.database, self._lease.queues, now=now, horizon=horizon, posted=posted)
        settled, more = self._lease.settled, False
        with self._stage("recover attempts"):
            if found.running:
                self._recover(settled)
        with self._stage("fire schedules"):
            self._scheduler.fire_due()
        with self._stage("send timers"):
            more = found.timers and self._worker.connected and recovery.send_timers(engine) == recovery.BATCH
        with self._stage("re-send lost messages"):
            self._resender.look(found.overdue)
        with self._stage("deliver letters"):
            more |= (found.letters or found.events) and courier.catch_up(engine, posted) > 100
        with self._stage("explain stalled runs"):
            if settled and self._every("explain", _EXPLAIN_EVERY):
                stalls.explain_queues(engine)
        with self._stage("subscribe runs to deployed events"):
            if self._worker.connected and self._every("events", self._events_every):
                # Workers with older code may open such waits for as long as a deploy lasts.
                woken = deployed_events.wake_outdated(engine)
                self._events_every = 0.0 if woken else min(max(2 * self._events_every, 5.0), _EVENTS_EVERY)
        with self._stage("tidy up"):
            if self._worker.connected and self._every("tidy", _TIDY_EVERY):
                recovery.resume_parked(engine, self._lease.queues, self._worker.name)
                if tidy(engine):
                    del self._last["tidy"]
        return more

    @contextlib.contextmanager
    def _stage(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, DatabaseUnavailable):
                # An outage ends the sweep. A statement that always times out must not keep the rest from running.
                self._engine.database.ping()
            self._engine.unclassified(doing, error)

    def _every(self, what: str, interval: float) -> bool:
        now = time.monotonic()
        if what in self._last and now - self._last[what] < interval:
            return False
        self._last[what] = now
        return True

    def _recover(self, settled: bool) -> None:
        engine, killed = self._engine, self._worker.killed()
        # Leases change once a heartbeat, and every worker reads all of them.
        if not killed and not (
            settled and self._every("recover", engine.settings.heartbeat - engine.settings.sweep_interval / 2)
        ):
            return
        attempts = recovery.attempts(engine)
        # That read may itself have sat through a freeze.
        settled, now = settled and self._lease.settled, engine.database.now()
        for run, lost in attempts:
            with self._stage(f"recover run {run.id}"):
                if run.task_id in killed and run.claimed_at:
                    late = run.timeout and (now - run.claimed_at).total_seconds() > run.timeout
                    death = Lost("crashed", f"its process on {run.worker} died")
                    recovery.take_over(engine, run, recovery.timed_out(run) if late else death)
                elif lost and settled:
                    recovery.take_over(engine, run, lost)
                elif rollbacks.is_rerunning(run):
                    continue
                elif run.reason is None and (reason := stalls.long_step(engine, run, now)):
                    due.explain_attempt(engine.database, run, reason)


def tidy(engine: Engine) -> bool:
    """Delete what has outlived its use. True if ended runs are left over."""
    database, settings = engine.database, engine.settings
    now, keep_events = database.now(), timedelta(seconds=settings.keep_events)
    with database.connect() as connection:
        workers.forget(connection, now - timedelta(hours=1))
        events.forget(connection, events.needed_since(connection, now, keep_events))
    limits.forget_idle(database, now - timedelta(hours=1))
    if settings.retention is None:
        return False
    pruning.prune_events(database, now - timedelta(seconds=settings.retention), keep_events)
    return pruning.prune(database, now - timedelta(seconds=settings.retention), at_most=1000) >= 1000
