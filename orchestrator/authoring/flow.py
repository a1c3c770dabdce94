"""The base class of flows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict, Unpack

from pydantic import BaseModel, ConfigDict

from orchestrator.authoring.options import Retry
from orchestrator.authoring.steps import Step
from orchestrator.errors import DefinitionError, nearest
from orchestrator.redaction import MASK, marked_names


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
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class _FlowType(ModelMetaclass):
    @classmethod
    def __prepare__(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return _Body()


class Flow(BaseModel, metaclass=_FlowType):
    """A pydantic model whose fields are a run's state, and whose `@step` methods are what it does.

    >>> class Checkout(Flow, version=2, queue="payments"):
    ...     order_id: int
    ...
    ...     @step
    ...     def charge(self, ctx: StepContext): ...

    Class keywords are `name`, `version`, `queue`, `retry`, `express` and `needs_hero`. A subclass inherits all
    but the first two. A flow may also define `cancel_if`, `finalize` and `upgrade`.
    """

    model_config = ConfigDict(
        extra="forbid",
        ignored_types=(Step,),
        ser_json_bytes="base64",
        val_json_bytes="base64",
        hide_input_in_errors=True,
    )

    __flow_options__: ClassVar[FlowOptions] = {}

    def __init_subclass__(cls, **options: Unpack[FlowOptions]) -> None:
        known = FlowOptions.__annotations__
        for option in options:
            if option not in known:
                raise DefinitionError(
                    f"{cls.__name__} has an unknown class keyword {option!r}.{nearest(option, known)}"
                )
        cls.__flow_options__ = {**cls.__flow_options__, "name": cls.__name__, "version": 1, **options}
        super().__init_subclass__()

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        fields = type(self).model_fields
        marked = marked_names(type(self))
        for name, value in super().__repr_args__():
            hides = name in fields and (name in marked or marked_names(fields[name].annotation))
            yield name, MASK if hides else value
