"""Imports each application's `flows` module, and makes `manage.py migrate` create the tables."""

from __future__ import annotations

from typing import Any

from django.apps import AppConfig
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules

from orchestrator.contrib.django.databases import BorrowedDatabase, is_test_database
from orchestrator.contrib.django.integration import aliases
from orchestrator.contrib.django.project import current_flows


class OrchestratorConfig(AppConfig):  # type: ignore[misc]
    name = "orchestrator.contrib.django"
    label = "orchestrator"
    flows: Any = None

    def ready(self) -> None:
        post_migrate.connect(_migrate, sender=self)
        autodiscover_modules("flows")
        # A Celery application is current only in the thread that made it, and requests are served by others.
        self.flows = current_flows()


def _migrate(using: str, **_: Any) -> None:
    if using in aliases:
        database = BorrowedDatabase(using)
        database.migrate()
        # The signal also follows the flush that ends a transactional test, which spares tables without a model.
        if is_test_database(using):
            database.empty()
