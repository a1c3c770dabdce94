"""What the parts of one Orchestrator share: its database, its broker, its definitions and its observers."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta, tzinfo
from functools import cached_property, lru_cache, partial
from typing import Any, Protocol, TypeVar

from celery import Celery
from tzlocal import get_localzone

from orchestrator.authoring.bounds import Bounds
from orchestrator.authoring.timetables import Schedule
from orchestrator.errors import InvalidInput
from orchestrator.machine.routing import Rules, resend_time
from orchestrator.runtime.integration import Integration
from orchestrator.runtime.logs import Logs
from orchestrator.runtime.observers import Observer
from orchestrator.runtime.registry import Registry
from orchestrator.settings import Settings, read_settings
from orchestrator_stores.db.database import Database
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.runs import due
from orchestrator_tasks import headers, routing
from orchestrator_tasks.messages import Probe, StepMessage
from orchestrator_tasks.publisher import Publisher

log = logging.getLogger("orchestrator")
T = TypeVar("T")
_SENT_TOGETHER = 100
EAGER_ADVICE = (
    "task_always_eager does not run flows. In a test, start them inside `with Harness(flows) as h:` and call "
    "`h.drain()`. Otherwise start a worker, or stay inside `with flows.worker():`."
)


class MessageSender(Protocol):
    def send(self, messages: Sequence[StepMessage | Probe]) -> int:
        """Returns how many were sent before the first failure."""

    def send_promptly(self, messages: Sequence[StepMessage]) -> None: ...


class Engine:
    """Everything here is made on first use, since an application may be configured after its import."""

    def __init__(
        self, app: Celery, integration: Integration, given: Mapping[str, Any], private_queue: str | None
    ) -> None:
        self.app = app
        self.integration = integration
        self.private_queue = private_queue  # in embedded mode, where every message goes
        self.registry = Registry()
        self.observers: list[Observer] = [Logs()]
        self.schedules: dict[str, Schedule] = {}
        self.schedule_sources: list[Callable[[], Iterable[Schedule]]] = []  # each call is a query
        self.sender: MessageSender = Publisher(app, lambda count: self.tell("publish_failed", count), private_queue)
        self.reachable = private_queue is None  # whether a message sent from this process can reach a worker
        self.simulated = False  # under the harness, where waiting would be for ever
        self.has_worker = False
        self.before_checkpoint: Callable[[], None] | None = None  # where the harness kills a step
        self._given = given
        self._warned_of_eager = False

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self._given, self.app.conf)

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.settings.max_state_bytes, self.settings.max_depth)

    @cached_property
    def database(self) -> Database:
        return self.integration.database(max_connections=self.settings.max_connections)

    @cached_property
    def _rules(self) -> dict[bool, Rules]:
        settings = self.settings
        return {sends: Rules(settings, self.queue_for, settings.horizon if sends else None) for sends in (True, False)}

    @cached_property
    def queue_for(self) -> Callable[[str], str]:
        """Gives the queue that `task_routes` names for a step's label. The routes are asked once for each label."""
        return lru_cache(maxsize=4096)(partial(routing.step_queue, self.app))

    @property
    def default_queue(self) -> str:
        return routing.default_queue(self.app)

    @property
    def rules(self) -> Rules:
        return self._rules[self.reachable]

    @property
    def timezone(self) -> str | tzinfo:
        """The zone of a schedule that names none. It is the one that `celery beat` uses."""
        zone: str | tzinfo | None = self.app.conf.timezone
        if zone:
            return zone
        return "UTC" if self.app.conf.enable_utc else get_localzone()

    def starting_headers(self, run: RunRow) -> str | None:
        """The Celery headers that the application gives to a task that is sent from here, as JSON."""
        try:
            return headers.capture(self.app, message_for(run, run.created_at))
        except TypeError as error:
            raise InvalidInput(f"A run keeps its Celery headers, so each must be a JSON value: {error}.") from error

    @property
    def is_eager(self) -> bool:
        """Whether the application runs its tasks where they are called, and so may have no worker for a run."""
        return bool(self.app.conf.task_always_eager) and not (self.simulated or self.has_worker)

    def tell(self, what: str, *arguments: Any) -> None:
        for observer in self.observers:
            try:
                getattr(observer, what)(*arguments)
            except Exception:
                log.exception("An observer failed in %s", what)

    def log_unexpected(self, doing: str, error: BaseException) -> None:
        """Log an error from work that the sweeper will do again."""
        if isinstance(error, DatabaseUnavailable):
            log.warning("Could not %s. %s", doing, error)
        else:
            log.error("Could not %s", doing, exc_info=error)
            self.tell("unclassified", error)

    def send(self, runs: Iterable[RunRow], *, in_worker: bool = False) -> None:
        now = self.database.estimate()
        if messages := [message_for(run, now) for run in runs]:
            (self.sender.send if in_worker else self.sender.send_promptly)(messages)

    def announce_start(self, runs: Sequence[RunRow], *, in_worker: bool = False) -> None:
        """Only ever after the commit. Listeners hear first, or a quick worker could tell them of a step before."""
        for run in runs:
            self.tell("started", run)
        if not in_worker and not self._warned_of_eager and self.is_eager:
            self._warned_of_eager = True
            log.warning(EAGER_ADVICE)
        due_soon = [run for run in runs if run.resend_at]
        for first in range(0, len(due_soon), _SENT_TOGETHER):
            some = due_soon[first : first + _SENT_TOGETHER]
            self.send(some if len(due_soon) <= _SENT_TOGETHER else self._in_good_time(some), in_worker=in_worker)

    def _in_good_time(self, runs: list[RunRow]) -> list[RunRow]:
        """A message that leaves after its run's `resend_at` is taken for lost, so a long batch puts that time off.

        Returns the runs that no sweeper has sent in the meantime.
        """
        now = self.database.estimate()
        soon = now + timedelta(seconds=self.settings.resend_after / 2)
        if any(run.resend_at and run.resend_at < soon for run in runs):
            with contextlib.suppress(DatabaseUnavailable):
                return due.mark_sent(self.database, runs, lambda run: resend_time(run, now, self.settings))
        return runs

    def announce(self, transition: Transition, *, in_worker: bool = False) -> None:
        """Only ever after the commit."""
        run = transition.run
        self.tell("committed", transition)
        if run.resend_at and run.fence != transition.before.fence:
            self.send([run], in_worker=in_worker)
        if transition.children:
            self.announce_start(transition.children, in_worker=in_worker)

    def retry_during_outage(self, action: Callable[[], T]) -> T:
        """Wait out a database outage, for a worker that holds a run. Giving up would make its attempt a crash."""
        pause = 0.05
        while True:
            try:
                return action()
            except DatabaseUnavailable as error:
                if pause == 0.05:
                    log.warning("%s. Waiting for it.", error)
                time.sleep(pause)
                pause = min(pause * 2, 1.0)


def message_for(run: RunRow, now: datetime) -> StepMessage:
    countdown = max(((run.due_at or now) - now).total_seconds(), 0.0)
    label = run.label or run.flow
    return StepMessage(run.id, run.fence, label, run.queue, run.priority, countdown, run.timeout, run.headers)
