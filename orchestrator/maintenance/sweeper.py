"""The sweep that every worker makes each second. Sweepers need no leader: each write is conditional."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from datetime import timedelta

from orchestrator.machine import position
from orchestrator.machine.inputs import Lost
from orchestrator.maintenance import deployed_events, recovery
from orchestrator.maintenance.describing import Describer
from orchestrator.maintenance.lease import Lease
from orchestrator.maintenance.resending import Resender
from orchestrator.maintenance.retention import delete_expired
from orchestrator.maintenance.scheduling import Scheduler
from orchestrator.runtime import delivery, erasure, stalls
from orchestrator.runtime.described_flows import RENEW_EVERY
from orchestrator.runtime.engine import Engine, log
from orchestrator.runtime.outages import log_unexpected
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.runs import due
from orchestrator_tasks.worker import Worker

_SHORTEST_PAUSE = 0.1
_EXPLAIN_EVERY = 10.0
_ERASE_EVERY = 15.0
_DELETE_EVERY = 60.0
_EVENTS_EVERY = 3600.0


class Sweeper:
    def __init__(self, engine: Engine, worker: Worker, lease: Lease) -> None:
        self._engine, self._worker, self._lease = engine, worker, lease
        self.describer = Describer(engine)
        self._scheduler = Scheduler(engine)
        self._resender = Resender(engine, worker, lease)
        self._events_every = 0.0
        self._last: dict[str, float] = {}

    def sweep(self) -> float:
        """Returns the seconds until the next sweep."""
        engine, settings = self._engine, self._engine.settings
        now = engine.database.now()
        posted = now - timedelta(seconds=settings.sweep_interval)
        horizon = now + timedelta(seconds=settings.horizon)
        found = due.survey(engine.database, self._lease.queues, now=now, posted=posted)
        settled, more = self._lease.settled, False
        with self._stage("recover attempts"):
            if found.running:
                self._recover(settled)
        with self._stage("fire schedules"):
            self._scheduler.fire_due()
        with self._stage("send timers"):
            if found.first_timer and found.first_timer <= horizon and self._worker.connected:
                more = recovery.send_timers(engine)
        with self._stage("re-send lost messages"):
            self._resender.look(found.overdue)
        with self._stage("deliver messages"):
            more |= (found.messages or found.events) and delivery.catch_up(engine, posted) > 100
        with self._stage("explain stalled runs"):
            if settled and self._every("explain", _EXPLAIN_EVERY):
                stalls.explain_queues(engine)
        with self._stage("subscribe runs to deployed events"):
            if self._worker.connected and self._every("events", self._events_every):
                # Workers with older code may open such waits for as long as a deploy lasts.
                woken = deployed_events.wake_outdated(engine)
                self._events_every = 0.0 if woken else min(max(2 * self._events_every, 5.0), _EVENTS_EVERY)
        with self._stage("describe flows and schedules"):
            if self._every("describe", RENEW_EVERY.total_seconds()):
                self.describer.store()
        with self._stage("complete erasures"):
            if found.erasures and self._every("erase", _ERASE_EVERY) and erasure.complete_abandoned(engine):
                more = True
                del self._last["erase"]
        with self._stage("delete what has expired"):
            if self._worker.connected and self._every("delete", _DELETE_EVERY):
                if slowed := stalls.old_snapshot(engine):
                    log.warning("%s", slowed)
                recovery.resume_parked(engine, self._lease.queues, self._worker.name)
                if delete_expired(engine):
                    del self._last["delete"]
        if more:
            return 0.01
        # A timer that found no room for a countdown is sent when it falls due.
        until_timer = (found.first_timer - now).total_seconds() if found.first_timer else 0
        if until_timer > 0:
            return min(max(until_timer, _SHORTEST_PAUSE), settings.sweep_interval)
        return settings.sweep_interval

    @contextlib.contextmanager
    def _stage(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, DatabaseUnavailable):
                # An outage ends the sweep. A statement that always times out must not keep the rest from running.
                self._engine.database.ping()
            log_unexpected(self._engine, doing, error)

    def _every(self, what: str, interval: float) -> bool:
        now = time.monotonic()
        if what in self._last and now - self._last[what] < interval:
            return False
        self._last[what] = now
        return True

    def _recover(self, settled: bool) -> None:
        engine, killed = self._engine, self._worker.killed()
        # Leases change once a heartbeat, and every worker reads all of them.
        if not killed and not self._every("recover", engine.settings.heartbeat - 1.5 * engine.settings.sweep_interval):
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
                elif lost and (settled or lost.certain):
                    recovery.take_over(engine, run, lost)
                elif position.is_rerunning(run):
                    continue
                elif run.reason is None and (reason := stalls.long_step(engine, run, now)):
                    due.explain_attempt(engine.database, run, reason)
