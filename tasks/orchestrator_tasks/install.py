"""Adds the step task, the probe and the bootsteps to an application. Its own tasks are left as they are."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from celery import Celery, bootsteps, signals

from orchestrator_tasks import liveness, tracing
from orchestrator_tasks.messages import PROBE_TASK, Probe
from orchestrator_tasks.step_task import Outcome, ReceivedStep, register_step_task
from orchestrator_tasks.time_limits import apply_default_timeout
from orchestrator_tasks.worker import Worker, log


class BackgroundWork(Protocol):
    """The background work that goes on beside a worker."""

    def prepare(self) -> None:
        """Before the pool forks."""

    def start(self) -> None: ...

    def wind_down(self) -> None:
        """The worker takes no more tasks, but may still be running some."""

    def stop(self) -> None: ...


class Installation:
    def __init__(
        self,
        app: Celery,
        execute: Callable[[ReceivedStep], Outcome],
        make_background: Callable[[Worker], BackgroundWork],
        modules: Callable[[], Iterable[str]],
        send_events: Callable[[list[tracing.Event]], None],
    ) -> None:
        self.make_background, self.modules = make_background, modules
        self.worker: Worker | None = None
        self.stopping = mmap.mmap(-1, 1)  # shared with forked children
        register_step_task(app, execute, lambda: bool(self.stopping[0]), tracing.tracer_attribute(send_events))
        app.task(name=PROBE_TASK, shared=False, Strategy=staticmethod(self._receive_probes))(probe)
        app.steps["worker"].add(_worker_step(self))
        app.steps["consumer"].add(_consumer_step(self))

    def _receive_probes(self, task: Any, app: Celery, consumer: Any, **_: Any) -> Callable[..., None]:
        """A probe is noted on receipt. It takes no slot, and appears in neither Flower nor the log."""

        def receive(message: Any, body: Any, ack: Any, *_: Any) -> None:
            ack(log, consumer.connection_errors)
            if self.worker and (fields := message.headers.get("probe")):
                self.worker.probes.append(Probe(fields["queue"], fields.get("priority"), fields["sent_at"]))

        return receive


def probe() -> None:
    """Gives the probe a registered name. Its strategy never calls it."""


def _worker_step(installation: Installation) -> type:
    class Maintenance(bootsteps.StartStopStep):  # type: ignore[misc]
        name = "orchestrator.Attend"
        requires = ("celery.worker.components:Pool",)
        background: BackgroundWork

        def create(self, controller: Any) -> None:
            installation.stopping[0] = 0
            # A pool that spawns its children, as on macOS, gives each a bare application, which imports only these.
            conf = controller.app.conf
            conf.include = tuple(dict.fromkeys((*conf.include, *installation.modules())))
            liveness.set_redis_timeouts(controller.app)
            signals.task_received.connect(apply_default_timeout)
            signals.task_received.connect(tracing.describe_worker)
            installation.worker = Worker(controller)
            self.background = installation.make_background(installation.worker)
            self.background.prepare()

        def start(self, controller: Any) -> None:
            self.background.start()
            # Not in `stop`, which comes before the pool has finished its tasks: their leases must go on.
            signals.worker_shutdown.connect(self.on_shutdown, sender=controller, weak=False)

        def close(self, controller: Any) -> None:
            installation.stopping[0] = 1
            self.background.wind_down()

        def on_shutdown(self, sender: Any, **_: Any) -> None:
            signals.worker_shutdown.disconnect(self.on_shutdown, sender=sender)
            installation.worker = None
            self.background.stop()

    return Maintenance


def _consumer_step(installation: Installation) -> type:
    class Watch(bootsteps.StartStopStep):  # type: ignore[misc]
        name = "orchestrator.Watch"
        requires = ("celery.worker.consumer.tasks:Tasks",)

        def __init__(self, consumer: Any, **options: Any) -> None:
            super().__init__(consumer, **options)
            self.check: liveness.BrokerCheck | None = None
            self.has_disconnected = False
            liveness.limit_waits(consumer)
            liveness.send_events_unconfirmed(consumer)
            on_close = consumer.on_close

            def on_disconnect() -> None:
                self.stop(consumer)
                if installation.worker and installation.worker.has_connected and not self.has_disconnected:
                    self.has_disconnected = True
                    liveness.survive_locked_mailbox(consumer)
                if installation.worker:
                    installation.worker.remember_unaccepted()
                on_close()

            # The first is called when the broker is lost, the second at a shutdown.
            consumer.on_close = consumer.blueprint.on_close = on_disconnect

        def start(self, consumer: Any) -> None:
            survive_closing(consumer.connection)
            self.check = liveness.BrokerCheck.start(consumer, on_silence=lambda: self.stop(consumer))
            if installation.worker:
                installation.worker.connect(consumer)

        def stop(self, consumer: Any) -> None:
            if self.check:
                self.check.stop()
            if installation.worker:
                installation.worker.consumer = None

    return Watch


def survive_closing(connection: Any) -> None:
    """Keep a worker alive when Redis dies while it holds a countdown.

    Celery 5.7 closes the dead connection after collecting it, and Kombu's Redis channel then raises AttributeError
    as it tries to restore the message.
    """
    close = connection.close

    def close_quietly() -> None:
        with contextlib.suppress(AttributeError):
            close()

    connection.close = close_quietly
