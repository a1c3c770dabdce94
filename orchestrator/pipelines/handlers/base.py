"""A Python function as a type of task: its signature is the task's keys."""

from __future__ import annotations

import enum
import inspect
import typing
from collections.abc import Awaitable, Callable, Iterator, Mapping
from datetime import timedelta
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic_core import ErrorDetails, to_jsonable_python

from orchestrator import redaction
from orchestrator.authoring.results import StepResult
from orchestrator.errors import DefinitionError
from orchestrator.pipelines import effects, secrets
from orchestrator.pipelines.errors import Diverted, TaskRefused, sentence
from orchestrator.pipelines.expressions.evaluation import Rendering, Scope
from orchestrator.pipelines.expressions.syntax import has_expression
from orchestrator.pipelines.language.fields import Duration
from orchestrator.pipelines.language.model import StepTask, keys_of
from orchestrator.pipelines.values import weigh
from orchestrator.runtime.coroutines import run_to_end

_DURATIONS: list[tuple[Any, Any]] = [(timedelta, Duration), (timedelta | None, Duration | None)]


class Evaluation(enum.Enum):
    """Annotates a parameter in which a job's values must stay data, whatever they hold.

    >>> def query(sql: Annotated[str, Evaluation.NEVER], values: list[str]): ...
    """

    NEVER = enum.auto()
    """The value is passed as it was written."""
    VALUES_ONLY = enum.auto()
    """A mapping whose keys are written in the pipeline."""
    URL = enum.auto()
    """Values after the start of the text are percent-encoded."""


def explain(error: ErrorDetails, instead: str | None = None) -> str:
    """One of pydantic's errors as the end of a sentence, without the value, which may be a secret."""
    return sentence(instead or error["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1))


class Handler:
    """One registered function."""

    def __init__(self, kind: str, function: Callable[..., Any]) -> None:
        self.type = kind
        self.function = function
        signature = dict(inspect.signature(function).parameters)
        self.takes_ctx = signature.pop("ctx", None) is not None
        named = [each for each in signature.values() if each.kind is not each.VAR_KEYWORD]
        self.takes_any = len(named) < len(signature)
        self.parameters = tuple(each.name for each in named)
        self.model = self._build_model(named)
        self.evaluation = {
            field.alias: mark
            for field in self.model.model_fields.values()
            for mark in field.metadata
            if isinstance(mark, Evaluation)
        }

    def _build_model(self, parameters: list[inspect.Parameter]) -> type[BaseModel]:
        for each in parameters:
            if each.name in keys_of(StepTask):
                raise DefinitionError(
                    f"The handler {self.type!r} cannot have a parameter {each.name!r}, "
                    "because every task has that key. Rename the parameter."
                )
            if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
                raise DefinitionError(f"The handler {self.type!r} must take {each.name!r} by name.")
        # Only these annotations are resolved: that of `ctx` is often imported for type checkers alone.
        written = {each.name: each.annotation for each in parameters if each.annotation is not each.empty}
        namespace = getattr(inspect.unwrap(self.function), "__globals__", {})
        config = ConfigDict(extra="allow" if self.takes_any else "forbid", coerce_numbers_to_str=True)
        try:
            hints = typing.get_type_hints(SimpleNamespace(__annotations__=written), namespace, None, True)
            fields: dict[str, Any] = {}
            for each in parameters:
                hint = hints.get(each.name, Any)
                hint = next((ours for plain, ours in _DURATIONS if hint == plain), hint)
                default = ... if each.default is each.empty else each.default
                # The prefix keeps a parameter such as `json` or `copy` from clashing with BaseModel's names.
                fields[f"parameter {each.name}"] = (Annotated[hint, Field(alias=each.name)], default)
            return create_model("Parameters", __config__=config, **fields)
        except (NameError, PydanticUserError) as error:
            problem = str(error).split(". ")[0]
            raise DefinitionError(
                f"An annotation of the handler {self.type!r} cannot validate YAML values: {problem}."
            ) from None

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of its parameters. It is empty if an annotation has none."""
        try:
            return self.model.model_json_schema()
        except PydanticUserError:
            return {}

    def check(self, params: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """The faults that can be seen before any expression has a value, each with its parameter."""
        later = set()
        for key, value in params.items():
            mode = self.evaluation.get(key)
            if mode is not Evaluation.NEVER and has_expression(value):
                later.add(key)
                if mode is Evaluation.VALUES_ONLY and not isinstance(value, dict):
                    yield key, f"{key!r}: write its names in the pipeline. Only values may be expressions."
        known = {key: params[key] for key in self.parameters if key in params and key not in later}
        try:
            self.model.model_validate(known)
        except ValidationError as error:
            for detail in error.errors():
                key = str(detail["loc"][0])
                if key not in later:
                    yield key, self._describe(detail)

    def _describe(self, error: ErrorDetails) -> str:
        path = ".".join(map(str, error["loc"]))
        if error["type"] == "missing":
            return f"{self.type!r} needs the parameter {path!r}."
        return f"Parameter {path!r} of {self.type!r}: {explain(error)}"

    def call(
        self,
        params: Mapping[str, Any],
        scope: Scope,
        ctx: object = None,
        wait: Callable[[Awaitable[Any]], Any] = run_to_end,
    ) -> Any:
        """Evaluate and validate the parameters, run the function, and give its result as plain JSON."""
        rendering = Rendering(scope)
        values = {key: self._evaluate(key, value, rendering) for key, value in params.items()}
        try:
            valid = self.model.model_validate(values)
        except ValidationError as error:
            raise TaskRefused(" ".join(map(self._describe, error.errors()[:10]))) from None
        arguments = {name: getattr(valid, f"parameter {name}") for name in self.parameters}
        arguments |= valid.model_extra or {}
        if self.takes_ctx:
            arguments["ctx"] = ctx
        token = effects.current.set(scope.effects)
        try:
            result = self.function(**arguments)
            if inspect.isawaitable(result):
                result = wait(result)
        finally:
            effects.current.reset(token)
        if isinstance(result, StepResult):
            raise Diverted(self.type, result)
        try:
            result = to_jsonable_python(result)
            weigh(result, scope.limits)
        except ValueError as error:
            raise TaskRefused(f"The result of {self.type!r} cannot be saved: {error}.") from None
        if scope.effects.secrets:
            # A result is saved, and a server or a script may well repeat what it was given.
            return redaction.mask(result, (), secrets.to_mask(scope.effects.secrets))
        return result

    def _evaluate(self, key: str, value: Any, rendering: Rendering) -> Any:
        mode = self.evaluation.get(key)
        if mode is Evaluation.NEVER:
            return value
        if mode is Evaluation.URL and isinstance(value, str):
            return rendering.text(value, partial(quote, safe=""))
        return rendering.value(value)
