"""The two threads beside each worker. The lease has its own, so that no slow sweep can make it lapse."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from orchestrator.maintenance.lease import Lease
from orchestrator.maintenance.sweeper import Sweeper
from orchestrator.runtime.engine import Engine, log
from orchestrator.runtime.outages import log_unexpected
from orchestrator_stores.errors import ConfigurationError, DatabaseUnavailable, OrchestratorError, SchemaError
from orchestrator_tasks import billiard_internals, celery_internals
from orchestrator_tasks.forks import between_forks
from orchestrator_tasks.worker import Worker


class MaintenanceThreads:
    def __init__(self, engine: Engine, worker: Worker) -> None:
        self._engine = engine
        self._lease = Lease(engine, worker)
        self._sweeper = Sweeper(engine, worker, self._lease)
        self._stop_sweeping, self._stop_renewing = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=self._keep_sweeping, name="orchestrator-sweeper", daemon=True),
            threading.Thread(target=self._keep_renewing, name="orchestrator-lease", daemon=True),
        ]

    def prepare(self) -> None:
        """Children inherit the driver and the checked schema, so that no step's timeout is spent on them."""
        self._check_libraries()
        with contextlib.suppress(DatabaseUnavailable, SchemaError):
            self._engine.database.check_schema()

    def _check_libraries(self) -> None:
        engine = self._engine
        missing = [
            *celery_internals.missing(engine.app),
            *billiard_internals.missing(),
            *engine.integration.missing_internals(),
        ]
        if missing:
            raise ConfigurationError(
                f"celery-orchestrator needs {', '.join(missing)}, which the installed version does not have. "
                "Upgrade celery-orchestrator, or go back to the previous version of that library."
            )

    def start(self) -> None:
        # Before the first task, so that no attempt of this worker's is ever without a lease.
        # Its thread meets any error again and reports it, such as that of a read-only database during a failover.
        with contextlib.suppress(Exception):
            self._lease.renew()
            self._sweeper.describer.store()
        for thread in self._threads:
            thread.start()

    def wind_down(self) -> None:
        self._lease.leaving = True
        self._stop_sweeping.set()

    def stop(self) -> None:
        """A database that does not answer delays this by seconds, and the lease then lapses by itself."""
        self._stop_sweeping.set()
        self._stop_renewing.set()
        for thread in self._threads:
            thread.join(5)

    def _keep_renewing(self) -> None:
        self._repeat("lease", self._lease.renew, self._engine.settings.heartbeat, self._stop_renewing)
        self._lease.give_up()

    def _keep_sweeping(self) -> None:
        def sweep() -> float:
            with between_forks():
                return self._sweeper.sweep()

        self._repeat("sweeper", sweep, self._engine.settings.sweep_interval, self._stop_sweeping)

    def _repeat(self, name: str, work: Callable[[], float | None], interval: float, stop: threading.Event) -> None:
        pause, complaint = min(interval, 0.1), None
        while not stop.wait(pause):
            try:
                pause, complaint = work() or interval, None
            # A flow's validator or delay function may even call `sys.exit`, which would end this thread unseen.
            except (Exception, SystemExit) as error:
                pause = min(interval, 1.0)
                if not isinstance(error, OrchestratorError):
                    log_unexpected(self._engine, f"run the {name}", error)
                elif complaint is None:
                    log.error("The %s is waiting. %s", name, complaint := error)
