"""The type that a flow declares for its result, as in `class Checkout(Flow[Receipt])`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from orchestrator import redaction
from orchestrator.errors import DefinitionError, StateError
from orchestrator.validation import explain


class ResultType:
    def __init__(self, kind: Any, flow: str) -> None:
        self.kind: Any = type(None) if kind is None else kind
        self.name: str = kind.__name__ if isinstance(kind, type) else repr(kind)
        if isinstance(kind, str):
            raise DefinitionError(f"The result of {flow} is in quotes. Define {kind} first, and write Flow[{kind}].")
        try:
            self.adapter: TypeAdapter[Any] = TypeAdapter(kind)
        except PydanticUserError:
            raise DefinitionError(
                f"The result of {flow} must be a type that pydantic knows, not {self.name}."
            ) from None

    @cached_property
    def allows_none(self) -> bool:
        """Whether a run may finish without a value."""
        try:
            self.adapter.validate_json("null")
        except ValidationError:
            return False
        return True

    def load(self, text: str | None, what: str) -> Any:
        try:
            return self.adapter.validate_json(text or "null", by_alias=False, by_name=True)
        except ValidationError as error:
            problem = explain(error) if text else "The run finished without one."
            raise StateError(f"{what} does not fit {self.name}. {problem} Pass the run's id for JSON values.") from None

    def redacted_in(self, value: Any) -> Any:
        """What is marked `Redacted` in a result's JSON form. The mark may be on the result itself."""
        if redaction.is_marked_whole(self.kind):
            return value
        return redaction.values_under(redaction.marked_names(self.kind), value)

    def given(self, arguments: Mapping[Any, Any], flow: str) -> ResultType:
        """The result of a generic flow, once its type variables have these values."""
        if isinstance(self.kind, TypeVar):
            return ResultType(arguments.get(self.kind, self.kind), flow)
        if variables := getattr(self.kind, "__parameters__", ()):
            return ResultType(self.kind[tuple(arguments.get(each, each) for each in variables)], flow)
        return self

    def refuse_other(self, method: Callable[..., Any], where: str) -> None:
        """No type checker can compare a method's `StepContext[...]` with the class that it is in."""
        try:
            annotations = inspect.get_annotations(method, eval_str=True)
        except (NameError, AttributeError, TypeError, SyntaxError):  # such as a name that only type checkers import
            return
        for annotation in annotations.values():
            if getattr(get_origin(annotation), "__name__", None) != "StepContext":
                continue
            if get_args(annotation)[0] not in (Any, self.kind):
                raise DefinitionError(f"{where} has the context of another result. Write StepContext[{self.name}].")


def result_type_of(source: Any) -> ResultType | None:
    """Of a definition's `source`. A plain `Flow`, a pipeline and a flow without its code declare none."""
    declared: ResultType | None = getattr(source, "__flow_result__", None)
    return declared
