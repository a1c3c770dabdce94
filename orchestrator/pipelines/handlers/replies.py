"""Reads the reply to an `http/request`, and says whether a failure may be retried."""

from __future__ import annotations

import json
import time
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from orchestrator import redaction
from orchestrator.pipelines import credentials, secrets
from orchestrator.pipelines.errors import TaskFailed, TaskRefused
from orchestrator.pipelines.limits import DEFAULT_LIMITS
from orchestrator.pipelines.values import exact_number, shown

_MAX_BODY = DEFAULT_LIMITS.max_state_bytes
# With these a server says that it did not carry the request out.
NOT_CARRIED_OUT = (408, 425, 429, 503)
_LONGEST_RETRY_AFTER = 86_400
_SHORTEST_HIDDEN = 6


def address(url: httpx.URL) -> str:
    """A URL's scheme and host. Its path may hold a secret, as a webhook's does, and so may the rest."""
    return shown(f"{url.scheme}://{url.netloc.decode()}")


def read(response: httpx.Response, deadline: float) -> dict[str, Any]:
    """The task's result. Raises `TaskFailed` if trying again might help, and otherwise `TaskRefused`."""
    call, status = f"{response.request.method} {address(response.url)}", response.status_code
    content = bytearray()
    for chunk in response.iter_bytes():
        content += chunk
        if len(content) > _MAX_BODY:
            raise TaskRefused(f"The reply to {call} is larger than the limit of {_MAX_BODY:,} bytes.")
        if time.monotonic() > deadline:
            raise TaskFailed(f"The reply to {call} took longer than enable_http's timeout.")
    body: Any = content.decode(response.encoding or "utf-8", errors="replace")
    if response.is_error:
        raise _failure(response, f"{call} was answered with {status}: {_excerpt(body, response.request)!r}")
    if content and response.headers.get("content-type", "").split(";")[0].strip().lower().endswith("json"):
        try:
            body = json.loads(content, parse_float=exact_number)
        except (ValueError, RecursionError):
            raise TaskRefused(f"The reply to {call} says that it is JSON, and is not.") from None
    headers = {name: value for name, value in response.headers.items() if name != "set-cookie"}
    return {"status": status, "headers": headers, "body": body}


def _excerpt(body: str, request: httpx.Request) -> str:
    """The start of an error page, which often repeats the request's path or its credentials."""
    sent = {*request.url.path.split("/"), *(value for _, value in request.url.params.multi_items())}
    for name, value in request.headers.items():
        if credentials.is_credential_name(name) or name.endswith("-key"):
            sent.update(value.split())
    hidden = secrets.to_mask({part for part in sent if len(part) >= _SHORTEST_HIDDEN})
    return redaction.scrub(body[:20_000], hidden)[:300]


def _failure(response: httpx.Response, message: str) -> Exception:
    if not (response.is_server_error or response.status_code in NOT_CARRIED_OUT):
        return TaskRefused(message)
    wait = _retry_after(response.headers.get("retry-after", "").strip())
    if wait > _LONGEST_RETRY_AFTER:
        return TaskRefused(f"{message}. Its Retry-After asks for a wait of more than a day, so it is not retried.")
    failure = TaskFailed(message)
    failure.retry_after = wait
    return failure


def _retry_after(header: str) -> float:
    """Seconds, from a number of them or from a date. A header that is neither counts as none."""
    if header.isdecimal():
        return float(header)
    try:
        moment = parsedate_to_datetime(header)
    except (ValueError, OverflowError):
        return 0.0
    return max((moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds(), 0.0)
