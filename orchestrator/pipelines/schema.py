"""The language as a JSON Schema, for editors."""

from __future__ import annotations

import inspect
from typing import Any

from orchestrator.pipelines.handlers.base import Handler
from orchestrator.pipelines.handlers.registry import Handlers
from orchestrator.pipelines.language.fields import EXPRESSION_SCHEMA
from orchestrator.pipelines.language.model import ENGINE_TASKS, Branch, Case, Node, Pipeline


def json_schema(handlers: Handlers) -> dict[str, Any]:
    """The schema of the pipelines that an application with these handlers accepts.

    >>> Path("pipeline.schema.json").write_text(json.dumps(json_schema(Handlers())))
    """
    schema = Pipeline.model_json_schema()
    definitions = schema["$defs"]
    models: list[type[Node]] = [*ENGINE_TASKS.values(), Branch, Case]
    for model in models:
        if model.one_of:
            definitions[model.__name__]["oneOf"] = [{"required": [key]} for key in model.one_of]
    for name in {"HandlerTask", "InlineTask", *(model.__name__ for model in ENGINE_TASKS.values())}:
        definitions[name]["properties"]["name"] = {"type": "string", "description": "The same as `output`."}
    parameters = {handler: _parameters(handler, index, definitions) for index, handler in enumerate(handlers)}
    for name in ("HandlerTask", "InlineTask"):
        common = definitions[name]["properties"]
        definitions[name] = {"anyOf": [_task(handler, own, common) for handler, own in parameters.items()]}
    if not handlers.celery_tasks:
        definitions["CeleryTask"] = {"not": {}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "patternProperties": {"^x-": {"description": "A place for YAML anchors."}},
    }


def _parameters(handler: Handler, index: int, definitions: dict[str, Any]) -> dict[str, Any]:
    prefix = f"Handler{index}."
    schema = handler.model.model_json_schema(ref_template=f"#/$defs/{prefix}{{model}}")
    definitions |= {prefix + name: _loosen(member) for name, member in schema.pop("$defs", {}).items()}
    return _loosen(schema)


def _loosen(schema: dict[str, Any]) -> dict[str, Any]:
    """Let an expression stand for any member, and a number for text, as the handler's validation does."""

    def member(inner: Any) -> Any:
        return {"anyOf": [_loosen(inner), EXPRESSION_SCHEMA]} if isinstance(inner, dict) else inner

    loose = dict(schema)
    for key in schema.keys() & {"items", "additionalProperties"}:
        loose[key] = member(schema[key])
    if "properties" in schema:
        loose["properties"] = {name: member(inner) for name, inner in schema["properties"].items()}
    if "anyOf" in schema:
        loose["anyOf"] = [_loosen(option) for option in schema["anyOf"]]
    if schema.get("type") == "string" and "pattern" not in schema:
        loose["type"] = ["string", "number"]
    return loose


def _task(handler: Handler, parameters: dict[str, Any], common: dict[str, Any]) -> dict[str, Any]:
    kind = {"const": handler.type, "description": inspect.getdoc(handler.function) or handler.type}
    return {
        **parameters,
        "title": handler.type,
        "properties": {**common, **parameters["properties"], "type": kind},
        "required": ["type", *parameters.get("required", ())],
    }
