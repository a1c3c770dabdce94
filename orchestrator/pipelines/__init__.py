"""Flows written in YAML. Needs the `pipelines` extra."""

from orchestrator.pipelines.attempt import Attempt
from orchestrator.pipelines.errors import (
    ExpressionError,
    Fault,
    Findings,
    InvalidPipeline,
    TaskFailed,
    TaskRefused,
    UnknownHandler,
)
from orchestrator.pipelines.expressions import Scope
from orchestrator.pipelines.handlers import Evaluation
from orchestrator.pipelines.limits import Limits
from orchestrator.pipelines.model import Pipeline
from orchestrator.pipelines.registry import Handlers
from orchestrator.pipelines.saved import PipelineChanged
from orchestrator.pipelines.schema import json_schema
from orchestrator.pipelines.validation import parse_pipeline

__all__ = [
    "Attempt",
    "Evaluation",
    "ExpressionError",
    "Fault",
    "Findings",
    "Handlers",
    "InvalidPipeline",
    "Limits",
    "Pipeline",
    "PipelineChanged",
    "Scope",
    "TaskFailed",
    "TaskRefused",
    "UnknownHandler",
    "json_schema",
    "parse_pipeline",
]
