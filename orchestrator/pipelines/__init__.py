"""Flows written in YAML. Needs the `pipelines` extra."""

from orchestrator.pipelines.errors import (
    ExpressionError,
    Fault,
    Findings,
    InvalidPipeline,
    TaskFailed,
    TaskRefused,
    UnknownHandler,
)
from orchestrator.pipelines.execution.attempt import Attempt
from orchestrator.pipelines.expressions.evaluation import Scope
from orchestrator.pipelines.handlers.base import Evaluation
from orchestrator.pipelines.handlers.registry import Handlers
from orchestrator.pipelines.language.model import Pipeline
from orchestrator.pipelines.limits import Limits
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
