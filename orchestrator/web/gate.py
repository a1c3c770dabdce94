"""The middleware in front of every route: access, read-only mode, the size of a request, and signing in."""

from __future__ import annotations

from urllib.parse import parse_qs, parse_qsl, quote

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator.errors import OrchestratorError
from orchestrator.web import console
from orchestrator.web.access import SAFE_METHODS, Access, refuse_other_sites
from orchestrator.web.console.refusals import is_browsing, login_page, refusal_page
from orchestrator.web.console.rendering import path_of, root_of
from orchestrator.web.problems import refusal
from orchestrator.web.sessions import Sessions

_LOGIN_BYTES = 16_384
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    # With `no-referrer`, browsers would send `Origin: null` from our own forms.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Gate:
    def __init__(self, app: ASGIApp, access: Access, max_bytes: int) -> None:
        self._app, self._access, self._max_bytes = app, access, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope, receive)
        try:
            answer = await self._admit(request)
        except ClientDisconnect:
            return
        except (HTTPException, OrchestratorError) as error:
            answer = refusal(request, error)
        if isinstance(answer, Response):
            await answer(scope, receive, send_with_headers)
        else:
            await self._app(scope, _replay(answer, receive), send_with_headers)

    async def _admit(self, request: Request) -> Response | bytes:
        """The reply, or the body to hand on."""
        access, path, writes = self._access, path_of(request), request.method not in SAFE_METHODS
        if (path == "/healthz" or path in console.PUBLIC_PATHS) and not writes:
            return b""
        refuse_other_sites(request)
        if access.sessions and request.method == "POST" and path in ("/login", "/logout"):
            return await self._change_session(request, path, access.sessions)
        try:
            request.state.orchestrator_actor = await access.identify(request)
        except (HTTPException, OrchestratorError) as error:
            if not is_browsing(request):
                raise
            return await self._turn_away(request, error)
        if writes and access.read_only:
            raise HTTPException(403, "This server is read-only.")
        return await _body(request, self._max_bytes)

    async def _turn_away(self, request: Request, error: HTTPException | OrchestratorError) -> Response:
        """A browser gets back the form that it posted. It is from this site, so no other can have a form offered."""
        if request.method == "POST":
            body = await _body(request, self._max_bytes)
            return refusal_page(request, error, dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True)))
        if self._access.uses_token and isinstance(error, HTTPException):
            query = request.scope["query_string"].decode("latin-1")
            return login_page(request, quote(path_of(request)) + (query and f"?{query}"))
        return refusal_page(request, error)

    async def _change_session(self, request: Request, path: str, sessions: Sessions) -> Response:
        form = parse_qs((await _body(request, _LOGIN_BYTES)).decode("latin-1"))
        target = form.get("next", ["/"])[0]
        # Browsers read `//host` and `/\host` as another site. The redirect percent-encodes the backslash.
        target = "/" + target.lstrip("/")
        response = RedirectResponse(root_of(request) + target, 303)
        if path == "/logout":
            return await _sign_out(request, sessions, response)
        if not self._access.is_token(form.get("token", [""])[0]):
            return login_page(request, target, wrong=True)
        sessions.begin(request, response)
        return response


async def _sign_out(request: Request, sessions: Sessions, response: Response) -> Response:
    try:
        await run_in_threadpool(sessions.end, request)
    except OrchestratorError as error:
        outcome = "This browser is signed out, but a copy of its cookie would work until the session expires."
        response = refusal(request, type(error)(f"{outcome} {error}"))
    sessions.forget(request, response)
    return response


async def _body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"The request is larger than the limit of {limit:,} bytes (max_request_bytes).")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def _replay(body: bytes, receive: Receive) -> Receive:
    pending = [body]

    async def again() -> Message:
        return {"type": "http.request", "body": pending.pop(), "more_body": False} if pending else await receive()

    return again
