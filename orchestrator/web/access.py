"""Who may ask what. `gate.py` applies these rules to every request, before any route sees it."""

from __future__ import annotations

import hmac
import inspect
import ipaddress
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from orchestrator.errors import ConfigurationError
from orchestrator.runtime.engine import Engine
from orchestrator.web.sessions import Sessions

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")

_TOKEN = re.compile(r"[\x21-\x7e]{16,1000}")
_FORWARDING = ("forwarded", "via", "x-forwarded-", "x-real-ip")


@dataclass(frozen=True)
class Loopback:
    """No token: only programs on this machine are answered, and only if they ask for it by a local name."""


Verdict = str | bool | None
Auth = str | Loopback | Callable[[Request], Verdict | Awaitable[Verdict]]


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return (host or "").lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Access:
    """The rules of one server. A route that is reached has passed them."""

    def __init__(self, engine: Engine, auth: Auth, *, read_only: bool = False) -> None:
        if isinstance(auth, str) and not _TOKEN.fullmatch(auth):
            raise ConfigurationError(
                "The token must be at least 16 ASCII characters, without spaces. Make one with `openssl rand -hex 24`."
            )
        if isinstance(auth, type) or not (isinstance(auth, str | Loopback) or callable(auth)):
            raise ConfigurationError(
                "auth= takes a token, Loopback(), or a function of the request that returns the caller's name."
            )
        self._auth = auth
        self.read_only = read_only
        self.uses_token = isinstance(auth, str)
        self.sessions = Sessions(engine, auth) if isinstance(auth, str) else None

    def actor(self, request: Request) -> str:
        """The name to keep in a run's history, as `by=`."""
        return str(request.state.orchestrator_actor)

    async def identify(self, request: Request) -> str:
        """The caller's name, or `HTTPException`."""
        auth = self._auth
        if isinstance(auth, Loopback):
            _refuse_strangers(request)
            return "local"
        if isinstance(auth, str):
            scheme, _, offered = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and self.is_token(offered):
                return "token"
            assert self.sessions is not None
            if await run_in_threadpool(self.sessions.is_open, request):
                return "token"
            message = "This server needs its token. Send the header `Authorization: Bearer <token>`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        verdict = await run_in_threadpool(auth, request)
        name = await verdict if inspect.isawaitable(verdict) else verdict
        # Anything else, such as an anonymous user's object or a redirect, is truthy without meaning yes.
        if name is True or (isinstance(name, str) and name):
            return "http" if name is True else name
        raise HTTPException(403, "The application does not allow you here. Sign in to it first.")

    def is_token(self, offered: str) -> bool:
        return isinstance(self._auth, str) and _equal(offered.strip(), self._auth)


def _equal(offered: str, expected: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), expected.encode())


def _refuse_strangers(request: Request) -> None:
    remedy = "Without a token this server answers only its own machine. Set ORCHESTRATOR_TOKEN."
    if request.client and not is_loopback(request.client.host):
        raise HTTPException(403, f"The request comes from another machine. {remedy}")
    # A web page can point a name of its own at 127.0.0.1, and is then on the same origin as this server.
    named = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.]+))(?::\d+)?", request.headers.get("host", ""))
    if not (named and is_loopback(named[1] or named[2])):
        raise HTTPException(403, f"The Host header is not localhost. {remedy}")
    if any(name.startswith(_FORWARDING) for name in request.headers):
        raise HTTPException(403, f"The request has come through a proxy. {remedy}")


def refuse_other_sites(request: Request) -> None:
    """A page of another site may link here, and do nothing else. Programs send neither of these headers."""
    headers = request.headers
    if request.method in SAFE_METHODS and headers.get("sec-fetch-dest") == "document":
        return
    if site := headers.get("sec-fetch-site"):
        foreign = site not in ("same-origin", "none")
    else:  # browsers leave that header out over plain HTTP
        foreign = "origin" in headers and _host_of(headers["origin"]) != headers.get("host", "").lower()
    if foreign:
        raise HTTPException(403, "A page of another site sent this request, so it is refused.")


def _host_of(origin: str) -> str | None:
    try:
        return urlsplit(origin).netloc.lower() or None
    except ValueError:
        return None
