"""The admin's addresses for runs, and who may use them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import Http404
from django.urls import path
from django.views.decorators.debug import sensitive_post_parameters, sensitive_variables

from orchestrator.client.actions import ACTIONS
from orchestrator.contrib.django.admin import acting, bulk, listing, run_page
from orchestrator.contrib.django.admin.call import Call
from orchestrator.contrib.django.project import project_flows
from orchestrator.errors import InvalidInput, OrchestratorError, RunNotFound
from orchestrator.facade import Orchestrator
from orchestrator.snapshots import Run

_PERMISSIONS = {
    **dict.fromkeys([*ACTIONS, "signal", "rerun"], "orchestrator.operate_run"),
    "patch": "orchestrator.patch_run",
    "erase": "orchestrator.erase_run",
}


def outside_transactions(view: Any) -> Any:
    """Exempt a view from ATOMIC_REQUESTS. An action then locks its run, and its outcome is known before the reply."""
    for alias in connections:
        view = transaction.non_atomic_requests(alias)(view)
    return view


class RunAdmin(admin.ModelAdmin):  # type: ignore[misc]
    """Lists, shows and operates runs. It has none of the admin's own views, which work through the ORM."""

    list_per_page = 50

    def get_flows(self) -> Orchestrator:
        """The Orchestrator whose runs are shown."""
        return project_flows()

    def is_visible(self, request: Any, run: Run) -> bool:
        """Override it to keep a user to some runs, such as one tenant's. `run` is masked, and may lack its state."""
        return True

    @property
    def shows_every_run(self) -> bool:
        return type(self).is_visible is RunAdmin.is_visible

    def has_view_permission(self, request: Any, obj: Any = None) -> bool:
        return bool(request.user.has_perm("orchestrator.view_run"))

    def has_action_permission(self, request: Any, action: str) -> bool:
        """`action` is a name such as "pause", "signal" or "erase"."""
        if action not in _PERMISSIONS:
            return False
        return self.has_view_permission(request) and bool(request.user.has_perm(_PERMISSIONS[action]))

    def has_console_permission(self, request: Any) -> bool:
        """The console shows every run, so it is closed to those who may see only some."""
        return self.has_view_permission(request) and (self.shows_every_run or request.user.is_superuser)

    def has_add_permission(self, request: Any) -> bool:
        return False

    def has_change_permission(self, request: Any, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: Any, obj: Any = None) -> bool:
        return False

    def get_urls(self) -> list[Any]:
        pages: list[tuple[str, Callable[..., Any], str]] = [
            ("", listing.list_page, "changelist"),
            ("selected/", bulk.selection_page, "selected"),
            ("<str:run_id>/", run_page.run_page, "change"),
            ("<str:run_id>/<str:name>/", acting.action_page, "action"),
        ]
        return [path(route, self._view(page), name=f"orchestrator_run_{name}") for route, page, name in pages]

    def _view(self, page: Callable[..., Any]) -> Any:
        def view(request: Any, **arguments: str) -> Any:
            if not self.has_view_permission(request):
                raise PermissionDenied
            call = Call(self, request)
            try:
                return page(call, **arguments)
            except RunNotFound as error:
                raise Http404(str(error)) from None
            except OrchestratorError as error:
                status = 400 if isinstance(error, InvalidInput) else 503
                return call.page("problem.html", "That did not work", status, problem=str(error))

        # Django's error reports would otherwise hold a run's state, and what was typed into a patch.
        guarded = sensitive_post_parameters()(sensitive_variables()(view))
        return outside_transactions(self.admin_site.admin_view(guarded))
