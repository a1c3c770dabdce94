"""The values that `@step` takes: `Retry`, `Signal`, `Event` and `Limit`."""

from __future__ import annotations

import random
import re
import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, Literal, overload

from pydantic import PydanticUserError, TypeAdapter
from typing_extensions import TypeVar

from orchestrator import validation
from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, NonRetryable, StepTimeout
from orchestrator.validation import one_of, whole

ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]

Payload = TypeVar("Payload", default=Any)
# The flow that a key is read from. Without the bound, pyright takes a lambda's argument for an `object`.
State = TypeVar("State", bound=Any, default=Any)

_PERIODS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Retry:
    """What to do when an attempt raises. By default: one retry after a second, then pause.

    >>> Retry(max_retries=5, delay=2, backoff=2, on=(ConnectionError,), then="fail")
    """

    max_retries: int = 1
    delay: Duration = 1
    backoff: float = 1
    max_delay: Duration = 600
    jitter: bool = False
    on: ErrorTypes = (Exception,)
    not_on: ErrorTypes = ()
    then: Literal["pause", "fail", "cancel", "skip"] = "pause"

    def __post_init__(self) -> None:
        whole(self.max_retries, 0, "Retry's max_retries")
        seconds(self.delay, "Retry's delay", DefinitionError)
        seconds(self.max_delay, "Retry's max_delay", DefinitionError)
        if not isinstance(self.backoff, int | float) or not self.backoff >= 1:
            raise DefinitionError(f"Retry's backoff multiplies each delay and must be 1 or more, not {self.backoff!r}.")
        one_of(self.then, ("pause", "fail", "cancel", "skip"), "Retry's then")
        for option in ("on", "not_on"):
            given = getattr(self, option)
            types = tuple(given) if isinstance(given, tuple | list | set) else (given,)
            if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in types):
                raise DefinitionError(f"Retry's {option} must be exception classes, not {given!r}.")
            object.__setattr__(self, option, types)

    def covers(self, error: BaseException) -> bool:
        if isinstance(error, (NonRetryable, self.not_on)):
            return False
        if isinstance(error, StepTimeout):
            return isinstance(self.on, tuple) and StepTimeout in self.on
        # `sys.exit()` and a stray `CancelledError` are no `Exception`, yet they are a step's errors like any other.
        return isinstance(error, self.on) or (isinstance(self.on, tuple) and Exception in self.on)

    def wait(self, failures: int, seed: str) -> float:
        """Seconds before the retry that follows this many failures. `max_delay` caps growth, never `delay` itself."""
        first = seconds(self.delay, "delay")
        longest = max(first, seconds(self.max_delay, "max_delay"))
        try:
            wait = min(first * float(self.backoff) ** (failures - 1), longest)
        except OverflowError:
            wait = longest if first else 0.0
        return wait * random.Random(f"{seed}/{failures}").uniform(0.5, 1) if self.jitter else wait


@dataclass(frozen=True)
class _Awaited:
    name: str
    model: Any = None
    adapter: TypeAdapter[Any] | None = field(init=False, default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        kind = type(self).__name__
        validation.name(self.name, f"The name of a {kind}", DefinitionError)
        if self.model is not None:
            try:
                object.__setattr__(self, "adapter", TypeAdapter(self.model))
            except PydanticUserError:
                raise DefinitionError(
                    f"The model of {kind} {self.name!r} must be a type that pydantic knows."
                ) from None


@dataclass(frozen=True)
class Signal(_Awaited, Generic[Payload]):
    """A message to one run. With `queue=True` every one is kept, in order, as in a mailbox.

    >>> Signal("approval", Verdict)
    """

    queue: bool = False

    if TYPE_CHECKING:
        # The second is for no model, and for one that is no class, such as a union.
        @overload
        def __init__(self, name: str, model: type[Payload], queue: bool = False) -> None: ...
        @overload
        def __init__(self, name: str, model: object = None, queue: bool = False) -> None: ...
        def __init__(self, name: str, model: object = None, queue: bool = False) -> None: ...


@dataclass(frozen=True)
class Event(_Awaited, Generic[Payload, State]):
    """A message to every run that waits for its name and key.

    >>> Event("payment.settled", key=lambda flow: flow.charge_id)
    """

    _: KW_ONLY
    key: Callable[[State], object] | None = None

    if TYPE_CHECKING:

        @overload
        def __init__(
            self, name: str, model: type[Payload], *, key: Callable[[State], object] | None = None
        ) -> None: ...
        @overload
        def __init__(
            self, name: str, model: object = None, *, key: Callable[[State], object] | None = None
        ) -> None: ...
        def __init__(self, name: str, model: object = None, *, key: Any = None) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.key is not None and not callable(self.key):
            raise DefinitionError(
                f"The key of Event {self.name!r} must be a function of the flow: key=lambda flow: ..."
            )


@dataclass(eq=False)
class Limit(Generic[State]):
    """How many attempts may run at once, and start per period, across all workers.

    Steps share a limit when they are given the same object, or limits of the same `name`.

    >>> Limit(concurrency=3, rate="100/m", key=lambda flow: flow.tenant)
    """

    concurrency: int | None = None
    rate: str | None = None
    key: Callable[[State], object] | None = None
    name: str | None = None
    starts: int | None = field(init=False, default=None, repr=False)
    period: float | None = field(init=False, default=None, repr=False)

    if not TYPE_CHECKING:
        # The alias that `Generic` makes would stand between `__post_init__` and the module that it looks for.
        __class_getitem__ = classmethod(GenericAlias)

    def take_name(self, first_step: str) -> None:
        """A module's variable names it if one holds it, since workers may import its steps in any order."""
        holders = (f"{self._module.get('__name__')}.{name}" for name, value in self._module.items() if value is self)
        self.name = self.name or next(holders, first_step)

    def __post_init__(self) -> None:
        self._module: dict[str, Any] = sys._getframe(2).f_globals
        if self.concurrency is None and self.rate is None:
            raise DefinitionError("A Limit needs a concurrency, a rate or both.")
        if self.concurrency is not None:
            whole(self.concurrency, 1, "Limit's concurrency")
        if self.key is not None and not callable(self.key):
            raise DefinitionError("Limit's key must be a function of the flow: key=lambda flow: ...")
        if self.rate is not None:
            found = re.fullmatch(r"([1-9]\d{0,8}) ?/ ?([1-9]\d{0,4})?([smhd])", str(self.rate).strip())
            if not found:
                raise DefinitionError(
                    f"Limit's rate must look like '10/s', '100/m', '5/h' or '1/30s', not {self.rate!r}."
                )
            self.starts, self.period = int(found[1]), int(found[2] or 1) * _PERIODS[found[3]]
