"""Flows in a Django project: `Orchestrator(app, django="default")`, with this package in `INSTALLED_APPS`."""

from orchestrator.contrib.django.integration import DjangoIntegration

__all__ = ["DjangoIntegration"]
