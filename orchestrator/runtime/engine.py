"""The services that the parts of one Orchestrator share."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import tzinfo
from functools import cached_property, lru_cache, partial
from typing import Any

from celery import Celery
from tzlocal import get_localzone

from orchestrator.authoring.bounds import Bounds
from orchestrator.authoring.timetables import Schedule
from orchestrator.machine.routing import Rules
from orchestrator.runtime.described_flows import DescribedFlows
from orchestrator.runtime.environment import Environment
from orchestrator.runtime.integration import Integration
from orchestrator.runtime.logs import Logs
from orchestrator.runtime.observers import Observers
from orchestrator.runtime.registry import Registry
from orchestrator.settings import Settings, read_settings
from orchestrator_stores.db.database import Database
from orchestrator_stores.errors import ConfigurationError
from orchestrator_tasks import routing

log = logging.getLogger("orchestrator")


class Engine:
    """What depends on the configuration is made on first use, since an application may be configured after import."""

    def __init__(
        self,
        app: Celery,
        integration: Integration,
        given: Mapping[str, Any],
        private_queue: str | None,
        make_environment: Callable[[Engine], Environment],
    ) -> None:
        self.app = app
        self.integration = integration
        self.private_queue = private_queue  # in embedded mode, where every message goes
        self.registry = Registry(DescribedFlows(lambda: self.database, lambda: self.bounds))
        self.observers = Observers([Logs()])
        self.schedules: dict[str, Schedule] = {}
        self.schedule_sources: list[Callable[[], Iterable[Schedule]]] = []  # each call is a query
        self.environment = self._usual_environment = make_environment(self)
        self._given = given
        self._lent_database: Database | None = None

    @contextmanager
    def use(self, environment: Environment, database: Database | None = None) -> Iterator[None]:
        """Replace the environment, and the database if one is given, for the length of the block."""
        if self.environment is not self._usual_environment:
            raise ConfigurationError("This Orchestrator already has a harness or a worker in this process.")
        self.environment, self._lent_database = environment, database
        try:
            yield
        finally:
            self.environment, self._lent_database = self._usual_environment, None

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self._given, self.app.conf)

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.settings.max_state_bytes, self.settings.max_depth)

    @property
    def database(self) -> Database:
        return self._lent_database or self._own_database

    @cached_property
    def _own_database(self) -> Database:
        return self.integration.database(max_connections=self.settings.max_connections)

    @property
    def rules(self) -> Rules:
        return self._rules[self.environment.reaches_workers]

    @cached_property
    def _rules(self) -> dict[bool, Rules]:
        settings = self.settings
        return {True: Rules(settings, self.queue_for, settings.horizon), False: Rules(settings, self.queue_for, None)}

    def queue_for(self, label: str) -> str:
        """The queue that `task_routes` names for a step's label: the workers' routes, if only they have the flow."""
        return self.registry.described_route(label) or self._own_queue_for(label)

    @cached_property
    def _own_queue_for(self) -> Callable[[str], str]:
        """The routes are asked once for each label."""
        return lru_cache(maxsize=4096)(partial(routing.step_queue, self.app))

    @property
    def default_queue(self) -> str:
        return routing.default_queue(self.app)

    @property
    def timezone(self) -> str | tzinfo:
        """The zone of a schedule that names none. It is the one that `celery beat` uses."""
        zone: str | tzinfo | None = self.app.conf.timezone
        if zone:
            return zone
        return "UTC" if self.app.conf.enable_utc else get_localzone()
