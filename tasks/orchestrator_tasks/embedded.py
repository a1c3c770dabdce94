"""A real Celery worker on a thread of the application's own process."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

from celery import Celery
from celery.concurrency.thread import TaskPool
from celery.result import assert_will_not_block
from celery.worker import WorkController
from celery.worker.consumer import Consumer

from orchestrator_tasks import celery_internals
from orchestrator_tasks.worker import log

_MEMORY = "memory://localhost/"  # Kombu warns of a URL without a host


def memory_app() -> Celery:
    """An application whose broker lives in this process."""
    app = Celery("orchestrator", broker=_MEMORY, set_as_current=False, fixups=[])
    app.conf.update(
        # These two outrank CELERY_BROKER_URL, which may be set for another application.
        broker_read_url=_MEMORY,
        broker_write_url=_MEMORY,
        broker_transport_options={"polling_interval": 0.01},
        worker_enable_remote_control=False,
        worker_timer_precision=0.05,
    )
    return app


def private_queue() -> str:
    """Every `memory://` application in a process shares one set of queues."""
    return f"orchestrator.{uuid4().hex}"


@contextmanager
def run_worker(app: Celery, queues: Sequence[str], concurrency: int, wake: Callable[[], None]) -> Iterator[None]:
    """Run a worker for the length of the block, then let its steps end. `wake` sends it any message."""
    with celery_internals.keeping_queue_selection(app):
        yield from _run_worker(app, queues, concurrency, wake)


def _run_worker(app: Celery, queues: Sequence[str], concurrency: int, wake: Callable[[], None]) -> Iterator[None]:
    class Pool(TaskPool):  # type: ignore[misc]
        # A worker forbids `AsyncResult.get` in its whole process, which here is the application's.
        task_join_will_block = _forbids_waiting_for_results()

        def on_apply(self, target: Any, *args: Any, **kwargs: Any) -> Any:
            def in_app(*arguments: Any, **keywords: Any) -> Any:
                # Celery finds a task through the thread's current application.
                app.set_current()
                return target(*arguments, **keywords)

            return super().on_apply(in_app, *args, **kwargs)

    class Interruptible(Consumer):  # type: ignore[misc]
        def ensure_connected(self, connection: Any) -> Any:
            """Celery's own would keep the block from ending while the broker is away."""
            return connection.ensure_connection(_log_retry, callback=stop_if_leaving)

    def stop_if_leaving() -> None:
        if leaving.is_set():
            raise SystemExit(0)  # on the worker's own thread, this is Celery's warm shutdown

    ready, leaving = threading.Event(), threading.Event()
    app.finalize()
    controller = WorkController(
        app=app,
        hostname=f"embedded-{uuid4().hex[:8]}@{socket.gethostname()}",
        pool_cls=Pool,
        consumer_cls=Interruptible,
        concurrency=concurrency,
        queues=list(queues),
        ready_callback=lambda _: ready.set(),
        without_mingle=True,
        without_gossip=True,
    )
    thread = threading.Thread(target=controller.start, name="orchestrator-worker", daemon=True)
    thread.start()
    try:
        while not ready.wait(0.05):
            if not thread.is_alive():
                raise RuntimeError("The embedded worker did not start. The `celery.worker` log says why.")
        yield
    finally:
        leaving.set()
        controller.consumer.call_soon(stop_if_leaving)
        wake()
        if ready.is_set():
            thread.join()


def _forbids_waiting_for_results() -> bool:
    try:
        assert_will_not_block()
    except RuntimeError:
        return True
    return False


def _log_retry(error: Exception, wait: float) -> None:
    log.error("The worker cannot reach its broker, and tries again in %.0f s: %s", wait, error)
