"""Runs in Django's admin. Django imports this package if `django.contrib.admin` is installed."""

from django.contrib import admin

from orchestrator.contrib.django.admin.inline import RunInline
from orchestrator.contrib.django.admin.run_admin import RunAdmin
from orchestrator.contrib.django.models import Run

__all__ = ["RunAdmin", "RunInline"]

admin.site.register(Run, RunAdmin)
