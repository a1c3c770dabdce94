"""A hero's runs, on its page."""

from __future__ import annotations

from typing import Any

from django import forms
from django.contrib.admin.options import InlineModelAdmin
from django.core import checks

from orchestrator.client import browsing, reading
from orchestrator.contrib.django.admin.call import Call
from orchestrator.contrib.django.models import Run
from orchestrator.errors import OrchestratorError


class _NoForms(forms.formset_factory(forms.Form, extra=0)):  # type: ignore[misc]
    """What the admin needs of an inline's formset. It reads nothing from the request, and saves nothing."""

    new_objects = changed_objects = deleted_objects = ()

    def __init__(self, prefix: str, **_: Any) -> None:
        super().__init__(prefix=prefix)

    @classmethod
    def get_default_prefix(cls) -> str:
        return "runs"

    def get_queryset(self) -> list[Any]:
        return []

    def is_valid(self) -> bool:
        return True

    def save(self, commit: bool = True) -> list[Any]:
        return []


class RunInline(InlineModelAdmin):  # type: ignore[misc]
    """Lists the newest runs whose hero is the page's object. No foreign key joins them, so no delete cascades.

    >>> class OrderAdmin(admin.ModelAdmin):
    ...     inlines = [RunInline]
    """

    model = Run
    template = "admin/orchestrator/inline.html"
    list_per_page = 20

    class Media:
        css = {"all": ["orchestrator/admin.css"]}

    def check(self, **_: Any) -> list[Any]:
        if self.admin_site.is_registered(Run):
            return []
        hint = "Call site.register(orchestrator.contrib.django.models.Run, RunAdmin)."
        message = f"RunInline links to runs, which the admin site {self.admin_site.name!r} does not have."
        return [checks.Error(message, hint, type(self), "orchestrator.E001")]

    def has_view_permission(self, request: Any, obj: Any = None) -> bool:
        return bool(self.admin_site.get_model_admin(Run).has_view_permission(request))

    def has_add_permission(self, request: Any, obj: Any) -> bool:
        return False

    def has_change_permission(self, request: Any, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: Any, obj: Any = None) -> bool:
        return False

    def get_fieldsets(self, request: Any, obj: Any = None) -> list[Any]:
        return []

    def get_formset(self, request: Any, obj: Any = None, **_: Any) -> type:
        # The template calls it, so a save reads no runs.
        def listing(formset: Any) -> dict[str, Any] | None:
            return self._listing(request, obj) if obj is not None and self.has_view_permission(request, obj) else None

        return type("RunFormSet", (_NoForms,), {"listing": listing})

    def _listing(self, request: Any, hero: Any) -> dict[str, Any]:
        try:
            call = Call(self.admin_site.get_model_admin(Run), request)
            which = reading.to_filter(call.engine, {"hero": (type(hero), hero.pk)})
            found = browsing.search(call.engine, which, self.list_per_page)
            every = call.url("changelist", hero_type=which.hero_type, hero=which.hero_id)
            return {"rows": call.rows(call.runs(found.ids)), "more": every if found.resume else None}
        except OrchestratorError as error:  # the hero's page must still work
            return {"problem": str(error)}
