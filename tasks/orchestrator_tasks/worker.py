"""A running Celery worker as the sweeper and the lease see it, from their threads in its main process."""

from __future__ import annotations

import collections
import logging
import time
import weakref
from typing import Any

from celery import bootsteps
from celery.concurrency import prefork
from celery.worker import state
from kombu.message import Message as BrokerMessage
from kombu.serialization import dumps, prepare_accept_content

from orchestrator_tasks import billiard_internals, celery_internals, headers
from orchestrator_tasks.messages import KILL_GRACE, STEP_TASK, Probe, StepMessage

log = logging.getLogger("orchestrator.worker")


class Worker:
    def __init__(self, controller: Any) -> None:
        self._controller = controller
        self.name: str = controller.hostname
        self.consumer: Any = None  # set while it is connected
        self.has_connected = False
        self.probes: collections.deque[Probe] = collections.deque(maxlen=1000)
        self._queues = sorted(controller.app.amqp.queues.consume_from)
        self._forgotten: dict[str, tuple[int, float]] = {}  # the child that was given each task, and when
        self._taking: dict[str, StepMessage] = {}  # handed to an event loop that has not got round to them

    @property
    def connected(self) -> bool:
        return self.consumer is not None and self._controller.blueprint.state == bootsteps.RUN

    def queues(self) -> list[str]:
        """The queues that it consumes, or did when it was last connected."""
        if tasks := getattr(self.consumer, "task_consumer", None):
            self._queues = sorted(queue.name for queue in list(tasks.queues))
        return self._queues

    def free_slots(self) -> int:
        return self._slots() - len(self._requests()) - len(self._taking)

    def capacity(self) -> int:
        """How many messages it runs and prefetches at once. A multiplier of 0, which has no limit, counts as 4."""
        return self._slots() * (1 + int(self._controller.prefetch_multiplier or 4))

    def _slots(self) -> int:
        autoscaler, pool = getattr(self._controller, "autoscaler", None), self._controller.pool
        try:
            slots = autoscaler.max_concurrency if autoscaler else pool.num_processes
        except AttributeError:  # a prefork pool has not started, or has stopped
            slots = pool.limit
        return int(slots or 1)

    def accepted(self) -> int:
        """How many tasks of any kind it has begun."""
        return int(state.all_total_count[0])

    def steps(self) -> dict[str, str]:
        """Task id and run id of each step that it is running or has prefetched."""
        return {request.id: request.kwargs.get("run_id", "") for request in self._requests(STEP_TASK)}

    def task_ids(self) -> list[str]:
        requests, children = self._requests(), self._children()
        began = {request.worker_pid: request.time_start for request in requests if request.time_start}
        for task_id, (pid, forgotten_at) in self._forgotten.copy().items():
            if pid not in children or began.get(pid, 0) > forgotten_at:
                del self._forgotten[task_id]
        return [*self.steps(), *self._forgotten.copy()]

    def killed(self) -> set[str]:
        """The steps whose process is gone. Celery itself takes several seconds more to say so."""
        begun = [request for request in self._requests(STEP_TASK) if request.worker_pid]
        children = self._children()
        return {request.id for request in begun if request.worker_pid not in children} if children else set()

    def kill_grace(self) -> float:
        return KILL_GRACE + 1 if self._children() else 0.0

    def remember_unaccepted(self) -> None:
        """Celery forgets the tasks that it has not seen start when it disconnects. A child may be running one."""
        for request in self._requests(STEP_TASK):
            pid = billiard_internals.receiving_pid(celery_internals.pool_job(request))
            if pid and request not in state.active_requests:
                self._forgotten[request.id] = (pid, time.time())

    def _requests(self, task: str | None = None) -> list[Any]:
        """Celery keeps one list for all the workers of a process."""
        held = _members(state.reserved_requests) | _members(state.active_requests)
        return [request for request in held if request.hostname == self.name and task in (None, request.type)]

    def _children(self) -> frozenset[int]:
        pool = self._controller.pool
        if not isinstance(pool, prefork.TaskPool):
            return frozenset()
        try:
            return frozenset(pool.info["processes"])
        except AttributeError:  # the pool has not started, or has stopped
            return frozenset()

    def take(self, message: StepMessage) -> None:
        """Run a step here, as if the broker had delivered it. In the shared queue, a busy worker would prefetch it."""
        consumer = self.consumer
        if consumer is None:
            return
        app = self._controller.app
        protocol, properties, body, _ = app.amqp.as_task_v2(**message.task_options())
        content_type, encoding, data = dumps(body, serializer=app.conf.task_serializer)
        delivery = BrokerMessage(
            data,
            content_type=content_type,
            content_encoding=encoding,
            accept=prepare_accept_content(app.conf.accept_content),  # or Kombu decodes only JSON
            headers=protocol | headers.decode(message.headers),
            properties={**properties, "priority": message.priority},
            delivery_info={"exchange": "", "routing_key": message.queue},
        )

        def deliver() -> None:
            if self.consumer is not None and self._taking.pop(protocol["id"], None) is not None:
                # The callbacks are how an autoscaler hears of a task.
                consumer.strategies[STEP_TASK](delivery, None, _nothing, _nothing, consumer.on_task_message)

        self._taking[protocol["id"]] = message
        consumer.call_soon(deliver)

    def connect(self, consumer: Any) -> None:
        waiting, self._taking = self._taking, {}
        self.consumer, self.has_connected = consumer, True
        # These were taken while the last connection hung, and would not be sent again for a while.
        for message in waiting.copy().values():
            self.take(message)


def _members(requests: weakref.WeakSet[Any]) -> set[Any]:
    # The event loop changes these as we look. Copying a set is atomic; walking a WeakSet is not.
    references = requests.data.copy()  # type: ignore[attr-defined]
    return {request for reference in references if (request := reference()) is not None}


def _nothing(*_: Any, **__: Any) -> None:
    """There is no broker to acknowledge to."""
