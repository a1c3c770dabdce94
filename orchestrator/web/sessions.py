"""The sessions of browsers that have signed in with the token."""

from __future__ import annotations

import hashlib
import hmac
import re
import secrets
import time
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from orchestrator.client import admin
from orchestrator.runtime.engine import Engine

COOKIE = "orchestrator_session"
SESSION_SECONDS = 12 * 3600

_COOKIE_VALUE = re.compile(r"(?P<until>[0-9]{1,10})\.(?P<id>[0-9a-f]{32})\.(?P<signature>[0-9a-f]{64})")


class Sessions:
    """A cookie holds an id and a time, signed with the token, so changing the token ends every session.

    A sign-out is stored in the database, so that every server refuses the cookie from then on.
    """

    def __init__(self, engine: Engine, token: str) -> None:
        self._engine, self._token = engine, token

    def begin(self, request: Request, response: Response) -> None:
        until, session_id = str(int(time.time()) + SESSION_SECONDS), secrets.token_hex(16)
        response.set_cookie(
            COOKIE,
            f"{until}.{session_id}.{self._signature(until, session_id)}",
            max_age=SESSION_SECONDS,
            path=_cookie_path(request),
            secure=request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:"),
            httponly=True,
            samesite="lax",
        )

    def is_open(self, request: Request) -> bool:
        cookie = self._valid_cookie(request)
        return cookie is not None and not admin.has_session_ended(self._engine, cookie["id"])

    def end(self, request: Request) -> None:
        if cookie := self._valid_cookie(request):
            admin.end_session(self._engine, cookie["id"], datetime.fromtimestamp(int(cookie["until"]), UTC))

    def forget(self, request: Request, response: Response) -> None:
        """Have the browser delete its cookie."""
        response.delete_cookie(COOKIE, path=_cookie_path(request))

    def _valid_cookie(self, request: Request) -> re.Match[str] | None:
        """The parts of the request's cookie, if it was signed with this token and has not expired."""
        cookie = _COOKIE_VALUE.fullmatch(request.cookies.get(COOKIE, ""))
        if cookie is None or int(cookie["until"]) <= time.time():
            return None
        if not hmac.compare_digest(cookie["signature"], self._signature(cookie["until"], cookie["id"])):
            return None
        return cookie

    def _signature(self, until: str, session_id: str) -> str:
        return hmac.new(self._token.encode(), f"session {until} {session_id}".encode(), hashlib.sha256).hexdigest()


def _cookie_path(request: Request) -> str:
    return str(request.scope.get("root_path") or "/")
