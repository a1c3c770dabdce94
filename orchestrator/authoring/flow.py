"""The base class of flows."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import GenericAlias
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypedDict, Unpack, get_args, get_origin

from pydantic import BaseModel, ConfigDict
from typing_extensions import TypeVar

from orchestrator.authoring.options import Retry
from orchestrator.authoring.result_types import ResultType
from orchestrator.authoring.steps import Step
from orchestrator.errors import DefinitionError, nearest
from orchestrator.redaction import MASK, marked_names

Result = TypeVar("Result", default=Any)


class FlowOptions(TypedDict, total=False):
    name: str
    version: int
    queue: str | None
    retry: Retry
    express: bool
    needs_hero: bool


class _Body(dict[str, Any]):
    """A class body that notes when a step or hook takes a name twice. Python would keep the last in silence."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self and any(isinstance(item, Step) or hasattr(item, "hook_of") for item in (self[name], value)):
            self["__clashes__"] = (*self.get("__clashes__", ()), name)
        super().__setitem__(name, value)


if TYPE_CHECKING:
    # Under a metaclass of ours, type checkers would not make a constructor from the fields.
    class _Model(BaseModel, Generic[Result]): ...

else:

    class _FlowType(type(BaseModel)):
        @classmethod
        def __prepare__(cls, *args, **kwargs):
            return _Body()

    class _Model(BaseModel, metaclass=_FlowType):
        def __class_getitem__(cls, arguments):
            # Pydantic would make a class of `Flow[Receipt]`, and every generic flow would have to repeat its variable.
            if cls is _Model or _Model in cls.__bases__:
                return GenericAlias(cls, arguments)
            return super().__class_getitem__(arguments)


class Flow(_Model[Result]):
    """A pydantic model whose fields are a run's state, and whose `@step` methods are what it does.

    >>> class Checkout(Flow, version=2, queue="payments"):
    ...     order_id: int
    ...
    ...     @step
    ...     def charge(self, ctx: StepContext): ...

    Class keywords are `name`, `version`, `queue`, `retry`, `express` and `needs_hero`. A subclass inherits all
    but the first two. A flow may also define `cancel_if`, `finalize` and `upgrade`.

    `class Checkout(Flow[Receipt])` declares what its steps give `ctx.finish`, and what `flows.result(run)` returns.
    """

    model_config = ConfigDict(
        extra="forbid",
        ignored_types=(Step,),
        ser_json_bytes="base64",
        val_json_bytes="base64",
        hide_input_in_errors=True,
    )

    __flow_options__: ClassVar[FlowOptions] = {}
    __flow_result__: ClassVar[ResultType | None] = None

    def __init_subclass__(cls, **options: Unpack[FlowOptions]) -> None:
        known = FlowOptions.__annotations__
        for option in options:
            if option not in known:
                raise DefinitionError(
                    f"{cls.__name__} has an unknown class keyword {option!r}.{nearest(option, known)}"
                )
        cls.__flow_options__ = {**cls.__flow_options__, "name": cls.__name__, "version": 1, **options}
        super().__init_subclass__()

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        for base in vars(cls).get("__orig_bases__", ()):
            if get_origin(base) is Flow and get_args(base) != (Any,):
                if len(get_args(base)) != 1:
                    raise DefinitionError(f"Flow[...] takes one type, that of the result of {cls.__name__}.")
                cls.__flow_result__ = ResultType(get_args(base)[0], cls.__name__)
        if cls.__flow_result__ is None:
            return
        generic = cls.__pydantic_generic_metadata__
        if origin := generic["origin"]:
            arguments = dict(zip(origin.__pydantic_generic_metadata__["parameters"], generic["args"], strict=False))
            cls.__flow_result__ = cls.__flow_result__.given(arguments, cls.__name__)
        for name, member in vars(cls).items():
            method = member.function if isinstance(member, Step) else member
            if inspect.isfunction(method):
                cls.__flow_result__.refuse_other(method, f"{cls.__name__}.{name}")

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        fields = type(self).model_fields
        marked = marked_names(type(self))
        for name, value in super().__repr_args__():
            hides = name in fields and (name in marked or marked_names(fields[name].annotation))
            yield name, MASK if hides else value
