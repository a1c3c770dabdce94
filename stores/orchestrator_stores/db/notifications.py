"""Wakes whoever waits for a run: in this process directly, and in others by PostgreSQL's LISTEN and NOTIFY.

A notification is only a hint, so a waiter must also poll. It is sent after the commit rather than in it, because
PostgreSQL lets one notifying transaction commit at a time, and each would keep the others waiting for its flush.
"""

from __future__ import annotations

import contextlib
import logging
import selectors
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import sqlalchemy as sa

from orchestrator_stores.db import health

log = logging.getLogger("orchestrator")

_CHANNEL = "orchestrator"
_NOTIFY = sa.select(sa.func.pg_notify(sa.literal_column(f"'{_CHANNEL}'"), sa.bindparam("run", type_=sa.Text)))
_LISTEN_FOR = 5.0  # seconds after the last waiter has left
_TRY_AGAIN_AFTER = 10.0


def stream_of(run_id: str) -> str:
    """Stands for a run's id in notifications of what it emits, which only its watchers want."""
    return f"{run_id}/stream"


class _Server(Protocol):
    def checkout(self) -> sa.Connection: ...

    def first_row(self, statement: Any, values: dict[str, Any]) -> Any: ...


class Notifications:
    """One process's. `server` is None for a database that has no NOTIFY."""

    def __init__(self, server: _Server | None) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._waiters: dict[str, list[Callable[[], None]]] = {}
        self._thread: threading.Thread | None = None
        self._listening = False
        self._wanted_until = self._failed_until = 0.0

    @contextlib.contextmanager
    def subscribed(self, run_id: str, wake: Callable[[], None]) -> Iterator[None]:
        """Call `wake`, from any thread, whenever the run may have changed. Read the run after subscribing."""
        with self._lock:
            self._waiters.setdefault(run_id, []).append(wake)
        try:
            yield
        finally:
            with self._lock:
                self._waiters[run_id].remove(wake)
                if not self._waiters[run_id]:
                    del self._waiters[run_id]

    def notify(self, run_id: str, *, other_processes: bool) -> None:
        """Never raises."""
        self._wake(run_id)
        if other_processes and self._server:
            try:
                self._server.first_row(_NOTIFY, {"run": run_id})
            except Exception as error:
                log.debug("Could not notify those who wait for run %s: %r", run_id, error)

    def listen(self) -> bool:
        """Keep a thread listening for a while. True if other processes' notifications are arriving now."""
        thread = None
        with self._lock:
            now = time.monotonic()
            self._wanted_until = now + _LISTEN_FOR
            if self._server and self._thread is None and now > self._failed_until:
                thread = self._thread = threading.Thread(target=self._run, name="orchestrator-listener", daemon=True)
        if thread:
            thread.start()  # this lets other greenlets run, and the lock may be older than gevent's patches
        return self._listening

    @property
    def listening(self) -> bool:
        return self._listening

    def close(self) -> None:
        self._wanted_until = 0.0
        thread = self._thread
        if thread and thread.is_alive():
            thread.join(1)

    def _wake(self, *run_ids: str) -> None:
        with self._lock:
            waiters = [wake for run_id in run_ids for wake in self._waiters.get(run_id, ())]
        for wake in waiters:
            wake()

    def _run(self) -> None:
        assert self._server is not None
        try:
            with self._server.checkout() as connection:
                # A pooler would give the server's connection to others, and psycopg2 has no way to wait.
                if connection.dialect.driver == "psycopg" and not health.is_pooled(connection):
                    self._receive(connection)
                else:
                    self._failed_until = float("inf")
        except Exception as error:
            log.debug("Could not listen for notifications, so waiters poll: %r", error)
            self._failed_until = time.monotonic() + _TRY_AGAIN_AFTER
        finally:
            self._listening, self._thread = False, None

    def _receive(self, connection: sa.Connection) -> None:
        raw: Any = connection.connection.driver_connection
        try:
            connection.exec_driver_sql(f"LISTEN {_CHANNEL}")
            connection.detach()  # so that it takes none of the process's limit
            self._listening = True
            self._wake(*self._waiters.copy())
            # psycopg's own wait would stop every greenlet, if gevent was set up after psycopg's import.
            with selectors.DefaultSelector() as selector:
                selector.register(raw.fileno(), selectors.EVENT_READ)
                while time.monotonic() < self._wanted_until:
                    for notification in raw.notifies(timeout=0):
                        self._wake(notification.payload)
                    selector.select(0.2)
        finally:
            connection.invalidate()
