"""One request to the admin, as its pages see it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.apps import apps
from django.contrib import messages
from django.contrib.admin.utils import quote
from django.core.exceptions import PermissionDenied
from django.http import HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, reverse

from orchestrator import redaction
from orchestrator.client import browsing, reading
from orchestrator.display.graph import title_of
from orchestrator.display.text import safe
from orchestrator.errors import RunNotFound
from orchestrator.facade import Orchestrator
from orchestrator.runtime.engine import Engine
from orchestrator.snapshots import Run


class Row(NamedTuple):
    """A masked run as a table shows it."""

    run: Run
    url: str
    step: str
    hero_url: str | None


class Call:
    def __init__(self, run_admin: Any, request: Any) -> None:
        self.admin, self.request = run_admin, request
        self.flows: Orchestrator = run_admin.get_flows()
        self.engine: Engine = self.flows.engine
        self.by: str = request.user.get_username()

    @cached_property
    def now(self) -> datetime:
        return self.engine.database.now()

    def may(self, action: str) -> bool:
        return bool(self.admin.has_action_permission(self.request, action))

    def require(self, action: str) -> None:
        if not self.may(action):
            raise PermissionDenied

    # Reading.

    def visible(self, runs: Iterable[Run]) -> list[Run]:
        return [run for run in runs if self.admin.is_visible(self.request, run)]

    def runs(self, ids: Iterable[str]) -> list[Run]:
        """Those that exist and that this user may see, masked and newest first."""
        return self.visible(browsing.runs(self.engine, list(ids)))

    def detail(self, run_id: str, entries: int, before: int | None = None) -> browsing.RunDetail:
        detail = browsing.detail(self.engine, reading.run_id_of(run_id), entries, before, None)
        if not self.visible([detail.run]):
            raise reading.not_found(detail.run.id)
        return detail

    def rows(self, runs: Iterable[Run]) -> list[Row]:
        return [Row(run, self.url("change", run.id), self._step_title(run), self._hero_url(run)) for run in runs]

    def _step_title(self, run: Run) -> str:
        return title_of(browsing.definition_of(self.engine, run), run.step)

    def masked_text(self, run_id: str, text: object) -> str:
        """An error about a run, which may quote its key or its state."""
        with suppress(RunNotFound):
            text = self.flows.get(run_id).model_copy(update={"reason": str(text)}).masked().reason
        return safe(text)

    # Answering.

    def url(self, page: str, /, *arguments: str, **query: Any) -> str:
        """Values of None are left out of the query."""
        path = reverse(f"admin:orchestrator_run_{page}", args=arguments, current_app=self.admin.admin_site.name)
        text = urlencode({name: value for name, value in query.items() if value is not None})
        return str(path) + (text and f"?{text}")

    def _hero_url(self, run: Run) -> str | None:
        if run.hero is None or redaction.MASK in run.hero[1]:
            return None
        try:
            meta = apps.get_model(run.hero[0])._meta
            name = f"{self.admin.admin_site.name}:{meta.app_label}_{meta.model_name}_change"
            return str(reverse(name, args=[quote(run.hero[1])]))
        except (LookupError, ValueError, NoReverseMatch):  # it is no model, or this site does not have it
            return None

    def console_url(self, path: str) -> str | None:
        """None if the project has not mounted the console, or if this user may not open it."""
        if self.admin.has_console_permission(self.request):
            with suppress(NoReverseMatch):
                return str(reverse("orchestrator-console", args=[path]))
        return None

    def page(self, template: str, title: str, status: int = 200, /, **values: Any) -> Any:
        site = self.admin.admin_site
        self.request.current_app = site.name
        shared = {**site.each_context(self.request), "opts": self.admin.opts, "title": safe(title), "subtitle": None}
        return TemplateResponse(self.request, f"admin/orchestrator/{template}", shared | values, status=status)

    def redirect(self, address: str, message: str, level: int = messages.SUCCESS) -> Any:
        self.admin.message_user(self.request, safe(message), level)
        return HttpResponseRedirect(address)
