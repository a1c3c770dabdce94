"""`http/request`: one call to an address that the application has allowed."""

from __future__ import annotations

import logging
import re
import ssl
import time
from collections.abc import Iterable
from os import PathLike
from typing import Annotated, Any, Literal
from urllib.parse import unquote

import httpx
from pydantic import BeforeValidator

from orchestrator.pipelines import effects
from orchestrator.pipelines.errors import TaskFailed, TaskRefused
from orchestrator.pipelines.handlers import replies
from orchestrator.pipelines.handlers.base import Evaluation
from orchestrator.pipelines.handlers.replies import address
from orchestrator.pipelines.values import shown
from orchestrator_stores.errors import ConfigurationError

_MAX_REDIRECTS = 10
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)
_NOT_SENT_AGAIN = (
    "The request may have been carried out, so it is not sent again. Check that before restarting the job. "
    "If it is safe to send twice, give the task 'idempotent: true'."
)
_PORTS = {"http": 80, "https": 443}

_Method = Annotated[
    Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"],
    BeforeValidator(lambda method: str(method).upper()),
]
_Scalar = str | bool | int | float


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.raw_host.decode().lower(), url.port or _PORTS.get(url.scheme)


def _shorten_logged_url(record: logging.LogRecord) -> bool:
    """httpx logs each request's whole URL. That of a pipeline's request is cut down to its host."""
    if effects.current.get(None) and isinstance(record.args, tuple):
        record.args = tuple(address(each) if isinstance(each, httpx.URL) else each for each in record.args)
    return True


def _trusting(ca_file: str | PathLike[str]) -> ssl.SSLContext:
    context = httpx.create_ssl_context(trust_env=False)
    try:
        context.load_verify_locations(ca_file)
    except OSError as error:
        problem = f"enable_http's ca_file {str(ca_file)!r} must be a file of certificates in PEM format"
        raise ConfigurationError(f"{problem}: {error.strerror}.") from None
    return context


def _climbs(path: str) -> bool:
    return any(segment.split(";")[0] in (".", "..") for segment in re.split(r"[/\\]", unquote(path)))


class Http:
    """The application's allow list and settings for requests."""

    def __init__(
        self, allow: Iterable[str], timeout: float, proxy: str | None, ca_file: str | PathLike[str] | None
    ) -> None:
        self.allow = [self._entry(entry) for entry in allow]
        self.timeout = timeout
        self.proxy = proxy
        self.verify = True if ca_file is None else _trusting(ca_file)
        logging.getLogger("httpx").addFilter(_shorten_logged_url)

    @staticmethod
    def _entry(entry: str) -> httpx.URL:
        try:
            url = httpx.URL(entry if "://" in entry else f"https://{entry}")
            host = _origin(url)[1].removeprefix("*.")
            if url.scheme in _PORTS and host and "*" not in host + url.path and not (url.query or url.userinfo):
                return url
        except httpx.InvalidURL:
            pass
        raise ConfigurationError(
            "Write each entry of enable_http's allow list as in api.example.com, *.example.com or "
            "http://billing:8000/v1, without a password or a query."
        )

    def _check(self, url: httpx.URL) -> None:
        scheme, host, port = _origin(url)
        for entry in self.allow:
            its_scheme, its_host, its_port = _origin(entry)
            if (
                (scheme, port) == (its_scheme, its_port)
                and (host.endswith(its_host[1:]) if its_host.startswith("*.") else host == its_host)
                and f"{url.path}/".startswith(entry.path.rstrip("/") + "/")
                and not _climbs(url.path)
            ):
                return
        on_a_listed_host = any(_origin(entry) == _origin(url) for entry in self.allow)
        what = f"This path of {address(url)}" if on_a_listed_host else address(url)
        raise TaskRefused(f"{what} is not in enable_http's allow list.")

    def request(
        self,
        ctx: Any,
        url: Annotated[str, Evaluation.URL],
        method: _Method = "GET",
        headers: dict[str, str] | None = None,
        query: dict[str, _Scalar | list[_Scalar]] | None = None,
        json: Any = None,
        form: dict[str, _Scalar | list[_Scalar]] | None = None,
        body: str | None = None,
        idempotent: bool | None = None,
    ) -> dict[str, Any]:
        """Sends a request, and gives the reply's `status`, `headers` and `body`."""
        if [json, form, body].count(None) < 2:
            raise TaskRefused("Give only one of 'json', 'form' and 'body'.")
        if _climbs(re.split(r"[?#]", url)[0]):
            raise TaskRefused("The path of 'url' must not hold '.' or '..' as a segment.")
        given = headers or {}
        for name, value in given.items():
            if name.lower() == "host" or not (name + value).isascii() or not (name + value).isprintable():
                raise TaskRefused(f"The header {shown(name)} must be one line of ASCII, and not Host.")
        with httpx.Client(timeout=self.timeout, proxy=self.proxy, verify=self.verify, trust_env=False) as client:
            try:
                target = httpx.URL(url)
                auth = httpx.BasicAuth(target.username, target.password) if target.userinfo else None
                target = target.copy_with(userinfo=b"")
                target = target.copy_merge_params(query) if query else target
                self._check(target)
                request = client.build_request(method, target, headers=given, json=json, data=form, content=body)
            except (httpx.InvalidURL, UnicodeError):
                raise TaskRefused("'url' is not a valid URL.") from None
            if auth:
                request = next(auth.auth_flow(request))
            if ctx is not None and method in ("POST", "PATCH"):
                request.headers.setdefault("Idempotency-Key", ctx.idempotency_key)
            return self._send(client, request, given, effects.may_repeat(method, idempotent))

    def _send(
        self, client: httpx.Client, request: httpx.Request, given: Iterable[str], idempotent: bool
    ) -> dict[str, Any]:
        """Send the request. One that is not idempotent may be retried only if no server has acted on it."""
        call, statuses = f"{request.method} {address(request.url)}", list[int]()
        try:
            reply = self._follow(client, request, given, statuses)
        except httpx.LocalProtocolError:
            raise TaskRefused("A name or value in 'headers' is not valid in HTTP.") from None
        except httpx.HTTPError as error:
            failure = TaskFailed(f"{call} failed with {type(error).__name__}: {error}{_advice(error)}")
            unanswered = not isinstance(error, _NEVER_SENT)
        except TaskFailed as error:
            failure, unanswered = error, False
        else:
            if not idempotent:
                effects.of_this_attempt().unrepeatable = call
            return reply
        may_have_acted = unanswered or any(status not in (307, 308, *replies.NOT_CARRIED_OUT) for status in statuses)
        if may_have_acted and not idempotent:
            raise TaskRefused(f"{str(failure).rstrip('.')}. {_NOT_SENT_AGAIN}")
        raise failure

    def _follow(
        self, client: httpx.Client, request: httpx.Request, given: Iterable[str], statuses: list[int]
    ) -> dict[str, Any]:
        """Follow redirects to the reply, adding the status of each response to `statuses`."""
        deadline = time.monotonic() + self.timeout
        for _ in range(_MAX_REDIRECTS + 1):
            response = client.send(request, stream=True)
            statuses.append(response.status_code)
            try:
                _check_redirect(response)
                if response.next_request is None:
                    return replies.read(response, deadline)
            finally:
                response.close()
            request = response.next_request
            self._check(request.url)
            if _origin(request.url) != _origin(response.url):
                # httpx drops only Authorization, but any header that the pipeline set may be a key.
                for name in given:
                    if not name.lower().startswith("content-"):
                        request.headers.pop(name, None)
        raise TaskRefused(f"{address(request.url)} came after more than {_MAX_REDIRECTS} redirects.")


def _check_redirect(response: httpx.Response) -> None:
    """Only a 303 says that the request was carried out, and that a GET fetches its result."""
    method, status, following = response.request.method, response.status_code, response.next_request
    answered = f"{method} {address(response.url)} was answered with {status}"
    if following is None and status in (301, 302, 307, 308):
        raise TaskRefused(f"{answered}, a redirect without a Location. Check 'url'.")
    if following is not None and following.method != method and status != 303:
        raise TaskRefused(
            f"{answered}, a redirect to {address(following.url)} that would turn it into a GET without its content. "
            "Write the final address in 'url': check https, the host and a last slash."
        )


def _advice(error: httpx.HTTPError) -> str:
    return " For a private CA, give enable_http a ca_file." if "CERTIFICATE_VERIFY_FAILED" in str(error) else ""
