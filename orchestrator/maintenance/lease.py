"""A worker's lease: one row, renewed at each heartbeat, that lists the tasks which it holds."""

from __future__ import annotations

import contextlib
import os
import time
from datetime import datetime

from orchestrator import validation
from orchestrator.maintenance import processes
from orchestrator.runtime.engine import Engine
from orchestrator_stores import workers
from orchestrator_stores.errors import OrchestratorError
from orchestrator_stores.workers import Report, WorkerRow
from orchestrator_tasks.worker import Worker


class Lease:
    def __init__(self, engine: Engine, worker: Worker) -> None:
        self._engine, self._worker = engine, worker
        self._id = validation.new_run_id()
        # A pool that steps cannot exhaust. Each heartbeat is test enough of its connection.
        self._database = engine.integration.database(ping_after=2 * engine.settings.heartbeat)
        self._since: datetime | None = None
        self._renewed = self._steady_since = float("-inf")
        self.leaving = False

    @property
    def queues(self) -> list[str] | None:
        """None for an embedded worker, which takes them all."""
        return None if self._engine.private_queue else self._worker.queues()

    def renew(self) -> None:
        try:
            self._write()
        except Exception:
            self._unsettle()
            raise
        if self._lapsing():
            self._unsettle()
        self._renewed = time.monotonic()

    def _write(self) -> None:
        worker, listed_at = self._worker, self._database.now()
        self._since = self._since or listed_at
        booting = not worker.has_connected and (listed_at - self._since).total_seconds() < self._engine.settings.lease
        report = Report(
            tasks=worker.task_ids(),
            runs=list(worker.steps().values()),
            queues=[] if self.leaving else self.queues,
            connected=worker.connected or booting,
            since=self._since.timestamp(),
            kill_grace=worker.kill_grace(),
            capacity=worker.capacity(),
            machine=processes.this_machine(),
            pid=os.getpid(),
        )
        row = WorkerRow(self._id, worker.name[:255], self._database.estimate(), listed_at, report)
        with self._database.connect() as connection:
            workers.renew(connection, row, server_clock=self._database.clock is None)

    def _lapsing(self) -> bool:
        settings = self._engine.settings
        return time.monotonic() - self._renewed > settings.lease - 1.5 * settings.heartbeat

    def _unsettle(self) -> None:
        self._steady_since = time.monotonic()

    @property
    def settled(self) -> bool:
        """Whether this worker has been able to renew for so long that every living worker must have.

        After an outage all leases look expired. So they do after a database has frozen or only refused writes, of
        which a sweeper's reads would show nothing.
        """
        return not self._lapsing() and time.monotonic() - self._steady_since >= self._engine.settings.settling

    def give_up(self) -> None:
        with contextlib.suppress(OrchestratorError), self._database.connect() as connection:
            workers.remove(connection, self._id)
        self._database.close()
