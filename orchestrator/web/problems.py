"""Errors as replies: a status, the error's name, and a message that names the cause."""

from __future__ import annotations

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from orchestrator import errors, validation
from orchestrator.pipelines.errors import InvalidPipeline
from orchestrator.runtime.engine import log
from orchestrator.web.console.refusals import is_browsing, refusal_page, status_of
from orchestrator.web.console.rendering import path_of


class LineFault(BaseModel):
    line: int
    message: str


class Problem(BaseModel):
    """Why a request was refused. `faults` comes with an invalid pipeline, and `run_id` with a duplicate."""

    error: str
    message: str
    faults: list[LineFault] | None = None
    run_id: str | None = None


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "Refused. Nothing was changed."},
    503: {"model": Problem, "description": "The database cannot be used."},
}


def problem(status: int, error: str, message: str, headers: Mapping[str, str] | None = None, **more: Any) -> Response:
    text = json.dumps({"error": error, "message": message, **more}, ensure_ascii=False)
    # A message may quote a lone surrogate from the request. Its escape in Python is also its escape in JSON.
    return Response(text.encode(errors="backslashreplace"), status, headers, "application/json")


def refusal(request: Request, error: Any) -> Response:
    """The reply to an `HTTPException` or to one of the engine's errors: a page for a browser, and otherwise JSON."""
    if is_browsing(request) and not path_of(request).startswith("/api/"):
        return refusal_page(request, error)
    if not isinstance(error, HTTPException):
        return _from_the_engine(request, error)
    name = HTTPStatus(error.status_code).phrase.replace(" ", "")
    return problem(error.status_code, name, str(error.detail), error.headers)


def _from_the_engine(request: Request, error: Exception) -> Response:
    status, _ = status_of(error)
    more: dict[str, Any] = {}
    if isinstance(error, InvalidPipeline):
        more["faults"] = [fault._asdict() for fault in error.faults]
    elif isinstance(error, errors.DuplicateRun):
        more["run_id"] = error.run.id
    elif status == 503:
        log.warning("%s", error)
    return problem(status, type(error).__name__, str(error), **more)


def _malformed(request: Request, error: Any) -> Response:
    parts = []
    for item in error.errors()[:10]:
        place = ".".join(map(str, item["loc"][1:] or item["loc"]))
        if item["type"] == "json_invalid":
            parts.append(f"The body is not JSON: {item['ctx']['error']}, at character {place}.")
        elif isinstance(item.get("input"), bytes):
            parts.append("Send the body as JSON, with the header `Content-Type: application/json`.")
        else:
            parts.append(f"{validation.storable(place, 100)}: {item['msg'].removeprefix('Value error, ').rstrip('.')}.")
    return problem(400, "InvalidInput", " ".join(parts))


def install(app: FastAPI) -> None:
    app.add_exception_handler(HTTPException, refusal)
    app.add_exception_handler(RequestValidationError, _malformed)
    app.add_exception_handler(errors.OrchestratorError, _from_the_engine)
