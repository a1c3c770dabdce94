"""Tells a lost message from a long queue. An overdue run is sent again on evidence alone, or a backlog would double."""

from __future__ import annotations

import collections
import time
from datetime import datetime

from orchestrator.maintenance import recovery
from orchestrator.maintenance.lease import Lease
from orchestrator.runtime import publishing, stalls
from orchestrator.runtime.engine import Engine, log
from orchestrator.runtime.publishing import message_for
from orchestrator_stores.runs import due
from orchestrator_tasks.messages import Probe
from orchestrator_tasks.worker import Worker

_IDLE_FOR = 3.0


class Resender:
    """There are two kinds of evidence: a slot that stays free, and a probe that has come through the queue."""

    def __init__(self, engine: Engine, worker: Worker, lease: Lease) -> None:
        self._engine, self._worker, self._lease = engine, worker, lease
        self._accepted = 0
        self._last_full = self._last_accepted = time.monotonic()
        self._last_probe = float("-inf")
        self._probes: collections.deque[tuple[float, Probe]] = collections.deque()

    def look(self, overdue: bool) -> None:
        """Called at each sweep. `overdue` says whether this worker's queues have such a run."""
        worker, settings, now = self._worker, self._engine.settings, time.monotonic()
        free = worker.free_slots() if worker.connected else 0
        if free <= 0:
            self._last_full = now
        if worker.accepted() != self._accepted:
            self._accepted, self._last_accepted = worker.accepted(), now
        # A probe is judged after the next heartbeats, which show what other workers have merely prefetched.
        while worker.probes:
            self._probes.append((now + settings.heartbeat + 1, worker.probes.popleft()))
        while self._probes and self._probes[0][0] <= now:
            probe = self._probes.popleft()[1]
            if overdue:
                self._resend_behind(probe)
        if not overdue or not worker.connected:
            return
        moving = free > 0 or self._last_accepted > self._last_probe
        if moving and now - self._last_probe >= settings.resend_after:
            self._last_probe = now
            self._probe()
        idle_since = now - min(_IDLE_FOR, settings.resend_after)
        if self._last_full <= idle_since:
            self._take(2 * free, queues_are_empty=self._last_accepted <= idle_since)

    def _take(self, limit: int, queues_are_empty: bool) -> None:
        engine, queues = self._engine, self._lease.queues
        if queues_are_empty:
            taken = recovery.reserve_overdue(engine, queues, limit)
        else:
            # A wide pool of quick steps has free slots in the longest backlog. It only relieves other workers.
            others = self._held() - set(self._worker.steps().values())
            taken = recovery.reserve_prefetched(engine, others, queues, limit)
        for run in taken:
            self._worker.take(message_for(run, run.due_at or run.updated_at))

    def _held(self) -> set[str]:
        return {run_id for worker in stalls.live_workers(self._engine) for run_id in worker.report.runs}

    def _probe(self) -> None:
        now, queues = self._engine.database.now(), self._lease.queues
        with self._engine.database.connect() as connection:
            probes = [
                Probe(queue, priority, now.isoformat())
                for queue in (due.overdue_queues(connection, now) if queues is None else queues)
                for priority in due.overdue_priorities(connection, queue, now)
            ]
        self._engine.environment.sender.send(probes)

    def _resend_behind(self, probe: Probe) -> None:
        engine, sent_at = self._engine, datetime.fromisoformat(probe.sent_at)
        held = self._held() | set(self._worker.steps().values())
        with engine.database.connect() as connection:
            found = due.overdue(connection, probe.queue, sent_at, recovery.BATCH + len(held), probe.priority)
        if lost := recovery.reserve(engine, [run for run in found if run.id not in held]):
            log.warning("Sending %d runs of queue %r again: their messages were lost", len(lost), probe.queue)
            publishing.send(engine, lost, in_worker=True)
        if len(found) == recovery.BATCH + len(held):
            self._probes.appendleft((time.monotonic() + 0.001, probe))
