"""The console as a Django view, behind the admin's login and under the permissions of `RunAdmin`."""

from __future__ import annotations

import functools
import re
from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.core.handlers.asgi import ASGIRequest
from django.db import connections
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import include, path
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.debug import sensitive_post_parameters, sensitive_variables
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Scope

from orchestrator.client.actions import ACTIONS
from orchestrator.contrib.django.admin.run_admin import outside_transactions
from orchestrator.contrib.django.models import Run
from orchestrator.facade import Orchestrator
from orchestrator.web.access import SAFE_METHODS
from orchestrator.web.app import create_app
from orchestrator.web.exchange import Exchange

_FORM = "application/x-www-form-urlencoded"
# Where the console takes a form whose `action` names what is done to runs.
_RUN_FORMS = re.compile(r"runs/[^/]+|bulk")
# Where the address names it.
_OWN_FORMS = re.compile(r"runs/[^/]+/(patch|erase)")


def console_urls(site: Any = admin.site) -> Any:
    """The console and the HTTP API, for a project's `urlpatterns`. `site` must have runs registered.

    >>> urlpatterns = [path("flows/", console_urls()), path("admin/", admin.site.urls)]
    """

    def view(request: Any, rest: str = "", **_: Any) -> Any:
        return _answer(site.get_model_admin(Run), request, rest)

    # The console's forms carry no token. A write must show where it came from instead, and the gate checks that.
    guarded = csrf_exempt(sensitive_post_parameters()(sensitive_variables()(view)))
    whole = outside_transactions(site.admin_view(guarded, cacheable=True))
    return include([path(route, whole, name="orchestrator-console") for route in ("", "<path:rest>")])


def _answer(run_admin: Any, request: Any, rest: str) -> Any:
    if not run_admin.has_console_permission(request):
        raise PermissionDenied
    # Encoded afresh, so that the console cannot read another action in a form than the one that is checked here.
    is_form = request.method == "POST" and request.content_type == _FORM
    body = request.POST.urlencode().encode() if is_form else request.body
    scope = _scope(request, rest, body)
    scope["django"] = (request.user.get_username(), _refusal(run_admin, request, rest))
    may_act = any(run_admin.has_action_permission(request, name) for name in (*ACTIONS, "patch", "erase"))
    # Other pages are read-only to an operator, which also masks the credentials in a pipeline's text.
    may_write = request.user.is_superuser or (may_act and rest.partition("/")[0] in ("", "runs", "bulk", "search"))
    return _response(request, Exchange(_app(run_admin.get_flows(), not may_write), scope, body))


def _refusal(run_admin: Any, request: Any, rest: str) -> str | None:
    """Why the request is refused, if it is."""
    if request.method in SAFE_METHODS:
        return None
    if "Sec-Fetch-Site" not in request.headers and "Origin" not in request.headers:
        return "The request does not say which site it comes from. Send the header Origin."
    if request.user.is_superuser:
        return None
    needed = _actions_in(request, rest) if request.content_type == _FORM else []
    if not needed:
        return "Only a superuser may do this."
    if not all(run_admin.has_action_permission(request, name) for name in needed):
        return "You do not have the permission for this action."
    return None


def _actions_in(request: Any, rest: str) -> list[str]:
    """What a form does to runs. Erasing by force also stops live ones."""
    if own := _OWN_FORMS.fullmatch(rest):
        return [own[1], "cancel"] if any(request.POST.getlist("force")) else [own[1]]
    return request.POST.getlist("action", [""]) if _RUN_FORMS.fullmatch(rest) else []


@functools.cache
def _app(flows: Orchestrator, read_only: bool) -> ASGIApp:
    return create_app(flows, auth=_caller, read_only=read_only)


def _caller(request: Request) -> str:
    name, refusal = request.scope["django"]
    if refusal:
        raise HTTPException(403, refusal)
    return str(name)


def _scope(request: Any, rest: str, body: bytes) -> Scope:
    headers = {name.lower(): value for name, value in request.headers.items()}
    headers |= {"host": request.get_host(), "content-length": str(len(body))}
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": request.scheme,
        "path": request.path,
        "root_path": request.path.removesuffix(rest).removesuffix("/"),
        "query_string": request.GET.urlencode().encode(),
        "headers": [(name.encode("latin-1"), str(value).encode("latin-1")) for name, value in headers.items()],
    }


def _response(request: Any, exchange: Exchange) -> Any:
    headers = dict(exchange.headers)
    if "content-length" in headers:
        return HttpResponse(b"".join(exchange.chunks()), status=exchange.status, headers=headers)
    # A stream may stay open for hours, and Django would keep its connections until the end.
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()
    # Given the other kind of iterator, Django would read it to its end before sending anything.
    chunks = exchange.achunks() if isinstance(request, ASGIRequest) else exchange.chunks()
    return StreamingHttpResponse(chunks, status=exchange.status, headers=headers)
