"""Finds the project's Orchestrator."""

from __future__ import annotations

from typing import TYPE_CHECKING

from celery import current_app
from django.apps import apps

from orchestrator.errors import ConfigurationError

if TYPE_CHECKING:
    from orchestrator.facade import Orchestrator


def current_flows() -> Orchestrator | None:
    """That of the Celery application which is current in this thread."""
    return getattr(current_app, "flows", None)


def project_flows() -> Orchestrator:
    """The same one in every thread."""
    flows: Orchestrator | None = apps.get_app_config("orchestrator").flows or current_flows()
    if flows is None:
        raise ConfigurationError(
            "The project's Celery application has no Orchestrator. Add `flows = Orchestrator(app, "
            'django="default")` to its celery.py, and import that module in its __init__.py.'
        )
    return flows
