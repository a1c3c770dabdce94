"""The pages that a browser gets in place of the API's JSON when a request is refused. None reads the database."""

from __future__ import annotations

from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from orchestrator import errors
from orchestrator.web.console import rendering
from orchestrator.web.console.forms import SECRET

_ERRORS: dict[type[Exception], tuple[int, str]] = {
    errors.RunNotFound: (404, "No such run"),
    errors.UnknownFlow: (404, "Not found"),
    errors.InvalidTransition: (409, "That did not work"),
    errors.DuplicateRun: (409, "That did not work"),
    errors.DatabaseUnavailable: (503, "The database cannot be reached"),
    errors.SchemaError: (503, "The database is not ready"),
    errors.ConfigurationError: (503, "The server is set up wrongly"),
}


def status_of(error: Exception) -> tuple[int, str]:
    """The HTTP status for one of the engine's errors, and the heading of its page."""
    return next((found for kind, found in _ERRORS.items() if isinstance(error, kind)), (400, "That did not work"))


def is_browsing(request: Request) -> bool:
    """Whether the reply is for a person. The API answers in JSON whoever posts to it."""
    if request.method != "GET" and rendering.path_of(request).startswith("/api/"):
        return False
    return "text/html" in request.headers.get("accept", "")


def login_page(request: Request, target: str, *, wrong: bool = False) -> Response:
    """Asks for the token. `target` is the path to go on to."""
    response = rendering.render(request, "login.html", 401, next=target, wrong=wrong)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def refusal_page(
    request: Request, error: HTTPException | errors.OrchestratorError, form: Mapping[str, str] | None = None
) -> Response:
    """Says why. `form` is what was posted, which the page gives back, ready to be sent again."""
    status, heading, message = _explained(error)
    typed = {name: value for name, value in (form or {}).items() if not name.startswith(SECRET)}
    address = rendering.url(request, rendering.path_of(request), **request.query_params)
    response = rendering.render(
        request, "error.html", status, heading=heading, message=message, code=status, typed=typed, address=address
    )
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _explained(error: HTTPException | errors.OrchestratorError) -> tuple[int, str, str]:
    if not isinstance(error, HTTPException):
        return *status_of(error), str(error)
    if error.status_code == 401:
        return 401, "Your session has ended", "Nothing was changed."
    if error.status_code in (404, 405):
        return error.status_code, "No such page", "The console has no page at this address. Check how it is spelled."
    return error.status_code, "That is not allowed", str(error.detail)
