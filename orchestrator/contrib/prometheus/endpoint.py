"""Serves a worker's metrics from its main process, for as long as the worker runs."""

from __future__ import annotations

import os
from typing import Any
from wsgiref.simple_server import WSGIServer

from celery import Celery, bootsteps, signals
from celery.concurrency import prefork
from prometheus_client import CollectorRegistry, start_http_server

from orchestrator.contrib.prometheus.counters import Counters
from orchestrator.contrib.prometheus.relay import Receiver
from orchestrator.runtime.engine import log


class Endpoint:
    def __init__(
        self, app: Celery, counters: Counters, registry: CollectorRegistry, host: str, port: int | None
    ) -> None:
        self._app, self._counters, self._registry = app, counters, registry
        self._host, self._port = host, port
        self._receiver: Receiver | None = None
        self._server: WSGIServer | None = None

    def follow_workers(self) -> None:
        endpoint = self

        class Metrics(bootsteps.StartStopStep):  # type: ignore[misc]
            name = "orchestrator.Metrics"
            # A child forked during the first scrape would wait for ever for the driver's half-done import.
            requires = ("celery.worker.components:Pool",)

            def create(self, controller: Any) -> None:
                if issubclass(controller.pool_cls, prefork.TaskPool):
                    endpoint._receive()

            def start(self, controller: Any) -> None:
                endpoint._serve()
                # Not in `stop`, which may come before the pool has finished its tasks.
                signals.worker_shutdown.connect(endpoint._stop, sender=controller, weak=False)

        self._app.steps["worker"].add(Metrics)

    def _receive(self) -> None:
        self._receiver = Receiver(self._counters.add)
        os.register_at_fork(after_in_child=self._disown)

    def _serve(self) -> None:
        if self._port is None:
            return
        try:
            self._server, _thread = start_http_server(self._port, self._host, self._registry)
        except OSError as error:
            log.error(
                "This worker runs without metrics: it cannot listen on %s:%d (%s). Give each worker on a host its own "
                "ORCHESTRATOR_METRICS_PORT.",
                self._host,
                self._port,
                error,
            )
        else:
            log.info("Serving metrics on %s:%d", self._host, self._port)

    def _disown(self) -> None:
        """A child that outlived its worker would otherwise keep the port from the next one."""
        for listener in (self._server, self._receiver):
            if listener:
                listener.socket.close()
        self._server = self._receiver = None

    def _stop(self, sender: Any, **_: Any) -> None:
        signals.worker_shutdown.disconnect(self._stop, sender=sender)
        if self._server:
            self._server.shutdown()
            self._server.server_close()
        if self._receiver:
            self._receiver.close()
        self._server = self._receiver = None
