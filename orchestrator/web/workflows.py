"""`/api/v1/wfw/config` and `/run`: saving pipelines and starting their jobs, as HERA's clients ask for it."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl
from uuid import uuid4

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request
from pydantic import BeforeValidator, model_validator

from orchestrator.errors import InvalidInput
from orchestrator.facade import Orchestrator
from orchestrator.pipelines.jobs import Camel
from orchestrator.pipelines.language.inputs import WrittenNumber
from orchestrator.pipelines.saved import SavedPipeline
from orchestrator.pipelines.values import exact_number, unique_members
from orchestrator.web.access import Access

_TRIGGERS = {"1": "manual", "2": "cron", "3": "every", "4": "at"}
_CODES = {kind: code for code, kind in _TRIGGERS.items()}
_FORM, _MULTIPART, _JSON = "application/x-www-form-urlencoded", "multipart/form-data", "application/json"
_MOST_FIELDS = 1000
_RUN_SCHEMA = {"type": "object", "properties": {"workflowId": {"type": "string"}}, "additionalProperties": True}
_RUN_REQUEST = {
    "parameters": [{"name": "workflowId", "in": "query", "schema": {"type": "string"}}],
    "requestBody": {"content": {kind: {"schema": _RUN_SCHEMA} for kind in (_FORM, _JSON)}},
}


class ConfigRequest(Camel, extra="forbid"):
    """What is left out stays as it was."""

    workflow_id: str | None = None
    """Made if absent."""
    workflow_name: str | None = None
    trigger: Annotated[Literal["1", "2", "3", "4"], BeforeValidator(str)] | None = None
    """1 manual, 2 cron, 3 fixed interval, 4 fixed date and time."""
    scheduler: str | None = None
    """By trigger: empty, `0 9 * * *`, `15m` or `2030-01-31T09:00:00`."""
    timezone: str | None = None
    active_yn: Literal["Y", "N", "y", "n"] | None = None
    description: str | None = None
    pipeline: str | None = None
    """The YAML."""
    expect_revision: str | None = None
    """The `revision` that was read. The save is refused if the pipeline has changed since."""

    @model_validator(mode="before")
    @classmethod
    def _takes_a_reply_back(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        only_in_replies = ("version", "revision", "createdAt", "updatedAt", "warnings")
        return {key: value for key, value in given.items() if key not in only_in_replies}

    def schedule(self) -> dict[str, Any]:
        kind, when = _TRIGGERS.get(self.trigger or ""), (self.scheduler or "").strip()
        if kind in (None, "manual") and when:
            raise InvalidInput("A scheduler needs trigger 2 (cron), 3 (fixed interval) or 4 (fixed date and time).")
        if kind in (None, "manual"):
            return {"manual": kind is not None}
        if not when:
            raise InvalidInput(f"Trigger {self.trigger} needs a scheduler.")
        return {str(kind): when}


class Config(Camel):
    workflow_id: str
    workflow_name: str | None
    version: int
    trigger: str
    scheduler: str
    timezone: str | None
    active_yn: Literal["Y", "N"]
    description: str | None
    pipeline: str | None
    """Null in a list."""
    created_at: datetime
    updated_at: datetime
    revision: str


class LineWarning(Camel):
    line: int
    message: str


class SavedConfig(Config):
    warnings: list[LineWarning]
    """What is likely a mistake in the text that was sent."""


class Started(Camel):
    job_id: str


def _config(saved: SavedPipeline) -> Config:
    return Config(
        workflow_id=saved.id,
        workflow_name=saved.name,
        trigger=_CODES[saved.trigger],
        scheduler=saved.schedule or "",
        active_yn="Y" if saved.active else "N",
        pipeline=saved.text,
        **saved.model_dump(include={"version", "revision", "timezone", "description", "created_at", "updated_at"}),
    )


def _fields(encoded: bytes) -> list[tuple[str, Any]]:
    # Starlette would read the UTF-8 of `curl -d name=한글` as Latin-1.
    try:
        return list(parse_qsl(encoded.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MOST_FIELDS))
    except UnicodeError:
        raise InvalidInput("A parameter is not UTF-8. Send text in UTF-8.") from None
    except ValueError:
        raise InvalidInput(f"There are more parameters than the limit of {_MOST_FIELDS:,}. Send JSON.") from None


async def _body_fields(request: Request) -> Iterable[tuple[str, Any]]:
    kind, body = request.headers.get("content-type", _FORM).partition(";")[0].strip().lower(), await request.body()
    if kind == _FORM and body.lstrip().startswith(b"{"):
        # As a form it would be one odd name, and the job would run with its inputs' defaults.
        raise InvalidInput(f"The body looks like JSON. Send it with the header `Content-Type: {_JSON}`.")
    if kind == _FORM or not body:
        return _fields(body)
    if kind == _MULTIPART:
        return (await request.form(max_files=0, max_fields=_MOST_FIELDS, max_part_size=len(body))).multi_items()
    if kind != _JSON:
        raise HTTPException(415, f"Send the inputs as {_FORM}, {_MULTIPART} or {_JSON}.")
    try:
        values = json.loads(body, parse_float=exact_number, object_pairs_hook=unique_members)
    except UnicodeError:
        raise InvalidInput("The body is not UTF-8. Send JSON in UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The body is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise InvalidInput("The body must be a JSON object, of workflowId and the inputs.")
    spelt = json.loads(body, parse_float=str)
    return [(name, WrittenNumber(spelt[name]) if isinstance(value, float) else value) for name, value in values.items()]


async def _parameters(request: Request) -> dict[str, Any]:
    """The query's and the body's. A name that is repeated gives a list."""
    found: dict[str, list[Any]] = {}
    for name, value in (*_fields(request.scope["query_string"]), *await _body_fields(request)):
        found.setdefault(name, []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in found.items()}


def routes(flows: Orchestrator, access: Access) -> APIRouter:
    router = APIRouter()

    def shown(saved: SavedPipeline) -> Config:
        return _config(saved.masked() if access.read_only else saved)

    @router.post("/config")
    def save_config(body: ConfigRequest, request: Request) -> SavedConfig:
        """Save a pipeline, or a new version of one."""
        if body.pipeline is None and not body.workflow_id:
            raise InvalidInput("A new workflow needs `pipeline`, its YAML as text.")
        saved = flows.pipelines.save(
            body.workflow_id or str(uuid4()),
            body.pipeline,
            name=body.workflow_name,
            description=body.description,
            active=None if body.active_yn is None else body.active_yn.upper() == "Y",
            timezone=body.timezone,
            by=access.actor(request),
            expect_revision=body.expect_revision,
            **body.schedule(),
        )
        warnings = flows.pipelines.check(body.pipeline).warnings if body.pipeline else []
        return SavedConfig(**dict(_config(saved)), warnings=[LineWarning(**each._asdict()) for each in warnings])

    @router.get("/config")
    def list_configs() -> list[Config]:
        """Every pipeline, without its text."""
        return [shown(saved) for saved in flows.pipelines.list()]

    @router.get("/config/{workflowId}")
    def show_config(workflowId: str, version: Annotated[int | None, Query(ge=1)] = None) -> Config:
        """A pipeline, with the text of its latest version or of this one."""
        return shown(flows.pipelines.get(workflowId, version))

    @router.delete("/config/{workflowId}", status_code=204)
    def delete_config(workflowId: str, expectRevision: str | None = None) -> None:
        """Delete a pipeline that has no live jobs. Its ended jobs can still be read."""
        flows.pipelines.delete(workflowId, expect_revision=expectRevision)

    @router.post("/run", openapi_extra=_RUN_REQUEST)
    def run_job(
        inputs: Annotated[dict[str, Any], Depends(_parameters)], idempotency_key: Annotated[str | None, Header()] = None
    ) -> Started:
        """Start a job, without waiting for it. Every parameter but `workflowId` is an input.

        A request that repeats an `Idempotency-Key` gets the job that the first one started.
        """
        if "workflowId" not in inputs:
            raise InvalidInput(f"workflowId is missing. Send it in the query or a form, or with Content-Type {_JSON}.")
        return Started(job_id=flows.pipelines.start(inputs.pop("workflowId"), inputs, dedupe=idempotency_key).id)

    @router.post("/job/{jobId}/rerun")
    def rerun_job(jobId: str, request: Request) -> Started:
        """Start a job of the latest version with the inputs of this ended job."""
        return Started(job_id=flows.pipelines.rerun(jobId, by=access.actor(request)).id)

    return router
